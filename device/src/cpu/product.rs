//! A product or a convolution, with its prologues and its epilogue.
//!
//! Its routine sees only two factors and a result. It asks [`Operands::factor`] for each block that it
//! packs, and tells [`Operands::finish`] of each block that it completes, while that is in cache.

use croton_compiler::ir::{Algorithm, Formula, Level, Pass, Product};
use croton_graph::Result;

use super::{
    Operands, Routine, Tuning, convolution,
    fused::{Code, Hook, sums_view},
    matmul,
    memory::{CACHE_LINE, Ptr},
    team::{Team, Workspace},
    tensor_core::{Contraction, TensorCoreProduct},
};
use crate::device::Launch;

enum Factor {
    /// At a byte offset in the read view with this position.
    InMemory(usize, usize),
    Computed(Code),
}

pub struct FusedProduct {
    routine: Box<dyn Routine>,
    factors: [Factor; 2],
    epilogue: Option<Code>,
    /// The written view that holds the sums.
    sums: usize,
    /// A thread's workspace has the routine's own, a machine's, and a block of a factor. These are their
    /// ends.
    regions: [usize; 3],
}

impl FusedProduct {
    pub(super) fn new(
        launch: &Launch,
        pass: &Pass,
        product: &Product,
        tuning: Tuning,
    ) -> Result<Self> {
        let views = product.views.each_ref();
        let factor = |at: usize| match pass.terms[pass.factors()[at]].formula {
            Formula::Load(read) if launch.reads[read].is_dense() => {
                Ok(Factor::InMemory(read, views[at].offset))
            }
            _ => {
                let count = views[at].span().len() / views[at].dtype.size();
                Code::new(launch, pass, Level::FACTORS[at], count, tuning.simd)
                    .map(Factor::Computed)
            }
        };
        let factors = [factor(0)?, factor(1)?];
        let is_computed = factors.each_ref().map(|factor| factor.code().is_some());
        let routine: Box<dyn Routine> = match &product.algorithm {
            &Algorithm::Matmul { order, precision } if !precision.is_full() => {
                let parts = vec![Contraction::of_matrices(views, order)];
                Box::new(TensorCoreProduct::new(parts, precision, tuning)?)
            }
            &Algorithm::Matmul { order, .. } => matmul::compile(views, order, is_computed, tuning)?,
            Algorithm::Convolution { op, shard_len } if !op.precision.is_full() => {
                let parts = Contraction::of_convolution(op, *shard_len, views);
                Box::new(TensorCoreProduct::new(parts, op.precision, tuning)?)
            }
            Algorithm::Convolution { op, shard_len } => {
                convolution::compile(op, *shard_len, views, is_computed[0], tuning)?
            }
            Algorithm::Gemm(_) | Algorithm::Implicit(_) => unreachable!("only a grid gets one"),
        };
        let is_bare = matches!(pass.stores[..], [store] if pass.terms[store.term].formula == Formula::Product);
        let code = || Code::new(launch, pass, Level::Element, pass.count, tuning.simd);
        let epilogue = (!is_bare).then(code).transpose()?;

        let own = routine.workspace().per_thread.next_multiple_of(CACHE_LINE);
        let codes = factors.iter().filter_map(Factor::code).chain(&epilogue);
        let machine = own + codes.map(Code::workspace_bytes).max().unwrap_or(0);
        let block = if is_computed.contains(&true) {
            routine.factor_block_len()
        } else {
            0
        };
        let regions = [own, machine, machine + block * views[2].dtype.size()];
        Ok(Self {
            routine,
            factors,
            epilogue,
            sums: sums_view(launch, product),
            regions,
        })
    }
}

impl Factor {
    fn code(&self) -> Option<&Code> {
        if let Self::Computed(code) = self {
            Some(code)
        } else {
            None
        }
    }
}

impl Routine for FusedProduct {
    fn workspace(&self) -> Workspace {
        Workspace {
            per_thread: self.regions[2],
            ..self.routine.workspace()
        }
    }

    unsafe fn run(&self, operands: &Operands, team: &mut Team) -> Result<()> {
        let [machine, block, _] = self.regions;
        let hook = |code| Hook {
            code,
            views: operands.views,
            machine,
            block,
        };
        // A computed factor has no memory, so its addresses only count its elements.
        let reads = self.factors.each_ref().map(|factor| match *factor {
            Factor::InMemory(read, offset) => operands.reads[read] + offset,
            Factor::Computed(_) => Ptr::NULL,
        });
        let bare = Operands {
            reads: &reads,
            writes: &operands.writes[self.sums..=self.sums],
            prologues: self
                .factors
                .each_ref()
                .map(|factor| factor.code().map(hook)),
            epilogue: self.epilogue.as_ref().map(hook),
            ..*operands
        };
        // SAFETY: these are the product's three views. The routine was told which factors are
        // computed, and `regions` leaves each thread room for the hooks after its own workspace.
        unsafe { self.routine.run(&bare, team) }
    }
}
