//! A window of one pixel makes each image a plain matrix product. Its vectors run across pixels, so
//! nothing has to be turned.

use croton_graph::{DType, Result, ops::ConvolutionForm};

use super::Geometry;
use crate::{
    cpu::{
        Operands, Routine, Target, matmul,
        team::{Team, Workspace},
    },
    view::{Axis, View},
};

/// The weights are read again for each image, which fewer pixels would not repay.
const MIN_PIXELS: usize = 128;

pub struct Pointwise(Box<dyn Routine>);

impl Pointwise {
    pub(super) fn new(
        of: &Geometry,
        form: &ConvolutionForm,
        dtype: DType,
        target: Target,
    ) -> Result<Option<Self>> {
        let is_plain =
            of.taps.len() == 1 && of.positions.len() == of.plane && of.interior.is_none();
        if !is_plain || of.groups > 1 || of.plane < MIN_PIXELS {
            return Ok(None);
        }
        let filters = Axis { len: of.filters, stride: of.channels as isize };
        let channels = Axis { len: of.channels, stride: 1 };
        let [made, read] = match form {
            ConvolutionForm::Features => [filters, channels],
            ConvolutionForm::Images(_) => [channels, filters],
            ConvolutionForm::Weights => return Ok(None),
        };
        let [b, c] =
            [read, made].map(|axis| View::dense(0, dtype, &[of.images, axis.len, of.plane]));
        let weights = View { axes: vec![Axis { len: of.images, stride: 0 }, made, read], ..b };
        Ok(Some(Self(matmul::compile([&weights, &b, &c], read.len, target)?)))
    }
}

impl Routine for Pointwise {
    fn workspace(&self) -> Workspace {
        self.0.workspace()
    }

    unsafe fn run(&self, Operands { reads, writes }: &Operands, team: &mut Team) -> Result<()> {
        let weights_first = Operands { reads: vec![reads[1], reads[0]], writes: writes.clone() };
        // SAFETY: the caller's promise; the product's views cover the same three tensors.
        unsafe { self.0.run(&weights_first, team) }
    }
}
