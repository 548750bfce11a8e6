//! Programs that can write to a file through a shared mapping.
//!
//! On a disk, such a write sets the file's times only if it faults: at a mapping's first write to a
//! page, and at the first after each writeback. In memory there is no writeback, and a mapping that
//! reads a page before it writes to it never sets them.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    fs::File,
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
    process,
    sync::{Arc, Mutex},
};

use croton_graph::lock;
use rustix::{
    fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    process::Signal,
};

use crate::disk::FileStatus;

/// From statfs(2): tmpfs, ramfs and hugetlbfs.
const IN_MEMORY: [u32; 3] = [0x0102_1994, 0x8584_58f6, 0x9584_58f6];
/// From statfs(2): ext4, XFS and Btrfs. On an overlay, a mapping can outlast its file's count of
/// writers.
const COUNT_EVERY_WRITER: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];

fn is_on(file: &File, file_systems: [u32; 3]) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|statfs| file_systems.contains(&(statfs.f_type as u32)))
}

pub(super) fn is_in_memory(file: &File) -> bool {
    is_on(file, IN_MEMORY)
}

/// Makes the next write through any mapping of a file on a disk set its times.
pub(super) fn write_protect(file: &File, status: &FileStatus) {
    // Asking first spares a file that was only just saved the wait for the disk.
    if !(is_on(file, COUNT_EVERY_WRITER) && has_no_writer(file)) {
        status.wait_for_next_tick();
        // A read-only file system may refuse, and has nothing to write back.
        _ = file.sync_data();
    }
}

/// The kernel grants a read lease only while no descriptor or mapping can write to the file. It
/// grants one only to the file's owner, so for other users this is always false.
fn has_no_writer(file: &File) -> bool {
    const F_SETSIG: c_int = 10;
    const F_SETLEASE: c_int = 1024;
    const F_RDLCK: c_int = 0;
    const F_UNLCK: c_int = 2;
    unsafe extern "C" {
        fn fcntl(descriptor: c_int, command: c_int, ...) -> c_int;
    }
    // SAFETY: borrowing `file` keeps the descriptor open. The commands below take an integer, so
    // the call touches no memory.
    let set = |command, value: c_int| unsafe { fcntl(file.as_raw_fd(), command, value) == 0 };
    // A writer that comes during the lease causes a signal. SIGIO would kill, and SIGURG is ignored.
    set(F_SETSIG, Signal::URG.as_raw()) && set(F_SETLEASE, F_RDLCK) && set(F_SETLEASE, F_UNLCK)
}

/// Tells whether anybody has opened a file for writing.
#[derive(Debug)]
pub(super) struct WriterWatch {
    closings: Arc<Closings>,
    watch: i32,
    count: u64,
}

impl WriterWatch {
    /// Gives nothing unless the file has no writer now, and the next one will be seen.
    pub fn start(path: &Path, file: &File) -> Option<Self> {
        let closings = Closings::shared()?;
        let watch = closings.add(path)?;
        let count = closings.count(watch);
        let started = Self {
            closings,
            watch,
            count,
        };
        has_no_writer(file).then_some(started)
    }

    pub fn saw_writer(&self, path: &Path) -> bool {
        // In this order, a writer that closes the file in between is seen too.
        !File::open(path).is_ok_and(|file| has_no_writer(&file))
            || self.closings.count(self.watch) != self.count
    }
}

impl Drop for WriterWatch {
    /// A user has only so many watches, and a process that exits with one waits about 7 ms for the
    /// kernel to free it.
    fn drop(&mut self) {
        self.closings.release(self.watch);
    }
}

#[derive(Debug, Default)]
struct Watch {
    /// The kernel has one watch for a file, however often it is added.
    users: usize,
    closings: u64,
}

/// Counts how often a writer has closed or unmapped each watched file.
#[derive(Debug)]
struct Closings {
    process: u32,
    inotify: OwnedFd,
    watches: Mutex<BTreeMap<i32, Watch>>,
}

impl Closings {
    /// One for the process, since a user may have only 128 inotify instances.
    fn shared() -> Option<Arc<Self>> {
        static SHARED: Mutex<Option<Arc<Closings>>> = Mutex::new(None);
        let mut shared = lock(&SHARED);
        let process = process::id();
        // A forked child must not take its parent's events.
        if shared
            .as_ref()
            .is_none_or(|closings| closings.process != process)
        {
            let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
            *shared = Some(Arc::new(Self {
                process,
                inotify,
                watches: Mutex::default(),
            }));
        }
        shared.clone()
    }

    fn add(&self, path: &Path) -> Option<i32> {
        let mut watches = lock(&self.watches);
        let watch = inotify::add_watch(&self.inotify, path, WatchFlags::CLOSE_WRITE).ok()?;
        watches.entry(watch).or_default().users += 1;
        Some(watch)
    }

    fn release(&self, watch: i32) {
        // A forked child shares its parent's watches.
        if self.process != process::id() {
            return;
        }
        let mut watches = lock(&self.watches);
        let users = &mut watches.entry(watch).or_default().users;
        *users -= 1;
        if *users == 0 {
            watches.remove(&watch);
            _ = inotify::remove_watch(&self.inotify, watch);
        }
    }

    fn count(&self, watch: i32) -> u64 {
        let mut watches = lock(&self.watches);
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            // A lost event may have been any file's.
            let is_loss = event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            let concerned = match is_loss {
                true => watches.range_mut(..),
                false => watches.range_mut(event.wd()..=event.wd()),
            };
            concerned.for_each(|(_, watch)| watch.closings += 1);
        }
        watches[&watch].closings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watch_lasts_until_its_last_user_is_gone() {
        let path = tempfile::NamedTempFile::new_in("/dev/shm")
            .unwrap()
            .into_temp_path();
        let start = || WriterWatch::start(&path, &File::open(&path).unwrap()).unwrap();
        let (first, second) = (start(), start());
        let (descriptor, watch) = (first.closings.inotify.as_raw_fd(), first.watch);
        let is_in_the_kernel = || {
            let listed = std::fs::read_to_string(format!("/proc/self/fdinfo/{descriptor}"));
            listed.unwrap().contains(&format!("wd:{watch:x} "))
        };
        drop(first);
        assert!(is_in_the_kernel() && !second.saw_writer(&path));
        drop(File::options().write(true).open(&path).unwrap());
        assert!(second.saw_writer(&path));
        drop(second);
        assert!(!is_in_the_kernel());
    }
}
