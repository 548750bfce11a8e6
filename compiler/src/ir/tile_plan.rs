//! How the tensor cores go through an implicit GEMM. None of it changes a bit.

/// A stage holds this many bytes of terms for each row and column of a tile.
pub const ROW_BYTES: usize = 128;
/// The shared memory of barriers and of the epilogue, as the kernel lays it out.
pub const FIXED_BYTES: usize = 256 + 8 * 8 * 72 * 4;

/// How a factor reaches shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loading {
    /// By the copy engine. It gives zeros past the end of each run of so many terms.
    Boxes {
        is_transposed: bool,
        run_len: usize,
    },
    /// 16 bytes at a time, along its terms or else along its rows.
    Chunks {
        is_transposed: bool,
    },
    Elements,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TilePlan {
    pub rows: usize,
    pub columns: usize,
    /// Whether each of two warpgroups has a tile of its own. Otherwise each makes half the rows.
    pub take_turns: bool,
    pub has_wgmma: bool,
    pub loadings: [Loading; 2],
    pub stages: usize,
    pub blocks: usize,
}

impl TilePlan {
    pub fn shared_bytes(&self) -> usize {
        self.stages * (self.rows + self.columns) * ROW_BYTES + FIXED_BYTES
    }

    /// The rows of one warpgroup.
    pub fn group_rows(&self) -> usize {
        self.rows / if self.take_turns { 1 } else { 2 }
    }

    /// The float32s that all blocks hold at one time.
    pub(crate) fn sums(&self) -> usize {
        self.blocks * 2 * self.group_rows() * self.columns
    }
}
