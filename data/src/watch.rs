//! Keeps a job from going on over a file that has changed.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use croton_graph::{Result, ensure, job::Stamp};

use crate::{source::Source, stamp::Status};

pub(crate) const CHANGED: &str = "the file has changed since the job started; put it back as it \
                                  was, or run the job again to start over on the new data";

/// A path that must keep its stamp.
#[derive(Debug)]
pub(crate) struct Watched {
    pub path: PathBuf,
    pub stamp: Stamp,
    /// A status under which the file is known to have the stamp.
    trusted: Mutex<Option<Status>>,
}

impl Watched {
    /// Opens a file, and takes its stamp as it is now.
    pub fn start(path: &Path) -> Result<(Self, Source)> {
        let source = Source::open(path)?;
        let trusted = Mutex::new(source.status.is_settled().then_some(source.status));
        Ok((Self { path: path.into(), stamp: source.stamp()?, trusted }, source))
    }

    /// Opens a file that must have this stamp.
    pub fn resume(path: &Path, stamp: &Stamp) -> Result<(Self, Source)> {
        let (watched, source) = Self::start(path)?;
        ensure!(watched.stamp == *stamp, Data, "{CHANGED}");
        Ok((watched, source))
    }

    /// Costs one `stat`, unless the file was touched.
    pub fn check(&self) -> Result<()> {
        let mut trusted = self.trusted.lock().unwrap_or_else(PoisonError::into_inner);
        if !fs::metadata(&self.path).is_ok_and(|now| Some(Status::of(&now)) == *trusted) {
            let (again, _) = Self::resume(&self.path, &self.stamp)?;
            *trusted = again.trusted.into_inner().unwrap_or_else(PoisonError::into_inner);
        }
        Ok(())
    }
}
