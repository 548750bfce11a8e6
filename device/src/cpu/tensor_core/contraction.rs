//! Products and convolutions as matrix products whose indices each run over several axes.

use std::ops::Range;

use croton_compiler::{
    ir::SumOrder,
    view::{Axis, View, row_major},
};
use croton_graph::ops::{Convolution, ConvolutionForm, Precision, Window};

use super::gather::Place;

impl Place {
    fn plus(self, times: isize, step: Self) -> Self {
        Self {
            offset: self.offset + times * step.offset,
            in_plane: [0, 1].map(|axis| self.in_plane[axis] + times * step.in_plane[axis]),
        }
    }

    /// So many rows and columns, in planes that are `width` wide.
    fn of_pixels(in_plane: [isize; 2], width: usize) -> Self {
        Self {
            offset: in_plane[0] * width as isize + in_plane[1],
            in_plane,
        }
    }
}

/// The length and the step of each axis behind an index, from the outermost.
#[derive(Clone, Default)]
pub struct Index(Vec<(usize, Place)>);

impl Index {
    fn of(axes: &[Axis]) -> Self {
        let step = |offset| Place {
            offset,
            ..Place::default()
        };
        Self(Vec::from_iter(
            axes.iter().map(|own| (own.len, step(own.stride))),
        ))
    }

    /// Down and then across planes that are `width` wide.
    fn of_pixels(lens: [usize; 2], [down, across]: [isize; 2], width: usize) -> Self {
        let steps = [[down, 0], [0, across]].map(|step| Place::of_pixels(step, width));
        Self(lens.into_iter().zip(steps).collect())
    }

    fn then(mut self, inner: Self) -> Self {
        self.0.extend(inner.0);
        self
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|axis| axis.0).product()
    }

    /// In elements, if it has one axis.
    pub fn stride(&self) -> Option<isize> {
        (self.0.len() == 1).then(|| self.0[0].1.offset)
    }

    pub fn place(&self, mut index: usize, from: Place) -> Place {
        self.0.iter().rev().fold(from, |place, &(len, step)| {
            let digit = index % len;
            index /= len;
            place.plus(digit as isize, step)
        })
    }

    pub fn places(&self, run: Range<usize>, from: Place) -> Vec<Place> {
        run.map(|index| self.place(index, from)).collect()
    }
}

pub struct Factor {
    /// Its position among the reads.
    pub read: usize,
    pub origin: Place,
    pub batch: Index,
    pub lines: Index,
    pub terms: Index,
    /// Its height and width, if it is to be zero beyond those.
    pub plane: Option<[usize; 2]>,
}

impl Factor {
    fn new(read: usize, [batch, lines, terms]: [Index; 3]) -> Self {
        Self {
            read,
            origin: Place::default(),
            batch,
            lines,
            terms,
            plane: None,
        }
    }

    /// The same, from a pixel of planes that it may reach beyond.
    fn starting_at(self, pixel: [isize; 2], plane: [usize; 2]) -> Self {
        Self {
            origin: Place::of_pixels(pixel, plane[1]),
            plane: Some(plane),
            ..self
        }
    }
}

/// Each result is the sum over the terms of one line of each factor.
pub struct Contraction {
    pub factors: [Factor; 2],
    /// The first result, and the steps from it for the batch and for each factor's lines.
    pub origin: Place,
    pub result: [Index; 3],
    /// `None` if there are no terms.
    pub order: Option<SumOrder>,
}

impl Contraction {
    fn new(
        factors: [Factor; 2],
        result: [Index; 3],
        shards: [usize; 2],
        precision: Precision,
    ) -> Self {
        let terms = factors[0].terms.count();
        let shard_len = terms / shards[0] * shards[1];
        Self {
            factors,
            origin: Place::default(),
            result,
            order: (terms > 0).then(|| SumOrder::new(terms, shard_len, precision.block_len())),
        }
    }

    pub fn of_matrices(views: [&View; 3], order: SumOrder) -> Self {
        let [a, [batch, terms, columns], result] = views.map(|view| {
            let (batch, matrix) = view.axes.split_at(view.axes.len() - 2);
            [batch, &matrix[..1], &matrix[1..]].map(Index::of)
        });
        Self {
            factors: [Factor::new(0, a), Factor::new(1, [batch, columns, terms])],
            origin: Place::default(),
            result,
            order: Some(order),
        }
    }

