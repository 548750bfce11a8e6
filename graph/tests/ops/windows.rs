//! Random uses of convolution and pooling, and what each means.

use croton_graph::{
    DType, Len, TensorType,
    ops::{BinaryOp, Convolution, ConvolutionForm, Op, Pooling, PoolingForm, Precision, Window},
};

use crate::{
    cases::Case,
    draw::{Draw, bound},
    oracle::{binary, rounded},
    tensor::{Number::Real, Tensor, flat_index, indices},
};

/// A window, and the height and width of an image that it fits.
fn window(draw: &mut Draw) -> (Window, [Len; 2]) {
    let mut pair =
        |least: usize, most: usize| [(); 2].map(|()| least + draw.below(most - least + 1));
    let (size, stride, dilation) = (pair(1, 3), pair(1, 3), pair(1, 2));
    let window = Window {
        size,
        stride,
        dilation,
        padding: [pair(0, 2), pair(0, 1)],
    };
    let spare = pair(0, 3);
    let plane = [0, 1].map(|axis| {
        window
            .span(axis)
            .saturating_sub(window.padding[axis].iter().sum())
            + spare[axis]
    });
    (window, plane.map(Len::from))
}

/// The shape of what `op` makes from inputs of these shapes.
fn shape_from(op: impl Into<Op>, shapes: &[&[Len]]) -> Vec<Len> {
    let types: Vec<_> = shapes
        .iter()
        .map(|&shape| TensorType::new(DType::Float64, shape))
        .collect();
    op.into()
        .infer(&Vec::from_iter(&types))
        .unwrap()
        .remove(0)
        .shape
}

pub fn convolution(draw: &mut Draw, dtype: DType) -> Vec<Case> {
    let (window, plane) = window(draw);
    let (groups, precision) = (1 + draw.below(2), draw.pick(&Precision::ALL));
    let (n, channels, filters) = (
        draw.len(),
        draw.whole_len(),
        Len::from(draw.below(3) * groups),
    );
    let images = [&[n, &channels * &groups.into()], &plane[..]].concat();
    let weights = [[filters, channels], window.size.map(Len::from)].concat();
    let op = |form| Convolution {
        form,
        window,
        groups,
        precision,
    };
    let features = shape_from(op(ConvolutionForm::Features), &[&images, &weights]);
    vec![
        Case::new(op(ConvolutionForm::Features), dtype, &[&images, &weights]),
        Case::new(
            op(ConvolutionForm::Images(plane)),
            dtype,
            &[&features, &weights],
        ),
        Case::new(op(ConvolutionForm::Weights), dtype, &[&images, &features]),
    ]
}

pub fn pooling(draw: &mut Draw, dtype: DType) -> Vec<Case> {
    let (window, plane) = window(draw);
    let images = [&draw.shape(0, 2), &plane[..]].concat();
    let op = |form| Pooling { form, window };
    let pooled = shape_from(op(PoolingForm::Sum), &[&images]);
    let mut cases = vec![
        Case::new(op(PoolingForm::Pick), dtype, &[&images, &images]),
        Case::new(op(PoolingForm::Route), dtype, &[&images, &pooled]),
        Case::new(op(PoolingForm::Sum), dtype, &[&images]),
        Case::new(op(PoolingForm::Spread(plane.clone())), dtype, &[&pooled]),
    ];
    // The maximum of no pixels is infinite, and has no finite differences.
    let (plane, positions) = (
        plane.each_ref().map(bound),
        [2, 1].map(|back| pooled.len() - back),
    );
    let reaches = |at: Vec<usize>| pixels(&window, &at, &plane).iter().any(Option::is_some);
    if indices(&positions.map(|axis| bound(&pooled[axis]))).all(reaches) {
        cases.push(Case::new(op(PoolingForm::Max), dtype, &[&images]));
    }
    cases
}

/// The pixel under each tap of the window at a position, or `None` in the padding.
fn pixels(window: &Window, position: &[usize], plane: &[usize]) -> Vec<Option<[usize; 2]>> {
    let pixel = |tap: Vec<usize>| {
        let [y, x] = [0, 1].map(|axis| {
            (position[axis] * window.stride[axis] + tap[axis] * window.dilation[axis]) as isize
                - window.padding[axis][0] as isize
        });
        let inside = (0..plane[0] as isize).contains(&y) && (0..plane[1] as isize).contains(&x);
        inside.then_some([y as usize, x as usize])
    };
    indices(&window.size).map(pixel).collect()
}

