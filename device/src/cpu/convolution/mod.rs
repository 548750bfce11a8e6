//! Convolution and its gradients, each as an implicit matrix product.
//!
//! Vectors run across channels of the result. One factor is packed into panels of those channels;
//! the other is read where it lies, an element at a time, so any stride and dilation cost the same.
//! Results are made in panels too, and turned into planes at the end.

mod features;
mod images;
mod sweep;
mod weights;

use croton_graph::{
    Result, error,
    ops::{Convolution, ConvolutionForm},
};
use sweep::Loops;

use super::{Routine, Target};
use crate::view::View;

/// A run of panel rows that is swept many times takes half of the first-level cache.
const RUN_BYTES: usize = 16 << 10;
/// Multiply-adds that take as long as one simple operation of another kernel.
const PRODUCTS_PER_COST: usize = 4;

/// What the three forms share. Offsets count elements.
struct Geometry {
    loops: Loops,
    images: usize,
    groups: usize,
    /// In one group.
    channels: usize,
    /// In one group.
    filters: usize,
    /// Pixels in one channel of an image.
    plane: usize,
    /// The offset of the window at each position, within a plane.
    positions: Vec<usize>,
    /// The offset of each tap, within the window.
    taps: Vec<usize>,
}

/// Each of `count` multiples of `stride`, plus each of `inner`.
fn offsets(count: usize, stride: usize, inner: &[usize]) -> Result<Vec<usize>> {
    let (mut table, len) = (Vec::new(), count.saturating_mul(inner.len()));
    table.try_reserve_exact(len).map_err(|_| error!(Limit, "cannot allocate {len} offsets"))?;
    table.extend((0..count).flat_map(|outer| inner.iter().map(move |at| outer * stride + at)));
    Ok(table)
}

impl Geometry {
    fn new(op: &Convolution, views: [&View; 3], target: Target) -> Result<Self> {
        let [images, weights, features] = op.arrange(views).map(View::shape);
        let grid = |shape: &[usize], [down, across]: [usize; 2]| {
            offsets(shape[2], down * images[3], &offsets(shape[3], across, &[0])?)
        };
        Ok(Self {
            loops: Loops::new(views[0].dtype, target.simd)?,
            images: images[0],
            groups: op.groups,
            channels: weights[1],
            filters: weights[0] / op.groups,
            plane: images[2] * images[3],
            positions: grid(&features, op.window.stride)?,
            taps: grid(&weights, op.window.dilation)?,
        })
    }

    /// The offset in an image of each weight of a filter.
    fn filter_offsets(&self) -> Result<Vec<usize>> {
        offsets(self.channels, self.plane, &self.taps)
    }

    /// Weights in a filter.
    fn filter_len(&self) -> usize {
        self.channels * self.taps.len()
    }

    /// The length of even runs of `rows`, none much above [`RUN_BYTES`] as rows of a panel.
    fn run_len(&self, rows: usize) -> usize {
        rows.div_ceil(rows.div_ceil(RUN_BYTES / self.loops.row_bytes()))
    }

    /// What it costs to make `rows` of a panel from chains of this length.
    fn cost(&self, rows: usize, chain: usize) -> usize {
        (rows * self.loops.width()).saturating_mul(chain) / PRODUCTS_PER_COST
    }

    /// Where one group's channels of an image start.
    fn image_offset(&self, image: usize, group: usize) -> usize {
        (image * self.groups + group) * self.channels * self.plane * self.loops.size
    }

    /// Where the features of an image under one filter of a group start.
    fn feature_offset(&self, image: usize, group: usize, filter: usize) -> usize {
        let plane = (image * self.groups + group) * self.filters + filter;
        plane * self.positions.len() * self.loops.size
    }

    /// Where one filter of a group starts.
    fn filter_offset(&self, group: usize, filter: usize) -> usize {
        (group * self.filters + filter) * self.filter_len() * self.loops.size
    }
}

/// `views` are the two inputs and the output.
pub(super) fn compile(
    op: &Convolution,
    chain: usize,
    views: [&View; 3],
    target: Target,
) -> Result<Box<dyn Routine>> {
    let geometry = Geometry::new(op, views, target)?;
    Ok(match op.form {
        ConvolutionForm::Features => Box::new(features::Features::new(geometry)?),
        ConvolutionForm::Images(_) => Box::new(images::Images::new(geometry)?),
        ConvolutionForm::Weights => {
            Box::new(weights::Weights::new(geometry, chain, views[0].dtype, target)?)
        }
    })
}
