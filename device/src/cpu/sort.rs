//! Sorts each row's positions, by keys whose order as integers is that of the elements.

use croton_compiler::view::View;
use croton_graph::{Element, Result, Scalar, with_element};

use super::{
    Operands, Routine,
    memory::Ptr,
    team::{Team, Workspace},
};

/// Simple operations that it takes to place an element, roughly.
const SORT_COST: usize = 64;
const SIGN: u64 = 1 << 63;

fn key<T: Element>(element: T) -> u64 {
    match element.to_scalar() {
        Scalar::Unsigned(value) => value,
        Scalar::Signed(value) => value as u64 ^ SIGN,
        Scalar::Float(value) | Scalar::Complex(value, _) => {
            // Adding 0 turns -0 into 0.
            let bits = (value + 0.0).to_bits();
            match (value.is_nan(), bits & SIGN) {
                (true, _) => u64::MAX,
                (false, 0) => bits | SIGN,
                (false, _) => !bits,
            }
        }
    }
}

/// Gives each entry the key of its element, with the bits of `flip` flipped, and then its position.
///
/// # Safety
/// `row` must hold an element for each entry.
unsafe fn fill<T: Element>(row: Ptr, entries: &mut [u128], flip: u64) {
    // SAFETY: the caller gives so many elements, which nothing writes during the kernel.
    let row = unsafe { row.slice::<T>(entries.len()) };
    for (position, (entry, &element)) in entries.iter_mut().zip(row).enumerate() {
        *entry = u128::from(key(element) ^ flip) << 64 | position as u128;
    }
}

pub struct Sorter {
    fill: unsafe fn(Ptr, &mut [u128], u64),
    flip: u64,
    size: usize,
    rows: usize,
    len: usize,
    kept: usize,
}

impl Sorter {
    pub fn new(descending: bool, x: &View, order: &View) -> Self {
        Self {
            fill: with_element!(x.dtype, T => fill::<T> as unsafe fn(Ptr, &mut [u128], u64)),
            flip: if descending { u64::MAX } else { 0 },
            size: x.dtype.size(),
            rows: x.axes[0].len,
            len: x.axes[1].len,
            kept: order.axes[1].len,
        }
    }
}

impl Routine for Sorter {
    fn workspace(&self) -> Workspace {
        Workspace {
            per_thread: self.len * size_of::<u128>(),
            shared: 0,
        }
    }

    unsafe fn run(&self, Operands { reads, writes, .. }: &Operands, team: &mut Team) -> Result<()> {
        let (len, kept) = (self.len, self.kept);
        team.each(self.rows, len * SORT_COST, |row, workspace| {
            // SAFETY: the row lies within both views, its positions are this task's, and the
            // thread's workspace holds an entry for each element.
            let (entries, order) = unsafe {
                let entries = workspace.slice_mut::<u128>(len);
                (self.fill)(reads[0] + row * len * self.size, entries, self.flip);
                let order = writes[0] + row * kept * size_of::<i64>();
                (entries, order.slice_mut::<i64>(kept))
            };
            // No two entries are equal, so every algorithm gives the stable order.
            if kept < len {
                entries.select_nth_unstable(kept);
            }
            entries[..kept].sort_unstable();
            for (position, entry) in order.iter_mut().zip(entries) {
                *position = *entry as i64;
            }
        });
        Ok(())
    }
}
