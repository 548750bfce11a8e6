//! Tensors that have no memory yet.
//!
//! Each gets its value once, so to put one inside another, as a part of a concatenation, is always
//! safe. Only a tensor that is put inside an input, or a loop's carry, needs a check.

use croton_graph::Array;

use crate::view::View;

pub enum Storage {
    /// The buffer of the graph's input with this index.
    Input(usize),
    Constant(Array),
    Scratch,
    /// At a byte offset in another tensor, which is mostly an input or a later one.
    Within(usize, usize),
}

pub struct Tensor {
    pub bytes: usize,
    pub storage: Storage,
}

impl Tensor {
    /// Whether a view of it shows all its elements, in order.
    pub fn is_covered_by(&self, view: &View) -> bool {
        view.is_dense() && view.span() == (0..self.bytes)
    }

    pub fn is_scratch(&self) -> bool {
        matches!(self.storage, Storage::Scratch)
    }
}

/// For each tensor, the outermost one that holds it, and its offset there.
pub fn outermost(tensors: &[Tensor]) -> Vec<(usize, usize)> {
    let mut places: Vec<_> = (0..tensors.len()).map(|tensor| (tensor, 0)).collect();
    for index in (0..tensors.len()).rev() {
        while let Storage::Within(outer, offset) = tensors[places[index].0].storage {
            places[index] = (places[outer].0, places[index].1 + offset + places[outer].1);
        }
    }
    places
}
