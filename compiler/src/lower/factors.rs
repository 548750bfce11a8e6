//! The factors of a grid's products in bfloat16 and TF32, as they lie in memory.

use croton_graph::{
    DType, Result, Value,
    ops::{Elementwise, Precision},
};

use super::{
    Lowering,
    layout::{padded_row, unpermuted},
};
use crate::{ir::Formula, view::View};

impl Lowering<'_> {
    /// A value rounded to `precision`, in its own shape. One that is stored so, and is dense along one
    /// of the last `choices` axes of `order`, serves as it lies. Any other is copied with its axes in
    /// that order, and the backward pass shares the forward pass's copy.
    pub(super) fn narrow_factor(
        &mut self,
        input: Value,
        precision: Precision,
        order: &[usize],
        choices: usize,
    ) -> Result<View> {
        let (formula, dtype, input) = match precision {
            Precision::BFloat16 => (
                Formula::Apply(Elementwise::Cast(DType::BFloat16)),
                DType::BFloat16,
                self.unwidened(input),
            ),
            _ => (Formula::Round(precision), DType::Float32, input),
        };
        let logical = self.graph.ty(input).fixed_shape()?;
        let is_dense = |view: &View| {
            order
                .iter()
                .rev()
                .take(choices)
                .any(|&axis| view.axes[axis].stride == 1)
        };
        if let Some(view) = self.elements(input).reshape(&logical)
            && view.dtype == DType::BFloat16
            && is_dense(&view)
        {
            return Ok(view);
        }
        let source = match order.is_sorted() {
            true => self.elements(input),
            false => self.strided(input)?.permute(order),
        };
        let mut shape = Vec::from_iter(order.iter().map(|&axis| logical[axis]));
        let (last, row) = (shape.len() - 1, shape[shape.len() - 1]);
        shape[last] = padded_row(row);
        let laid_out = |buffer| View::dense(buffer, dtype, &shape).slice(last, 0, 1, row);
        let key = (
            source.coalesced(),
            precision,
            (shape[last] != row).then_some(row),
        );
        let buffer = self.made.factors.get(&key).copied().unwrap_or_else(|| {
            let buffer = self.temporary(dtype, &shape).buffer;
            self.apply_into(formula, &[source], &laid_out(buffer));
            self.made.factors.insert(key, buffer);
            buffer
        });
        Ok(unpermuted(&laid_out(buffer), order))
    }
}
