//! The inner loop of a [narrow](super::narrow) convolution, in which both factors are vectors.

// Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::marker::PhantomData;

use bytemuck::Zeroable;

use crate::cpu::{
    memory::Ptr,
    simd::Loop,
    vector::{Vector, each_register},
};

/// Enough to hide the latency of two multiply-add units, and all of a 3 by 3 filter.
pub const MAX_HEIGHT: usize = 9;
/// Planes that share each vector of the first input, as far as the registers go.
pub const MAX_PLANES: usize = 3;

/// `c[row[1]] (+)= Σ a[row[0] + step[0]] * b[step[1]]`, over three tensors of vectors. Offsets count
/// bytes, and may wrap.
pub struct LaneSweep {
    pub rows: *const [[usize; 2]],
    pub steps: *const [[usize; 2]],
    pub tensors: [Ptr; 3],
    /// Planes of the result, from 1 to [`MAX_PLANES`], and the bytes between them in `b` and in `c`.
    pub planes: usize,
    pub plane_steps: [usize; 2],
    pub resume: bool,
    /// If given, each run of this many steps is a chain from zero, and those are added in turn.
    pub chain: Option<usize>,
}

pub struct Lanewise<V>(PhantomData<V>);

impl<V: Vector> Lanewise<V> {
    /// Carries the chains on over these steps.
    #[inline(always)]
    unsafe fn chain<const HEIGHT: usize, const PLANES: usize>(
        sums: &mut [[V; PLANES]; HEIGHT],
        (starts, b, b_step): ([Ptr; HEIGHT], Ptr, usize),
        steps: &[[usize; 2]],
    ) {
        // SAFETY: the tables' maker keeps each offset within its tensor of vectors.
        unsafe {
            for &[of_a, of_b] in steps {
                let mut factors = [V::load(b + of_b); PLANES];
                for plane in 1..PLANES {
                    factors[plane] = V::load(b + plane * b_step + of_b);
                }
                for row in 0..HEIGHT {
                    let x = V::load(starts[row] + of_a);
                    for plane in 0..PLANES {
                        sums[row][plane] = x.multiply_add(factors[plane], sums[row][plane]);
                    }
                }
            }
        }
    }

    /// Gives its height.
    #[inline(always)]
    unsafe fn tile<const HEIGHT: usize, const PLANES: usize>(
        sweep: &LaneSweep,
        first: usize,
    ) -> usize {
        let ([a, b, c], [b_step, c_step]) = (sweep.tensors, sweep.plane_steps);
        // SAFETY: `run` leaves `HEIGHT` rows from `first`, and the tables' maker keeps each offset
        // within its tensor of vectors.
        unsafe {
            let rows = &(&*sweep.rows)[first..][..HEIGHT];
            let zeros = [V::splat(V::Element::zeroed()); PLANES];
            let (mut sums, mut starts) = ([zeros; HEIGHT], [a; HEIGHT]);
            for row in 0..HEIGHT {
                starts[row] = a + rows[row][0];
                for plane in 0..if sweep.resume { PLANES } else { 0 } {
                    sums[row][plane] = V::load(c + rows[row][1] + plane * c_step);
                }
            }
            let factors = (starts, b, b_step);
            match sweep.chain {
                None => Self::chain(&mut sums, factors, &*sweep.steps),
                // Depthwise. Each product is added at once, so it takes no second tile of registers.
                Some(1) => {
                    for &[of_a, of_b] in &*sweep.steps {
                        each_register!(plane < PLANES, row < HEIGHT, {
                            let factor = V::load(b + plane * b_step + of_b);
                            let term = V::load(starts[row] + of_a).multiply_add(factor, zeros[0]);
                            sums[row][plane] = sums[row][plane].add(term)
                        });
                    }
                }
                Some(len) => {
                    for steps in (&*sweep.steps).chunks(len) {
                        let mut chain = [zeros; HEIGHT];
                        Self::chain(&mut chain, factors, steps);
                        each_register!(row < HEIGHT, plane < PLANES, {
                            sums[row][plane] = sums[row][plane].add(chain[row][plane])
                        });
                    }
                }
            }
            each_register!(row < HEIGHT, plane < PLANES, {
                sums[row][plane].store(c + rows[row][1] + plane * c_step)
            });
        }
        HEIGHT
    }
}

impl<V: Vector> Loop for Lanewise<V> {
    type Args = LaneSweep;

    #[inline(always)]
    unsafe fn run(sweep: &LaneSweep) {
        let mut row = 0;
        while row < sweep.rows.len() {
            // SAFETY: no tile has more rows than are left, or more planes than the sweep.
            row += unsafe {
                match (sweep.planes, sweep.rows.len() - row) {
                    (1, 1) => Self::tile::<1, 1>(sweep, row),
                    (1, 2 | 3) => Self::tile::<2, 1>(sweep, row),
                    (1, 4 | 5) => Self::tile::<4, 1>(sweep, row),
                    (1, 6..MAX_HEIGHT) => Self::tile::<6, 1>(sweep, row),
                    (1, _) => Self::tile::<MAX_HEIGHT, 1>(sweep, row),
                    (2, 1 | 2) => Self::tile::<1, 2>(sweep, row),
                    (2, 3..6) => Self::tile::<3, 2>(sweep, row),
                    (2, _) => Self::tile::<6, 2>(sweep, row),
                    (_, 1 | 2) => Self::tile::<1, MAX_PLANES>(sweep, row),
                    (_, 3) => Self::tile::<3, MAX_PLANES>(sweep, row),
                    _ => Self::tile::<4, MAX_PLANES>(sweep, row),
                }
            };
        }
    }
}
