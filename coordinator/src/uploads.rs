//! Files that clients have sent, each kept once, under the hash of its content.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use croton_data::{Files, Roots};
use croton_graph::{Error, Result, ensure, error, job::Job};
use tempfile::{NamedTempFile, TempDir};

/// In which nothing outlasts the coordinator that made it.
const SCRATCH: &str = "scratch";

#[derive(Clone, Debug)]
pub struct Uploads(PathBuf);

/// A file that is arriving. It is deleted if it is dropped.
pub struct Arriving {
    file: NamedTempFile,
    hasher: blake3::Hasher,
    uploads: Uploads,
}

impl Uploads {
    /// For the coordinator that holds the state folder. The folder is made at its first use.
    pub fn open(state: &Path) -> Result<Self> {
        let uploads = Self(std::path::absolute(state).map_err(unusable)?.join("uploads"));
        match fs::remove_dir_all(uploads.0.join(SCRATCH)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(unusable(cause)),
            _ => Ok(uploads),
        }
    }

    pub fn folder(&self) -> Result<&Path> {
        fs::create_dir_all(self.0.join(SCRATCH)).map(|()| &*self.0).map_err(unusable)
    }

    /// An empty folder on the same disk.
    pub fn scratch(&self) -> Result<TempDir> {
        TempDir::new_in(self.folder()?.join(SCRATCH)).map_err(unusable)
    }

    pub fn begin(&self) -> Result<Arriving> {
        let file = NamedTempFile::new_in(self.folder()?.join(SCRATCH)).map_err(unusable)?;
        Ok(Arriving { file, hasher: blake3::Hasher::new(), uploads: self.clone() })
    }

    pub fn find(&self, id: &str) -> Result<PathBuf> {
        let path = blake3::Hash::from_hex(id).map(|hash| self.0.join(hash.to_hex().as_str()));
        let path = path.ok().filter(|path| path.is_file());
        path.ok_or_else(|| error!(NotFound, "there is no upload `{id}`; upload the file first"))
    }

    /// Points a job at the uploads that stand for its files. Gives those of its files that are neither
    /// uploaded, nor under a root as the job knows them.
    pub fn settle(
        &self,
        job: &mut Job,
        uploads: &BTreeMap<PathBuf, String>,
        roots: &Roots,
    ) -> Result<Vec<PathBuf>> {
        let mut found = BTreeMap::new();
        for (path, stamp) in job.files_mut() {
            let look = || match uploads.get(path) {
                Some(id) => self.find(id).and_then(|upload| Ok((Files::stamp(&upload)?, upload))),
                None => {
                    roots.check(path)?;
                    ensure!(Files::stamp(path)? == *stamp, Data, "it is another file");
                    Ok((stamp.clone(), path.clone()))
                }
            };
            if let Some(here) = found.entry(path.clone()).or_insert_with(|| look().ok()) {
                (*stamp, *path) = here.clone();
            }
        }
        Ok(found.into_iter().filter(|(_, here)| here.is_none()).map(|(path, _)| path).collect())
    }
}

fn unusable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            error!(Limit, "the coordinator's disk is full; make room on it")
        }
        _ => error!(Data, "the coordinator cannot use its folder for uploads: {cause}"),
    }
}

impl Arriving {
    pub fn add(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(unusable)
    }

    /// Makes it durable, and gives its id.
    pub fn finish(self) -> Result<String> {
        let (id, folder) = (self.hasher.finalize().to_string(), &self.uploads.0);
        self.file.as_file().sync_all().map_err(unusable)?;
        // Jobs know an earlier copy by its modification time, so that one stays.
        match self.file.persist_noclobber(folder.join(&id)) {
            Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(unusable(failure.error));
            }
            _ => {}
        }
        let synced =
            folder.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all());
        synced.map(|()| id).map_err(unusable)
    }
}
