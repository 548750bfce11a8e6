//! The product where `a` has few rows, so that packing `b` would cost more than using it.
//!
//! `b` is read once, in the order in which it lies. If that is along `k`, squares of it are turned
//! in registers. A product with few columns is this one, transposed.

// Indexed loops over fixed arrays are what the compiler reliably keeps in registers.
#![allow(clippy::needless_range_loop)]

use std::{marker::PhantomData, mem::MaybeUninit, ops::Range};

use bytemuck::Zeroable;
use croton_graph::{DType, Result, ops::ReduceOp};

use super::{Matrix, PRODUCTS_PER_COST, Vector};
use crate::{
    cpu::{
        Operands, Routine, Simd, Target,
        fused::Fold,
        memory::{CACHE_LINE, Ptr},
        simd::{Loop, LoopFn},
        strided::copier,
        team::{Team, Workspace, runs_of},
        tree::Tree,
    },
    view::View,
};

/// Rows of `b` that are read side by side: few enough for the prefetcher and the cache's ways.
const STREAMS: usize = 8;
/// Cache lines by which each vector of a strip trails the one before, to fall in other sets.
const LAG: usize = 8;
/// Keeps a block's sums in the first-level cache.
const MAX_BLOCK_BYTES: usize = 16 << 10;
/// A smaller `b` stays in cache, where packing it is cheap.
const MIN_ELEMENTS: usize = 1 << 12;

/// Makes one chain for each row, in `strips` of columns. Strides are in bytes.
struct Strips {
    /// For each index of `k`, its element of every row.
    a: Ptr,
    b: Ptr,
    b_row: isize,
    b_column: isize,
    depth: usize,
    strips: usize,
    /// The first column of the last strip, which may overlap the one before it.
    last: usize,
    /// Rows of whole strips.
    sums: Ptr,
    sums_row: usize,
}

/// A strip is `WIDTH` vectors wide. The side of a vector's square must be its lanes.
struct Strip<V, const HEIGHT: usize, const WIDTH: usize>(PhantomData<V>);

impl<V: Vector, const HEIGHT: usize, const WIDTH: usize> Strip<V, HEIGHT, WIDTH> {
    const SIZE: usize = size_of::<V::Element>();

    /// Adds the products of one index of `k`, in one vector of the strip.
    #[inline(always)]
    unsafe fn step(sums: &mut [[V; WIDTH]; HEIGHT], vector: usize, a: Ptr, factor: V) {
        for row in 0..HEIGHT {
            // SAFETY: the contract of `Strips`.
            unsafe {
                let x = V::splat((a + row * Self::SIZE).cast::<V::Element>().read());
                sums[row][vector] = x.multiply_add(factor, sums[row][vector]);
            }
        }
    }

    #[inline(always)]
    unsafe fn store(sums: &[[V; WIDTH]; HEIGHT], to: Ptr, row_bytes: usize) {
        for row in 0..HEIGHT {
            for vector in 0..WIDTH {
                // SAFETY: the contract of `Strips`.
                unsafe { sums[row][vector].store(to + row * row_bytes + vector * size_of::<V>()) };
            }
        }
    }

    /// Where the rows of `b` are dense.
    #[inline(always)]
    unsafe fn across(args: &Strips) {
        let &Strips { a, b, b_row, depth, strips, last, sums_row, .. } = args;
        // SAFETY: the contract of `Strips`.
        unsafe {
            for run in runs_of(STREAMS, 0..depth) {
                for strip in 0..strips {
                    let own = args.sums + strip * WIDTH * size_of::<V>();
                    let mut sums = [[V::splat(V::Element::zeroed()); WIDTH]; HEIGHT];
                    if run.start > 0 {
                        for row in 0..HEIGHT {
                            for vector in 0..WIDTH {
                                sums[row][vector] =
                                    V::load(own + row * sums_row + vector * size_of::<V>());
                            }
                        }
                    }
                    let first = b + last.min(strip * WIDTH * V::LANES) * Self::SIZE;
                    for k in run.clone() {
                        let factors = first.offset(k as isize * b_row);
                        if HEIGHT > 2 {
                            factors.offset(STREAMS as isize * b_row).prefetch_far();
                        }
                        for vector in 0..WIDTH {
                            let factor = V::load(factors + vector * size_of::<V>());
                            Self::step(&mut sums, vector, a + k * HEIGHT * Self::SIZE, factor);
                        }
                    }
                    Self::store(&sums, own, sums_row);
                }
            }
        }
    }

