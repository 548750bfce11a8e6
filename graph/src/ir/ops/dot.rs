//! The sum of a product's terms.

use std::convert::Infallible;

use super::{BinaryOp, Precision, tensor_core};
use crate::{Element, tree::combine_leaves};

impl Precision {
    /// One element of a product, from rounded factors: a chain from zero in each block, and the
    /// fixed tree over the blocks.
    pub(super) fn dot<T: Element>(self, a: &[T], b: &[T]) -> T {
        let precision = self.of(T::DTYPE);
        let chain = |(a, b): (&[T], &[T])| {
            if precision.is_full() {
                let terms = a.iter().zip(b);
                return terms.fold(T::zeroed(), |sum, (&x, &y)| x.multiply_add(y, sum));
            }
            let [a, b] = [a, b].map(bytemuck::cast_slice);
            bytemuck::cast(tensor_core::accumulate(precision, 0.0, a, b))
        };
        let len = precision.block_len();
        if a.len() <= len {
            return chain((a, b));
        }
        let blocks = a.chunks(len).zip(b.chunks(len)).map(chain);
        let add = |x: T, y| Ok::<_, Infallible>(x.binary(BinaryOp::Add, y));
        let Ok(sum) = combine_leaves(blocks, add);
        sum.unwrap_or(T::zeroed())
    }
}
