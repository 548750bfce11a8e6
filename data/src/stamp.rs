//! Telling whether a file has changed.

use std::{
    fs::{File, Metadata},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    time::SystemTime,
};

use croton_graph::job::Stamp;

// Stamps are stored with runs, so these numbers and the text below must never change.
const HASHED_WHOLE_UP_TO: u64 = 64 << 20;
const BLOCK_BYTES: u64 = 64 << 10;
const SAMPLED_BLOCKS: u64 = 64;

/// The coarsest clock of a common file system ticks this often.
const CLOCK_TICK_SECONDS: u64 = 2;

/// What `stat` says of a file. Every write changes it, and so do `touch`, `chmod` and a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    pub bytes: u64,
    device: u64,
    inode: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Status {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            bytes: metadata.len(),
            device: metadata.dev(),
            inode: metadata.ino(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// False while the last change is so recent that another could get the same time.
    pub fn is_settled(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64);
        now.abs_diff(self.changed.0) > CLOCK_TICK_SECONDS
    }

    pub fn stamp(&self, file: &File) -> io::Result<Stamp> {
        let bytes = self.bytes;
        if self.is_hashed_whole() {
            let hash = self.hash_blocks(file, (0..bytes).step_by(BLOCK_BYTES as usize))?;
            return Ok(Stamp(format!("whole:{bytes}:{hash}")));
        }
        let (last, gaps) = (u128::from(bytes - BLOCK_BYTES), u128::from(SAMPLED_BLOCKS - 1));
        let hash = self.hash_blocks(file, (0..=gaps).map(|block| (last * block / gaps) as u64))?;
        let (seconds, nanoseconds) = self.modified;
        Ok(Stamp(format!("sampled:{bytes}:{seconds}.{nanoseconds:09}:{hash}")))
    }

    /// What names the file's decoded copies. A sampled stamp can miss an edit whose time was set
    /// back, so those are tied to this very inode and its change time, which no program can set.
    pub fn version(&self, Stamp(stamp): &Stamp) -> String {
        let (seconds, nanoseconds) = self.changed;
        match self.is_hashed_whole() {
            true => stamp.clone(),
            false => format!("{stamp}:{}:{seconds}.{nanoseconds}", self.inode),
        }
    }

    fn is_hashed_whole(&self) -> bool {
        self.bytes <= HASHED_WHOLE_UP_TO
    }

    fn hash_blocks(
        &self,
        file: &File,
        starts: impl Iterator<Item = u64>,
    ) -> io::Result<blake3::Hash> {
        let (mut hasher, mut buffer) = (blake3::Hasher::new(), vec![0; BLOCK_BYTES as usize]);
        for start in starts {
            let block = &mut buffer[..BLOCK_BYTES.min(self.bytes - start) as usize];
            file.read_exact_at(block, start)?;
            hasher.update(block);
        }
        Ok(hasher.finalize())
    }
}
