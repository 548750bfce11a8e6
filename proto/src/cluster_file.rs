//! `cluster.json`: where a coordinator listens, and the secret that it demands.

use std::{fmt, fs, io::Write, path::Path};

use croton_graph::{Result, error};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Token(String);

impl Token {
    pub fn generate() -> Result<Self> {
        let mut secret = [0; 32];
        getrandom::fill(&mut secret)
            .map_err(|cause| error!(Unsupported, "no token can be made: {cause}"))?;
        Ok(Self(blake3::Hash::from_bytes(secret).to_string()))
    }

    /// A name that no other process will choose. It is no secret.
    pub fn unique_name() -> Result<String> {
        Ok(Self::generate()?.0[..24].into())
    }

    /// The value of the `authorization` header.
    pub(crate) fn bearer(&self) -> String {
        format!("Bearer {}", self.0)
    }

    pub(crate) fn admits(&self, authorization: &[u8]) -> bool {
        // Hashes compare in constant time.
        blake3::hash(authorization) == blake3::hash(self.bearer().as_bytes())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterFile {
    /// As `host:port`.
    pub address: String,
    pub token: Token,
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

    /// Replaces the file in one step. Only its owner can read it.
    pub fn write(&self, path: &Path) -> Result<()> {
        let replace = || -> std::io::Result<()> {
            let mut file =
                tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.persist(path)?;
            Ok(())
        };
        replace().map_err(|cause| error!(Data, "cannot write {}: {cause}", path.display()))
    }
}
