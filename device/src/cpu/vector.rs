//! The vector registers that a product is computed in.

use croton_graph::{Element, ops::BinaryOp};

use super::memory::Ptr;

/// Runs a statement for each register of a tile, in indexed loops that the compiler reliably unrolls.
macro_rules! each_register {
    ($row:ident < $rows:expr, $column:ident < $columns:expr, $body:expr) => {
        for $row in 0..$rows {
            for $column in 0..$columns {
                $body;
            }
        }
    };
}
pub(super) use each_register;

/// Lets `read` and `write` take any address. Their unaligned forms check each call in debug builds.
#[repr(C, packed)]
pub struct Unaligned<V>(pub V);

/// Every method needs a processor that has these registers, and valid, perhaps unaligned, pointers.
pub trait Vector: Copy {
    type Element: Element;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Element>();
    /// The side of the square that [`Self::transpose`] works on.
    const SQUARE: usize;

    #[inline(always)]
    unsafe fn load(from: Ptr) -> Self {
        // SAFETY: the caller gives a readable vector, which `Unaligned` lets lie anywhere.
        unsafe { from.cast::<Unaligned<Self>>().read().0 }
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr) {
        // SAFETY: the caller gives room for a vector, which `Unaligned` lets lie anywhere.
        unsafe { to.cast::<Unaligned<Self>>().write(Unaligned(self)) }
    }

    unsafe fn splat(element: Self::Element) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn multiply_add(self, factor: Self, addend: Self) -> Self;
    /// Strides are in bytes.
    unsafe fn transpose(from: Ptr, from_stride: isize, to: Ptr, to_stride: usize);
}

/// Left to the compiler, which vectorises it as far as its target allows.
impl<T: Element> Vector for [T; 4] {
    type Element = T;
    const SQUARE: usize = 1;

    #[inline(always)]
    unsafe fn splat(element: T) -> Self {
        [element; 4]
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|lane| self[lane].binary(BinaryOp::Add, other[lane]))
    }

    #[inline(always)]
    unsafe fn multiply_add(self, factor: Self, addend: Self) -> Self {
        std::array::from_fn(|lane| self[lane].multiply_add(factor[lane], addend[lane]))
    }

    #[inline(always)]
    unsafe fn transpose(from: Ptr, _: isize, to: Ptr, _: usize) {
        // SAFETY: the caller gives a square of one element on each side.
        unsafe { to.cast::<T>().write(from.cast::<T>().read()) }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Ptr, Unaligned, Vector};

    macro_rules! vectors {
        ($($V:ty: $T:ty, $splat:ident, $add:ident, $multiply_add:ident, $transpose:ident;)+) => {$(
            impl Vector for $V {
                type Element = $T;
                const SQUARE: usize = 32 / size_of::<$T>();

                #[inline(always)]
                unsafe fn splat(element: $T) -> Self {
                    // SAFETY: `Simd::widest` has found these vectors on this processor.
                    unsafe { $splat(element) }
                }

                #[inline(always)]
                unsafe fn add(self, other: Self) -> Self {
                    // SAFETY: `Simd::widest` has found these vectors on this processor.
                    unsafe { $add(self, other) }
                }

                #[inline(always)]
                unsafe fn multiply_add(self, factor: Self, addend: Self) -> Self {
                    // SAFETY: `Simd::widest` has found these vectors, and FMA.
                    unsafe { $multiply_add(self, factor, addend) }
                }

                #[inline(always)]
                unsafe fn transpose(from: Ptr, from_stride: isize, to: Ptr, to_stride: usize) {
                    // SAFETY: the caller gives two whole squares, and AVX-512 includes AVX.
                    unsafe { $transpose(from, from_stride, to, to_stride) }
                }
            }
        )+};
    }

    vectors! {
        __m256: f32, _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps, transpose_8x8;
        __m256d: f64, _mm256_set1_pd, _mm256_add_pd, _mm256_fmadd_pd, transpose_4x4;
        __m512: f32, _mm512_set1_ps, _mm512_add_ps, _mm512_fmadd_ps, transpose_8x8;
        __m512d: f64, _mm512_set1_pd, _mm512_add_pd, _mm512_fmadd_pd, transpose_4x4;
    }

    #[inline(always)]
    unsafe fn halves(low: Ptr, high: Ptr) -> __m256 {
        // SAFETY: the transpositions give 16 bytes at each pointer, on a processor with AVX.
        unsafe {
            let half = |from: Ptr| from.cast::<Unaligned<__m128>>().read().0;
            _mm256_set_m128(half(high), half(low))
        }
    }

    /// Loads pair rows four apart, so that only shuffles within 128 bits remain.
    #[inline(always)]
    unsafe fn transpose_8x8(from: Ptr, from_stride: isize, to: Ptr, to_stride: usize) {
        // SAFETY: the caller gives 8 rows of 8 float32s on each side, on a processor with AVX.
        unsafe {
            for half in 0..2 {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (index, row) in rows.iter_mut().enumerate() {
                    let low = from.offset(index as isize * from_stride) + half * 16;
                    *row = halves(low, low.offset(4 * from_stride));
                }
                let (a, b) = (
                    _mm256_unpacklo_ps(rows[0], rows[1]),
                    _mm256_unpacklo_ps(rows[2], rows[3]),
                );
                let (c, d) = (
                    _mm256_unpackhi_ps(rows[0], rows[1]),
                    _mm256_unpackhi_ps(rows[2], rows[3]),
                );
                let to = to + half * 4 * to_stride;
                _mm256_shuffle_ps::<0x44>(a, b).store(to);
                _mm256_shuffle_ps::<0xee>(a, b).store(to + to_stride);
                _mm256_shuffle_ps::<0x44>(c, d).store(to + 2 * to_stride);
                _mm256_shuffle_ps::<0xee>(c, d).store(to + 3 * to_stride);
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose_4x4(from: Ptr, from_stride: isize, to: Ptr, to_stride: usize) {
        // SAFETY: the caller gives 4 rows of 4 float64s on each side, on a processor with AVX.
        unsafe {
            for half in 0..2 {
                let (even, odd) = (from + half * 16, from.offset(from_stride) + half * 16);
                let a = _mm256_castps_pd(halves(even, even.offset(2 * from_stride)));
                let b = _mm256_castps_pd(halves(odd, odd.offset(2 * from_stride)));
                let to = to + half * 2 * to_stride;
                _mm256_unpacklo_pd(a, b).store(to);
                _mm256_unpackhi_pd(a, b).store(to + to_stride);
            }
        }
    }
}
