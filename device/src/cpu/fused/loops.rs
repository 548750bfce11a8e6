//! One loop for each elementwise op and dtype, over the same [`Element`] functions as the reference.
//!
//! To keep them few, signed integers borrow the unsigned loops where the bits are the same, and
//! 16-bit floats go through float32.

use std::marker::PhantomData;

use croton_graph::{
    Bool, DType, Element, bf16, f16,
    math::{self, Real},
    ops::{BinaryOp, CompareOp, Elementwise, PerOp, Precision, UnaryOp},
};
use half::slice::HalfFloatSliceExt;

use crate::cpu::{
    dtypes::{for_dtypes, unsigned, widest_for},
    memory::Ptr,
    simd::{Loop, LoopFn, Simd},
};

/// `len` elements at each pointer that the op uses. The result overlaps no operand.
pub struct Tiles {
    pub result: Ptr,
    pub operands: [Ptr; 3],
    pub len: usize,
}

/// What a loop does to one element.
pub trait PerElement {
    /// The operands' types; `()` for those that it lacks.
    type A: Copy;
    type B: Copy;
    type C: Copy;
    type Result;
    const WIDEST: Simd;

    fn apply(a: Self::A, b: Self::B, c: Self::C) -> Self::Result;
}

pub struct Each<F>(PhantomData<F>);

impl<F: PerElement> Loop for Each<F> {
    type Args = Tiles;
    const WIDEST: Simd = F::WIDEST;

    #[inline(always)]
    unsafe fn run(
        &Tiles {
            result,
            operands: [a, b, c],
            len,
        }: &Tiles,
    ) {
        // As parameters, the slices are known not to overlap.
        #[inline(always)]
        fn each<F: PerElement>(result: &mut [F::Result], a: &[F::A], b: &[F::B], c: &[F::C]) {
            for i in 0..result.len() {
                result[i] = F::apply(a[i], b[i], c[i]);
            }
        }
        // SAFETY: `Code` gives each pointer `len` elements, and the result no overlap. An unused
        // operand is an empty type, at a valid address.
        unsafe {
            each::<F>(
                result.slice_mut(len),
                a.slice(len),
                b.slice(len),
                c.slice(len),
            )
        }
    }
}

/// Keeps one operand of a binary op, which is the same throughout, in a register.
struct WithUniform<F, const FIRST: bool>(PhantomData<F>);

impl<T: Copy, F: PerElement<A = T, B = T, C = ()>, const FIRST: bool> Loop
    for WithUniform<F, FIRST>
{
    type Args = Tiles;
    const WIDEST: Simd = F::WIDEST;

    #[inline(always)]
    unsafe fn run(
        &Tiles {
            result,
            operands: [a, b, _],
            len,
        }: &Tiles,
    ) {
        #[inline(always)]
        fn each<T: Copy, R>(results: &mut [R], operands: &[T], apply: impl Fn(T) -> R) {
            for i in 0..results.len() {
                results[i] = apply(operands[i]);
            }
        }
        let (uniform, varying) = if FIRST { (a, b) } else { (b, a) };
        // SAFETY: `Code` gives each pointer `len` > 0 elements, and the result no overlap.
        unsafe {
            let uniform = uniform.cast::<T>().read();
            each(result.slice_mut(len), varying.slice(len), |x| {
                if FIRST {
                    F::apply(uniform, x, ())
                } else {
                    F::apply(x, uniform, ())
                }
            });
        }
    }
}

struct Unary<T, const OP: usize>(PhantomData<T>);

impl<T: Element, const OP: usize> PerElement for Unary<T, OP> {
    type A = T;
    type B = ();
    type C = ();
    type Result = T;
    const WIDEST: Simd = widest_for(T::DTYPE);

    #[inline(always)]
    fn apply(a: T, (): (), (): ()) -> T {
        a.unary(const { UnaryOp::ALL[OP] })
    }
}

/// The sine or the cosine. Vector code takes both sides of a branch, so a tile with no huge argument
/// has a loop without the long reduction.
struct Periodic<T, const IS_SINE: bool>(PhantomData<T>);

impl<T: Element + Real<Mask = bool>, const IS_SINE: bool> Loop for Periodic<T, IS_SINE> {
    type Args = Tiles;
    const WIDEST: Simd = widest_for(T::DTYPE);

    #[inline(always)]
    unsafe fn run(
        &Tiles {
            result,
            operands: [a, ..],
            len,
        }: &Tiles,
    ) {
        // SAFETY: `Code` gives both pointers `len` elements, apart from each other.
        let (results, angles) = unsafe { (result.slice_mut::<T>(len), a.slice::<T>(len)) };
        if angles.iter().fold(false, |any, &x| any | math::is_huge(x)) {
            for (result, &x) in results.iter_mut().zip(angles) {
                *result = if IS_SINE { math::sin(x) } else { math::cos(x) };
            }
        } else {
            for (result, &x) in results.iter_mut().zip(angles) {
                *result = if IS_SINE {
                    math::moderate_sin(x)
                } else {
                    math::moderate_cos(x)
                };
            }
        }
    }
}

