//! Where a worker gets a column's rows: from the files, or else from the coordinator.

use std::{
    collections::VecDeque,
    fs::File,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
};

use croton_data::{Cache, Files, Reader};
use croton_graph::{Array, Result, ensure, error, lock};
use croton_job::{Column, ColumnSource, Stamp};
use croton_proto::{
    Link, Notice, Request,
    jobs::{AdminRequest, AdminResponse, RowsWanted},
    route::Route,
};
use tokio::runtime::Handle;

/// Fetched columns that outlast their job's turn.
const KEPT_COLUMNS: usize = 64;

pub enum Rows {
    Read(Box<Reader>),
    Fetched(Arc<Supplier>, Arc<Fetched>),
}

/// The rows of one column that have come so far, in a sparse file that has no name.
pub struct Fetched {
    /// With no rows.
    key: RowsWanted,
    /// A job that starts over on a changed large file keeps its id, and gets other pins.
    stamps: Vec<Stamp>,
    rows: usize,
    row_bytes: usize,
    file: File,
    /// A bit for each row.
    present: Mutex<Vec<u64>>,
}

/// Only the device's thread uses it.
pub struct Supplier {
    coordinator: Route,
    runtime: Handle,
    link: Mutex<Option<Link<Request, Notice>>>,
    /// The latest first.
    kept: Mutex<VecDeque<Arc<Fetched>>>,
}

impl Supplier {
    pub fn new(coordinator: Route) -> Arc<Self> {
        Arc::new(Self {
            coordinator,
            runtime: Handle::current(),
            link: Mutex::default(),
            kept: Mutex::default(),
        })
    }

    pub fn open(
        self: &Arc<Self>,
        job: &str,
        dataset: usize,
        name: &str,
        column: &Column,
    ) -> Result<Rows> {
        let failure = match Reader::open(column) {
            Ok(reader) => return Ok(Rows::Read(reader.into())),
            Err(failure) => failure,
        };
        let files = column
            .leaves()
            .into_iter()
            .filter_map(|leaf| match &leaf.source {
                ColumnSource::File { path, stamp, .. } => Some((path, stamp.clone())),
                _ => None,
            });
        let (paths, stamps): (Vec<_>, Vec<_>) = files.unzip();
        if column.source != ColumnSource::Withheld
            && paths
                .iter()
                .zip(&stamps)
                .all(|(path, stamp)| Files::check_stamp(path, stamp).is_ok())
        {
            return Err(failure);
        }
        let key = RowsWanted {
            job: job.into(),
            dataset,
            column: name.into(),
            rows: Vec::new(),
        };
        let mut kept = lock(&self.kept);
        kept.retain(|known| known.key != key || known.stamps == stamps);
        let fetched = match kept
            .iter()
            .position(|known| known.key == key)
            .and_then(|nth| kept.remove(nth))
        {
            Some(known) => known,
            None => {
                let (rows, row_bytes) = (
                    column.rows(),
                    column.row_shape().iter().product::<usize>() * column.dtype.size(),
                );
                let (file, present) = (
                    Cache::from_env()?.scratch()?,
                    vec![0; rows.div_ceil(64)].into(),
                );
                Arc::new(Fetched {
                    key,
                    stamps,
                    rows,
                    row_bytes,
                    file,
                    present,
                })
            }
        };
        kept.push_front(fetched.clone());
        kept.truncate(KEPT_COLUMNS);
        Ok(Rows::Fetched(self.clone(), fetched))
    }

    fn ask(&self, wanted: RowsWanted) -> Result<Array> {
        let mut link = lock(&self.link);
        self.runtime.block_on(async {
            let mut open = match link.take().filter(|open| !open.inbox.is_closed()) {
                Some(open) => open,
                None => self.coordinator.as_client().await?,
            };
            _ = open.outbox.post(Request::Admin(AdminRequest::Rows(wanted)));
            match open.inbox.recv().await {
                Some(Notice::Admin(Ok(AdminResponse::Value(rows)))) => {
                    Ok(rows).inspect(|_| *link = Some(open))
                }
                Some(Notice::Admin(Err(error))) => Err(error),
                _ => Err(error!(Interrupted, "the link for rows broke")),
            }
        })
    }
}

impl Fetched {
    fn read(&self, supplier: &Supplier, rows: &[usize], into: &mut [u8]) -> Result<()> {
        let Self {
            key,
            row_bytes,
            file,
            ..
        } = self;
        let fits = rows.iter().all(|&row| row < self.rows) && rows.len() * row_bytes == into.len();
        ensure!(fits, Index, "the rows do not fit their column");
        let unusable = |cause| error!(Data, "cannot keep rows in the cache folder: {cause}");
        let mut present = lock(&self.present);
        let missing: Vec<_> = rows
            .iter()
            .copied()
            .filter(|row| present[row / 64] >> (row % 64) & 1 == 0)
            .collect();
        for some in missing.chunks((RowsWanted::MOST_BYTES / row_bytes.max(&8)).max(1)) {
            let sent = supplier.ask(RowsWanted {
                rows: some.into(),
                ..key.clone()
            })?;
            ensure!(
                sent.bytes().len() == some.len() * row_bytes,
                Shape,
                "the coordinator sent other rows"
            );
            for (offset, bytes) in runs(some, *row_bytes) {
                file.write_all_at(&sent.bytes()[bytes], offset)
                    .map_err(unusable)?;
            }
            some.iter()
                .for_each(|row| present[row / 64] |= 1 << (row % 64));
        }
        runs(rows, *row_bytes).try_for_each(|(offset, bytes)| {
            file.read_exact_at(&mut into[bytes], offset)
                .map_err(unusable)
        })
    }
}

/// For each run of consecutive rows, its offset in the column and its bytes among those of `rows`.
fn runs(rows: &[usize], row_bytes: usize) -> impl Iterator<Item = (u64, std::ops::Range<usize>)> {
    rows.chunk_by(|a, b| a + 1 == *b).scan(0, move |end, run| {
        let start = std::mem::replace(end, *end + run.len() * row_bytes);
        Some(((run[0] * row_bytes) as u64, start..*end))
    })
}

impl Rows {
    pub fn rows(&self) -> usize {
        match self {
            Self::Read(reader) => reader.rows(),
            Self::Fetched(_, fetched) => fetched.rows,
        }
    }

    pub fn row_bytes(&self) -> usize {
        match self {
            Self::Read(reader) => reader.row_bytes(),
            Self::Fetched(_, fetched) => fetched.row_bytes,
        }
    }

    pub fn read_rows(&self, rows: &[usize], into: &mut [u8]) -> Result<()> {
        match self {
            Self::Read(reader) => reader.read_rows(rows, into),
            Self::Fetched(supplier, fetched) => fetched.read(supplier, rows, into),
        }
    }

    /// The coordinator checks what it sends.
    pub fn check_unchanged(&self) -> Result<()> {
        if let Self::Read(reader) = self {
            reader.check_unchanged()
        } else {
            Ok(())
        }
    }
}
