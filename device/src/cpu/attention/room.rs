//! A thread's workspace, dealt out in pieces, and the sums that wait in it.

use croton_graph::ops::BlockedSoftmax;

pub const BLOCK: usize = BlockedSoftmax::BLOCK;
/// The float32s in the widest vector.
pub const VECTOR: usize = 16;

/// One number for each query of a block.
pub type Lanes<T = f32> = [T; BLOCK];

/// Each piece is whole vectors, and holds whatever was there before.
pub struct Room<'a>(pub &'a mut [f32]);

impl<'a> Room<'a> {
    pub fn take(&mut self, len: usize) -> &'a mut [f32] {
        let (taken, rest) = std::mem::take(&mut self.0).split_at_mut(len);
        self.0 = rest;
        taken
    }

    pub fn zeros(&mut self, len: usize) -> &'a mut [f32] {
        let taken = self.take(len);
        taken.fill(0.0);
        taken
    }

    pub fn lanes(&mut self, rows: usize) -> &'a mut [Lanes] {
        self.take(rows * BLOCK).as_chunks_mut().0
    }

    /// What is left, for a while.
    pub fn rest(&mut self) -> Room<'_> {
        Room(self.0)
    }
}

/// Arrays of sums that meet in the fixed tree. A finished subtree waits at its height.
pub struct Tree<'a> {
    /// The leaf that is being made.
    pub leaf: &'a mut [f32],
    waiting: &'a mut [f32],
    finished: usize,
}

impl<'a> Tree<'a> {
    /// The arrays that so many leaves need.
    pub fn arrays(leaves: usize) -> usize {
        1 + leaves.next_power_of_two().ilog2() as usize
    }

    pub fn new(room: &mut Room<'a>, len: usize, leaves: usize) -> Self {
        let (leaf, waiting) = room.take(len * Self::arrays(leaves)).split_at_mut(len);
        Self {
            leaf,
            waiting,
            finished: 0,
        }
    }

    #[inline(always)]
    fn join(&mut self, height: usize) {
        let left = &self.waiting[height * self.leaf.len()..];
        for (sum, x) in self.leaf.iter_mut().zip(left) {
            *sum += x;
        }
    }

    /// Finishes a leaf that is not the last.
    #[inline(always)]
    pub fn push(&mut self) {
        let (height, len) = (self.finished.trailing_ones() as usize, self.leaf.len());
        for lower in 0..height {
            self.join(lower);
        }
        self.waiting[height * len..][..len].copy_from_slice(self.leaf);
        self.finished += 1;
    }

    /// Finishes the last leaf.
    #[inline(always)]
    pub fn total(mut self) -> &'a [f32] {
        while self.finished > 0 {
            self.join(self.finished.trailing_zeros() as usize);
            self.finished &= self.finished - 1;
        }
        self.leaf
    }
}
