//! Random access to a column's rows.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use croton_graph::{
    Array, DType, Result, TensorType, ensure, error,
    job::{Column, ColumnSource, Stamp},
};
use memmap2::Mmap;

use crate::{
    Cache,
    decode::decode,
    source::{Source, map},
    stamp::Status,
};

/// Serves the rows of one column. A scalar counts as one row.
#[derive(Debug)]
pub struct Reader {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
}

#[derive(Debug)]
enum Storage {
    Inline(Array),
    Mapped {
        map: Mmap,
        offset: usize,
        watched: Watched,
        /// Holds the lock that keeps a cache entry from eviction.
        _file: File,
    },
}

impl Reader {
    /// Refuses a file that has changed since the column was described. A file that cannot be read
    /// in place is decoded into the user's cache, unless it is there already.
    pub fn open(column: &Column) -> Result<Self> {
        Self::open_with(column, Cache::from_env)
    }

    /// Like [`Self::open`], with another cache.
    pub fn open_in(column: &Column, cache: &Cache) -> Result<Self> {
        Self::open_with(column, || Ok(cache.clone()))
    }

    fn open_with(column: &Column, cache: impl FnOnce() -> Result<Cache>) -> Result<Self> {
        let storage = match &column.source {
            ColumnSource::Inline(array) => {
                check_type(column, &array.ty())?;
                Storage::Inline(array.clone())
            }
            ColumnSource::File { path, stamp } => open_file(column, path, stamp, cache)
                .map_err(|cause| cause.within(path.display()))?,
        };
        Ok(Self { dtype: column.dtype, shape: column.shape.clone(), storage })
    }

    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn row_bytes(&self) -> usize {
        self.shape.iter().skip(1).product::<usize>() * self.dtype.size()
    }

    /// Copies these rows, in this order, as little-endian and row-major bytes that fill `into`.
    pub fn read_rows(&self, rows: &[usize], into: &mut [u8]) -> Result<()> {
        let (available, row_bytes) = (self.rows(), self.row_bytes());
        ensure!(
            rows.len().checked_mul(row_bytes) == Some(into.len()),
            Shape,
            "{} rows of {row_bytes} bytes do not fill a buffer of {} bytes",
            rows.len(),
            into.len()
        );
        let (elements, mut filled) = (self.elements(), 0);
        for run in rows.chunk_by(|&row, &next| row.checked_add(1) == Some(next)) {
            let (first, last) = (run[0], run[run.len() - 1]);
            ensure!(last < available, Index, "there is no row {last} among {available} rows");
            let run = &elements[first * row_bytes..(last + 1) * row_bytes];
            into[filled..filled + run.len()].copy_from_slice(run);
            filled += run.len();
        }
        if self.dtype == DType::Bool {
            // NumPy takes any byte but zero for true. Kernels know only one.
            into.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(())
    }

    /// Copies the whole column into memory.
    pub fn read_all(&self) -> Result<Array> {
        let (elements, mut copy) = (self.elements(), Vec::new());
        copy.try_reserve_exact(elements.len()).map_err(|_| {
            let bytes = elements.len();
            error!(Limit, "its {bytes} bytes do not fit in memory; make it a dataset's column")
        })?;
        copy.extend_from_slice(elements);
        Array::from_bytes(self.dtype, self.shape.clone(), copy.into())
    }

    /// Fails if the file no longer has its stamp. Costs one `stat`, unless the file was touched.
    pub fn check_unchanged(&self) -> Result<()> {
        match &self.storage {
            Storage::Inline(_) => Ok(()),
            Storage::Mapped { watched, .. } => {
                watched.check().map_err(|cause| cause.within(watched.path.display()))
            }
        }
    }

    fn elements(&self) -> &[u8] {
        match &self.storage {
            Storage::Inline(array) => array.bytes(),
            Storage::Mapped { map, offset, .. } => &map[*offset..],
        }
    }
}

fn open_file(
    column: &Column,
    path: &Path,
    stamp: &Stamp,
    cache: impl FnOnce() -> Result<Cache>,
) -> Result<Storage> {
    let watched = Watched { path: path.into(), stamp: stamp.clone(), trusted: Mutex::new(None) };
    let source = watched.open()?;
    let layout = source.layout()?;
    check_type(column, &layout.ty())?;
    let (file, offset) = if source.is_gzipped || layout.is_big_endian || layout.is_column_major {
        let cache = cache()?;
        let entry = cache.entry(source.status.cache_key(stamp), layout.bytes(), |out| {
            decode(&source, &layout, &cache, out)?;
            // Or a file that changed meanwhile would be kept under the name of its old contents.
            watched.check()
        })?;
        (entry, 0)
    } else {
        (source.file, layout.offset)
    };
    let map = map(&file)?;
    layout.check_bytes((map.len() as u64).saturating_sub(offset))?;
    ensure!(map.len() as u64 >= offset, Data, "{CHANGED}");
    Ok(Storage::Mapped { map, offset: offset as usize, watched, _file: file })
}

fn check_type(column: &Column, found: &TensorType) -> Result<()> {
    let expected = TensorType::fixed(column.dtype, &column.shape);
    ensure!(*found == expected, Data, "the job expects {expected}, but the data is {found}");
    Ok(())
}

const CHANGED: &str = "the file has changed since the job started; put it back as it was, or run \
                       the job again to start over on the new data";

/// A path that must keep its stamp.
#[derive(Debug)]
struct Watched {
    path: PathBuf,
    stamp: Stamp,
    /// A status under which the file is known to have the stamp.
    trusted: Mutex<Option<Status>>,
}

impl Watched {
    fn open(&self) -> Result<Source> {
        let source = Source::open(&self.path)?;
        let trusted = source.status.is_settled().then_some(source.status);
        ensure!(source.stamp()? == self.stamp, Data, "{CHANGED}");
        *self.trusted.lock().unwrap_or_else(PoisonError::into_inner) = trusted;
        Ok(source)
    }

    fn check(&self) -> Result<()> {
        let trusted = *self.trusted.lock().unwrap_or_else(PoisonError::into_inner);
        match fs::metadata(&self.path) {
            Ok(metadata) if Some(Status::of(&metadata)) == trusted => Ok(()),
            _ => self.open().map(drop),
        }
    }
}
