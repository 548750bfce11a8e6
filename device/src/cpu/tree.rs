//! Combines vectors in the fixed tree of [`croton_graph::tree`], as they arrive.
//!
//! That tree is a binary counter: after leaf number `n`, counted from 1, as many subtrees are
//! complete as `n` has trailing zeros. So a stack as deep as `n` has bits is enough.

use super::{fold::Fold, memory::Ptr};

pub struct Tree {
    fold: Fold,
    stack: Ptr,
    /// Elements in a leaf.
    width: usize,
    height: usize,
    leaves: usize,
}

impl Tree {
    /// How many leaves the stack must have room for.
    pub fn depth(leaves: usize) -> usize {
        leaves.max(1).ilog2() as usize + 1
    }

    /// # Safety
    /// While the tree is used, `stack` must be its own, with room for [`Self::depth`] leaves of
    /// `width` elements.
    pub unsafe fn new(fold: Fold, stack: Ptr, width: usize) -> Self {
        Self {
            fold,
            stack,
            width,
            height: 0,
            leaves: 0,
        }
    }

    /// Where the next leaf is to be written.
    pub fn next_leaf(&self) -> Ptr {
        self.stack + self.height * self.width * self.fold.size
    }

    /// Takes in the leaf at [`Self::next_leaf`].
    pub fn push(&mut self) {
        self.leaves += 1;
        self.push_merging(self.leaves.trailing_zeros() as usize);
    }

    /// As [`Self::push`], for a caller that walks a [`SumOrder`](croton_compiler::ir::SumOrder).
    pub fn push_merging(&mut self, merges: usize) {
        self.height += 1;
        (0..merges).for_each(|_| self.merge());
    }

    /// # Safety
    /// `leaf` must point to a leaf's elements.
    pub unsafe fn push_copy(&mut self, leaf: Ptr) {
        // SAFETY: the caller gives a whole leaf, and `new` required room for it on the stack.
        unsafe {
            self.next_leaf()
                .copy_from(leaf, self.width * self.fold.size)
        };
        self.push();
    }

    /// Gives the root, which stays until the next leaf is written, and starts a new tree.
    pub fn finish(&mut self) -> Ptr {
        (1..self.height).for_each(|_| self.merge());
        (self.height, self.leaves) = (0, 0);
        self.stack
    }

    fn merge(&mut self) {
        self.height -= 1;
        let right = self.next_leaf();
        let left = right.offset(-((self.width * self.fold.size) as isize));
        // SAFETY: these are the top two entries of the stack.
        unsafe { self.fold.rows(left, right, self.width, self.width) };
    }
}
