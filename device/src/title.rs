//! What a profile calls a kernel.

use croton_graph::{ops::ConvolutionForm, show_shape};

use crate::{device::Launch, kernel::Kernel};

impl Launch {
    pub fn title(&self) -> String {
        let name = match &self.kernel {
            Kernel::Fused(fused) => {
                let (ops, count) = (fused.instructions.len(), fused.count);
                let (reads, writes) = (self.reads.len(), self.writes.len());
                return format!("{ops} fused ops on {count} elements, {reads} in and {writes} out");
            }
            Kernel::Matmul { .. } => "matmul",
            Kernel::Convolution { op, .. } => match op.form {
                ConvolutionForm::Features => "conv2d",
                ConvolutionForm::Images(_) => "conv2d, input's gradient",
                ConvolutionForm::Weights => "conv2d, weights' gradient",
            },
            Kernel::Pooling(_) => "pooling",
            Kernel::Round(_) => "rounding",
            Kernel::Scan(_) => "scan",
            Kernel::Gather { .. } => "gather",
            Kernel::ScatterAdd { .. } => "scatter-add",
            Kernel::Iota { .. } => "arange",
            Kernel::Random { .. } => "random",
            Kernel::Gpu(_) => "GPU kernel",
        };
        let shapes = self.reads.iter().map(|view| format!(" {}", show_shape(&view.shape())));
        format!("{name}{}", String::from_iter(shapes))
    }
}
