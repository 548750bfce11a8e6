//! Parquet, a batch of rows at a time, through the `parquet` crate's column readers.

mod batch;
mod schema;

use std::{
    cell::Cell,
    fs::File,
    panic::{self, AssertUnwindSafe},
    sync::Once,
};

use batch::Batch;
use croton_graph::{Error, Result, ensure, error};
use parquet::{
    basic::Compression,
    file::reader::{FileReader, SerializedFileReader},
};
use schema::Meaning;

use super::{Field, Table, Visit, in_row};
use crate::source::{Source, read_failure};

/// Values that are decoded at a time, over all columns.
const BATCH_VALUES: usize = 1 << 16;
/// Where rows hold lists, whose lengths are not known ahead.
const LIST_BATCH_ROWS: usize = 64;

pub(crate) struct ParquetTable {
    reader: SerializedFileReader<File>,
    /// One for each leaf of the schema.
    fields: Vec<Field>,
    meanings: Vec<Meaning>,
}

impl ParquetTable {
    pub fn open(source: &Source) -> Result<Self> {
        let file = source.file.try_clone().map_err(read_failure)?;
        let reader = guarded(|| SerializedFileReader::new(file))?;
        for chunk in reader.metadata().row_groups().iter().flat_map(|group| group.columns()) {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
            let extent = u64::try_from(start).ok().zip(u64::try_from(chunk.compressed_size()).ok());
            if extent.is_none_or(|(start, bytes)| start + bytes > source.status.bytes) {
                return Err(damaged("a column lies outside the file"));
            }
        }
        let (fields, meanings) = schema::read(reader.metadata().file_metadata().schema_descr());
        Ok(Self { reader, fields, meanings })
    }

    fn batches(&self, group: usize, wanted: &[usize]) -> Result<Vec<Batch>> {
        let group = guarded(|| self.reader.get_row_group(group))?;
        let open = |&leaf: &usize| {
            let chunk = group
                .metadata()
                .columns()
                .get(leaf)
                .ok_or_else(|| damaged("a column is missing"))?;
            ensure!(
                chunk.compression() != Compression::LZO,
                Unsupported,
                "this Parquet file is compressed with LZO; save it with Snappy or Zstandard"
            );
            let reader = guarded(|| group.get_column_reader(leaf))?;
            Ok(Batch::new(reader, chunk.column_descr(), self.meanings[leaf]))
        };
        wanted.iter().map(open).collect()
    }
}

impl Table for ParquetTable {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn scan(&self, wanted: &[usize], visit: Visit<'_>) -> Result<usize> {
        let most = match wanted.iter().any(|&leaf| self.fields[leaf].is_list) {
            true => LIST_BATCH_ROWS,
            false => (BATCH_VALUES / wanted.len().max(1)).max(LIST_BATCH_ROWS),
        };
        let mut rows = 0usize;
        for (group, facts) in self.reader.metadata().row_groups().iter().enumerate() {
            let mut left = usize::try_from(facts.num_rows()).map_err(damaged)?;
            if wanted.is_empty() {
                rows = rows.saturating_add(left);
                continue;
            }
            let mut batches = self.batches(group, wanted)?;
            while left > 0 {
                let count = left.min(most);
                batches.iter_mut().try_for_each(|batch| batch.read(count))?;
                let (mut cursors, mut cells) =
                    (Vec::from_iter(batches.iter().map(Batch::rows)), Vec::new());
                for row in rows..rows + count {
                    for (index, cursor) in cursors.iter_mut().enumerate() {
                        let visited =
                            cursor.next_row(&mut cells).and_then(|()| visit(index, &cells));
                        if !visited
                            .map_err(|cause| in_row(row, &self.fields[wanted[index]], cause))?
                        {
                            return Ok(row);
                        }
                    }
                }
                (rows, left) = (rows + count, left - count);
            }
        }
        Ok(rows)
    }
}

/// The `parquet` crate meets some damage with a panic. That is told as an error alone, and all other
/// panics still reach the process's hook.
fn guarded<T>(work: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    thread_local!(static IS_GUARDED: Cell<bool> = const { Cell::new(false) });
    static QUIETEN: Once = Once::new();
    QUIETEN.call_once(|| {
        let hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_GUARDED.get() {
                hook(panic);
            }
        }));
    });
    IS_GUARDED.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_GUARDED.set(false);
    outcome.map_err(|_| damaged("it cannot be decoded"))?.map_err(damaged)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Data, "the Parquet file is truncated or damaged ({cause}); download or write it again")
}
