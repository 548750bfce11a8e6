//! Gives attention to the tensor cores' kernels, which keep its scores out of memory.

use croton_graph::{
    Array, DType, Node, Result,
    ops::{Attention, AttentionForm},
};

use super::Lowering;
use crate::{
    ir::{AttentionPart, GridKernel, Kernel},
    view::View,
};

/// The float32s that the kernels hand each other about one query's softmax.
const STATISTICS: usize = 4;

impl Lowering<'_> {
    /// The result and the three gradients of one attention share three kernels.
    pub(super) fn attention(&mut self, op: Attention, node: &Node) -> Result<View> {
        let (factors, mask) = node.inputs.split_at(op.form.inputs_before_mask());
        let factors = factors
            .iter()
            .map(|&input| self.tensor_core_factor(input, op.precision));
        let factors = factors.collect::<Result<Vec<_>>>()?;
        let mask = mask.first().map(|&mask| self.strided(mask)).transpose()?;
        let launch = |own: &mut Self, part, further: &[&View], writes: [&View; 2]| {
            let scale = own.constant(Array::scalar(f64::from_bits(op.scale_bits) as f32));
            let reads = factors[..3]
                .iter()
                .chain([&scale])
                .chain(further.iter().copied());
            let kernel = Kernel::Grid(GridKernel::Attention {
                part,
                is_causal: op.is_causal,
            });
            let reads = reads.chain(&mask).cloned().collect();
            own.launch(kernel, reads, writes.map(View::clone).into());
        };

        let reads = factors[..3].iter().chain(&mask).cloned().collect();
        let key = (
            Attention {
                form: AttentionForm::Result,
                ..op
            },
            reads,
        );
        let [result, statistics] = self.made.attention.get(&key).cloned().unwrap_or_else(|| {
            let (mut shape, last) = (factors[0].shape(), factors[0].axes.len() - 1);
            let made = [factors[2].axes[last].len, STATISTICS].map(|width| {
                shape[last] = width;
                self.temporary(DType::Float32, &shape)
            });
            launch(self, AttentionPart::Forward, &[], made.each_ref());
            self.made.attention.insert(key, made.clone());
            made
        });
        let Some(input) = op.form.differentiated_input() else {
            return Ok(result);
        };

        let (arriving, key) = (&factors[3], (result, factors[3].clone()));
        let gradients = self
            .made
            .attention_gradients
            .get(&key)
            .cloned()
            .unwrap_or_else(|| {
                let fuller = self.temporary(DType::Float32, &statistics.shape());
                let made = [0, 1, 2].map(|at| self.temporary(DType::Float32, &factors[at].shape()));
                launch(
                    self,
                    AttentionPart::ToQueries,
                    &[arriving, &statistics],
                    [&made[0], &fuller],
                );
                launch(
                    self,
                    AttentionPart::ToKeys,
                    &[arriving, &fuller],
                    [&made[1], &made[2]],
                );
                self.made.attention_gradients.insert(key, made.clone());
                made
            });
        Ok(gradients[input].clone())
    }
}
