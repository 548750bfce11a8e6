//! A window of one pixel makes each image a plain matrix product. Its vectors run across pixels, so
//! nothing has to be turned.

use croton_compiler::{
    ir::SumOrder,
    view::{Axis, View},
};
use croton_graph::{DType, Result, ops::ConvolutionForm};

use super::Geometry;
use crate::cpu::{
    Operands, Routine, Tuning, matmul,
    team::{Team, Workspace},
};

/// The weights are read again for each image, which fewer pixels would not repay.
const MIN_PIXELS: usize = 128;

pub struct Pointwise(Box<dyn Routine>);

impl Pointwise {
    pub(super) fn new(
        of: &Geometry,
        form: &ConvolutionForm,
        dtype: DType,
        has_prologue: bool,
        tuning: Tuning,
    ) -> Result<Option<Self>> {
        let is_plain =
            of.taps.len() == 1 && of.positions.len() == of.plane && of.interior.is_none();
        if !is_plain || of.groups > 1 || of.plane < MIN_PIXELS {
            return Ok(None);
        }
        let filters = Axis {
            len: of.filters,
            stride: of.channels as isize,
        };
        let channels = Axis {
            len: of.channels,
            stride: 1,
        };
        let [made, read] = match form {
            ConvolutionForm::Features => [filters, channels],
            ConvolutionForm::Images(_) => [channels, filters],
            ConvolutionForm::Weights => return Ok(None),
        };
        let [b, c] =
            [read, made].map(|axis| View::dense(0, dtype, &[of.images, axis.len, of.plane]));
        let weights = View {
            axes: [
                Axis {
                    len: of.images,
                    stride: 0,
                },
                made,
                read,
            ][..]
                .into(),
            ..b
        };
        let order = SumOrder::uncut(read.len);
        let product = matmul::compile([&weights, &b, &c], order, [false, has_prologue], tuning)?;
        Ok(Some(Self(product)))
    }
}

impl Routine for Pointwise {
    fn workspace(&self) -> Workspace {
        self.0.workspace()
    }

    fn factor_block_len(&self) -> usize {
        self.0.factor_block_len()
    }

    unsafe fn run(&self, operands: &Operands, team: &mut Team) -> Result<()> {
        let Operands { reads, .. } = operands;
        let (reads, prologues) = (&[reads[1], reads[0]], [None, operands.prologues[0]]);
        let weights_first = Operands {
            reads,
            prologues,
            ..*operands
        };
        // SAFETY: the product's views cover the same three tensors, and it has the same workspace.
        unsafe { self.0.run(&weights_first, team) }
    }
}
