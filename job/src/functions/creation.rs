//! Tensors made from nothing.

use croton_graph::{DType, Expr, Len, Result, ensure, error, ops::CompareOp};

use super::shape::diagonals;
use crate::{
    Term,
    registry::{OneOrMore, define_ops},
};

/// The dtype of a new tensor that holds `value`: a plain float gives float32.
fn default_dtype(value: &Term) -> DType {
    if value.is_weak() && value.dtype().is_float() {
        DType::Float32
    } else {
        value.dtype()
    }
}

pub fn full(shape: &[Len], value: &Term, dtype: Option<DType>) -> Result<Expr> {
    value
        .expr_as(dtype.unwrap_or_else(|| default_dtype(value)))?
        .broadcast_to(shape)
}

pub fn full_like(x: &Expr, value: &Term, dtype: Option<DType>) -> Result<Expr> {
    full(x.shape(), value, dtype.or(Some(x.dtype())))
}

/// `start, start + step, …` up to but without `stop`.
pub fn arange(start: &Term, stop: &Term, step: &Term, dtype: Option<DType>) -> Result<Expr> {
    let needs_numbers = || error!(Value, "arange needs numbers or lengths, not tensors");
    ensure!(
        step.as_float().ok_or_else(needs_numbers)? != 0.0,
        Value,
        "arange cannot step by 0"
    );
    let (count, exact, default) = match (start.as_length(), stop.as_length(), step) {
        (Some(start), Some(stop), &Term::Int(step)) => {
            let span = if step > 0 {
                &stop - &start
            } else {
                &start - &stop
            };
            let size = step.saturating_abs();
            let count = (&span + &Len::new(size - 1)).floor_div(&Len::new(size));
            (count, DType::Int64, DType::Int64)
        }
        _ => {
            let [start, stop, step] = [start, stop, step].map(Term::as_float);
            let count = start
                .zip(stop)
                .zip(step)
                .map(|((a, b), step)| ((b - a) / step).ceil());
            let count = count.ok_or_else(needs_numbers)?;
            ensure!(count.is_finite(), Value, "arange needs finite bounds");
            (Len::new(count as i64), DType::Float64, DType::Float32)
        }
    };
    let mut values = Expr::iota(count.maximum(&Len::new(0)))?.cast(exact)?;
    if step.as_float() != Some(1.0) {
        values = values.mul(full_like(&values, step, None)?)?;
    }
    if start.as_float() != Some(0.0) {
        values = values.add(full_like(&values, start, None)?)?;
    }
    values.cast(dtype.unwrap_or(default))
}

pub fn eye(rows: &Len, columns: &Len, k: i64, dtype: DType) -> Result<Expr> {
    diagonals(rows, columns, CompareOp::Eq, k)?.cast(dtype)
}

define_ops! {
    with context;
    /// A tensor of zeros.
    zeros(shape: OneOrMore<Len>, dtype: Option<DType> = "float32")
        => full(&shape.0, &Term::Int(0), dtype.or(Some(DType::Float32)));
    /// A tensor of ones.
    ones(shape: OneOrMore<Len>, dtype: Option<DType> = "float32")
        => full(&shape.0, &Term::Int(1), dtype.or(Some(DType::Float32)));
    /// A tensor with one value throughout: float32 for a float, and int64 for an integer.
    full(shape: OneOrMore<Len>, fill_value: Term, dtype: Option<DType> = None)
        => full(&shape.0, &fill_value, dtype);
    /// Zeros with the shape and dtype of `x`.
    zeros_like(x: Expr, dtype: Option<DType> = None) => full_like(&x, &Term::Int(0), dtype);
    /// Ones with the shape and dtype of `x`.
    ones_like(x: Expr, dtype: Option<DType> = None) => full_like(&x, &Term::Int(1), dtype);
    /// One value throughout, with the shape and dtype of `x`.
    full_like(x: Expr, fill_value: Term, dtype: Option<DType> = None)
        => full_like(&x, &fill_value, dtype);
    /// A tensor of the numbers in a list: float32 for floats, and int64 for integers.
    array(values: Term, dtype: Option<DType> = None) => full(values.shape(), &values, dtype);
    /// `start, start + step, …` up to but without `stop`; with one argument, from 0 up to it.
    arange(start: Term, stop: Option<Term> = None, step: Term = 1, dtype: Option<DType> = None)
        => match stop {
            Some(stop) => arange(&start, &stop, &step, dtype),
            None => arange(&Term::Int(0), &start, &step, dtype),
        };
    /// An `N` by `M` matrix with ones on diagonal `k`; square by default.
    eye(N: Len, M: Option<Len> = None, k: i64 = 0, dtype: Option<DType> = "float32")
        => eye(&N, M.as_ref().unwrap_or(&N), k, dtype.unwrap_or(DType::Float32));
    /// The array in a file, as a constant. The path is relative, like those of the data.
    load(path: String) => (context.load)(&path).and_then(Expr::constant);
}
