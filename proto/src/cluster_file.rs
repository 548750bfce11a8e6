//! `cluster.json`: where a coordinator listens, and the secrets of its cluster.

use std::{fmt, fs, io::Write, path::Path};

use croton_graph::{Result, error};
use serde::{Deserialize, Serialize};

use crate::Credentials;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterFile {
    /// As `host:port`.
    pub address: String,
    #[serde(flatten)]
    pub credentials: Credentials,
}

impl ClusterFile {
    /// Its name in a state folder.
    pub const NAME: &str = "cluster.json";

    pub fn read(path: &Path) -> Result<Self> {
        let unusable = |cause: &dyn fmt::Display| {
            let path = path.display();
            error!(
                Data,
                "cannot read the cluster file {path}: {cause}. A coordinator writes one in its state folder"
            )
        };
        let text = fs::read(path).map_err(|cause| unusable(&cause))?;
        serde_json::from_slice(&text).map_err(|cause| unusable(&cause))
    }

    /// The dashboard's address, which is no secret.
    pub fn dashboard_address(&self) -> String {
        format!("{}://{}/", self.credentials.scheme(), self.address)
    }

    /// The same with a read-only token: a URL to open.
    pub fn dashboard(&self) -> String {
        self.dashboard_address() + &self.credentials.token.read_only().fragment()
    }

    /// Replaces the file in one step. Only its owner can read it.
    pub fn write(&self, path: &Path) -> Result<()> {
        let replace = || -> std::io::Result<()> {
            let mut file =
                tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
            let mut fields = serde_json::to_value(self)?;
            fields["dashboard"] = self.dashboard().into();
            file.write_all(&serde_json::to_vec_pretty(&fields)?)?;
            file.persist(path)?;
            Ok(())
        };
        replace().map_err(|cause| error!(Data, "cannot write {}: {cause}", path.display()))
    }
}
