//! Lowers a grid's products and convolutions in bfloat16 and TF32. Images are channels-last.

use croton_graph::{
    DType, Node, Result,
    ops::{Convolution, ConvolutionForm, Matmul, Precision, Window},
};

use super::Lowering;
use crate::{
    expand::Sharded,
    ir::{Algorithm, Domain, ImplicitGemm, Kernel, Loop, Matrices, Pass, Place, SumOrder},
    schedule::{Action, Step},
    view::{Axis, View},
};

/// An order of axes in memory, from the outermost, and its inverse.
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const CHANNELS_SECOND: [usize; 4] = [0, 3, 1, 2];
/// Weights whose filters are terms: by tap, then filter, then channel.
const TAPS_FIRST: [usize; 4] = [2, 3, 0, 1];

fn loops(axes: &[Axis]) -> Vec<Loop> {
    axes.iter().map(|&axis| axis.into()).collect()
}

fn matrices(indices: [&[Axis]; 3]) -> Matrices {
    Matrices {
        first: Place::default(),
        indices: indices.map(loops),
    }
}

/// An axis as so many groups, and the places within one.
fn grouped(Axis { len, stride }: Axis, groups: usize) -> [Axis; 2] {
    let len = len / groups;
    let outer = Axis {
        len: groups,
        stride: stride * len as isize,
    };
    [outer, Axis { len, stride }]
}

/// So many pixels down or across some images.
fn moved(images: &View, axis: usize, pixels: isize) -> Place {
    let mut place = Place::new(images.axes[2 + axis].stride * pixels);
    place.pixel[axis] = pixels;
    place
}

/// The pixels under a window, as positions by taps.
fn patches(images: &View, positions: &View, op: &Convolution) -> Matrices {
    let (window, [group, channel]) = (&op.window, grouped(images.axes[1], op.groups));
    let sliding = |lens: [usize; 2], steps: [usize; 2]| {
        [0, 1].map(|axis| Loop {
            len: lens[axis],
            step: moved(images, axis, steps[axis] as isize),
        })
    };
    let [down, across] = sliding([2, 3].map(|axis| positions.axes[axis].len), window.stride);
    let [tap_down, tap_across] = sliding(window.size, window.dilation);
    let [top, left] = [0, 1].map(|axis| moved(images, axis, -(window.padding[axis][0] as isize)));
    Matrices {
        first: top.plus(left),
        indices: [
            vec![group.into()],
            vec![images.axes[0].into(), down, across],
            vec![tap_down, tap_across, channel.into()],
        ],
    }
}

/// Adds one axis of the images' gradient to the features, the weights and the images, for the pixels
/// `phase, phase + stride, …`, which share their taps.
fn add_phase(
    part: &mut [Matrices; 3],
    views: [&View; 3],
    window: &Window,
    axis: usize,
    phase: usize,
) {
    let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
    let taps =
        Vec::from_iter((0..window.size[axis]).filter(|&tap| window.is_in_step(axis, phase, tap)));
    let first_tap = taps.first().map_or(0, |&tap| tap as isize);
    let tap_step = taps.get(1).map_or(0, |&tap| tap as isize - first_tap);
    let [tap, pixel] = [1, 2].map(|at| views[at].axes[2 + axis]);
    let pixels = (pixel.len - phase).div_ceil(stride);
    let (stride, dilation) = (stride as isize, dilation as isize);
    let position = ((phase + window.padding[axis][0]) as isize - first_tap * dilation) / stride;
    let mut add = |operand: usize, index: usize, len, step| {
        part[operand].indices[index].push(Loop { len, step })
    };
    add(0, 1, pixels, moved(views[0], axis, 1));
    add(
        0,
        2,
        taps.len(),
        moved(views[0], axis, -tap_step * dilation / stride),
    );
    add(1, 2, taps.len(), Place::new(tap.stride * tap_step));
    add(2, 1, pixels, Place::new(pixel.stride * stride));
    let firsts = [
        moved(views[0], axis, position),
        Place::new(tap.stride * first_tap),
        Place::new(pixel.stride * phase as isize),
    ];
    for (operand, first) in part.iter_mut().zip(firsts) {
        operand.first = operand.first.plus(first);
    }
}

fn images_parts(
    views @ [features, weights, images]: [&View; 3],
    op: &Convolution,
) -> Vec<[Matrices; 3]> {
    let [feature_group, feature] = grouped(features.axes[1], op.groups);
    let [weight_group, filter] = grouped(weights.axes[0], op.groups);
    let [image_group, channel] = grouped(images.axes[1], op.groups);
    let [down, across] = [0, 1].map(|axis| op.window.stride[axis].min(images.axes[2 + axis].len));
    let part = |phase: usize| {
        let mut part = [
            matrices([&[feature_group], &features.axes[..1], &[]]),
            matrices([&[weight_group], &weights.axes[1..2], &[]]),
            matrices([&[image_group], &images.axes[..1], &[channel]]),
        ];
        add_phase(&mut part, views, &op.window, 0, phase / across);
        add_phase(&mut part, views, &op.window, 1, phase % across);
        part[0].indices[2].push(feature.into());
        part[1].indices[2].push(filter.into());
        part
    };
    (0..down * across).map(part).collect()
}