struct Binary<T, const OP: usize>(PhantomData<T>);

impl<T: Element, const OP: usize> PerElement for Binary<T, OP> {
    type A = T;
    type B = T;
    type C = ();
    type Result = T;
    const WIDEST: Simd = match BinaryOp::ALL[OP] {
        BinaryOp::FloorDiv | BinaryOp::Mod => Simd::Scalar,
        BinaryOp::Pow if !T::DTYPE.is_float() => Simd::Scalar,
        _ => widest_for(T::DTYPE),
    };

    #[inline(always)]
    fn apply(a: T, b: T, (): ()) -> T {
        a.binary(const { BinaryOp::ALL[OP] }, b)
    }
}

struct Compare<T, const OP: usize>(PhantomData<T>);

impl<T: Element, const OP: usize> PerElement for Compare<T, OP> {
    type A = T;
    type B = T;
    type C = ();
    type Result = Bool;
    const WIDEST: Simd = widest_for(T::DTYPE);

    #[inline(always)]
    fn apply(a: T, b: T, (): ()) -> Bool {
        a.compare(const { CompareOp::ALL[OP] }, b).into()
    }
}

struct Select<T>(PhantomData<T>);

impl<T: Copy> PerElement for Select<T> {
    type A = Bool;
    type B = T;
    type C = T;
    type Result = T;
    const WIDEST: Simd = Simd::Avx512;

    #[inline(always)]
    fn apply(condition: Bool, then: T, otherwise: T) -> T {
        std::hint::select_unpredictable(condition.0 != 0, then, otherwise)
    }
}

struct Cast<From, To>(PhantomData<(From, To)>);

impl<From: Element, To: Element> PerElement for Cast<From, To> {
    type A = From;
    type B = ();
    type C = ();
    type Result = To;
    const WIDEST: Simd = widest_for(To::DTYPE);

    #[inline(always)]
    fn apply(a: From, (): (), (): ()) -> To {
        a.cast()
    }
}

/// To TF32, or else to bfloat16.
struct Round<const TF32: bool>;

impl<const TF32: bool> PerElement for Round<TF32> {
    type A = f32;
    type B = ();
    type C = ();
    type Result = f32;
    const WIDEST: Simd = Simd::Avx512;

    #[inline(always)]
    fn apply(a: f32, (): (), (): ()) -> f32 {
        if TF32 {
            Precision::Tf32
        } else {
            Precision::BFloat16
        }
        .round(a)
    }
}

/// Converts between float32 and a 16-bit float, with the processor's instructions for that.
struct Half<T, const WIDEN: bool>(PhantomData<T>);

impl<T, const WIDEN: bool> Loop for Half<T, WIDEN>
where
    [T]: HalfFloatSliceExt,
{
    type Args = Tiles;

    #[inline(always)]
    unsafe fn run(
        &Tiles {
            result,
            operands: [a, ..],
            len,
        }: &Tiles,
    ) {
        // SAFETY: `Code` gives both pointers `len` elements, apart from each other.
        unsafe {
            if WIDEN {
                a.slice::<T>(len)
                    .convert_to_f32_slice(result.slice_mut(len));
            } else {
                result
                    .slice_mut::<T>(len)
                    .convert_from_f32_slice(a.slice(len));
            }
        }
    }
}

/// The dtype whose loop an op uses.
const fn loop_dtype(op: Elementwise, dtype: DType) -> DType {
    use {BinaryOp::*, CompareOp::*, Elementwise::*, UnaryOp::*};
    match op {
        Unary(Neg | Not) | Binary(Add | Sub | Mul | And | Or | Xor) => unsigned(dtype),
        Compare(Eq | Ne) => unsigned(numeric(dtype)),
        Compare(_) => numeric(dtype),
        _ => dtype,
    }
}

const fn is_periodic(op: Elementwise) -> bool {
    matches!(op, Elementwise::Unary(UnaryOp::Sin | UnaryOp::Cos))
}

/// The loop of any op in a family, so that a new op needs no code here.
macro_rules! family_loop {
    ($Family:ident, $Op:ident, $op:expr, $dtype:expr, $simd:expr) => {{
        struct Find(DType, Simd);

        impl PerOp for Find {
            type Output = Option<LoopFn<Tiles>>;

            fn of<const OP: usize>(self) -> Self::Output {
                let dtype = loop_dtype(Elementwise::$Family($Op::ALL[OP]), self.0);
                for_dtypes!(dtype, [Bool, u8, u16, u32, u64, i8, i16, i32, i64, f32, f64], T => {
                    // The constant condition keeps unwanted loops from being compiled at all.
                    if const {
                        let own = loop_dtype(Elementwise::$Family($Op::ALL[OP]), T::DTYPE);
                        $Op::ALL[OP].accepts(own)
                            && own as u8 == T::DTYPE as u8
                            && !is_periodic(Elementwise::$Family($Op::ALL[OP]))
                    } {
                        Some(self.1.compile::<Each<$Family<T, OP>>>())
                    } else {
                        None
                    }
                })
            }
        }
        $op.specialize(Find($dtype, $simd))
    }};
}

