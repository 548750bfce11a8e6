//! The inner loop of a [narrow](super::narrow) convolution, in which both factors are vectors.

use std::marker::PhantomData;

use bytemuck::Zeroable;

use crate::cpu::{matmul::Vector, memory::Ptr, simd::Loop};

/// Enough to hide the latency of two multiply-add units, and all of a 3 by 3 filter.
pub const MAX_HEIGHT: usize = 9;
/// Planes that share each vector of the first input, as far as the registers go.
pub const MAX_PLANES: usize = 3;

/// `c[row[1]] (+)= Σ a[row[0] + step[0]] * b[step[1]]`, over three tensors of vectors. Offsets count
/// bytes, and may wrap.
pub struct Pass {
    pub rows: *const [[usize; 2]],
    pub steps: *const [[usize; 2]],
    pub tensors: [Ptr; 3],
    /// Planes of the result, from 1 to [`MAX_PLANES`], and the bytes between them in `b` and in `c`.
    pub planes: usize,
    pub plane_steps: [usize; 2],
    pub resume: bool,
}

pub struct Lanewise<V>(PhantomData<V>);

impl<V: Vector> Lanewise<V> {
    /// Gives its height.
    // Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
    #[allow(clippy::needless_range_loop)]
    #[inline(always)]
    unsafe fn tile<const HEIGHT: usize, const PLANES: usize>(pass: &Pass, first: usize) -> usize {
        let ([a, b, c], [b_step, c_step]) = (pass.tensors, pass.plane_steps);
        // SAFETY: the contract of `Pass`, which has `HEIGHT` rows from `first`.
        unsafe {
            let rows = &(&*pass.rows)[first..][..HEIGHT];
            let zeros = [V::splat(V::Element::zeroed()); PLANES];
            let (mut sums, mut starts) = ([zeros; HEIGHT], [a; HEIGHT]);
            for row in 0..HEIGHT {
                starts[row] = a + rows[row][0];
                for plane in 0..if pass.resume { PLANES } else { 0 } {
                    sums[row][plane] = V::load(c + rows[row][1] + plane * c_step);
                }
            }
            for &[of_a, of_b] in &*pass.steps {
                let mut factors = zeros;
                for plane in 0..PLANES {
                    factors[plane] = V::load(b + plane * b_step + of_b);
                }
                for row in 0..HEIGHT {
                    let x = V::load(starts[row] + of_a);
                    for plane in 0..PLANES {
                        sums[row][plane] = x.multiply_add(factors[plane], sums[row][plane]);
                    }
                }
            }
            for row in 0..HEIGHT {
                for plane in 0..PLANES {
                    sums[row][plane].store(c + rows[row][1] + plane * c_step);
                }
            }
        }
        HEIGHT
    }
}

impl<V: Vector> Loop for Lanewise<V> {
    type Args = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass) {
        let mut row = 0;
        while row < pass.rows.len() {
            // SAFETY: the contract of `Pass`; no tile is higher than the rows that are left.
            row += unsafe {
                match (pass.planes, pass.rows.len() - row) {
                    (1, 1) => Self::tile::<1, 1>(pass, row),
                    (1, 2 | 3) => Self::tile::<2, 1>(pass, row),
                    (1, 4 | 5) => Self::tile::<4, 1>(pass, row),
                    (1, 6..MAX_HEIGHT) => Self::tile::<6, 1>(pass, row),
                    (1, _) => Self::tile::<MAX_HEIGHT, 1>(pass, row),
                    (2, 1 | 2) => Self::tile::<1, 2>(pass, row),
                    (2, 3..6) => Self::tile::<3, 2>(pass, row),
                    (2, _) => Self::tile::<6, 2>(pass, row),
                    (_, 1 | 2) => Self::tile::<1, MAX_PLANES>(pass, row),
                    (_, 3) => Self::tile::<3, MAX_PLANES>(pass, row),
                    _ => Self::tile::<4, MAX_PLANES>(pass, row),
                }
            };
        }
    }
}
