//! Strided windows on buffers, through which movement ops cost nothing.

use std::ops::Range;

use croton_graph::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub len: usize,
    /// In elements. Zero repeats, and a negative stride runs backwards.
    pub stride: isize,
}

impl Axis {
    pub const SINGLE: Self = Self { len: 1, stride: 0 };
}

/// The axes of a row-major tensor.
pub fn row_major(shape: &[usize]) -> Vec<Axis> {
    let mut axes: Vec<_> = shape.iter().map(|&len| Axis { len, stride: 1 }).collect();
    for inner in (1..axes.len()).rev() {
        axes[inner - 1].stride = axes[inner].stride * axes[inner].len as isize;
    }
    axes
}

/// The fewest axes that visit the same elements in the same order.
pub fn coalesce(axes: impl IntoIterator<Item = Axis>) -> Vec<Axis> {
    let mut merged: Vec<Axis> = Vec::new();
    for axis in axes.into_iter().filter(|axis| axis.len != 1) {
        match merged.last_mut() {
            Some(outer) if outer.stride == axis.stride * axis.len as isize => {
                *outer = Axis { len: outer.len * axis.len, stride: axis.stride };
            }
            _ => merged.push(axis),
        }
    }
    merged
}

pub fn count(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

/// How many elements from the first lies the one with this row-major `index`.
#[inline]
pub fn position(axes: &[Axis], mut index: usize) -> isize {
    let Some((outermost, inner)) = axes.split_first() else { return 0 };
    let mut position = 0;
    for axis in inner.iter().rev() {
        position += (index % axis.len) as isize * axis.stride;
        index /= axis.len;
    }
    position + index as isize * outermost.stride
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// One of the lowered graph's tensors and, after layout, one of the program's buffers.
    pub buffer: usize,
    /// The byte at which the first element lies.
    pub offset: usize,
    pub dtype: DType,
    pub axes: Vec<Axis>,
}

impl View {
    pub fn dense(buffer: usize, dtype: DType, shape: &[usize]) -> Self {
        Self { buffer, offset: 0, dtype, axes: row_major(shape) }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.len).collect()
    }

    pub fn count(&self) -> usize {
        count(&self.axes)
    }

    /// Whether the elements lie side by side, in row-major order.
    pub fn is_dense(&self) -> bool {
        let axes = coalesce(self.axes.iter().copied());
        self.count() == 0 || matches!(axes[..], [] | [Axis { stride: 1, .. }])
    }

    /// The bytes from the lowest element to the highest.
    pub fn span(&self) -> Range<usize> {
        if self.count() == 0 {
            return 0..0;
        }
        let size = self.dtype.size();
        let mut span = self.offset..self.offset + size;
        for axis in &self.axes {
            let reach = (axis.len - 1) * axis.stride.unsigned_abs() * size;
            if axis.stride < 0 { span.start -= reach } else { span.end += reach }
        }
        span
    }

    pub fn may_overlap(&self, other: &Self) -> bool {
        let (a, b) = (self.span(), other.span());
        self.buffer == other.buffer && a.start.max(b.start) < a.end.min(b.end)
    }

    /// Whether both are dense, and give each row-major index the same bytes.
    pub fn coincides(&self, other: &Self) -> bool {
        (self.buffer, self.span(), self.count()) == (other.buffer, other.span(), other.count())
            && self.is_dense()
            && other.is_dense()
    }

    /// The same elements in another shape, if strides can describe that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut axes = row_major(shape);
        if self.count() > 0 {
            let mut unused = coalesce(self.axes.iter().copied());
            for axis in axes.iter_mut().rev().filter(|axis| axis.len > 1) {
                let source = unused.pop().filter(|source| source.len.is_multiple_of(axis.len))?;
                axis.stride = source.stride;
                if source.len > axis.len {
                    let stride = source.stride * axis.len as isize;
                    unused.push(Axis { len: source.len / axis.len, stride });
                }
            }
        }
        Some(Self { axes, ..*self })
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis]).collect(), ..*self }
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let repeat = |(&axis, &len): (&Axis, &usize)| {
            if axis.len == len { axis } else { Axis { len, stride: 0 } }
        };
        Self { axes: self.axes.iter().zip(shape).map(repeat).collect(), ..*self }
    }

    /// One element, seen at every index of `shape`.
    pub fn repeat(&self, shape: &[usize]) -> Self {
        Self { axes: shape.iter().map(|&len| Axis { len, stride: 0 }).collect(), ..*self }
    }

    /// The `len` indices `start, start + step, …` of an axis.
    pub fn slice(&self, axis: usize, start: usize, step: isize, len: usize) -> Self {
        let mut part = self.clone();
        let stride = self.axes[axis].stride;
        // The type rule bounds only the starts and steps that lead to an element.
        part.axes[axis] = Axis { len, stride: if len > 1 { stride * step } else { 0 } };
        if part.count() > 0 {
            let skipped = start as isize * stride * self.dtype.size() as isize;
            part.offset = self.offset.wrapping_add_signed(skipped);
        }
        part
    }
}
