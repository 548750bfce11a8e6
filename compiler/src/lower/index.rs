//! Lowers gathers and scatter-adds, and the check of their indices.

use croton_graph::{
    DType, Node, Result,
    ops::{Elementwise, Index, IndexLayout, Indexing},
};

use super::Lowering;
use crate::{
    expand::Sharded,
    ir::{Formula, GridKernel, Kernel},
    schedule::{Action, Step},
    view::View,
};

/// A block checks at least this many indices, and the host reads at most this many verdicts.
const CHECKED_TOGETHER: usize = 4096;
const MAX_VERDICTS: usize = 256;
/// A scatter-add is cut into pieces of at least this many picks, within this many elements in all.
const LEAST_PICKS: usize = 256;
const SCATTERED_ELEMENTS: usize = 1 << 22;
/// With so many picks and elements in an item, the picks are searched once for all those elements.
const LEAST_LINKED: usize = 16;

impl Lowering<'_> {
    pub(super) fn index(&mut self, op: &Index, node: &Node, sharded: &Sharded<'_>) -> Result<View> {
        let (indexing, table) = match *op {
            Index::Gather(indexing) => (indexing, self.graph.ty(node.inputs[0])),
            Index::ScatterAdd { indexing, .. } => (indexing, &node.types[0]),
        };
        let indices = self.graph.ty(node.inputs[1]).fixed_shape()?;
        let layout = indexing.layout(&table.fixed_shape()?, &indices);
        let kernel = match op {
            Index::Gather(_) => Kernel::Gather { indexing, layout },
            _ => Kernel::ScatterAdd {
                indexing,
                layout,
                chain: sharded.shard_len(layout.picks),
            },
        };
        if !self.target.is_grid() {
            // It runs even if its output is empty or unused, since an index may be out of range.
            let action = Action::Launch(kernel, Some(Box::new(node.clone())));
            return Ok(self.step_for(node, action)?.remove(0));
        }
        let (reads, result) = (
            self.dense_inputs(node)?,
            self.temporary_for(&node.types[0])?,
        );
        self.check_indices(&reads[1], indexing, layout.choices, node);
        match kernel {
            Kernel::ScatterAdd { .. } if result.count() > 0 => {
                self.split_scatter_add(indexing, layout, reads, &result);
            }
            _ => self.launch(kernel, reads, vec![result.clone()]),
        }
        Ok(result)
    }

    /// A grid's gather from a bfloat16 table, whose rows may be padded, with no float32 copy of it.
    pub(super) fn gather_as_stored(
        &mut self,
        indexing: Indexing,
        node: &Node,
    ) -> Result<Option<View>> {
        let [table, indices] = [self.unwidened(node.inputs[0]), node.inputs[1]];
        let shape_of = |value| self.graph.ty(value).fixed_shape();
        let (mut layout, shape) = (
            indexing.layout(&shape_of(table)?, &shape_of(indices)?),
            node.types[0].fixed_shape()?,
        );
        let (table, choices) = (self.elements(table), layout.choices);
        if !self.target.is_grid() || table.dtype == node.types[0].dtype || table.count() == 0 {
            return Ok(None);
        }
        if !table.is_dense() {
            // The padding counts as further choices, which the check of the indices refuses.
            let rows = table.reshape(&[layout.batch, choices * layout.item]);
            match rows.as_ref().map(|rows| &rows.axes[..]) {
                Some([row, column]) if column.stride == 1 && row.stride >= choices as isize => {
                    layout.choices = row.stride as usize
                }
                _ => return Ok(None),
            }
            let end = table.offset + layout.batch * layout.choices * table.dtype.size();
            if indexing.wraps || layout.item > 1 || end > self.tensors[table.buffer].bytes {
                return Ok(None);
            }
        }
        let table = View {
            offset: table.offset,
            ..View::dense(
                table.buffer,
                table.dtype,
                &[layout.batch, layout.choices, layout.item],
            )
        };
        let (indices, picked) = (self.dense(indices)?, self.temporary(table.dtype, &shape));
        self.check_indices(&indices, indexing, choices, node);
        self.launch(
            Kernel::Gather { indexing, layout },
            vec![table, indices],
            vec![picked.clone()],
        );
        let widen = Formula::Apply(Elementwise::Cast(DType::Float32));
        Ok(Some(self.apply(widen, &[picked], DType::Float32, &shape)))
    }

    fn check_indices(&mut self, indices: &View, indexing: Indexing, choices: usize, node: &Node) {
        if indices.count() > 0
            && self
                .made
                .checked
                .insert((indices.coalesced(), indexing, choices))
        {
            let runs = indices.count().div_ceil(CHECKED_TOGETHER).min(MAX_VERDICTS);
            let verdicts = vec![self.temporary(DType::Int64, &[runs])];
            let kernel = Kernel::Grid(GridKernel::CheckIndices { indexing, choices });
            self.launch(kernel, vec![indices.clone()], verdicts.clone());
            let action = Action::Verify {
                indexing,
                choices,
                node: Box::new(node.clone()),
            };
            self.index_checks.push(Step {
                action,
                reads: verdicts,
                writes: Vec::new(),
            });
        }
    }

    /// In pieces, a row that is picked often does not keep one thread busy for long.
    fn split_scatter_add(
        &mut self,
        indexing: Indexing,
        layout: IndexLayout,
        mut reads: Vec<View>,
        table: &View,
    ) {
        let pieces = (layout.picks / LEAST_PICKS)
            .min(SCATTERED_ELEMENTS / table.count())
            .max(1);
        let piece = layout.picks.div_ceil(pieces).max(1);
        let pieces = layout.picks.div_ceil(piece).max(1);
        if layout.item >= LEAST_LINKED && piece >= LEAST_LINKED {
            let links = (pieces * layout.choices + layout.picks) * layout.batch;
            let links = self.temporary(DType::Int64, &[links]);
            let link = Kernel::Grid(GridKernel::LinkPicks {
                indexing,
                layout,
                piece,
            });
            self.launch(link, vec![reads[1].clone()], vec![links.clone()]);
            reads.push(links);
        }
        let kernel = Kernel::Grid(GridKernel::ScatterAdd {
            indexing,
            layout,
            piece,
        });
        self.split_sum(pieces, table, |own, sums| {
            own.launch(kernel, reads, vec![sums.clone()])
        });
    }
}
