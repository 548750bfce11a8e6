//! File formats, one to a module, and what a file of any of them holds.

mod content;
mod detect;
pub(crate) mod foreign;
mod idx;
pub(crate) mod manifest_file;
pub(crate) mod norb;
pub(crate) mod npy;
mod npz;
pub(crate) mod safetensors;

use std::io::Read;

pub(crate) use content::Content;
use croton_graph::{DType, Result};
pub(crate) use detect::format_of;

use crate::{array::ArrayLayout, disk::read_failure, table::TableStorage};

/// What follows a file's header.
#[derive(Clone)]
pub(crate) enum Payload {
    Array(ArrayLayout),
    /// Elements with no header, whose number only unpacking can tell.
    PackedBytes(DType),
    Table(TableStorage),
}

fn read_bytes<const COUNT: usize>(stream: &mut dyn Read) -> Result<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    stream.read_exact(&mut bytes).map_err(read_failure)?;
    Ok(bytes)
}
