//! What the two inner loops of the tensor cores' sum share. Vectors run across outputs.
//!
//! A panel has a line, a row of `a` or a column of `b`, in each lane. Its record for a group of terms
//! starts with a vector of values for each term. Then, with a byte for each term, come their depths:
//! how far their exponents lie below a larger one. So the largest exponent among a group's products
//! takes a few operations on bytes. Each product is exact in float32. It is scaled to the group's unit,
//! truncated to an int32, and added.

// Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
#![allow(clippy::needless_range_loop)]

use croton_graph::{ops::Precision, tensor_core::FRACTION_BITS};

use super::lanes::Lanes;
use crate::cpu::memory::Ptr;

/// Rows that are summed side by side, to hide the latency of each.
pub const ROWS: usize = 4;

pub const BIAS: i32 = 127;
pub const MANTISSA_BITS: i32 = 23;
pub const INFINITY: i32 = 0xff << MANTISSA_BITS;
/// The depth of a zero. Two others add up to less.
pub const ZERO: i32 = 127;
/// From this exponent of a group, with its bias, its unit is a normal number.
pub const LEAST_EXPONENT: i32 = FRACTION_BITS + 1;

/// The vectors of a record for `len` terms: the values, the depths, and one more.
pub const fn record_len(len: usize) -> usize {
    len + len / 4 + 1
}

pub const fn precision_of(group_len: usize) -> Precision {
    if group_len == Precision::BFloat16.group_len() {
        Precision::BFloat16
    } else {
        Precision::Tf32
    }
}

/// A vector of unrounded float32s for each of `depth` terms, and a record for each group.
#[derive(Clone, Copy)]
pub struct Panel {
    pub values: Ptr,
    pub records: Ptr,
    pub depth: usize,
}

impl Panel {
    /// Zeros fill a last group that is short.
    ///
    /// # Safety
    /// The panel must have its values, in vectors that this processor has.
    #[inline(always)]
    pub unsafe fn group<V: Lanes, const LEN: usize>(&self, group: usize) -> [V; LEN] {
        // SAFETY: only terms below the depth are read.
        unsafe {
            let mut values = [V::splat(0); LEN];
            for term in 0..LEN {
                if group * LEN + term < self.depth {
                    values[term] = V::load(self.values + (group * LEN + term) * size_of::<V>());
                }
            }
            values
        }
    }
}

/// Carries on the chains of [`ROWS`] lines of `a`, from its lane `first`, with each line of `b`.
#[derive(Clone, Copy)]
pub struct Tile {
    pub a: Panel,
    pub first: usize,
    pub b: Panel,
    /// A vector for each row, perhaps unaligned, and the bytes from one to the next.
    pub sums: Ptr,
    pub row_bytes: usize,
}

/// Its methods need a tile with two panels of one depth, [`ROWS`] lanes from `first`, and a vector of
/// sums for each, on a processor that has those vectors.
impl Tile {
    #[inline(always)]
    pub unsafe fn load<V: Lanes>(&self) -> [V; ROWS] {
        // SAFETY: the tile's maker gives a vector for each row.
        unsafe {
            let mut sums = [V::splat(0); ROWS];
            for row in 0..ROWS {
                sums[row] = V::load(self.sums + row * self.row_bytes);
            }
            sums
        }
    }

    #[inline(always)]
    pub unsafe fn store<V: Lanes>(&self, sums: [V; ROWS]) {
        for row in 0..ROWS {
            // SAFETY: the tile's maker gives a vector for each row.
            unsafe { sums[row].store(self.sums + row * self.row_bytes) };
        }
    }

    #[inline(always)]
    pub fn records<V: Lanes, const LEN: usize>(&self, group: usize) -> Records {
        let start = group * record_len(LEN) * size_of::<V>();
        Records {
            a: self.a.records + start + self.first * size_of::<f32>(),
            b: self.b.records + start,
        }
    }
}

/// One group of a [`Tile`]. Its methods need what the tile's do, and a vector within a record.
#[derive(Clone, Copy)]
pub struct Records {
    a: Ptr,
    b: Ptr,
}

impl Records {
    /// One row's lane of a vector of `a`, in every lane.
    #[inline(always)]
    pub unsafe fn of_row<V: Lanes>(self, row: usize, vector: usize) -> V {
        // SAFETY: `a` points to `ROWS` lanes of a record.
        unsafe {
            V::splat(
                (self.a + vector * size_of::<V>())
                    .cast::<i32>()
                    .add(row)
                    .read(),
            )
        }
    }

    #[inline(always)]
    pub unsafe fn of_columns<V: Lanes>(self, vector: usize) -> V {
        // SAFETY: `b` points to a whole record.
        unsafe { V::load(self.b + vector * size_of::<V>()) }
    }

    /// The least depth among a row's products, in each lane's highest byte. The others are zero.
    #[inline(always)]
    pub unsafe fn least_depth<V: Lanes, const LEN: usize>(self, row: usize) -> V {
        // SAFETY: the depths follow the `LEN` values of a record.
        unsafe {
            let mut least = self.of_row::<V>(row, LEN).add(self.of_columns(LEN));
            for four in LEN + 1..LEN + LEN / 4 {
                least = least.min_bytes(self.of_row::<V>(row, four).add(self.of_columns(four)));
            }
            least = least.min_bytes(least.shift_left(V::splat(16)));
            least.min_bytes(least.shift_left(V::splat(8)))
        }
    }

    /// Adds each product, times its row's scale and cut toward zero.
    #[inline(always)]
    pub unsafe fn add_products<V: Lanes, const LEN: usize>(
        self,
        units: &mut [V; ROWS],
        scales: &[V; ROWS],
    ) {
        // SAFETY: a record starts with `LEN` values.
        unsafe {
            for term in 0..LEN {
                let factor = self.of_columns(term);
                for row in 0..ROWS {
                    let product = self.of_row::<V>(row, term).multiply_floats(factor);
                    units[row] = units[row].add(product.multiply_floats(scales[row]).truncated());
                }
            }
        }
    }
}

/// As [`Precision::round`], but for NaN.
///
/// # Safety
/// The processor must have these vectors.
#[inline(always)]
pub unsafe fn round<V: Lanes, const LEN: usize>(x: V) -> V {
    let dropped = match precision_of(LEN) {
        Precision::BFloat16 => 16,
        _ => 13,
    };
    // SAFETY: the caller's processor has these vectors.
    unsafe {
        let odd = x.shift_right(V::splat(dropped)).and(V::splat(1));
        let raised = x.add(V::splat((1 << (dropped - 1)) - 1)).add(odd);
        raised.and(V::splat(-1 << dropped))
    }
}

/// A group's sum, given the power of two that turned it into units.
///
/// # Safety
/// The processor must have these vectors.
#[inline(always)]
pub unsafe fn from_units<V: Lanes>(units: V, to_units: V) -> V {
    // SAFETY: the caller's processor has these vectors.
    unsafe {
        let unit = V::splat((2 * BIAS) << MANTISSA_BITS).sub(to_units);
        units.to_floats_toward_zero().multiply_floats(unit)
    }
}
