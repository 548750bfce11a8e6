//! The gradient of a split is a sum of padded parts. Where an attention has written those side by
//! side, the sum is a view.

use croton_graph::{
    Node, Value,
    ops::{BinaryOp, Elementwise, Movement, Op},
};

use super::Lowering;
use crate::view::{Axis, View};

/// The gradients by a query, a key and a value.
const PARTS: usize = 3;

impl Lowering<'_> {
    fn producer_of(&self, value: Value) -> &Node {
        &self.graph.nodes()[value.node]
    }

    /// Whether it only rearranges an attention's output. That is never -0, so adding zeros changes no bit.
    fn is_from_attention(&self, mut value: Value) -> bool {
        loop {
            let Node { op, inputs, .. } = self.producer_of(value);
            match op {
                Op::Movement(Movement::Reshape(_) | Movement::Permute(_)) => {}
                Op::Elementwise(Elementwise::Cast(_)) => {}
                Op::Attention(op) => {
                    return op.form.differentiated_input().is_some_and(|at| at < PARTS);
                }
                _ => return false,
            }
            value = inputs[0];
        }
    }

    /// The node's value, if it is such a sum.
    pub(super) fn rejoined(&self, node: &Node) -> Option<View> {
        const ADD: Op = Op::Elementwise(Elementwise::Binary(BinaryOp::Add));
        let terms = node
            .inputs
            .iter()
            .flat_map(|term| match self.producer_of(*term) {
                Node { op, inputs, .. } if *op == ADD => &inputs[..],
                _ => std::slice::from_ref(term),
            });
        let part = |&term: &Value| {
            let Node { op, inputs, .. } = self.producer_of(term);
            let Op::Movement(Movement::Pad { stride, .. }) = op else {
                return None;
            };
            let shape = self.graph.ty(inputs[0]).fixed_shape().ok()?;
            let view = self.elements(inputs[0]).reshape(&shape)?;
            let fits = stride.step == 1 && view.count() > 0 && self.is_from_attention(inputs[0]);
            fits.then_some((stride.start.fixed().ok()?, stride.axis, view))
        };
        let parts = (node.op == ADD).then(|| terms.map(part).collect::<Option<Vec<_>>>())??;
        let mut parts = <[_; PARTS]>::try_from(parts).ok()?;
        parts.sort_by_key(|part| part.0);

        let [(_, axis, first), (start, _, second), _] = &parts;
        let distance = second.offset.checked_sub(first.offset)? / first.dtype.size();
        let mut whole = first.clone();
        whole.axes[*axis] = Axis {
            len: node.types[0].shape[*axis].fixed().ok()?,
            stride: distance.checked_div(*start)? as isize,
        };
        let mut end = 0;
        for (start, own_axis, view) in &parts {
            let len = view.axes[*axis].len;
            let is_in_place = (*start, own_axis) == (end, axis)
                && whole.slice(*axis, end, 1, len).coalesced() == view.coalesced();
            end += is_in_place.then_some(len)?;
        }
        (end == whole.axes[*axis].len).then_some(whole)
    }
}
