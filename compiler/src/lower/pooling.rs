//! Lowers pooling. A grid reads bfloat16 as it is stored, and keeps its layout.

use croton_graph::{
    DType, Node, Result,
    ops::{Op, Pooling, PoolingForm, Window},
};

use super::{Lowering, layout::is_transposed};
use crate::{ir::Kernel, view::View};

impl Lowering<'_> {
    pub(super) fn pooling(&mut self, op: &Pooling, node: &Node) -> Result<View> {
        if !self.target.is_grid() {
            let reads = self.dense_inputs(node)?;
            return self.kernel_for(node, Kernel::Pooling(op.clone()), reads);
        }
        let reads = node.inputs.iter().map(|&x| self.strided(self.unwidened(x)));
        let mut reads = reads.collect::<Result<Vec<_>>>()?;
        let dtype = match node.types[0].dtype {
            DType::Float32 if self.is_only_narrowed() => DType::BFloat16,
            dtype => dtype,
        };
        let result = self.pooled_like(&reads[0], dtype, &node.types[0].fixed_shape()?);
        let is_route =
            |node: &Node| matches!(&node.op, Op::Pooling(op) if op.form == PoolingForm::Route);
        match op.form {
            PoolingForm::Max if self.graph.nodes().iter().any(is_route) => {
                self.find_winners(&reads[0], op.window, &result);
                return Ok(result);
            }
            PoolingForm::Route => {
                let known = self.made.winners.get(&(reads[0].clone(), op.window));
                reads[0] = known.cloned().unwrap_or_else(|| {
                    let maxima = self.pooled_like(&reads[0], reads[0].dtype, &reads[1].shape());
                    self.find_winners(&reads[0], op.window, &maxima)
                });
            }
            _ => {}
        }
        self.launch(Kernel::Pooling(op.clone()), reads, vec![result.clone()]);
        Ok(result)
    }

    fn pooled_like(&mut self, images: &View, dtype: DType, shape: &[usize]) -> View {
        match is_transposed(images) && images.distinct() == images.count() {
            true => self.temporary_like(images, dtype, shape),
            false => self.temporary(dtype, shape),
        }
    }

    /// Makes the maxima, and gives the tap of each one's winner. The gradient needs only those.
    fn find_winners(&mut self, images: &View, window: Window, maxima: &View) -> View {
        let dtype = match window.size[0].saturating_mul(window.size[1]) {
            ..256 => DType::UInt8,
            _ => DType::Int64,
        };
        let taps = self.pooled_like(images, dtype, &maxima.shape());
        let form = PoolingForm::Max;
        let writes = vec![maxima.clone(), taps.clone()];
        self.launch(
            Kernel::Pooling(Pooling { form, window }),
            vec![images.clone()],
            writes,
        );
        self.made
            .winners
            .insert((images.clone(), window), taps.clone());
        taps
    }
}
