//! Convolution over two axes, and its gradients.
//!
//! Three tensors take part: images `[n, channels, height, width]`, weights `[filters, channels in a
//! group, rows, columns]` and features `[n, filters, rows, columns]`. Any two give the third. Each
//! element is made of chains of fused multiply-adds from zero, as its form states, and a tap in the
//! padding multiplies a zero. In bfloat16 and TF32 it is a matrix product instead, whose
//! terms come channels-last, as tensor cores need them.

use std::{convert::Infallible, ops::Range};

use serde::{Deserialize, Serialize};

use super::{
    Backward, BinaryOp, Cut, Precision, ReduceOp, Rules, Window, operands, shapes_agree,
    window::{plane_of, with_plane},
};
use crate::{
    Array, DType, Element, Expr, Len, Result, TensorType, ensure, error, tree::combine_leaves,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Convolution {
    pub form: ConvolutionForm,
    pub window: Window,
    /// Channels and filters fall into this many groups, and meet only within one.
    pub groups: usize,
    pub precision: Precision,
}

/// Which of the three tensors is made.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConvolutionForm {
    /// From images and weights. A chain runs over channels, and within each over taps.
    Features,
    /// From features and weights, at this height and width. Each tap that reaches a pixel has a
    /// chain over filters. Those are added to zero in the taps' order, unless the window has only one.
    Images([Len; 2]),
    /// From images and features. A chain runs over a block of images, and within each over
    /// positions. The fixed tree adds the blocks.
    Weights,
}

const NAME: &str = "conv2d";

impl Convolution {
    /// The images in one chain of the weights' gradient, in float32 and float64.
    pub fn images_in_a_block(positions: usize) -> usize {
        (Precision::Float32.block_len() / positions.max(1)).max(1)
    }

    fn in_form(&self, form: ConvolutionForm) -> Self {
        Self {
            form,
            ..self.clone()
        }
    }

    /// The images, the weights and the features, given the two inputs and the output.
    pub fn arrange<T>(&self, [first, second, output]: [T; 3]) -> [T; 3] {
        match self.form {
            ConvolutionForm::Features => [first, second, output],
            ConvolutionForm::Images(_) => [output, second, first],
            ConvolutionForm::Weights => [first, output, second],
        }
    }

    fn per_group(&self, what: &str, len: &Len) -> Result<Len> {
        let groups = self.groups;
        len.exact_div(&groups.into()).ok_or_else(|| {
            error!(
                Shape,
                "{NAME} cannot divide {len} {what} into {groups} groups"
            )
        })
    }

    fn features_of(&self, images: &TensorType, weights: &TensorType) -> Result<TensorType> {
        self.per_group("filters", &weights.shape[0])?;
        let [height, width] = self.window.size.map(Len::from);
        let filter = [self.per_group("channels", &images.shape[1])?, height, width];
        ensure!(
            shapes_agree(&weights.shape[1..], &filter),
            Shape,
            "{NAME} of {images} needs filters of shape {filter:?}, but got {weights}"
        );
        Ok(self
            .window
            .slide(NAME, images)?
            .with_length(1, weights.shape[0].clone()))
    }

    fn compute<T: Element>(&self, inputs: [&Array; 2], shape: Vec<usize>) -> Array {
        let shapes = self.arrange([inputs[0].shape(), inputs[1].shape(), &shape]);
        let [image, _, feature] = shapes;
        let block_len = match self.form {
            ConvolutionForm::Weights => Self::images_in_a_block(feature[2] * feature[3]),
            _ => image[0].max(1),
        };
        let blocks = (0..image[0].max(1)).step_by(block_len).map(|first| {
            let mut sums = vec![T::zeroed(); shape.iter().product()];
            let block = first..image[0].min(first + block_len);
            self.add_images(inputs.map(Array::elements), shapes, block, &mut sums);
            sums
        });
        let Ok(sums) = combine_leaves(blocks, |mut left, right| {
            let pairs = left.iter_mut().zip(right);
            pairs.for_each(|(sum, other)| *sum = sum.binary(BinaryOp::Add, other));
            Ok::<_, Infallible>(left)
        });
        Array::new(shape, sums.unwrap_or_default())
    }

