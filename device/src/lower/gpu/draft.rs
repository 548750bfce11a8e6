//! A pass while it is put together, with the views that it reads and writes.

use croton_graph::DType;

use crate::{
    gpu::kernel::{Formula, Geometry, GpuKernel, Level, Pass, Term},
    kernel::Kernel,
    plan::{Action, Step},
    view::View,
};

#[derive(Clone)]
pub struct Draft {
    pub pass: Pass,
    pub reads: Vec<View>,
    pub writes: Vec<View>,
}

/// A step while passes are fused.
pub enum Item {
    Pass(Draft),
    /// It keeps its place among its like.
    Fixed(Step),
}

impl Item {
    pub fn reads(&self) -> &[View] {
        let (Self::Pass(Draft { reads, .. }) | Self::Fixed(Step { reads, .. })) = self;
        reads
    }

    pub fn writes(&self) -> &[View] {
        let (Self::Pass(Draft { writes, .. }) | Self::Fixed(Step { writes, .. })) = self;
        writes
    }

    pub fn kernel(kernel: GpuKernel, reads: Vec<View>, writes: Vec<View>) -> Self {
        Self::Fixed(Step { action: Action::Launch(Kernel::Gpu(kernel), None), reads, writes })
    }

    pub fn into_step(self) -> Step {
        match self {
            Self::Pass(Draft { pass, reads, writes }) => {
                Self::kernel(GpuKernel::Pass(pass), reads, writes).into_step()
            }
            Self::Fixed(step) => step,
        }
    }
}

impl Draft {
    pub fn new(count: usize, geometry: Option<Geometry>) -> Self {
        let pass = Pass { count, geometry, terms: Vec::new(), stores: Vec::new() };
        Self { pass, reads: Vec::new(), writes: Vec::new() }
    }

    /// One with the same loops, and nothing in them.
    pub fn emptied(&self) -> Self {
        Self::new(self.pass.count, self.pass.geometry.clone())
    }

    /// Adds a term, unless it is there.
    pub fn add(
        &mut self,
        formula: Formula,
        operands: &[usize],
        dtype: DType,
        level: Level,
    ) -> usize {
        position_or_push(
            &mut self.pass.terms,
            Term { formula, operands: operands.into(), dtype, level },
        )
    }

    pub fn load(&mut self, view: &View, level: Level) -> usize {
        let read = position_or_push(&mut self.reads, view.coalesced());
        self.add(Formula::Load(read), &[], view.dtype, level)
    }

    pub fn store(&mut self, term: usize, level: Level, view: &View) {
        self.pass.stores.push((term, level));
        self.writes.push(view.coalesced());
    }

    /// Adds the terms that `other` stores, and gives their new positions. `load` stands in for each
    /// load, and may refuse. With `lift`, what ran for each element runs for each result.
    pub fn splice(
        &mut self,
        other: &Self,
        lift: bool,
        mut load: impl FnMut(&mut Self, &View, Level) -> Option<usize>,
    ) -> Option<Vec<(usize, Level)>> {
        let Pass { terms, stores, .. } = &other.pass;
        let mut needed = vec![false; terms.len()];
        stores.iter().for_each(|store| needed[store.0] = true);
        for (index, term) in terms.iter().enumerate().rev() {
            if needed[index] {
                term.operands.iter().for_each(|&operand| needed[operand] = true);
            }
        }
        let lifted = |level: Level| if lift { Level::Result } else { level };
        let mut made = vec![0; terms.len()];
        for (index, term) in terms.iter().enumerate().filter(|term| needed[term.0]) {
            made[index] = match term.formula {
                Formula::Load(read) => load(self, &other.reads[read], lifted(term.level))?,
                formula => {
                    let operands = Vec::from_iter(term.operands.iter().map(|&old| made[old]));
                    self.add(formula, &operands, term.dtype, lifted(term.level))
                }
            };
        }
        Some(stores.iter().map(|&(term, level)| (made[term], lifted(level))).collect())
    }

    /// As [`Self::splice`], and takes over the stores too.
    pub fn absorb(
        &mut self,
        other: &Self,
        lift: bool,
        load: impl FnMut(&mut Self, &View, Level) -> Option<usize>,
    ) -> Option<()> {
        let stores = self.splice(other, lift, load)?;
        self.pass.stores.extend(stores);
        self.writes.extend_from_slice(&other.writes);
        Some(())
    }

    /// Drops the stores that are not wanted, and all that only they need.
    pub fn pruned(mut self, is_wanted: impl Fn(&View) -> bool) -> Option<Self> {
        let stores = self.pass.stores.iter().copied().zip(self.writes);
        (self.pass.stores, self.writes) = stores.filter(|store| is_wanted(&store.1)).unzip();
        let mut pruned = self.emptied();
        pruned.absorb(&self, false, |draft, view, level| Some(draft.load(view, level)))?;
        (!pruned.writes.is_empty()).then_some(pruned)
    }
}

fn position_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