fn zeros_for(op: impl Into<Op>, inputs: &[Tensor]) -> Tensor {
    let shapes: Vec<Vec<_>> = inputs
        .iter()
        .map(|x| x.shape.iter().map(|&len| len.into()).collect())
        .collect();
    let op = op.into().bind(&crate::draw::bind_batch).unwrap();
    let shape = shape_from(op, &Vec::from_iter(shapes.iter().map(Vec::as_slice)));
    Tensor::from_fn(
        inputs[0].dtype,
        &Vec::from_iter(shape.iter().map(bound)),
        |_| Real(0.0),
    )
}

fn add_at(sums: &mut Tensor, index: &[usize], term: f64) {
    let sum = &mut sums.numbers[flat_index(index, &sums.shape)];
    *sum = binary(BinaryOp::Add, *sum, Real(term));
}

pub fn convolve(op: &Convolution, inputs: &[Tensor]) -> Tensor {
    let mut sums = zeros_for(op.clone(), inputs);
    let [a, b] = [0, 1].map(|input| rounded(&inputs[input], op.precision));
    let [images, weights, features] = op.arrange([&a, &b, &sums]).map(|x| x.shape.clone());
    for y in indices(&features) {
        let (group, pixels) = (
            y[1] / (features[1] / op.groups),
            pixels(&op.window, &y[2..], &images[2..]),
        );
        for (tap, pixel) in indices(&weights[1..]).zip(pixels.iter().cycle()) {
            let w = [&y[1..2], &tap].concat();
            let x = pixel.map(|[row, column]| [y[0], group * weights[1] + tap[0], row, column]);
            let padded = || x.map_or(0.0, |x| a.at(&x).real());
            match (&op.form, x) {
                (ConvolutionForm::Features, _) => add_at(&mut sums, &y, padded() * b.at(&w).real()),
                (ConvolutionForm::Weights, _) => add_at(&mut sums, &w, padded() * b.at(&y).real()),
                (_, Some(x)) => add_at(&mut sums, &x, a.at(&y).real() * b.at(&w).real()),
                (_, None) => {}
            }
        }
    }
    if matches!(op.form, ConvolutionForm::Images(_)) && op.precision.rounds(sums.dtype) {
        add_taps_beyond_the_features(op, &mut sums, &b);
    }
    sums
}

/// On the tensor cores the window slides on past the edges, where its weights multiply zeros.
fn add_taps_beyond_the_features(op: &Convolution, images: &mut Tensor, weights: &Tensor) {
    let (window, filters) = (op.window, weights.shape[0] / op.groups);
    for x in indices(&images.shape.clone()) {
        let (group, channel) = (x[1] / weights.shape[1], x[1] % weights.shape[1]);
        for w in indices(&weights.shape).filter(|w| (w[0] / filters, w[1]) == (group, channel)) {
            let lands = |axis: usize| {
                let padded = (x[2 + axis] + window.padding[axis][0]) as isize;
                let start = padded - (w[2 + axis] * window.dilation[axis]) as isize;
                start % window.stride[axis] as isize == 0
            };
            let is_beyond = |axis: usize| {
                let padding = window.padding[axis];
                let start =
                    (x[2 + axis] + padding[0]).checked_sub(w[2 + axis] * window.dilation[axis]);
                let padded = images.shape[2 + axis] + padding[0] + padding[1];
                start.is_none_or(|start| start + window.span(axis) > padded)
            };
            if lands(0) && lands(1) && (is_beyond(0) || is_beyond(1)) {
                add_at(images, &x, 0.0 * weights.at(&w).real());
            }
        }
    }
}

pub fn pool(op: &Pooling, inputs: &[Tensor]) -> Tensor {
    let mut sums = zeros_for(op.clone(), inputs);
    let [images, pooled] = op.arrange(inputs, &sums).map(|x| x.shape.clone());
    let (leading, values) = (images.len() - 2, &inputs[inputs.len() - 1]);
    for at in indices(&pooled) {
        let inside = pixels(&op.window, &at[leading..], &images[leading..])
            .into_iter()
            .flatten();
        let mut pixels: Vec<_> = inside
            .map(|pixel| [&at[..leading], &pixel].concat())
            .collect();
        if !matches!(op.form, PoolingForm::Sum | PoolingForm::Spread(_)) {
            let value = |pixel: &[usize]| inputs[0].at(pixel).real();
            let largest = pixels
                .iter()
                .map(|p| value(p))
                .fold(f64::NEG_INFINITY, f64::max);
            let nan = pixels.iter().rfind(|p| value(p).is_nan());
            pixels = Vec::from_iter(nan.or(pixels.iter().find(|p| value(p) == largest)).cloned());
        }
        for pixel in &pixels {
            match op.form {
                PoolingForm::Route | PoolingForm::Spread(_) => {
                    add_at(&mut sums, pixel, values.at(&at).real());
                }
                _ => add_at(&mut sums, &at, values.at(pixel).real()),
            }
        }
    }
    sums
}
