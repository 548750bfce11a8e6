//! The window that convolutions and poolings slide over the last two axes.

use serde::{Deserialize, Serialize};

use crate::{Len, Result, TensorType, ensure, limits::MAX_WINDOW};

/// Each pair is for the height, then the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    /// Its taps.
    pub size: [usize; 2],
    /// From one of its positions to the next.
    pub stride: [usize; 2],
    /// From one tap to the next.
    pub dilation: [usize; 2],
    /// Before and after the image.
    pub padding: [[usize; 2]; 2],
}

impl Window {
    /// A window that takes every position inside the image.
    pub fn dense(size: [usize; 2]) -> Self {
        Self {
            size,
            stride: [1; 2],
            dilation: [1; 2],
            padding: [[0; 2]; 2],
        }
    }

    /// The other methods may assume that this passed.
    pub fn check(&self, op: &str) -> Result<()> {
        let Self {
            size,
            stride,
            dilation,
            padding,
        } = self;
        for (name, pair) in [
            ("kernel size", size),
            ("stride", stride),
            ("dilation", dilation),
        ] {
            let in_range = pair.iter().all(|value| (1..=MAX_WINDOW).contains(value));
            ensure!(
                in_range,
                Value,
                "{op} needs a {name} from 1 to {MAX_WINDOW}, but got {pair:?}"
            );
        }
        let in_range = padding
            .as_flattened()
            .iter()
            .all(|&width| width <= MAX_WINDOW);
        ensure!(
            in_range,
            Value,
            "{op} can pad by {MAX_WINDOW} at most, but got {padding:?}"
        );
        Ok(())
    }

    /// From its first tap to its last, both included.
    pub fn span(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    /// Where in an axis of `len` a tap falls, unless that is in the padding.
    pub fn source(&self, axis: usize, position: usize, tap: usize, len: usize) -> Option<usize> {
        let padded = position * self.stride[axis] + tap * self.dilation[axis];
        padded
            .checked_sub(self.padding[axis][0])
            .filter(|&at| at < len)
    }

    /// Whether a tap would fall on a pixel at some position, if the window slid on past both edges.
    pub fn is_in_step(&self, axis: usize, pixel: usize, tap: usize) -> bool {
        let distance = (pixel + self.padding[axis][0]).abs_diff(tap * self.dilation[axis]);
        distance.is_multiple_of(self.stride[axis])
    }

    /// `images`, with the number of the window's positions in place of its last two lengths.
    pub(super) fn slide(&self, op: &str, images: &TensorType) -> Result<TensorType> {
        self.check(op)?;
        ensure!(
            images.rank() >= 2,
            Shape,
            "{op} needs a height and a width, but got {images}"
        );
        let mut slid = images.clone();
        for (axis, len) in slid.shape[images.rank() - 2..].iter_mut().enumerate() {
            let [before, after] = self.padding[axis];
            let room = &(&*len + &(before + after).into()) - &self.span(axis).into();
            ensure!(
                !len.depends_on_batch(),
                Shape,
                "{op} slides along the last two axes of {images}, so the rows cannot be there"
            );
            ensure!(
                room.as_constant().is_none_or(|room| room >= 0),
                Shape,
                "{op} has a window that spans {:?}, which does not fit in {images} and its padding",
                [self.span(0), self.span(1)]
            );
            *len = &room.floor_div(&self.stride[axis].into()) + &Len::new(1);
        }
        Ok(slid)
    }
}

/// The last two of some lengths.
pub(super) fn plane_of<T: Clone>(shape: &[T]) -> [T; 2] {
    [2, 1].map(|back| shape[shape.len() - back].clone())
}

/// `ty`, with other last two lengths.
pub(super) fn with_plane(ty: &TensorType, plane: &[Len; 2]) -> TensorType {
    TensorType::new(
        ty.dtype,
        [&ty.shape[..ty.rank().saturating_sub(2)], plane].concat(),
    )
}
