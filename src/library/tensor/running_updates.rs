//! Updates that come with computing a tensor, as those of an imported module's buffers do.

use super::apply::intrinsic;
use crate::{
    Shared, Tensor,
    library::node::{intrinsic::Intrinsic, place::Place},
};

/// Copies of `outputs`. A training step or call that uses any of them, and computes `cause`, also
/// sets each variable to `decay * variable + addend`, in order.
pub fn with_running_updates(
    outputs: &[&Tensor],
    cause: &Tensor,
    updates: &[(Shared, f64, Tensor)],
) -> Vec<Tensor> {
    let (place, mut operands) = (Place::caller(), vec![cause.node()]);
    for (variable, _, addend) in updates {
        operands.extend([variable.node(), addend.node()]);
    }
    let decays = updates.iter().map(|&(_, decay, _)| decay).collect();
    let registration = intrinsic(Intrinsic::RunningUpdates(decays), place, operands).node();
    let copy = |output: &&Tensor| {
        let operands = vec![output.node(), registration.clone()];
        intrinsic(Intrinsic::Copy, place, operands)
    };
    outputs.iter().map(copy).collect()
}
