//! The ops that make up a loop. Its body is ordinary ops over placeholders, so it is built again,
//! traced and pickled as any other history is.

use croton_graph::{DType, Expr, Len, Result, TensorType, error, ops::Loop};
use croton_job::{model::Model, registry::Argument};
use serde::{Deserialize, Serialize};

/// Each but the first has the loop's [`Self::Iteration`] as its first operand.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum LoopPart {
    Iteration,
    /// One iteration's value of a carry that starts as its second operand.
    Carry,
    /// One iteration's slice of its second operand.
    Slice,
    /// Then takes each carry and each slice with what it stands for, the carries' next values, and
    /// what is stacked.
    End {
        carries: usize,
        slices: usize,
        length: Option<usize>,
        reverse: bool,
    },
}

impl LoopPart {
    pub fn apply(self, model: &Model, operands: &[Expr]) -> Result<Argument> {
        let missing = || error!(Value, "an operand is missing");
        let source = || operands.get(1).ok_or_else(missing);
        let ty = match self {
            Self::Iteration => TensorType::new(DType::Int64, []),
            Self::Carry => source()?.ty().clone(),
            Self::Slice => Loop::slice_type(source()?)?,
            Self::End {
                carries,
                slices,
                length,
                reverse,
            } => {
                let (iteration, rest) = operands.split_first().ok_or_else(missing)?;
                let (pairs, results) =
                    (rest.split_at_checked(2 * (carries + slices))).ok_or_else(missing)?;
                let (next, stacked) = results.split_at_checked(carries).ok_or_else(missing)?;
                let pairs = pairs
                    .chunks(2)
                    .map(|pair| (pair[0].clone(), pair[1].clone()));
                let mut pairs = Vec::from_iter(pairs);
                let slices = pairs.split_off(carries);
                let of_slices = || slices.first()?.1.shape().first().cloned();
                let length = length.map(Len::from).or_else(of_slices).ok_or_else(|| {
                    error!(
                        Value,
                        "it needs `xs` or `length`, to tell how many times to run"
                    )
                })?;
                model.check_no_updates_in_loop(iteration)?;
                let written = Loop {
                    iteration: iteration.clone(),
                    carries: pairs,
                    slices,
                    invariants: Vec::new(),
                    length,
                    reverse,
                };
                return Argument::tuple(written.finish(next, stacked)?);
            }
        };
        Ok(Loop::placeholder(ty)?.into())
    }
}