impl Lowering<'_> {
    /// Neither factor is empty.
    pub(super) fn tensor_core_matmul(
        &mut self,
        op: Matmul,
        node: &Node,
        sharded: &Sharded<'_>,
    ) -> Result<View> {
        let result = self.temporary_for(&node.types[0])?;
        let rank = result.axes.len();
        let mut factor = |at: usize, is_across: bool| -> Result<View> {
            let mut order = Vec::from_iter(0..rank);
            let as_stored = order.clone();
            if is_across {
                order.swap(rank - 2, rank - 1);
            }
            // The tensor cores transpose only bfloat16.
            let (layout, choices) = if op.precision == Precision::Tf32 {
                (&order, 1)
            } else {
                (&as_stored, 2)
            };
            Ok(self
                .narrow_factor(node.inputs[at], op.precision, layout, choices)?
                .permute(&order))
        };
        let (a, b) = (factor(0, op.transpose_a)?, factor(1, !op.transpose_b)?);
        let part = [&a, &b, &result].map(|view| {
            let (batch, matrix) = view.axes.split_at(rank - 2);
            matrices([batch, &matrix[..1], &matrix[1..]])
        });
        self.tensor_core_gemm(
            vec![part],
            [[1; 2]; 2],
            op.precision,
            sharded,
            [&a, &b, &result],
        );
        Ok(result)
    }

    pub(super) fn tensor_core_convolution(
        &mut self,
        op: &Convolution,
        node: &Node,
        sharded: &Sharded<'_>,
    ) -> Result<View> {
        let shape = node.types[0].fixed_shape()?;
        let mut inputs = node.inputs.iter().map(|&input| self.elements(input));
        if shape.contains(&0) || inputs.any(|view| view.count() == 0) {
            return Ok(self.zeros(DType::Float32, &shape));
        }
        let makes_images = matches!(op.form, ConvolutionForm::Images(_));
        let layout = if makes_images {
            TAPS_FIRST
        } else {
            CHANNELS_LAST
        };
        let first = self.narrow_factor(node.inputs[0], op.precision, &CHANNELS_LAST, 1)?;
        let second = self.narrow_factor(node.inputs[1], op.precision, &layout, 1)?;
        let sums = self.temporary(DType::Float32, &CHANNELS_LAST.map(|axis| shape[axis]));
        let result = sums.permute(&CHANNELS_SECOND);

        let [_, weights, features] = op.arrange([&first, &second, &result]);
        let [weight_group, filter] = grouped(weights.axes[0], op.groups);
        let [feature_group, feature] = grouped(features.axes[1], op.groups);
        let taps = [2, 3, 1].map(|axis| weights.axes[axis]);
        let positions = [0, 2, 3].map(|axis| features.axes[axis]);
        let by_taps = matrices([&[weight_group], &[filter], &taps]);
        let mut planes = [[2, 3].map(|axis| first.axes[axis].len), [1; 2]];
        let mut views = [&first, &second, &sums];
        let parts = match op.form {
            ConvolutionForm::Features => {
                let made = matrices([&[feature_group], &positions, &[feature]]);
                vec![[patches(&first, features, op), by_taps, made]]
            }
            ConvolutionForm::Images(_) => images_parts([&first, &second, &result], op),
            ConvolutionForm::Weights => {
                let mut patches = patches(&first, features, op);
                patches.indices.swap(1, 2);
                planes.swap(0, 1);
                views.swap(0, 1);
                vec![[
                    matrices([&[feature_group], &[feature], &positions]),
                    patches,
                    by_taps,
                ]]
            }
        };
        self.tensor_core_gemm(parts, planes, op.precision, sharded, views);
        Ok(result)
    }

    /// `parts` count their places from the first element of each view. The result's is dense.
    fn tensor_core_gemm(
        &mut self,
        mut parts: Vec<[Matrices; 3]>,
        mut planes: [[usize; 2]; 2],
        precision: Precision,
        sharded: &Sharded<'_>,
        [a, b, result]: [&View; 3],
    ) {
        for (factor, view) in [a, b].into_iter().enumerate() {
            for (axis, len) in planes[factor].iter_mut().enumerate() {
                let stays_inside = |part: &[Matrices; 3]| {
                    let [least, most] = part[factor].bounds(|place| place.pixel[axis]);
                    part[factor].lengths()[2] == 0 || least >= 0 && most < *len as isize
                };
                if parts.iter().all(stays_inside) {
                    parts.iter_mut().for_each(|part| part[factor].forget(axis));
                    *len = 1;
                }
            }
            // A pass reads a factor from its lowest element.
            let skipped = (view.offset - view.span().start) / view.dtype.size();
            parts
                .iter_mut()
                .for_each(|part| part[factor].first.at += skipped as isize);
        }
        if let [part] = &mut parts[..] {
            part.iter_mut().for_each(Matrices::coalesce);
        }
        let terms = parts
            .iter()
            .map(|part| part[0].lengths()[2])
            .max()
            .unwrap_or(0)
            .max(1);
        let mut gemm = ImplicitGemm {
            precision,
            parts,
            planes,
            order: SumOrder::new(terms, sharded.shard_len(terms), precision.block_len()),
            split_slots: 1,
            plan: None,
        };
        gemm.tile(
            [a, b].map(|view| view.span().start.is_multiple_of(16)),
            self.target,
        );
        self.split_sum(gemm.splits(), result, |lowering, sums| {
            lowering.product(Algorithm::Implicit(gemm.into()), [a, b, sums]);
        });
    }

    /// Gives each kernel that needs it room for its stacks of partial sums, as a last written view.
    pub(super) fn add_workspaces(&mut self, steps: &mut [Step]) {
        for step in steps {
            if let Action::Launch(
                Kernel::Pass(Pass {
                    domain: Domain::Product(product),
                    ..
                }),
                _,
            ) = &step.action
                && let Algorithm::Implicit(gemm) = &product.algorithm
                && let (Some(plan), levels @ 1..) = (gemm.plan, gemm.levels())
            {
                step.writes.push(
                    self.temporary(DType::Float32, &[levels, plan.stack_level(gemm.leaves())]),
                );
            }
        }
    }
}
