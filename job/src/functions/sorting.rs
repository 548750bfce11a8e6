//! Sorting, and the largest elements.

use croton_graph::{Expr, Len, Result, ops::Indexing};

use super::{axes::move_axes, resolve_axis};
use crate::registry::{Argument, define_ops};

/// The elements of each row of `x`, which is its last axis, at that row's `order`.
pub(super) fn reordered(x: &Expr, order: &Expr) -> Result<Expr> {
    let (batch_axes, wraps) = (order.rank() - 1, false);
    x.gather(order, Indexing { batch_axes, wraps })
}

/// The first `count` sorted elements, or all, and where each was.
pub fn sorted(x: &Expr, axis: i64, descending: bool, count: Option<Len>) -> Result<[Expr; 2]> {
    let (axis, last) = (resolve_axis(axis, x.rank())?, x.rank() - 1);
    let rows = move_axes(x, &[axis], &[last])?;
    let order = rows.sorted_order(descending, count.unwrap_or_else(|| x.shape()[axis].clone()))?;
    let restored = |y: &Expr| move_axes(y, &[last], &[axis]);
    Ok([restored(&reordered(&rows, &order)?)?, restored(&order)?])
}

define_ops! {
    /// The elements in order along an axis. Equal ones keep their order, whatever `stable` says, and NaN
    /// is the largest.
    sort(x: Expr, axis: i64 = -1, descending: bool = False, stable: bool = True)
        => sorted(&x, axis, descending, None).map(|[values, _]| values);
    /// The indices that `sort` takes the elements from.
    argsort(x: Expr, axis: i64 = -1, descending: bool = False, stable: bool = True)
        => sorted(&x, axis, descending, None).map(|[_, indices]| indices);
    /// Two results: the `k` largest elements along an axis, in order, and their indices. Of equal
    /// ones, the earliest come first.
    topk(x: Expr, k: Len, axis: i64 = -1, largest: bool = True)
        => sorted(&x, axis, largest, Some(k)).and_then(Argument::tuple);
}
