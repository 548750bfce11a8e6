//! The row indices of a split. A long list is made once, and kept in the cache.

use std::{
    fs::File,
    io::{BufWriter, Write},
    ops::Range,
};

use croton_graph::{
    Array, Bool, Len, Result, ensure, error,
    job::{ColumnSource, Filter, Selection},
    reference::{self, Alone},
};
use memmap2::MmapMut;

use crate::{Cache, Reader, mersenne::RandomState, source::Source, stored::Mapped};

/// Up to this many indices are worked out afresh, in memory.
const FEW_ROWS: usize = 1 << 16;
/// The filter reads about this much at a time.
const BATCH_BYTES: usize = 1 << 20;
const INDEX_BYTES: usize = size_of::<i64>();

pub(crate) enum Indices {
    /// Every row, in order.
    All,
    Few(Array),
    Many(Mapped),
}

type CacheSource<'a> = &'a dyn Fn() -> Result<Cache>;

pub(crate) fn count(selection: &Selection, cache: CacheSource<'_>) -> Result<usize> {
    match selection.rows {
        ..=FEW_ROWS => Ok(in_memory(selection, cache)?.len()),
        _ => Ok(in_cache(selection, &cache()?)?.1),
    }
}

pub(crate) fn open(
    selection: &Selection,
    wanted: Range<usize>,
    cache: CacheSource<'_>,
) -> Result<Indices> {
    let too_few = |count| error!(Data, "the split has {count} rows, and needs {}", wanted.end);
    if let Selection { rows, filter: None, permute: None } = *selection {
        return if wanted.end <= rows { Ok(Indices::All) } else { Err(too_few(rows)) };
    }
    if selection.rows <= FEW_ROWS {
        let indices = in_memory(selection, cache)?;
        let part = indices.get(wanted.clone()).ok_or_else(|| too_few(indices.len()))?;
        return Ok(Indices::Few(Array::vector(part.to_vec())));
    }
    let (entry, count) = in_cache(selection, &cache()?)?;
    ensure!(wanted.end <= count, Data, "{}", too_few(count));
    Mapped::new(entry, (wanted.start * INDEX_BYTES) as u64).map(Indices::Many)
}

fn in_memory(selection: &Selection, cache: CacheSource<'_>) -> Result<Vec<i64>> {
    let mut indices = Vec::new();
    each_kept(selection, cache, &mut |row| {
        indices.push(row as i64);
        Ok(())
    })?;
    selection.permute.inspect(|&seed| RandomState::new(seed).shuffle(&mut indices));
    Ok(indices)
}

/// The entry, and how many indices it has. Their number follows them.
fn in_cache(selection: &Selection, cache: &Cache) -> Result<(File, usize)> {
    let mut versions = Vec::new();
    for leaf in selection.leaves() {
        if let ColumnSource::File { path, stamp, .. } = &leaf.source {
            let source = Source::open(path).map_err(|cause| cause.within(path.display()))?;
            versions.push(source.status.version(stamp));
        }
    }
    let failed = |cause| cache.failure(cause);
    let bytes = (selection.rows as u64).saturating_mul(INDEX_BYTES as u64);
    cache.entry_with(Cache::key(&(selection, versions)), bytes, stored_count, |entry| {
        let (mut out, mut count) = (BufWriter::new(entry), 0);
        each_kept(selection, &|| Ok(cache.clone()), &mut |row| {
            count += 1;
            out.write_all(&(row as u64).to_le_bytes()).map_err(failed)
        })?;
        out.write_all(&(count as u64).to_le_bytes()).and_then(|()| out.flush()).map_err(failed)?;
        if let Some(seed) = selection.permute {
            // SAFETY: the draft is locked, and no one else has it open until it is published.
            let mut map = unsafe { MmapMut::map_mut(entry) }.map_err(failed)?;
            RandomState::new(seed).shuffle(&mut map.as_chunks_mut::<INDEX_BYTES>().0[..count]);
            map.flush().map_err(failed)?;
        }
        Ok(())
    })
}

fn stored_count(entry: &File) -> Option<usize> {
    let map = crate::source::map(entry).ok()?;
    let (indices, count) = map.split_last_chunk::<INDEX_BYTES>()?;
    let count = u64::from_le_bytes(*count) as usize;
    (count.checked_mul(INDEX_BYTES) == Some(indices.len())).then_some(count)
}

fn each_kept(
    selection: &Selection,
    cache: CacheSource<'_>,
    keep: &mut dyn FnMut(usize) -> Result<()>,
) -> Result<()> {
    let Some(Filter { graph, inputs }) = &selection.filter else {
        return (0..selection.rows).try_for_each(keep);
    };
    let readers = inputs.iter().map(|column| Reader::open_with(column, cache));
    let readers = readers.collect::<Result<Vec<_>>>()?;
    let row_bytes: usize = readers.iter().map(Reader::row_bytes).sum();
    let batch = (BATCH_BYTES / row_bytes.max(INDEX_BYTES)).max(1);
    for start in (0..selection.rows).step_by(batch) {
        let rows = start..selection.rows.min(start + batch);
        let values = readers.iter().map(|reader| reader.read_range(rows.clone()));
        let values = values.collect::<Result<Vec<_>>>()?;
        let bound = graph.bind(&|_| Some(Len::from(rows.len())))?;
        let outputs = reference::evaluate(&bound, &values, &mut Alone)?;
        let verdicts = outputs.iter().flat_map(Array::to_vec::<Bool>);
        rows.zip(verdicts).filter(|(_, holds)| holds.0 != 0).try_for_each(|(row, _)| keep(row))?;
    }
    readers.iter().try_for_each(Reader::check_unchanged)
}
