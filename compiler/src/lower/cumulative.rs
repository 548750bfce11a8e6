//! Lowers cumulative sums and arg-reductions. On a grid, many threads share a long line.

use croton_graph::{DType, Node, Result, ops::CUMSUM_BLOCK};

use super::Lowering;
use crate::{
    ir::{GridKernel, Kernel, Scan},
    view::View,
};

/// One thread searches a line of up to this length. Where several do, each takes at least a quarter.
const SEARCHED_ALONE: usize = 64;
/// So many threads keep a GPU busy, and so many neighbours read whole lines of its cache.
const ENOUGH_THREADS: usize = 1 << 18;
const NEIGHBOURS: usize = 32;

fn lengths(x: &View) -> [usize; 3] {
    [0, 1, 2].map(|axis| x.axes[axis].len)
}

impl Lowering<'_> {
    pub(super) fn scan(&mut self, scan: Scan, axis: usize, node: &Node) -> Result<View> {
        let x = self.dense(node.inputs[0])?;
        let shape = x.shape();
        let folded = [
            shape[..axis].iter().product(),
            shape[axis],
            shape[axis + 1..].iter().product(),
        ];
        let x = View {
            offset: x.offset,
            ..View::dense(x.buffer, x.dtype, &folded)
        };
        let reads = match scan {
            _ if !self.target.is_grid() || x.count() == 0 => vec![x],
            Scan::Cumsum => self.with_earlier_totals(x),
            Scan::Arg { .. } => self.finalists(scan, x),
        };
        self.kernel_for(node, Kernel::Scan(scan), reads)
    }

    /// What a cumulative sum of `x` reads.
    fn with_earlier_totals(&mut self, x: View) -> Vec<View> {
        let [outer, len, inner] = lengths(&x);
        if len <= CUMSUM_BLOCK {
            return vec![x];
        }
        let shape = [outer, len.div_ceil(CUMSUM_BLOCK), inner];
        let [totals, sums] = [(); 2].map(|()| self.temporary(x.dtype, &shape));
        self.launch(
            Kernel::Grid(GridKernel::BlockTotals),
            vec![x.clone()],
            vec![totals.clone()],
        );
        let reads = self.with_earlier_totals(totals);
        self.launch(Kernel::Scan(Scan::Cumsum), reads, vec![sums.clone()]);
        vec![x, sums]
    }

    /// The few values of each line that may be its best, and then their indices, unless they are all of it.
    fn finalists(&mut self, scan: Scan, x: View) -> Vec<View> {
        let mut reads = vec![x];
        loop {
            let [outer, len, inner] = lengths(&reads[0]);
            let wanted = (ENOUGH_THREADS / (outer * inner)).max(NEIGHBOURS / inner);
            if len <= SEARCHED_ALONE || wanted <= 1 {
                return reads;
            }
            let shape = [outer, wanted.min(len / (SEARCHED_ALONE / 4)), inner];
            let [indices, values] =
                [DType::Int64, reads[0].dtype].map(|dtype| self.temporary(dtype, &shape));
            self.launch(
                Kernel::Scan(scan),
                reads,
                vec![indices.clone(), values.clone()],
            );
            reads = vec![values, indices];
        }
    }
}