    /// One nest of loops visits the terms of every form's chains in their order.
    fn add_images<T: Element>(
        &self,
        [a, b]: [&[T]; 2],
        [image, weight, feature]: [&[usize]; 3],
        block: Range<usize>,
        sums: &mut [T],
    ) {
        let (channels, filters, taps) = (weight[1], weight[0] / self.groups, weight[2] * weight[3]);
        let positions = feature[2] * feature[3];
        for plane in block.start * image[1]..block.end * image[1] {
            let (n, channel) = (plane / image[1], plane % image[1]);
            for (tap, position) in (0..taps * positions).map(|at| (at / positions, at % positions))
            {
                let source = |axis: usize, position, tap| {
                    self.window.source(axis, position, tap, image[2 + axis])
                };
                let row = source(0, position / feature[3], tap / weight[3]);
                let column = source(1, position % feature[3], tap % weight[3]);
                let x = (row.zip(column)).map(|(y, x)| (plane * image[2] + y) * image[3] + x);
                let pixel = || x.map_or(T::zeroed(), |x| a[x]);
                let mut of_tap = T::zeroed();
                for filter in (channel / channels * filters..).take(filters) {
                    let w = (filter * channels + channel % channels) * taps + tap;
                    let y = (n * feature[1] + filter) * positions + position;
                    match self.form {
                        ConvolutionForm::Features => sums[y] = pixel().multiply_add(b[w], sums[y]),
                        ConvolutionForm::Weights => sums[w] = pixel().multiply_add(b[y], sums[w]),
                        ConvolutionForm::Images(_) => of_tap = a[y].multiply_add(b[w], of_tap),
                    }
                }
                if let (ConvolutionForm::Images(_), Some(x)) = (&self.form, x) {
                    sums[x] = match taps {
                        1 => of_tap,
                        _ => sums[x].binary(BinaryOp::Add, of_tap),
                    };
                }
            }
        }
    }

    /// The terms run over taps and then channels for features, over taps and then filters for
    /// images, and over images and then positions for weights. A tap beyond an edge gives a zero, and
    /// one that the stride keeps off a pixel is no term of it.
    fn compute_channels_last(&self, inputs: [&Array; 2], shape: Vec<usize>) -> Array {
        let [image, weight, feature] = self.arrange([inputs[0].shape(), inputs[1].shape(), &shape]);
        let [a, b] = inputs.map(Array::elements::<f32>);
        let (channels, filters, taps) = (weight[1], weight[0] / self.groups, weight[2] * weight[3]);
        let (pixels, positions) = (image[2] * image[3], feature[2] * feature[3]);
        let pixel_under = |position: usize, tap: usize| {
            let source = |axis: usize, position, tap| {
                self.window.source(axis, position, tap, image[2 + axis])
            };
            let row = source(0, position / feature[3], tap / weight[3])?;
            Some(row * image[3] + source(1, position % feature[3], tap % weight[3])?)
        };
        let mut position_over = vec![None; pixels * taps];
        for (position, tap) in (0..positions * taps).map(|at| (at / taps, at % taps)) {
            if let Some(pixel) = pixel_under(position, tap) {
                position_over[pixel * taps + tap] = Some(position);
            }
        }
        let patch = |n: usize, channel: usize, position, tap| {
            let plane = n * image[1] + channel;
            pixel_under(position, tap).map_or(0.0, |pixel| a[plane * pixels + pixel])
        };
        let plane_len = shape[2] * shape[3];
        let element = |at: usize| {
            let (outer, inner, place) = (
                at / plane_len / shape[1],
                at / plane_len % shape[1],
                at % plane_len,
            );
            let (left, right): (Vec<f32>, Vec<f32>) = match self.form {
                ConvolutionForm::Features => (0..taps * channels)
                    .map(|k| {
                        let (tap, channel) = (k / channels, k % channels);
                        let x = patch(outer, inner / filters * channels + channel, place, tap);
                        (x, b[(inner * channels + channel) * taps + tap])
                    })
                    .unzip(),
                ConvolutionForm::Images(_) => (0..taps * filters)
                    .filter(|k| {
                        let tap = k / filters;
                        self.window.is_in_step(0, place / image[3], tap / weight[3])
                            && self.window.is_in_step(1, place % image[3], tap % weight[3])
                    })
                    .map(|k| {
                        let (tap, filter) = (k / filters, inner / channels * filters + k % filters);
                        let plane = outer * feature[1] + filter;
                        let position = position_over[place * taps + tap];
                        let y = position.map_or(0.0, |position| a[plane * positions + position]);
                        (y, b[(filter * channels + inner % channels) * taps + tap])
                    })
                    .unzip(),
                ConvolutionForm::Weights => (0..image[0] * positions)
                    .map(|k| {
                        let (n, position) = (k / positions, k % positions);
                        let x = patch(n, outer / filters * channels + inner, position, place);
                        (x, b[(n * feature[1] + outer) * positions + position])
                    })
                    .unzip(),
            };
            self.precision.dot(&left, &right)
        };
        let sums = (0..shape.iter().product()).map(element).collect();
        Array::new(shape, sums)
    }
}