    /// Where the columns of `b` are dense.
    #[inline(always)]
    unsafe fn along(args: &Strips) {
        let &Strips { a, b, b_column, depth, strips, last, sums_row, .. } = args;
        let (line, column) =
            (CACHE_LINE / Self::SIZE, |from: Ptr, nth: usize| from.offset(nth as isize * b_column));
        let mut turned = [MaybeUninit::<V>::uninit(); 8];
        let turned = Ptr::of(&mut turned);
        // SAFETY: the contract of `Strips`. No vector here has more than 8 lanes, and each part of
        // `turned` is written before it is read.
        unsafe {
            for strip in 0..strips {
                let first = column(b, last.min(strip * WIDTH * V::LANES));
                let mut sums = [[V::splat(V::Element::zeroed()); WIDTH]; HEIGHT];
                // A line is used up at once, since columns a power of two apart evict each other.
                for turn in 0..depth / line + (WIDTH - 1) * LAG {
                    for vector in 0..WIDTH {
                        let nth = turn.wrapping_sub(vector * LAG);
                        if nth >= depth / line {
                            continue;
                        }
                        let from = column(first, vector * V::LANES);
                        let ahead = match (nth + LAG / 2).checked_sub(depth / line) {
                            None => from + (nth + LAG / 2) * CACHE_LINE,
                            Some(past) => column(from, WIDTH * V::LANES) + past * CACHE_LINE,
                        };
                        for lane in 0..V::LANES {
                            column(ahead, lane).prefetch();
                        }
                        for square in 0..line / V::LANES {
                            let k = nth * line + square * V::LANES;
                            V::transpose(from + k * Self::SIZE, b_column, turned, size_of::<V>());
                            for at in 0..V::LANES {
                                let factor = V::load(turned + at * size_of::<V>());
                                Self::step(
                                    &mut sums,
                                    vector,
                                    a + (k + at) * HEIGHT * Self::SIZE,
                                    factor,
                                );
                            }
                        }
                    }
                }
                for k in depth - depth % line..depth {
                    for vector in 0..WIDTH {
                        let mut factor = V::splat(V::Element::zeroed());
                        for lane in 0..V::LANES {
                            let element = column(first, vector * V::LANES + lane) + k * Self::SIZE;
                            (&raw mut factor)
                                .cast::<V::Element>()
                                .add(lane)
                                .write(element.cast::<V::Element>().read());
                        }
                        Self::step(&mut sums, vector, a + k * HEIGHT * Self::SIZE, factor);
                    }
                }
                Self::store(&sums, args.sums + strip * WIDTH * size_of::<V>(), sums_row);
            }
        }
    }
}

impl<V: Vector, const HEIGHT: usize, const WIDTH: usize> Loop for Strip<V, HEIGHT, WIDTH> {
    type Args = Strips;

    #[inline(always)]
    unsafe fn run(args: &Strips) {
        // SAFETY: the contract of `Strips`, one of whose strides is an element.
        unsafe {
            if args.b_column == Self::SIZE as isize {
                Self::across(args)
            } else {
                Self::along(args)
            }
        }
    }
}

