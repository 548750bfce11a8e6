//! File formats, one to a module, told apart by their first bytes and never by their names.

mod foreign;
mod idx;
mod literal;
pub(crate) mod npy;
pub(crate) mod safetensors;

use std::io::Read;

use croton_graph::{
    DType, Result, TensorType, ensure,
    limits::{MAX_RANK, MAX_TENSOR_BYTES},
    show_shape,
};

use crate::source::read_failure;

/// Enough to recognise any format.
const HEAD_BYTES: u64 = 512;

/// Where and how a file stores its elements, after any gzip.
#[derive(Debug)]
pub(crate) struct Layout {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The size of the header.
    pub offset: u64,
    /// Like `is_column_major`, set only where it makes a difference to the bytes.
    pub is_big_endian: bool,
    pub is_column_major: bool,
}

pub(crate) fn read_layout(stream: &mut dyn Read) -> Result<Layout> {
    let mut head = Vec::new();
    stream.take(HEAD_BYTES).read_to_end(&mut head).map_err(read_failure)?;
    let mut whole = head.chain(stream);
    let mut layout = if npy::recognises(&head) {
        npy::read_header(&mut whole)?
    } else if idx::recognises(&head) {
        idx::read_header(&mut whole)?
    } else {
        return Err(foreign::refusal(&head));
    };
    layout.check_limits()?;
    layout.is_big_endian &= layout.dtype.size() > 1;
    let long_axes = layout.shape.iter().filter(|&&length| length > 1).count();
    layout.is_column_major &= long_axes > 1 && layout.bytes() > 0;
    Ok(layout)
}

impl Layout {
    pub fn ty(&self) -> TensorType {
        TensorType::fixed(self.dtype, &self.shape)
    }

    /// The size of the elements.
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.size()) as u64
    }

    /// Checks how many bytes follow the header.
    pub fn check_bytes(&self, found: u64) -> Result<()> {
        let (ty, needed) = (self.ty(), self.bytes());
        ensure!(
            found >= needed,
            Data,
            "the file is truncated: its header promises {ty} in {needed} bytes, but only {found} \
             follow; download or write it again"
        );
        // Taking the first array and no more would silently drop rows that were appended.
        ensure!(
            found == needed,
            Data,
            "more data follows the {ty} array that the header promises; save all of it as one array"
        );
        Ok(())
    }

    fn check_limits(&self) -> Result<()> {
        let rank = self.shape.len();
        ensure!(
            rank <= MAX_RANK,
            Data,
            "the header gives {rank} axes, and a tensor may have {MAX_RANK}; reshape the array"
        );
        // An empty axis must not excuse the others: a row's size multiplies them all the same.
        let lengths = self.shape.iter().map(|&length| length.max(1) as u64);
        ensure!(
            lengths.fold(self.dtype.size() as u64, u64::saturating_mul) <= MAX_TENSOR_BYTES,
            Data,
            "the header is damaged: the shape {} is over the limit of 256 TiB; download or write \
             the file again",
            show_shape(&self.shape)
        );
        Ok(())
    }
}

fn read_bytes<const COUNT: usize>(stream: &mut dyn Read) -> Result<[u8; COUNT]> {
    let mut bytes = [0; COUNT];
    stream.read_exact(&mut bytes).map_err(read_failure)?;
    Ok(bytes)
}