impl Rules for Convolution {
    fn name(&self) -> &str {
        NAME
    }

    fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let [a, b] = operands(NAME, inputs)?;
        let dtype = a.dtype;
        ensure!(
            dtype == b.dtype,
            DType,
            "{NAME} needs one dtype, but got {a} and {b}"
        );
        let is_defined = matches!(dtype, DType::Float32 | DType::Float64);
        ensure!(
            is_defined,
            DType,
            "{NAME} is not defined on {dtype}; cast it first"
        );
        ensure!(
            [a.rank(), b.rank()] == [4; 2],
            Shape,
            "{NAME} needs four axes, but got {a} and {b}"
        );
        ensure!(self.groups > 0, Value, "{NAME} needs at least one group");
        let output = match &self.form {
            ConvolutionForm::Features => self.features_of(a, b)?,
            ConvolutionForm::Images(plane) => {
                with_plane(a, plane).with_length(1, &b.shape[1] * &self.groups.into())
            }
            ConvolutionForm::Weights => with_plane(a, &self.window.size.map(Len::from))
                .with_length(0, b.shape[1].clone())
                .with_length(1, self.per_group("channels", &a.shape[1])?),
        };
        let [images, weights, features] = self.arrange([a, b, &output]);
        let due = self.features_of(images, weights)?;
        let agree = shapes_agree(&due.shape, &features.shape);
        ensure!(
            agree,
            Shape,
            "{NAME} of {images} gives {due}, but its gradient is {features}"
        );
        Ok(vec![output])
    }

    /// The three forms are the derivatives of one sum that is linear in each tensor. So a gradient
    /// is the form that makes that input, with the arriving gradient in the output's place.
    fn gradient(&self, node: &Backward<'_>, input: usize) -> Result<Option<Expr>> {
        let [images, weights, features] =
            self.arrange([&node.inputs[0], &node.inputs[1], &node.gradients[0]]);
        let (form, inputs) = match self.arrange([0, 1, 2]).map(|place| place == input) {
            [true, ..] => (
                ConvolutionForm::Images(plane_of(images.shape())),
                [features, weights],
            ),
            [_, true, _] => (ConvolutionForm::Weights, [images, features]),
            _ => (ConvolutionForm::Features, [images, weights]),
        };
        Expr::apply(self.in_form(form), &inputs).map(Some)
    }

    fn cuts(&self, _: &[&TensorType], _: &[TensorType]) -> Vec<Cut> {
        vec![match self.form {
            ConvolutionForm::Weights => Cut::partial([Some(0); 2], ReduceOp::Sum),
            _ => Cut::along([Some(0), None], 0),
        }]
    }

    fn evaluate(&self, inputs: &[&Array], outputs: &[TensorType]) -> Result<Vec<Array>> {
        let shape = outputs[0].fixed_shape()?;
        let inputs = [0, 1].map(|input| self.precision.rounded(inputs[input]));
        Ok(vec![match outputs[0].dtype {
            dtype if self.precision.rounds(dtype) => {
                self.compute_channels_last(inputs.each_ref(), shape)
            }
            DType::Float32 => self.compute::<f32>(inputs.each_ref(), shape),
            _ => self.compute::<f64>(inputs.each_ref(), shape),
        }])
    }

    fn lengths_mut(&mut self) -> Vec<&mut Len> {
        match &mut self.form {
            ConvolutionForm::Images(plane) => plane.iter_mut().collect(),
            ConvolutionForm::Features | ConvolutionForm::Weights => Vec::new(),
        }
    }
}

impl Expr {
    /// The features of these images. 16-bit floats are summed in float32.
    pub fn convolve(&self, weights: &Self, window: Window, groups: usize) -> Result<Self> {
        let (form, precision) = (ConvolutionForm::Features, Precision::Float32);
        let wide = |x: &Self| x.cast(x.dtype().for_sums());
        let op = Convolution {
            form,
            window,
            groups,
            precision,
        };
        Self::apply(op, &[&wide(self)?, &wide(weights)?])?.cast(self.dtype())
    }
}
