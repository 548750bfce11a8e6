//! The folder that a run keeps its state and its results in.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Path, PathBuf},
};

use croton_graph::{Result, ensure, error};

use crate::results::RESULT_FILES;

const STATE: &str = ".state";
const LOCK: &str = "run.lock";
const JOB_ID: &str = "job";

/// Held by one run at a time, for one job.
pub struct OutFolder {
    path: PathBuf,
    _lock: File,
}

impl OutFolder {
    /// Waits until no other run uses the folder. With `fresh`, discards what an earlier one left.
    pub fn claim(path: &Path, job_id: &str, fresh: bool) -> Result<Self> {
        let shown = path.display();
        let unusable = |cause: io::Error| {
            error!(Data, "cannot use {shown} for results: {cause}; choose another with --out")
        };
        let folder = Self { _lock: lock(path).map_err(unusable)?, path: path.to_owned() };
        if fresh {
            folder.clear().map_err(unusable)?;
        }
        let id_file = folder.state().join(JOB_ID);
        match fs::read_to_string(&id_file) {
            Ok(held) => {
                ensure!(
                    held.trim() == job_id,
                    Value,
                    "{shown} holds another job, or this one over other data; choose another --out, or add \
                     --fresh to discard it"
                );
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                croton_data::publish_file(&id_file, |out| {
                    writeln!(out, "{job_id}").map_err(unusable)
                })?;
            }
            Err(cause) => return Err(unusable(cause)),
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn state(&self) -> PathBuf {
        self.path.join(STATE)
    }

    /// The results go first and the job's id last, so that an interrupted clearing is harmless.
    fn clear(&self) -> io::Result<()> {
        let state = fs::read_dir(self.state())?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()?;
        let (mut files, folders): (Vec<_>, Vec<_>) =
            state.into_iter().partition(|path| !path.is_dir());
        files.retain(|path| !path.ends_with(LOCK) && !path.ends_with(JOB_ID));
        let results = RESULT_FILES.map(|name| self.path.join(name));
        results.iter().chain(&files).try_for_each(|file| remove_if_there(file))?;
        folders.iter().try_for_each(fs::remove_dir_all)?;
        remove_if_there(&self.state().join(JOB_ID))
    }
}

fn remove_if_there(file: &Path) -> io::Result<()> {
    fs::remove_file(file)
        .or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}

fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder.join(STATE))?;
    let file = File::options().create(true).append(true).open(folder.join(STATE).join(LOCK))?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::Error(cause)) => return Err(cause),
        Err(TryLockError::WouldBlock) => {
            crate::cli::say(format_args!(
                "waiting for another run that is using {}",
                folder.display()
            ));
            file.lock()?;
        }
    }
    Ok(file)
}
