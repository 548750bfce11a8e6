//! The folder that a run keeps its state and its results in.

use std::{
    fs::{self, File, TryLockError},
    io,
    path::{Component, Path, PathBuf},
};

use croton_coordinator::store::DiskStore;
use croton_graph::{Result, ensure, error};
use croton_proto::Submission;

use crate::results::{RESULT, file_names};

pub const STATE: &str = ".state";
const LOCK: &str = "run.lock";
const JOB_ID: &str = "job";
/// The GPU model and library versions that the job began on.
const GPU: &str = "gpu";
/// The names of the job's result files, a line each, so that `--fresh` knows what to remove.
const OUTPUTS: &str = "outputs";

/// Held by one run at a time, for one job.
pub struct OutFolder {
    path: PathBuf,
    _lock: File,
}

impl OutFolder {
    /// Waits until no other run uses the folder. With `fresh`, discards what an earlier one left.
    pub fn claim(
        path: &Path,
        Submission { id, job, .. }: &Submission,
        fresh: bool,
    ) -> Result<Self> {
        let shown = path.display();
        let unusable = |cause: io::Error| {
            error!(Data, "cannot use {shown} for results: {cause}; choose another with --out")
        };
        let folder = Self { _lock: lock(path).map_err(unusable)?, path: path.to_owned() };
        let names: Vec<_> = file_names(job).collect();
        if fresh {
            folder.clear(&names).map_err(unusable)?;
        }
        let held = if_there(fs::read_to_string(folder.state().join(JOB_ID))).map_err(unusable)?;
        let is_ours =
            held.as_ref().map_or_else(|| !path.join(RESULT).exists(), |held| held.trim() == id);
        ensure!(
            is_ours,
            Value,
            "{shown} holds another job, or this one over other data; choose another --out, or add \
             --fresh to discard it"
        );
        if held.is_none() {
            for (file, text) in [(OUTPUTS, &names.join("\n")), (JOB_ID, id)] {
                croton_data::publish_file(&folder.state().join(file), |out| {
                    writeln!(out, "{text}").map_err(unusable)
                })?;
            }
        }
        Ok(folder)
    }

    /// Records the job's GPU. Refuses another than it began on, unless `any` will do.
    pub fn hold_to_gpu(&self, gpu: &str, any: bool) -> Result<()> {
        let (file, shown) = (self.state().join(GPU), self.path.display());
        let unusable = |cause: io::Error| error!(Data, "cannot use {}: {cause}", file.display());
        match if_there(fs::read_to_string(&file)).map_err(unusable)? {
            Some(held) if held.trim() == gpu => Ok(()),
            Some(held) if !any => Err(error!(
                Value,
                "the job in {shown} began on {}, but this is {gpu}, which may give other bits; add \
                 --any-gpu to go on, or --fresh to start over",
                held.trim()
            )),
            _ => croton_data::publish_file(&file, |out| writeln!(out, "{gpu}").map_err(unusable)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn state(&self) -> PathBuf {
        self.path.join(STATE)
    }

    /// Removes only what Croton made. The results go first and the job's id last, so that an
    /// interrupted clearing is harmless.
    fn clear(&self, names: &[&str]) -> io::Result<()> {
        let earlier = if_there(fs::read_to_string(self.state().join(OUTPUTS)))?.unwrap_or_default();
        let is_inside = |name: &&str| {
            !name.is_empty()
                && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
        };
        for name in names.iter().copied().chain(earlier.lines().filter(is_inside)) {
            if_there(fs::remove_file(self.path.join(name)))?;
        }
        DiskStore::erase(&self.state())?;
        if_there(fs::remove_file(self.state().join(GPU)))?;
        if_there(fs::remove_file(self.state().join(JOB_ID))).map(drop)
    }
}

fn if_there<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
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