    /// The gradient by the images has one for each phase of the stride. The others have one.
    pub fn of_convolution(op: &Convolution, shard_len: usize, views: [&View; 3]) -> Vec<Self> {
        let (window, shapes) = (op.window, op.arrange(views).map(View::shape));
        let grouped = |shape: &[usize], at: usize| -> [Axis; 5] {
            let split = [op.groups, shape[at] / op.groups];
            let axes = row_major(&[&shape[..at], &split, &shape[at + 1..]].concat());
            std::array::from_fn(|axis| axes[axis])
        };
        let [image, image_group, channel, down, across] = grouped(&shapes[0], 1);
        let [weight_group, filter, in_filter, tap_row, tap_column] = grouped(&shapes[1], 0);
        let [example, feature_group, feature, row, column] = grouped(&shapes[2], 1);
        let (plane, positions) = ([down.len, across.len], [row.len, column.len]);
        let pixels = |lens, steps: [usize; 2]| {
            Index::of_pixels(lens, steps.map(|step| step as isize), across.len)
        };
        let of = Index::of;
        let windows = of(&[image]).then(pixels(positions, window.stride));
        let taps = pixels(window.size, window.dilation).then(of(&[channel]));
        let patches = |lines, terms| {
            let corner = window.padding.map(|[before, _]| -(before as isize));
            Factor::new(0, [of(&[image_group]), lines, terms]).starting_at(corner, plane)
        };
        let weights = [
            &[weight_group][..],
            &[filter],
            &[tap_row, tap_column, in_filter],
        ]
        .map(of);
        let features = [&[feature_group][..], &[feature], &[example, row, column]].map(of);
        let phase = |first: [usize; 2]| {
            let [tall, wide] = [0, 1].map(|axis| Phase::new(&window, axis, first[axis]));
            let lens = [0, 1].map(|axis| (plane[axis] - first[axis]).div_ceil(window.stride[axis]));
            let in_step = [tall.among(tap_row), wide.among(tap_column), filter];
            let mut weights = Factor::new(1, [&[weight_group][..], &[in_filter], &in_step].map(of));
            weights.origin.offset = (tall.first_tap * tap_column.len + wide.first_tap) as isize;
            let lines = of(&[example]).then(Index::of_pixels(lens, [1; 2], column.len));
            let back = Index::of_pixels([tall.taps, wide.taps], [tall.step, wide.step], column.len);
            let features = Factor::new(0, [of(&[feature_group]), lines, back.then(of(&[feature]))])
                .starting_at([tall.position, wide.position], positions);
            let own = of(&[image]).then(pixels(lens, window.stride));
            let result = [of(&[image_group]), of(&[channel]), own];
            Self {
                origin: Place::of_pixels(first.map(|at| at as isize), across.len),
                ..Self::new([weights, features], result, [1; 2], op.precision)
            }
        };
        match op.form {
            ConvolutionForm::Features => {
                let factors = [Factor::new(1, weights), patches(windows, taps)];
                vec![Self::new(factors, features, [1; 2], op.precision)]
            }
            ConvolutionForm::Weights => {
                let factors = [Factor::new(1, features), patches(taps, windows)];
                vec![Self::new(
                    factors,
                    weights,
                    [image.len, shard_len],
                    op.precision,
                )]
            }
            ConvolutionForm::Images(_) => {
                let [tall, wide] = [0, 1].map(|axis| window.stride[axis].min(plane[axis]));
                (0..tall * wide)
                    .map(|at| phase([at / wide, at % wide]))
                    .collect()
            }
        }
    }

    /// The same, with its factors in each other's place.
    pub fn transposed(mut self) -> Self {
        self.factors.swap(0, 1);
        self.result.swap(1, 2);
        self
    }
}

/// Along one axis, the taps that are in step with a pixel, and so with all that lie whole strides on.
struct Phase {
    first_tap: usize,
    taps: usize,
    /// From one of those to the next, in taps and in positions.
    period: usize,
    step: isize,
    /// Where the first meets the pixel.
    position: isize,
}

impl Phase {
    fn new(window: &Window, axis: usize, pixel: usize) -> Self {
        let in_step = (0..window.size[axis]).filter(|&tap| window.is_in_step(axis, pixel, tap));
        let in_step = Vec::from_iter(in_step);
        let first_tap = in_step.first().copied().unwrap_or(0);
        let period = in_step.get(1).map_or(0, |second| second - first_tap);
        let position = |tap: usize| {
            let padded = (pixel + window.padding[axis][0]) as isize;
            (padded - (tap * window.dilation[axis]) as isize) / window.stride[axis] as isize
        };
        Self {
            first_tap,
            taps: in_step.len(),
            period,
            step: position(first_tap + period) - position(first_tap),
            position: position(first_tap),
        }
    }

    /// Its taps, along that axis of the weights.
    fn among(&self, all: Axis) -> Axis {
        Axis {
            len: self.taps,
            stride: all.stride * self.period as isize,
        }
    }
}
