//! Turns the steps that every device starts from into a GPU's.

use std::collections::HashSet;

use croton_graph::{
    DType, Kind,
    ops::{BinaryOp, Elementwise, IndexLayout, Indexing, Precision, ReduceOp},
};

use super::draft::{Draft, Item};
use crate::{
    gpu::kernel::{Formula, Geometry, GpuKernel, Level},
    kernel::{Fused, Instruction, Kernel},
    lower::{Home, Lowering},
    plan::{Action, Step},
    view::View,
};

/// A block screens at least this many indices, and the host reads at most this many verdicts.
const SCREENED_TOGETHER: usize = 4096;
const MAX_VERDICTS: usize = 256;
/// A scatter-add is cut into pieces of at least this many picks, within this many elements in all.
const LEAST_PICKS: usize = 256;
const SCATTERED_ELEMENTS: usize = 1 << 22;
/// With so many picks and elements in an item, the picks are searched once for all those elements.
const LEAST_LINKED: usize = 16;
/// So many pieces are summed by elementwise adds, which fuse with whatever reads the sum.
const ADDED_ELEMENTWISE: usize = 8;

impl Lowering<'_> {
    /// Takes the steps. Gives the new ones, and those that check the indices afterwards.
    pub(super) fn translate(&mut self) -> (Vec<Item>, Vec<Step>) {
        let (mut items, mut verdicts, mut screened) = (Vec::new(), Vec::new(), HashSet::new());
        for Step { action, reads, writes } in std::mem::take(&mut self.steps) {
            let Action::Launch(kernel, node) = action else {
                items.push(Item::Fixed(Step { action, reads, writes }));
                continue;
            };
            if let Kernel::Gather { indexing, layout } | Kernel::ScatterAdd { indexing, layout, .. } =
                kernel
                && let (Some(node), 1..) = (node, reads[1].count())
                && screened.insert((reads[1].coalesced(), indexing, layout.choices))
            {
                let (indices, choices) = (reads[1].clone(), layout.choices);
                let runs = indices.count().div_ceil(SCREENED_TOGETHER).min(MAX_VERDICTS);
                let reads = vec![self.temporary(DType::Int64, &[runs])];
                let screen = GpuKernel::Screen { indexing, choices };
                items.push(Item::kernel(screen, vec![indices], reads.clone()));
                let action = Action::Verify { indexing, choices, node };
                verdicts.push(Step { action, reads, writes: Vec::new() });
            }
            if writes.iter().any(|view| view.count() > 0) {
                self.translate_kernel(kernel, reads, writes, &mut items);
            }
        }
        (items, verdicts)
    }

    fn translate_kernel(
        &mut self,
        kernel: Kernel,
        reads: Vec<View>,
        writes: Vec<View>,
        items: &mut Vec<Item>,
    ) {
        match kernel {
            Kernel::Fused(fused) => self.translate_fused(&fused, &reads, &writes, items),
            Kernel::Round(precision) => {
                let mut draft = Draft::new(reads[0].count(), None);
                let mut term = draft.load(&reads[0], Level::Element);
                let cast = |dtype| (Formula::Apply(Elementwise::Cast(dtype)), dtype);
                for (formula, dtype) in match precision {
                    Precision::BFloat16 => vec![cast(DType::BFloat16), cast(DType::Float32)],
                    _ => vec![(Formula::RoundToTf32, DType::Float32)],
                } {
                    term = draft.add(formula, &[term], dtype, Level::Element);
                }
                draft.store(term, Level::Element, &writes[0]);
                items.push(Item::Pass(draft));
            }
            Kernel::Matmul { .. } => self.tiled_matmul(reads, &writes[0], items),
            Kernel::Convolution { op, .. } => self.tiled_convolution(&op, reads, &writes[0], items),
            Kernel::ScatterAdd { indexing, layout, .. } => {
                self.scatter_add(indexing, layout, reads, &writes[0], items);
            }
            kernel => {
                items.push(Item::Fixed(Step {
                    action: Action::Launch(kernel, None),
                    reads,
                    writes,
                }));
            }
        }
    }

    fn translate_fused(
        &mut self,
        fused: &Fused,
        reads: &[View],
        writes: &[View],
        items: &mut Vec<Item>,
    ) {
        let geometry =
            fused.reduce.as_ref().map(|reduce| Geometry::new(&reduce.shape, &reduce.axes));
        let (mut draft, mut terms) = (Draft::new(fused.count, geometry), Vec::new());
        for instruction in &fused.instructions {
            terms.push(match instruction {
                &Instruction::Load(read) => match self.literal(&reads[read]) {
                    Some(literal) => draft.add(literal, &[], reads[read].dtype, Level::Element),
                    None => draft.load(&reads[read], Level::Element),
                },
                Instruction::Apply { op, operands, dtype } => {
                    let operands = Vec::from_iter(operands.iter().map(|&operand| terms[operand]));
                    draft.add(Formula::Apply(*op), &operands, *dtype, Level::Element)
                }
            });
        }
        for (&store, view) in fused.stores.iter().zip(writes) {
            draft.store(terms[store], Level::Element, view);
        }
        match &fused.reduce {
            None => items.push(Item::Pass(draft)),
            Some(reduce) => {
                self.reduce(
                    draft,
                    terms[reduce.value],
                    reduce.op,
                    &writes[writes.len() - 1],
                    items,
                );
            }
        }
    }

    /// The one value that a view repeats, if that is a constant.
    fn literal(&self, view: &View) -> Option<Formula> {
        let Home::Constant(array) = &self.tensors[view.buffer].home else { return None };
        (view.distinct() == 1 && view.dtype.kind() != Kind::Complex).then(|| {
            let mut bytes = [0; 8];
            bytes[..view.dtype.size()].copy_from_slice(&array.bytes()[view.span()]);
            Formula::Literal(u64::from_le_bytes(bytes))
        })
    }

    /// Ends a draft with a reduction, and adds passes over its subtrees until one is left.
    fn reduce(
        &mut self,
        mut draft: Draft,
        mut term: usize,
        op: ReduceOp,
        result: &View,
        items: &mut Vec<Item>,
    ) {
        while let Some(geometry) = draft.pass.geometry.clone() {
            let total = draft.add(Formula::Reduce(op), &[term], result.dtype, Level::Result);
            if geometry.is_whole() {
                draft.store(total, Level::Result, result);
                return items.push(Item::Pass(draft));
            }
            let shape = [geometry.lanes * geometry.teams().groups, geometry.results()];
            let subtrees = self.temporary(result.dtype, &shape);
            draft.store(total, Level::Result, &subtrees);
            items.push(Item::Pass(draft));
            let geometry = Geometry { finishes: true, ..Geometry::new(&shape, &[0]) };
            draft = Draft::new(subtrees.count(), Some(geometry));
            term = draft.load(&subtrees, Level::Element);
        }
    }

    /// Adds a kernel that writes `pieces` tensors like `result`, and the passes that sum them.
    pub(super) fn in_pieces(
        &mut self,
        (kernel, reads): (GpuKernel, Vec<View>),
        pieces: usize,
        result: &View,
        items: &mut Vec<Item>,
    ) {
        if pieces == 1 {
            return items.push(Item::kernel(kernel, reads, vec![result.clone()]));
        }
        let shape = [pieces, result.count()];
        let all = self.temporary(result.dtype, &shape);
        items.push(Item::kernel(kernel, reads, vec![all.clone()]));
        if pieces <= ADDED_ELEMENTWISE {
            let (mut draft, add) = (
                Draft::new(result.count(), None),
                Formula::Apply(Elementwise::Binary(BinaryOp::Add)),
            );
            let mut total = draft.load(&all.slice(0, 0, 1, 1), Level::Element);
            for piece in 1..pieces {
                let term = draft.load(&all.slice(0, piece, 1, 1), Level::Element);
                total = draft.add(add, &[total, term], result.dtype, Level::Element);
            }
            draft.store(total, Level::Element, result);
            return items.push(Item::Pass(draft));
        }
        let mut draft = Draft::new(all.count(), Some(Geometry::new(&shape, &[0])));
        let term = draft.load(&all, Level::Element);
        self.reduce(draft, term, ReduceOp::Sum, result, items);
    }

    /// In pieces, a row that is picked often does not keep one thread busy for long.
    fn scatter_add(
        &mut self,
        indexing: Indexing,
        layout: IndexLayout,
        mut reads: Vec<View>,
        table: &View,
        items: &mut Vec<Item>,
    ) {
        let pieces = (layout.picks / LEAST_PICKS).min(SCATTERED_ELEMENTS / table.count()).max(1);
        let piece = layout.picks.div_ceil(pieces).max(1);
        let pieces = layout.picks.div_ceil(piece).max(1);
        if layout.item >= LEAST_LINKED && piece >= LEAST_LINKED {
            let links = (pieces * layout.choices + layout.picks) * layout.batch;
            let links = self.temporary(DType::Int64, &[links]);
            let link = GpuKernel::Link { indexing, layout, piece };
            items.push(Item::kernel(link, vec![reads[1].clone()], vec![links.clone()]));
            reads.push(links);
        }
        let kernel = GpuKernel::ScatterAdd { indexing, layout, piece };
        self.in_pieces((kernel, reads), pieces, table, items);
    }
}
