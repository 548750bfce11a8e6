//! An open data file, and the stream of its bytes after any gzip.

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Seek},
    os::unix::fs::FileExt,
    path::Path,
};

use croton_graph::{Error, Result, ensure, error, job::Stamp};
use flate2::bufread::MultiGzDecoder;
use memmap2::Mmap;

use crate::{
    format::{Layout, read_layout},
    stamp::Status,
};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// No deflate stream expands by more than this.
const MAX_DEFLATE_RATIO: u64 = 1032;

/// Its errors leave the path to the caller, which puts it in front once.
pub(crate) struct Source {
    pub file: File,
    pub status: Status,
    pub is_gzipped: bool,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        // Looks before opening, because opening a pipe waits for its writer.
        let kind = fs::metadata(path).map_err(unopenable)?.file_type();
        ensure!(!kind.is_dir(), Data, "this is a folder; name one of the files in it");
        ensure!(
            kind.is_file(),
            Data,
            "this is a pipe or a device, which cannot be read twice; save the data to a file"
        );
        let file = File::open(path).map_err(unopenable)?;
        let status = Status::of(&file.metadata().map_err(read_failure)?);
        let mut magic = [0; 2];
        let is_gzipped = file.read_exact_at(&mut magic, 0).is_ok() && magic == GZIP_MAGIC;
        Ok(Self { file, status, is_gzipped })
    }

    pub fn stamp(&self) -> Result<Stamp> {
        self.status.stamp(&self.file).map_err(read_failure)
    }

    /// Reads the header, and checks it against the file's size as far as that can tell.
    pub fn layout(&self) -> Result<Layout> {
        let layout = read_layout(&mut self.stream()?)?;
        if self.is_gzipped {
            let (stored, needed) = (self.status.bytes, layout.bytes());
            ensure!(
                needed / MAX_DEFLATE_RATIO <= stored,
                Data,
                "the file is truncated: its header promises {} in {needed} bytes, which {stored} \
                 bytes of gzip cannot hold; download or write it again",
                layout.ty()
            );
        } else {
            layout.check_bytes(self.status.bytes.saturating_sub(layout.offset))?;
        }
        Ok(layout)
    }

    /// The contents from the first byte. There is one position, so one stream at a time.
    pub fn stream(&self) -> Result<Box<dyn Read + '_>> {
        (&self.file).rewind().map_err(read_failure)?;
        let stored = BufReader::with_capacity(1 << 16, &self.file);
        Ok(if self.is_gzipped { Box::new(MultiGzDecoder::new(stored)) } else { Box::new(stored) })
    }
}

pub(crate) fn map(file: &File) -> Result<Mmap> {
    // SAFETY: cache entries and scratch files never change once they are mapped. A user's file can,
    // which no program that maps files can prevent. Its bytes are only ever copied out, never
    // trusted as lengths or indices, and `Reader::check_unchanged` keeps what was read after a
    // change from being committed.
    unsafe { Mmap::map(file) }.map_err(|cause| {
        error!(Data, "cannot map the file into memory: {cause}; move it to an ordinary disk")
    })
}

pub(crate) fn read_failure(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            error!(Data, "the file is truncated; download or write it again")
        }
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => {
            error!(Data, "the gzip stream is damaged ({cause}); download or write it again")
        }
        _ => error!(Data, "cannot read the file: {cause}; check the disk that holds it"),
    }
}

fn unopenable(cause: io::Error) -> Error {
    error!(Data, "cannot open the file: {cause}; check its path and permissions")
}