/// The loop for `op`, whose last operand has `dtype`. A 16-bit float has only selects and casts.
pub fn find(op: Elementwise, dtype: DType, simd: Simd) -> Option<LoopFn<Tiles>> {
    match op {
        Elementwise::Unary(unary) if is_periodic(op) => for_dtypes!(dtype, [f32, f64], T => {
            Some(match unary {
                UnaryOp::Sin => simd.compile::<Periodic<T, true>>(),
                _ => simd.compile::<Periodic<T, false>>(),
            })
        }),
        Elementwise::Unary(op) => family_loop!(Unary, UnaryOp, op, dtype, simd),
        Elementwise::Binary(op) => family_loop!(Binary, BinaryOp, op, dtype, simd),
        Elementwise::Compare(op) => family_loop!(Compare, CompareOp, op, dtype, simd),
        Elementwise::Cast(to) => cast(dtype, to, simd),
        Elementwise::StopGradient => None,
        Elementwise::Select => Some(match dtype.size() {
            1 => simd.compile::<Each<Select<u8>>>(),
            2 => simd.compile::<Each<Select<u16>>>(),
            4 => simd.compile::<Each<Select<u32>>>(),
            8 => simd.compile::<Each<Select<u64>>>(),
            _ => simd.compile::<Each<Select<[u64; 2]>>>(),
        }),
    }
}

/// A faster loop for the commonest ops, where the `first` operand, or else the second, is uniform.
pub fn find_with_uniform(
    op: Elementwise,
    dtype: DType,
    first: bool,
    simd: Simd,
) -> Option<LoopFn<Tiles>> {
    macro_rules! loops {
        ($($variant:ident),+) => {
            match op {
                $(Elementwise::Binary(BinaryOp::$variant) => for_dtypes!(dtype, [f32, f64], T => {
                    type Op = Binary<T, { BinaryOp::$variant as usize }>;
                    Some(match first {
                        true => simd.compile::<WithUniform<Op, true>>(),
                        false => simd.compile::<WithUniform<Op, false>>(),
                    })
                }),)+
                _ => None,
            }
        };
    }
    loops!(Add, Sub, Mul, Div)
}

pub fn round(precision: Precision, simd: Simd) -> LoopFn<Tiles> {
    match precision {
        Precision::Tf32 => simd.compile::<Each<Round<true>>>(),
        _ => simd.compile::<Each<Round<false>>>(),
    }
}

/// A bool compares and converts as the byte that holds it.
const fn numeric(dtype: DType) -> DType {
    if matches!(dtype, DType::Bool) {
        DType::UInt8
    } else {
        dtype
    }
}

fn cast(from: DType, to: DType, simd: Simd) -> Option<LoopFn<Tiles>> {
    macro_rules! casts {
        ($from:expr, $sources:tt, $to:expr, $targets:tt) => {
            for_dtypes!($from, $sources, From => {
                for_dtypes!($to, $targets, To => Some(simd.compile::<Each<Cast<From, To>>>()))
            })
        };
    }
    match (numeric(from), to) {
        (DType::Float16, DType::Float32) => Some(simd.compile::<Half<f16, true>>()),
        (DType::Float32, DType::Float16) => Some(simd.compile::<Half<f16, false>>()),
        (DType::BFloat16, DType::Float32) => Some(simd.compile::<Half<bf16, true>>()),
        (DType::Float32, DType::BFloat16) => Some(simd.compile::<Half<bf16, false>>()),
        (DType::Float64, DType::Float16 | DType::BFloat16) => casts!(from, [f64], to, [f16, bf16]),
        (DType::Float32 | DType::Float64, _) => {
            casts!(
                from,
                [f32, f64],
                to,
                [Bool, u8, u16, u32, u64, i8, i16, i32, i64, f32, f64]
            )
        }
        // Only an integer that grows, or becomes a float, depends on its sign.
        (from, _) if from.is_integer() && !to.is_float() && to.size() <= from.size() => {
            casts!(
                unsigned(from),
                [u8, u16, u32, u64],
                unsigned(to),
                [Bool, u8, u16, u32, u64]
            )
        }
        (from, _) => casts!(
            from,
            [u8, u16, u32, i8, i16, i32],
            unsigned(to),
            [u16, u32, u64]
        )
        .or(casts!(
            from,
            [u8, u16, u32, u64, i8, i16, i32, i64],
            to,
            [f32, f64]
        )),
    }
}
