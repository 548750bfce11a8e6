//! Cutting a loop between the rows of a batch, which is possible if they never meet in its body.

use std::{ops::Range, sync::Arc};

use super::Scan;
use crate::{
    Len, Result, Symbol, TensorType,
    ops::{Cut, Op, Part, Pieces},
};

fn row_axis(ty: &TensorType) -> Option<usize> {
    ty.shape.iter().position(Len::depends_on_batch)
}

/// The cut of each value on the one axis that holds its rows, if every output has such an axis.
fn cut_by_types(inputs: &[&TensorType], outputs: &[TensorType]) -> Option<Cut> {
    let is_plain = |ty: &TensorType| {
        let mut varying = ty.shape.iter().filter(|len| len.depends_on_batch());
        varying.next().is_none_or(|len| len.per_row().is_some()) && varying.next().is_none()
    };
    let pieces = outputs.iter().map(|ty| row_axis(ty).map(Pieces::Along));
    let cut = Cut {
        inputs: inputs.iter().map(|ty| row_axis(ty)).collect(),
        outputs: pieces.collect::<Option<_>>()?,
    };
    let mut types = inputs.iter().copied().chain(outputs);
    types.all(is_plain).then_some(cut)
}

impl Scan {
    pub(super) fn cut(&self, inputs: &[&TensorType], outputs: &[TensorType]) -> Option<Cut> {
        let keeps_rows_apart = self.body.nodes().iter().all(|node| {
            let inputs = self.body.input_types(node);
            let mut types = inputs.iter().copied().chain(&node.types);
            !types.any(TensorType::has_rows)
                || cut_by_types(&inputs, &node.types).is_some_and(|cut| {
                    node.op.as_input().is_some()
                        || node.op.cuts(&inputs, &node.types).contains(&cut)
                })
        });
        let may_cut = keeps_rows_apart && !self.length.depends_on_batch();
        cut_by_types(inputs, outputs).filter(|_| may_cut)
    }

    /// The loop over some `rows` of a batch of `batch`. It must have a cut, and its batch be unbound.
    pub fn on_rows(&self, rows: &Range<usize>, batch: usize) -> Result<Self> {
        let value_of = |symbol: &Symbol| (*symbol == Symbol::Batch).then(|| batch.into());
        let body = self.body.with_ops(|types, op| {
            let Some((axis, per_row)) = types.first().and_then(|ty| {
                let axis = row_axis(ty)?;
                Some((axis, ty.shape[axis].per_row()?))
            }) else {
                return op.bind(&value_of);
            };
            let range = rows.start * per_row..rows.end * per_row;
            match op {
                Op::Scan(inner) => inner.on_rows(rows, batch).map(Op::Scan),
                _ => Ok(op.bind(&value_of)?.restricted(&Part { axis, range })),
            }
        })?;
        Ok(Self {
            body: Arc::new(body),
            ..self.clone()
        })
    }
}
