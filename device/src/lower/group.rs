//! Turns a group of nodes into one fused kernel.

use std::collections::HashMap;

use croton_graph::{
    Array, Result, Value,
    ops::{Op, Reduction},
    with_element,
};

use super::{Lowering, fusion::Role, shards::Sharded};
use crate::{
    kernel::{Fused, Instruction, Kernel, Reduce},
    view::View,
};

#[derive(Default)]
struct Code {
    instructions: Vec<Instruction>,
    reads: Vec<View>,
    /// The instruction that makes each value.
    known: HashMap<Value, usize>,
}

impl Code {
    fn operand(&mut self, lowering: &Lowering<'_>, value: Value) -> usize {
        let value = lowering.fusion.source(value);
        if let Some(&known) = self.known.get(&value) {
            return known;
        }
        if lowering.fusion.roles[value.node] != Role::Recomputed {
            self.reads.push(lowering.elements(value).clone());
            return self.define(value, Instruction::Load(self.reads.len() - 1));
        }
        // Fusion recomputes only short runs of nodes, so this recursion is shallow.
        self.apply(lowering, value.node)
    }

    fn apply(&mut self, lowering: &Lowering<'_>, index: usize) -> usize {
        let node = &lowering.graph.nodes()[index];
        let Op::Elementwise(op) = node.op else { unreachable!("only a root may be a reduction") };
        let operands = node.inputs.iter().map(|&input| self.operand(lowering, input)).collect();
        let instruction = Instruction::Apply { op, operands, dtype: node.types[0].dtype };
        self.define(Value { node: index, output: 0 }, instruction)
    }

    fn define(&mut self, value: Value, instruction: Instruction) -> usize {
        self.known.insert(value, self.instructions.len());
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }
}

impl Lowering<'_> {
    /// Lowers the group that ends at `root`, and gives the root's value.
    pub(super) fn group(&mut self, root: usize) -> Result<View> {
        let node = &self.graph.nodes()[root];
        let (mut code, mut stores, mut writes) = (Code::default(), Vec::new(), Vec::new());
        for member in std::mem::take(&mut self.fusion.members[root]).into_iter().rev() {
            let value = code.apply(self, member);
            if self.fusion.roles[member] == (Role::Member { stored: true }) {
                let view = self.temporary_for(&self.graph.nodes()[member].types[0])?;
                stores.push(value);
                writes.push(view.clone());
                self.views[member] = vec![view];
            }
        }

        let shape = self.graph.ty(node.inputs[0]).fixed_shape()?;
        let count = shape.iter().product();
        let sharded = Sharded::of(self.graph, node);
        let reduce = if let Op::Reduction(Reduction::Reduce { op, axes }) = sharded.op {
            if count == 0 {
                let ty = &node.types[0];
                let identity = with_element!(ty.dtype, T => Array::scalar(op.identity::<T>()));
                return Ok(self.constant(identity).repeat(&ty.fixed_shape()?));
            }
            let shard_len = sharded.shard_len(axes.iter().map(|&axis| shape[axis]).product());
            let value = code.operand(self, node.inputs[0]);
            Some(Reduce { value, op: *op, shape, axes: axes.clone(), shard_len })
        } else {
            stores.push(code.apply(self, root));
            None
        };
        let result = self.temporary_for(&node.types[0])?;
        writes.push(result.clone());
        let fused = Fused { count, instructions: code.instructions, stores, reduce };
        self.launch(Kernel::Fused(fused), code.reads, writes);
        Ok(result)
    }
}
