//! Arg-reductions and running sums, along the middle axis of `[outer, len, inner]`.

use croton_compiler::{ir::Scan, view::View};
use croton_graph::{
    Element, Result,
    ops::{BinaryOp, CUMSUM_BLOCK, CompareOp},
    with_element,
};

use super::{Operands, Routine, memory::Ptr, team::Team};

/// Neighbouring columns that are scanned together.
const STRIP: usize = 256;

/// `len` rows of `width` elements, `stride` elements apart.
#[derive(Clone, Copy)]
struct Strip {
    elements: Ptr,
    /// One row for an arg-reduction, and otherwise the shape and the stride of the elements.
    results: Ptr,
    len: usize,
    width: usize,
    stride: usize,
}

pub struct Scanner {
    scan: Scan,
    run: unsafe fn(Strip),
    size: usize,
    shape: [usize; 3],
}

impl Scanner {
    pub fn new(scan: Scan, x: &View) -> Self {
        let run = with_element!(x.dtype, T => match scan {
            Scan::Arg { largest: true } => first_extreme::<T, true> as unsafe fn(Strip),
            Scan::Arg { largest: false } => first_extreme::<T, false>,
            Scan::Cumsum => running_sums::<T>,
        });
        let shape = std::array::from_fn(|axis| x.axes[axis].len);
        Self {
            scan,
            run,
            size: x.dtype.size(),
            shape,
        }
    }
}

impl Routine for Scanner {
    unsafe fn run(&self, Operands { reads, writes, .. }: &Operands, team: &mut Team) -> Result<()> {
        let [outer, len, inner] = self.shape;
        let strips = inner.div_ceil(STRIP);
        team.each(outer * strips, 8 * len * inner.min(STRIP), |strip, _| {
            let (plane, column) = (strip / strips, strip % strips * STRIP);
            let offset = (plane * len * inner + column) * self.size;
            let results = match self.scan {
                Scan::Arg { .. } => writes[0] + (plane * inner + column) * size_of::<i64>(),
                Scan::Cumsum => writes[0] + offset,
            };
            let (elements, width) = (reads[0] + offset, STRIP.min(inner - column));
            // SAFETY: the strip lies within both views, and no other shares its results.
            unsafe {
                (self.run)(Strip {
                    elements,
                    results,
                    len,
                    width,
                    stride: inner,
                })
            };
        });
        Ok(())
    }
}

unsafe fn first_extreme<T: Element, const LARGEST: bool>(strip: Strip) {
    let Strip {
        elements,
        results,
        len,
        width,
        stride,
    } = strip;
    // SAFETY: `Scanner::run` gives `len` rows of `width` elements, and a row of results that no
    // other task has.
    let (elements, results) = unsafe {
        (
            elements.slice::<T>((len - 1) * stride + width),
            results.slice_mut::<i64>(width),
        )
    };
    let beats = |new: T, best: T| {
        let (low, high) = if LARGEST { (best, new) } else { (new, best) };
        !best.is_nan() & (new.is_nan() | low.compare(CompareOp::Lt, high))
    };
    if stride == 1 {
        let better = |best: (i64, T), new: (i64, T)| if beats(new.1, best.1) { new } else { best };
        results[0] = (0..)
            .zip(elements.iter().copied())
            .fold((0, elements[0]), better)
            .0;
        return;
    }
    let mut bests = [elements[0]; STRIP];
    bests[..width].copy_from_slice(&elements[..width]);
    results.fill(0);
    for (index, row) in (0..).zip(elements.chunks(stride)) {
        for ((result, best), &new) in results.iter_mut().zip(&mut bests).zip(row) {
            if beats(new, *best) {
                (*result, *best) = (index, new);
            }
        }
    }
}

unsafe fn running_sums<T: Element>(
    Strip {
        elements,
        results,
        len,
        width,
        stride,
    }: Strip,
) {
    let add = |sums: &mut [T], earlier: &[T], row: usize| {
        let offset = row * stride * size_of::<T>();
        // SAFETY: `Scanner::run` gives this row in both tensors, which are apart, and no other task
        // has its results.
        let (row, results) = unsafe {
            (
                (elements + offset).slice::<T>(sums.len()),
                (results + offset).slice_mut(sums.len()),
            )
        };
        for (((sum, earlier), &element), result) in
            sums.iter_mut().zip(earlier).zip(row).zip(results)
        {
            *sum = sum.binary(BinaryOp::Add, element);
            *result = earlier.binary(BinaryOp::Add, *sum);
        }
    };
    let mut totals = Totals::default();
    // A short line on its own should not pay to clear a whole strip.
    let (mut alone, mut strip);
    let (sums, earlier) = if width == 1 {
        alone = [T::zeroed(); 2];
        alone.split_at_mut(1)
    } else {
        strip = [T::zeroed(); 2 * STRIP];
        strip[..2 * width].split_at_mut(width)
    };
    for first in (0..len).step_by(CUMSUM_BLOCK) {
        if first > 0 {
            totals.push(sums, earlier);
            sums.fill(T::zeroed());
        }
        let rows = first..len.min(first + CUMSUM_BLOCK);
        if width == 1 {
            // Apart, so that the sum stays in a register.
            let mut sum = [T::zeroed()];
            rows.for_each(|row| add(&mut sum, &[earlier[0]], row));
            sums[0] = sum[0];
        } else {
            rows.for_each(|row| add(sums, earlier, row));
        }
    }
}

/// The running sums of blocks' totals, which have blocks of their own.
struct Totals<T> {
    sums: Vec<T>,
    earlier: Vec<T>,
    count: usize,
    above: Option<Box<Self>>,
}

impl<T> Default for Totals<T> {
    fn default() -> Self {
        Self {
            sums: Vec::new(),
            earlier: Vec::new(),
            count: 0,
            above: None,
        }
    }
}

impl<T: Element> Totals<T> {
    /// Takes the next row of totals, and gives the running sums up to it.
    fn push(&mut self, totals: &[T], running: &mut [T]) {
        if self.count == CUMSUM_BLOCK {
            self.above
                .get_or_insert_default()
                .push(&self.sums, &mut self.earlier);
            self.sums.clear();
            self.count = 0;
        }
        self.sums.resize(totals.len(), T::zeroed());
        self.earlier.resize(totals.len(), T::zeroed());
        self.count += 1;
        for (at, &total) in totals.iter().enumerate() {
            self.sums[at] = self.sums[at].binary(BinaryOp::Add, total);
            running[at] = self.earlier[at].binary(BinaryOp::Add, self.sums[at]);
        }
    }
}