/// The loop for this many rows, with its height and its columns. Memory is what they wait for, so
/// wider vectors would gain little.
#[cfg(target_arch = "x86_64")]
fn strip_for(rows: usize, dtype: DType, simd: Simd) -> Option<(LoopFn<Strips>, usize, usize)> {
    use std::arch::x86_64::{__m256, __m256d};
    fn of<V: Vector>(rows: usize) -> Option<(LoopFn<Strips>, usize, usize)> {
        macro_rules! strips {
            ($($height:literal by $width:literal),+) => {
                [$((Strip::<V, $height, $width>::avx2 as LoopFn<Strips>, $height, $width * V::LANES)),+]
            };
        }
        strips!(1 by 2, 2 by 2, 4 by 2, 6 by 1, 8 by 1, 10 by 1, 12 by 1)
            .into_iter()
            .find(|strip| strip.1 >= rows)
    }
    match dtype {
        DType::Float32 if simd >= Simd::Avx2 => of::<__m256>(rows),
        DType::Float64 if simd >= Simd::Avx2 => of::<__m256d>(rows),
        _ => None,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn strip_for(_: usize, _: DType, _: Simd) -> Option<(LoopFn<Strips>, usize, usize)> {
    None
}

pub struct Thin {
    multiply: LoopFn<Strips>,
    sum: Fold,
    /// Of a strip.
    height: usize,
    width: usize,
    matrices: [Matrix; 3],
    transposed: bool,
    m: usize,
    n: usize,
    k: usize,
    chain: usize,
    /// Strips in a block.
    block: usize,
}

impl Thin {
    /// `None` where the usual routine is faster.
    pub(super) fn new(views: [&View; 3], chain: usize, target: Target) -> Option<Self> {
        let (dtype, rank) = (views[2].dtype, views[2].axes.len());
        let [m, n] = [rank - 2, rank - 1].map(|axis| views[2].axes[axis].len);
        let (k, [a, b, c]) = (views[0].axes[rank - 1].len, views.map(Matrix::of));
        let (transposed, is_single) = (n < m, views[2].count() == m * n);
        let (matrices, m, n) = match transposed {
            true => ([b, a, c].map(Matrix::transposed), n, m),
            false => ([a, b, c], m, n),
        };
        let (multiply, height, width) = strip_for(m, dtype, target.simd)?;
        let is_dense = matrices[1].row == 1 || matrices[1].column == 1;
        (is_single && is_dense && n >= width && n * k >= MIN_ELEMENTS).then_some(())?;
        let strips = n.div_ceil(width);
        let blocks = strips.div_ceil(MAX_BLOCK_BYTES / (height * width * dtype.size()));
        Some(Self {
            sum: Fold::new(ReduceOp::Sum, dtype, target.simd).ok()?,
            block: strips.div_ceil(blocks.next_multiple_of(target.threads)),
            multiply,
            height,
            width,
            matrices,
            transposed,
            m,
            n,
            k,
            chain,
        })
    }

    /// # Safety
    /// These must be the packed `a`, `b` and `c`, and those columns and `workspace` this thread's.
    unsafe fn compute(&self, columns: Range<usize>, [a, b, c]: [Ptr; 3], workspace: Ptr) {
        let (size, [_, of_b, of_c]) = (self.sum.size, &self.matrices);
        let (strips, [b_row, b_column]) = (
            columns.len().div_ceil(self.width),
            [of_b.row, of_b.column].map(|stride| stride * size as isize),
        );
        // The last strip ends at the last column, even if it then starts in the block before.
        let (last, padded) = (columns.end - self.width, strips * self.width);
        let first = columns.start.min(last);
        // SAFETY: the caller's promise; the workspace has room for the tree.
        unsafe {
            let mut tree = Tree::new(self.sum, workspace, self.height * padded);
            for chain in runs_of(self.chain, 0..self.k) {
                (self.multiply)(&Strips {
                    a: a + chain.start * self.height * size,
                    b: b.offset(chain.start as isize * b_row + first as isize * b_column),
                    b_row,
                    b_column,
                    depth: chain.len(),
                    strips,
                    last: last - first,
                    sums: tree.next_leaf(),
                    sums_row: padded * size,
                });
                tree.push();
            }
            let (sums, whole) = (tree.finish(), columns.len() - columns.len() % self.width);
            let rest = columns.len() - whole;
            for (column, staged, len) in [(0, 0, whole), (whole, padded - rest, rest)] {
                let to = c.offset((columns.start + column) as isize * of_c.column * size as isize);
                copier(size)(
                    (to, [of_c.row, of_c.column]),
                    (sums + staged * size, [padded as isize, 1]),
                    [self.m, len],
                );
            }
        }
    }
}

impl Routine for Thin {
    fn workspace(&self) -> Workspace {
        let leaf = self.height * self.block * self.width * self.sum.size;
        Workspace {
            per_thread: Tree::depth(self.k.div_ceil(self.chain)) * leaf,
            shared: self.k * self.height * self.sum.size,
        }
    }

    unsafe fn run(&self, Operands { reads, writes }: &Operands, team: &mut Team) -> Result<()> {
        let (first, packed, size) = (usize::from(self.transposed), team.shared(), self.sum.size);
        let (of_a, block) = (&self.matrices[0], self.block * self.width);
        // SAFETY: the shared workspace holds `k` times the height.
        unsafe {
            if self.m < self.height {
                packed.slice_mut::<u8>(self.k * self.height * size).fill(0);
            }
            copier(size)(
                (packed, [1, self.height as isize]),
                (reads[first], [of_a.row, of_a.column]),
                [self.m, self.k],
            );
        }
        let cost = block * self.k * (1 + self.height / PRODUCTS_PER_COST);
        team.split(self.n.div_ceil(block), cost, &|blocks, workspace| {
            for columns in runs_of(block, blocks.start * block..self.n.min(blocks.end * block)) {
                // SAFETY: the blocks of `c` are disjoint, and each is in one task.
                unsafe { self.compute(columns, [packed, reads[1 - first], writes[0]], workspace) };
            }
        });
        Ok(())
    }
}
