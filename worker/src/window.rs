//! Shared memory between two workers on one machine, which spares a tensor four of its six copies.
//!
//! The sender owns a window, and names it in every message. A receiver that can open it raises the
//! flag at its start. From then on, large tensors go into slots of the window, and their messages
//! only say where. A slot's flag is up from when it is filled until the receiver lets go of it.
//! Whatever finds no window or no free slot travels in its message, so nobody ever waits here.
//!
//! A window is an anonymous file: it has no name to clean up, and goes with its last process.

#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    fs::File,
    hash::{BuildHasher, RandomState},
    ops::Range,
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use memmap2::MmapRaw;

/// Only the pages that are used take memory.
const WINDOW_BYTES: usize = 256 << 20;
/// A flag has a cache line to itself.
const FLAG_BYTES: usize = 64;
/// Smaller tensors cost less than their message does.
const SMALLEST_SHARED: usize = 16 << 10;

struct Mapping(MmapRaw);

impl Mapping {
    fn of(file: &File) -> Option<Self> {
        MmapRaw::map_raw(file).ok().filter(|map| map.len() == WINDOW_BYTES).map(Self)
    }

    /// The flag that stands just before `position`.
    fn flag_before(&self, position: usize) -> &AtomicBool {
        assert!((FLAG_BYTES..=WINDOW_BYTES).contains(&position));
        // SAFETY: the byte is inside the mapping, starts as 0, and both sides only ever use it as
        // this atomic, since slots never move or overlap.
        unsafe { AtomicBool::from_ptr(self.0.as_mut_ptr().add(position - FLAG_BYTES).cast()) }
    }

    /// Whether the receiver has the window open.
    fn attached(&self) -> &AtomicBool {
        self.flag_before(FLAG_BYTES)
    }
}

/// The sender's side.
pub struct Window {
    name: String,
    mapping: Mapping,
    /// Where the slots of each length start.
    slots: HashMap<usize, Vec<usize>>,
    used: usize,
    _file: File,
}

#[cfg(target_os = "linux")]
fn anonymous_file(name: &str) -> Option<File> {
    use rustix::{fs, process};
    // Growing a file past `ulimit -f` would kill the process.
    let allowed = process::getrlimit(process::Resource::Fsize).current;
    if allowed.is_some_and(|bytes| bytes < WINDOW_BYTES as u64) {
        return None;
    }
    let file = File::from(fs::memfd_create(name, fs::MemfdFlags::CLOEXEC).ok()?);
    file.set_len(WINDOW_BYTES as u64).ok().map(|()| file)
}

#[cfg(not(target_os = "linux"))]
fn anonymous_file(_: &str) -> Option<File> {
    None
}

impl Window {
    /// `None` where the system offers no such memory.
    pub fn create() -> Option<Self> {
        let nonce = RandomState::new().hash_one(());
        let file = anonymous_file(&format!("croton-{nonce}"))?;
        let name = format!("{} {} {nonce}", std::process::id(), file.as_raw_fd());
        Some(Self {
            name,
            mapping: Mapping::of(&file)?,
            slots: HashMap::new(),
            used: FLAG_BYTES,
            _file: file,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Puts a tensor in a slot, if it can, and says where that is. It takes the first free one of
    /// its length, which is the likeliest to be in cache.
    pub fn put(&mut self, data: &[u8]) -> Option<Range<usize>> {
        if data.len() < SMALLEST_SHARED || !self.mapping.attached().load(Acquire) {
            return None;
        }
        let starts = self.slots.entry(data.len()).or_default();
        let free = starts.iter().find(|&&start| !self.mapping.flag_before(start).load(Acquire));
        let start = free.copied().unwrap_or(self.used + FLAG_BYTES);
        let slot = Some(start..start + data.len()).filter(|slot| slot.end <= WINDOW_BYTES)?;
        if start > self.used {
            self.used = slot.end.next_multiple_of(FLAG_BYTES);
            starts.push(start);
        }
        let full = self.mapping.flag_before(slot.start);
        // SAFETY: the slot is inside the mapping and as long as `data`. Its flag is down, so the
        // receiver has finished with it.
        unsafe {
            self.mapping
                .0
                .as_mut_ptr()
                .add(slot.start)
                .copy_from_nonoverlapping(data.as_ptr(), data.len())
        };
        full.store(true, Release);
        Some(slot)
    }
}

/// The receiver's side.
pub struct View(Arc<Mapping>);

impl View {
    /// `None` unless the window is one of a process that this one can see.
    pub fn attach(name: &str) -> Option<Self> {
        let numbers =
            name.split(' ').map(|part| part.parse().ok()).collect::<Option<Vec<u64>>>()?;
        let [pid, descriptor, nonce] = numbers[..] else { return None };
        let path = format!("/proc/{pid}/fd/{descriptor}");
        // On another machine, or after the sender's death, the same numbers mean another file.
        let is_the_window = |path: &str| {
            std::fs::read_link(path).is_ok_and(|target| {
                target.as_os_str() == &*format!("/memfd:croton-{nonce} (deleted)")
            })
        };
        let file = is_the_window(&path)
            .then(|| File::options().read(true).write(true).open(&path))?
            .ok()?;
        let mapping = is_the_window(&format!("/proc/self/fd/{}", file.as_raw_fd()))
            .then(|| Mapping::of(&file))??;
        mapping.attached().store(true, Release);
        Some(Self(Arc::new(mapping)))
    }

    /// `None` unless that is a filled slot.
    pub fn take(&self, slot: Range<usize>) -> Option<Slot> {
        let inside =
            2 * FLAG_BYTES <= slot.start && slot.start <= slot.end && slot.end <= WINDOW_BYTES;
        (inside && self.0.flag_before(slot.start).load(Acquire))
            .then(|| Slot { mapping: self.0.clone(), slot })
    }
}

/// A tensor in the sender's window. Dropping it frees the slot.
pub struct Slot {
    mapping: Arc<Mapping>,
    slot: Range<usize>,
}

impl AsRef<[u8]> for Slot {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is inside the mapping, and the sender leaves it alone while its flag is
        // up, which it is until this is dropped.
        unsafe {
            std::slice::from_raw_parts(
                self.mapping.0.as_ptr().add(self.slot.start),
                self.slot.len(),
            )
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.mapping.flag_before(self.slot.start).store(false, Release);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_used_only_once_attached_and_only_while_free() {
        let (mut window, first, second) = (Window::create().unwrap(), [1; 20_001], [2; 20_001]);
        assert_eq!(window.put(&first), None);
        let view = View::attach(window.name()).unwrap();
        let taken = window.put(&first).unwrap();
        let held = view.take(taken.clone()).unwrap();
        assert!(window.put(&second).unwrap().start > taken.end);
        assert_eq!(held.as_ref(), first);
        drop(held);

        let place = window.put(&second).unwrap();
        assert_eq!(place, taken);
        drop(window);
        assert_eq!(view.take(place.clone()).unwrap().as_ref(), second);
        assert!(view.take(place).is_none() && view.take(128..WINDOW_BYTES + 1).is_none());
    }

    #[test]
    fn another_file_under_the_same_numbers_is_left_alone() {
        let window = Window::create().unwrap();
        let (place, _) = window.name().rsplit_once(' ').unwrap();
        assert!(View::attach(&format!("{place} 7")).is_none() && View::attach("").is_none());
    }
}
