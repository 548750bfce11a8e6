//! Decoded copies of the files that cannot be read in place.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use croton_graph::{Error, Result, error};
use rustix::fs::Access;
use serde::Serialize;

use crate::draft::{DRAFT_SUFFIX, Draft, is_at};

const DEFAULT_LIMIT: u64 = 16 << 30;
const ENTRY_SUFFIX: &str = ".rows";

/// A folder of decoded arrays, which any number of processes may share.
///
/// An entry is named by a hash of what it was decoded from, and never changes once it is there.
/// Its readers hold a shared lock on it, which keeps it from eviction.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
    limit_bytes: u64,
}

impl Cache {
    pub fn new(folder: impl Into<PathBuf>, limit_bytes: u64) -> Self {
        Self { folder: folder.into(), limit_bytes }
    }

    /// The cache that `CROTON_CACHE_DIR` and `CROTON_CACHE_BYTES` describe, or the user's default.
    pub fn from_env() -> Result<Self> {
        let setting = |name| env::var_os(name).filter(|value| !value.is_empty());
        let limit_bytes = match setting("CROTON_CACHE_BYTES") {
            None => DEFAULT_LIMIT,
            Some(text) => text.to_str().and_then(|text| text.parse().ok()).ok_or_else(|| {
                error!(Value, "CROTON_CACHE_BYTES must be a whole number of bytes, but is {text:?}")
            })?,
        };
        if let Some(folder) = setting("CROTON_CACHE_DIR") {
            return Ok(Self::new(folder, limit_bytes));
        }
        let in_home = setting("HOME").map(|home| Path::new(&home).join(".cache"));
        let usual = [setting("XDG_CACHE_HOME").map(PathBuf::from), in_home].into_iter().flatten();
        let writable = usual.map(|base| base.join("croton")).find(|folder| {
            folder.is_absolute()
                && create_private(folder).is_ok()
                && rustix::fs::access(folder, Access::WRITE_OK).is_ok()
        });
        Ok(Self::new(writable.map_or_else(private_temp_folder, Ok)?, limit_bytes))
    }

    /// Names an entry by all that it is made from. Another release may decode otherwise.
    pub(crate) fn key(recipe: &impl Serialize) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_derive_key("croton decoded rows 2");
        ciborium::into_writer(&(env!("CARGO_PKG_VERSION"), recipe), &mut hasher)
            .expect("recipes are plain data, and a hasher takes any bytes");
        hasher.finalize()
    }

    /// Opens the entry of `bytes` bytes for `key`, after `fill` has written it if it is not there.
    pub(crate) fn entry(
        &self,
        key: blake3::Hash,
        bytes: u64,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<File> {
        let is_whole = |entry: &File| (entry.metadata().ok()?.len() == bytes).then_some(());
        self.entry_with(key, bytes, is_whole, fill).map(|(entry, ())| entry)
    }

    /// For an entry whose size is only guessed. `read` gives nothing if it is not whole.
    pub(crate) fn entry_with<T>(
        &self,
        key: blake3::Hash,
        guessed_bytes: u64,
        read: impl Fn(&File) -> Option<T>,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<(File, T)> {
        let path = self.folder.join(format!("{}{ENTRY_SUFFIX}", key.to_hex()));
        let failed = |cause| self.failure(cause);
        let open = || {
            let entry = open_entry(&path).map_err(failed)?;
            Result::<_>::Ok(entry.and_then(|entry| read(&entry).map(|found| (entry, found))))
        };
        if let Some(found) = open()? {
            return Ok(found);
        }
        create_private(&self.folder).map_err(failed)?;
        let draft = Draft::claim(&path).map_err(failed)?;
        // Another process may have filled it while we waited for the draft.
        if let Some(found) = open()? {
            return Ok(found);
        }
        self.make_room(guessed_bytes);
        fill(draft.file())?;
        let entry = draft.file().try_clone().map_err(failed)?;
        let bytes = entry.metadata().map_err(failed)?.len();
        if bytes > guessed_bytes {
            self.make_room(bytes);
        }
        let found = read(&entry).ok_or_else(|| failed(io::Error::other("it was cut short")))?;
        draft.publish().map_err(failed)?;
        // The clone shares the draft's lock. Others may read once that is shared.
        entry.lock_shared().map_err(failed)?;
        Ok((entry, found))
    }

    /// A file with no name, on the cache's disk, which vanishes however the process ends.
    pub fn scratch(&self) -> Result<File> {
        let file = create_private(&self.folder).and_then(|()| tempfile::tempfile_in(&self.folder));
        file.map_err(|cause| self.failure(cause))
    }

    pub(crate) fn failure(&self, cause: io::Error) -> Error {
        unusable(&self.folder, cause)
    }

    /// Removes abandoned drafts, then the least recently used entries that nobody is reading.
    fn make_room(&self, needed: u64) {
        let mut entries = Vec::new();
        for item in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = item.file_name();
            let name = name.to_str().unwrap_or_default();
            let drafted = name.strip_prefix('.').and_then(|name| name.strip_suffix(DRAFT_SUFFIX));
            if drafted.is_some_and(is_entry_name) {
                remove_if_unlocked(&item.path());
            } else if is_entry_name(name)
                && let Ok(metadata) = item.metadata()
            {
                entries.push((metadata.modified().ok(), metadata.len(), item.path()));
            }
        }
        entries.sort();
        let mut total = needed + entries.iter().map(|(_, bytes, _)| bytes).sum::<u64>();
        for (_, bytes, path) in entries {
            if total > self.limit_bytes && remove_if_unlocked(&path) {
                total -= bytes;
            }
        }
    }
}

fn open_entry(path: &Path) -> io::Result<Option<File>> {
    let file = match File::open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    file.lock_shared()?;
    // Marks it as used. Only its owner may, and other users' reads are no less right for that.
    let _ = file.set_modified(SystemTime::now());
    Ok(Some(file))
}

/// The folder may hold the user's own files too, so only names of our making are ever removed.
fn is_entry_name(name: &str) -> bool {
    name.strip_suffix(ENTRY_SUFFIX).is_some_and(|key| blake3::Hash::from_hex(key).is_ok())
}

fn remove_if_unlocked(path: &Path) -> bool {
    // NFS grants an exclusive lock only on a file that is open for writing.
    File::options().write(true).open(path).is_ok_and(|file| {
        file.try_lock().is_ok() && is_at(&file, path) && fs::remove_file(path).is_ok()
    })
}

fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn private_temp_folder() -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = env::temp_dir().join(format!("croton-cache-{user}"));
    let found = create_private(&folder).and_then(|()| fs::symlink_metadata(&folder));
    let found = found.map_err(|cause| unusable(&folder, cause))?;
    // Anyone can make this name first, and would then choose what we read.
    if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
        return Err(unusable(&folder, io::Error::other("other users can write to it")));
    }
    Ok(folder)
}

fn unusable(folder: &Path, cause: io::Error) -> Error {
    error!(
        Data,
        "cannot keep a decoded copy in {}: {cause}; set CROTON_CACHE_DIR to a writable folder \
         with enough space",
        folder.display()
    )
}
