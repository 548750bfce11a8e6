//! The innermost loop of a product: a few rows by a few vectors of outputs, held in registers.

use std::{marker::PhantomData, mem::MaybeUninit};

use bytemuck::Zeroable;

use super::vector::Vector;
use crate::cpu::{memory::Ptr, simd::Loop};

/// The most indices of `k` in one call.
pub const MAX_DEPTH: usize = 512;

/// All strides are in bytes.
pub struct Tile {
    pub a: Ptr,
    pub a_row: isize,
    pub a_step: isize,
    /// For each index of `k`, the tile's vectors side by side.
    pub b: Ptr,
    pub b_step: usize,
    pub c: Ptr,
    pub c_row: usize,
    /// From 1 to [`MAX_DEPTH`].
    pub depth: usize,
    /// Each `chain` indices are summed apart, and the sums added in the fixed tree.
    pub chain: usize,
    /// Whether the one chain goes on from what `c` holds.
    pub resume: bool,
}

pub struct Multiply<V, const ROWS: usize, const VECTORS: usize>(PhantomData<V>);

impl<V: Vector, const ROWS: usize, const VECTORS: usize> Loop for Multiply<V, ROWS, VECTORS> {
    type Args = Tile;

    // Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn run(tile: &Tile) {
        let &Tile { mut a, a_row, a_step, mut b, b_step, c, c_row, depth, chain, resume } = tile;
        let output =
            |row: usize, vector: usize| (c + row * c_row + vector * size_of::<V>()).cast::<V>();
        // SAFETY: the contract of `Tile`. An entry of `subtrees` is read only below `height`, where
        // it has been written.
        unsafe {
            let zeros = [[V::splat(V::Element::zeroed()); VECTORS]; ROWS];
            let mut sums = zeros;
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    if resume {
                        sums[row][vector] = output(row, vector).read_unaligned();
                    } else {
                        (c + row * c_row + vector * size_of::<V>()).prefetch();
                    }
                }
            }

            let mut subtrees =
                [MaybeUninit::<[[V; VECTORS]; ROWS]>::uninit(); MAX_DEPTH.ilog2() as usize];
            let (mut height, mut chains, mut left) = (0, 0usize, depth);
            loop {
                let len = chain.min(left);
                for _ in 0..len {
                    let mut factors = zeros[0];
                    for vector in 0..VECTORS {
                        factors[vector] =
                            (b + vector * size_of::<V>()).cast::<V>().read_unaligned();
                    }
                    for row in 0..ROWS {
                        let x =
                            V::splat(a.offset(row as isize * a_row).cast::<V::Element>().read());
                        for vector in 0..VECTORS {
                            sums[row][vector] = x.multiply_add(factors[vector], sums[row][vector]);
                        }
                    }
                    (a, b) = (a.offset(a_step), b + b_step);
                }
                (left, chains) = (left - len, chains + 1);
                let complete = if left == 0 { height } else { chains.trailing_zeros() as usize };
                for _ in 0..complete {
                    height -= 1;
                    let earlier = subtrees[height].assume_init_ref();
                    for row in 0..ROWS {
                        for vector in 0..VECTORS {
                            sums[row][vector] = earlier[row][vector].add(sums[row][vector]);
                        }
                    }
                }
                if left == 0 {
                    break;
                }
                let waiting = subtrees[height].as_mut_ptr().cast::<V>();
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        waiting.add(row * VECTORS + vector).write(sums[row][vector]);
                    }
                }
                (height, sums) = (height + 1, zeros);
            }

            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    output(row, vector).write_unaligned(sums[row][vector]);
                }
            }
        }
    }
}
