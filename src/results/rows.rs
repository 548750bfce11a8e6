//! Puts written rows into their files, in the dataset's order, without holding them in memory.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use croton_data::Order;
use croton_graph::{Array, DType, Error, Result, ensure, error, job::Job};
use croton_proto::Rows;

use super::Digest;
use crate::launch::OutFolder;

pub struct RowFiles {
    job: Arc<Job>,
    /// Where the files grow, on the results' own file system.
    workshop: PathBuf,
    files: BTreeMap<String, RowFile>,
}

struct RowFile {
    path: PathBuf,
    file: File,
    dtype: DType,
    shape: Vec<usize>,
    header_bytes: u64,
    rows_written: usize,
}

fn unwritable(name: &str) -> impl Fn(io::Error) -> Error {
    move |cause| {
        error!(
            Data,
            "cannot write {name}: {cause}. The job is committed: run it again to get its results"
        )
    }
}

impl RowFiles {
    pub fn new(job: Arc<Job>, out: &OutFolder) -> Self {
        Self { job, workshop: out.state(), files: BTreeMap::new() }
    }

    pub fn add(&mut self, Rows { phase, epoch, written }: Rows) -> Result<()> {
        let phase = self
            .job
            .phases
            .get(phase)
            .ok_or_else(|| error!(Value, "rows came for an unknown phase"))?;
        let rows = self.job.datasets[phase.dataset].rows;
        let order = Order::new(rows, phase.shuffle.then(|| self.job.shuffle_key(epoch)));
        for (target, values) in phase.writes.iter().zip(written) {
            let path = self.workshop.join(format!("rows-{}.unfinished", self.files.len()));
            let file = match self.files.entry(target.file.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let shape = [&[rows], &values.shape()[1..]].concat();
                    let header = croton_data::npy_header(values.dtype(), &shape)?;
                    let file = RowFile::create(path, &header, values.dtype(), shape);
                    entry.insert(file.map_err(unwritable(&target.file))?)
                }
            };
            ensure!(
                file.rows_written + values.shape()[0] <= rows,
                Value,
                "too many rows came for {}",
                target.file
            );
            file.append(&values, &order).map_err(unwritable(&target.file))?;
        }
        Ok(())
    }

    pub(super) fn publish(&mut self, folder: &Path, digest: &mut Digest) -> Result<()> {
        for (name, file) in &mut self.files {
            let (written, rows) = (file.rows_written, file.shape[0]);
            ensure!(written == rows, Value, "{name} got {written} of its {rows} rows");
            file.publish(&folder.join(name), digest.begin("rows", name, file.dtype, &file.shape))
                .map_err(unwritable(name))?;
        }
        Ok(())
    }
}

impl RowFile {
    fn create(path: PathBuf, header: &[u8], dtype: DType, shape: Vec<usize>) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(true).open(&path)?;
        file.write_all_at(header, 0)?;
        Ok(Self { path, file, dtype, shape, header_bytes: header.len() as u64, rows_written: 0 })
    }

    /// Takes the next rows of the pass, and undoes its shuffle.
    fn append(&mut self, values: &Array, order: &Order) -> io::Result<()> {
        let row_bytes = self.shape[1..].iter().product::<usize>() * self.dtype.size();
        let places: Vec<_> = (self.rows_written..)
            .take(values.shape()[0])
            .map(|position| order.row(position))
            .collect();
        let mut bytes = &values.bytes()[..];
        for run in places.chunk_by(|a, b| a + 1 == *b) {
            let (own, rest) = bytes.split_at(run.len() * row_bytes);
            self.file.write_all_at(own, self.header_bytes + (run[0] * row_bytes) as u64)?;
            bytes = rest;
        }
        self.rows_written += places.len();
        Ok(())
    }

    fn publish(&mut self, target: &Path, digest: &mut blake3::Hasher) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(self.header_bytes))?;
        digest.update_reader(&self.file)?;
        self.file.sync_all()?;
        let folder = target.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        match fs::rename(&self.path, target) {
            // A link in the results' folder leads to another file system.
            Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => {
                let copy = tempfile::NamedTempFile::new_in(folder)?;
                fs::copy(&self.path, &copy)?;
                copy.as_file().sync_all()?;
                copy.persist(target)?;
                fs::remove_file(&self.path)?;
            }
            moved => moved?,
        }
        File::open(folder)?.sync_all()
    }
}
