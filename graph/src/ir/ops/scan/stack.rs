//! Work that is done after a loop, on what its iterations stacked, rather than inside it.
//!
//! A sum over the batch's rows would make each iteration wait for every shard. After the loop it is
//! one sum, and the loop can be cut between rows.

use crate::{
    Expr, Len, Result,
    ops::{Movement, Op, Reduction, Stride},
};

/// The most ops, one after another, that are moved out of a loop.
const MOST_DEPTH: usize = 6;

/// How to get a value of every iteration.
pub(super) enum Stack {
    /// It is this one of those that the loop stacks.
    Inside(usize),
    After(Op, Vec<Stack>),
}

/// The op that does this one's work on each index of a new first axis.
fn on_stacks(op: &Op, length: &Len) -> Option<Op> {
    let longer = |shape: &[Len]| [std::slice::from_ref(length), shape].concat();
    let shifted = |axes: &[usize]| Vec::from_iter(axes.iter().map(|axis| axis + 1));
    Some(match op {
        Op::Elementwise(_) | Op::Matmul(_) => op.clone(),
        Op::Movement(Movement::Reshape(shape)) => Movement::Reshape(longer(shape)).into(),
        Op::Movement(Movement::Permute(order)) => {
            Movement::Permute([vec![0], shifted(order)].concat()).into()
        }
        Op::Movement(Movement::Pad { stride, len }) => Movement::Pad {
            stride: Stride {
                axis: stride.axis + 1,
                ..stride.clone()
            },
            len: len.clone(),
        }
        .into(),
        Op::Reduction(Reduction::Reduce { op, axes }) => Reduction::Reduce {
            op: *op,
            axes: shifted(axes),
        }
        .into(),
        _ => return None,
    })
}

impl Stack {
    /// Adds to `stacked` what the loop must give for `value`, an expression of its body.
    pub(super) fn of(value: &Expr, length: &Len, stacked: &mut Vec<Expr>) -> Self {
        Self::within(MOST_DEPTH, value, length, stacked)
    }

    fn within(depth: usize, value: &Expr, length: &Len, stacked: &mut Vec<Expr>) -> Self {
        let known = stacked.len();
        if depth > 0
            && !value.ty().has_rows()
            && let Some(op) = on_stacks(value.op(), length)
        {
            let inputs = value.inputs().iter();
            let inputs = inputs.map(|input| Self::within(depth - 1, input, length, stacked));
            let inputs = inputs.collect();
            if stacked[known..].iter().any(|new| new.ty().has_rows()) {
                return Self::After(op, inputs);
            }
            stacked.truncate(known);
        }
        stacked.push(value.clone());
        Self::Inside(known)
    }

    pub(super) fn build(&self, stacks: &[Expr]) -> Result<Expr> {
        match self {
            Self::Inside(at) => Ok(stacks[*at].clone()),
            Self::After(op, inputs) => {
                let inputs = inputs.iter().map(|input| input.build(stacks));
                let inputs = inputs.collect::<Result<Vec<_>>>()?;
                Expr::apply(op.clone(), &Vec::from_iter(&inputs))
            }
        }
    }
}
