//! Fills a panel with elements that may lie anywhere in a tensor, or beyond the edges of its planes.

// Indexed loops over fixed arrays are what the compiler reliably unrolls.
#![allow(clippy::needless_range_loop)]

use std::marker::PhantomData;

use super::lanes::Lanes;
use crate::cpu::{memory::Ptr, simd::Loop};

const MOST_LANES: usize = 16;

/// A distance in a tensor: in elements, and in the rows and the columns of its planes.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub offset: isize,
    pub in_plane: [isize; 2],
}

/// An element lies at a line's place plus a term's. Beyond the height and the width of `plane` it is zero.
pub struct Gathering {
    pub base: Ptr,
    pub plane: [usize; 2],
    /// At most a vector's lanes.
    pub lines: *const [Place],
    pub terms: *const [Place],
    /// Room for a vector for each term.
    pub to: Ptr,
}

pub struct Gather<V>(PhantomData<V>);

impl<V: Lanes> Loop for Gather<V> {
    type Args = Gathering;

    #[inline(always)]
    unsafe fn run(args: &Gathering) {
        // SAFETY: the maker gives both lists, room for the vectors, and a tensor that has every place
        // within its planes. Any other place reads the tensor's first element, and drops it.
        unsafe {
            // A lane without a line is outside every plane.
            let (mut offsets, mut rows, mut columns) = (
                [0; MOST_LANES],
                [isize::MIN / 2; MOST_LANES],
                [0; MOST_LANES],
            );
            for (lane, line) in (*args.lines).iter().enumerate() {
                (offsets[lane], [rows[lane], columns[lane]]) = (line.offset, line.in_plane);
            }
            let [height, width] = args.plane;
            let [down, across] = [rows, columns].map(|all| {
                let used = all[..V::LANES].iter();
                used.fold([isize::MAX, isize::MIN], |[least, most], &at| {
                    [least.min(at), most.max(at)]
                })
            });
            let are_neighbours = (1..V::LANES).all(|lane| offsets[lane] == offsets[lane - 1] + 1);
            for (nth, &Place { offset, in_plane }) in (*args.terms).iter().enumerate() {
                let to = (args.to + nth * size_of::<V>()).slice_mut::<i32>(V::LANES);
                let is_inside = |row: isize, column: isize| {
                    let (row, column) = (
                        row.wrapping_add(in_plane[0]),
                        column.wrapping_add(in_plane[1]),
                    );
                    ((row as usize) < height) & ((column as usize) < width)
                };
                let from = args.base.cast::<i32>();
                if !(is_inside(down[0], across[0]) && is_inside(down[1], across[1])) {
                    // No branch, since an edge falls at another lane each time.
                    for lane in 0..V::LANES {
                        let mask = -isize::from(is_inside(rows[lane], columns[lane]));
                        to[lane] =
                            from.offset((offsets[lane] + offset) & mask).read() & mask as i32;
                    }
                } else if are_neighbours {
                    V::load(Ptr::at(from.offset(offsets[0] + offset))).store(Ptr::of(to));
                } else {
                    for lane in 0..V::LANES {
                        to[lane] = from.offset(offsets[lane] + offset).read();
                    }
                }
            }
        }
    }
}
