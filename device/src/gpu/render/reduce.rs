//! A pass with reductions, in the reference evaluator's order.
//!
//! A thread takes one lane of one chain. It loops over its elements once for each stage: a stage
//! ends with reductions whose results the next may use. Values that outlive a stage stay in registers.

use croton_compiler::{
    ir::{Formula, Level, Pass, Reduce, ReduceGrid, Store, Term},
    view::View,
};
use croton_graph::{
    DType,
    ops::{BinaryOp, Elementwise, ReduceOp, UnaryOp},
};

use super::{
    Dialect, Renderer, position,
    scalar::{binary, formula, identity, type_name},
};

/// Terms that one loop is unrolled to, where it need not be unrolled in full.
const UNROLLED_TERMS: usize = 256;

/// When each term is computed.
struct Stages<'a> {
    pass: &'a Pass,
    of_term: Vec<usize>,
    /// Whether the term is an array, since a later loop uses it.
    is_kept: Vec<bool>,
    /// The steps that a loop takes at once: all of them, if a value outlives its stage.
    unrolled: usize,
    /// Whether loads have a loop of their own. A division may branch, and no load is moved past that.
    loads_first: bool,
}

impl<'a> Stages<'a> {
    /// Results come as early as they can. Elements come as late, which saves registers.
    fn new(pass: &'a Pass, reduce: &Reduce) -> Self {
        let terms = &pass.terms;
        let mut earliest: Vec<usize> = Vec::new();
        for term in terms {
            let ready = term
                .operands()
                .iter()
                .map(|&operand| earliest[operand])
                .max()
                .unwrap_or(0);
            earliest.push(ready + usize::from(matches!(term.formula, Formula::Reduce(_))));
        }
        let mut uses = vec![Vec::new(); terms.len()];
        pass.stores
            .iter()
            .for_each(|&Store { term, .. }| uses[term].push(earliest[term]));
        let mut of_term = earliest;
        for (index, term) in terms.iter().enumerate().rev() {
            if term.level == Level::Element {
                of_term[index] = uses[index].iter().copied().min().unwrap_or(0);
            }
            let stage = of_term[index] - usize::from(matches!(term.formula, Formula::Reduce(_)));
            term.operands()
                .iter()
                .for_each(|&operand| uses[operand].push(stage));
        }
        let outlives = |index: usize| {
            terms[index].level == Level::Element
                && uses[index].iter().any(|&stage| stage > of_term[index])
        };
        let steps = reduce.grid().steps;
        let affordable = (UNROLLED_TERMS / terms.len()).next_power_of_two().max(16);
        let unrolled = match reduce.finishes || (0..terms.len()).any(outlives) {
            true => steps,
            false => (1..=affordable)
                .rfind(|&part| steps.is_multiple_of(part))
                .unwrap_or(1),
        };
        let loads_first = terms
            .iter()
            .any(|term| term.level == Level::Element && may_branch(term));
        let is_kept = (0..terms.len())
            .map(|index| outlives(index) || loads_first && is_element_load(&terms[index]));
        Self {
            pass,
            is_kept: is_kept.collect(),
            of_term,
            unrolled,
            loads_first,
        }
    }

    fn terms(&self, stage: usize, level: Level) -> impl Iterator<Item = usize> {
        (0..self.of_term.len()).filter(move |&term| {
            self.of_term[term] == stage && self.pass.terms[term].level == level
        })
    }

    /// The reductions that a stage's loop feeds.
    fn reductions(&self, stage: usize) -> Vec<(usize, ReduceOp)> {
        let reduction = |term: usize| match self.pass.terms[term].formula {
            Formula::Reduce(op) => Some((term, op)),
            _ => None,
        };
        self.terms(stage + 1, Level::Result)
            .filter_map(reduction)
            .collect()
    }

    fn name(&self, term: usize) -> String {
        if self.is_kept[term] {
            format!("v{term}[e]")
        } else {
            format!("v{term}")
        }
    }
}

fn is_element_load(term: &Term) -> bool {
    term.level == Level::Element && matches!(term.formula, Formula::Load(_))
}

fn may_branch(term: &Term) -> bool {
    use {BinaryOp::*, Elementwise::*, UnaryOp::*};
    let Formula::Apply(op) = term.formula else {
        return false;
    };
    matches!(
        op,
        Unary(Sqrt | Log | Log1p | Sin | Cos | Erfc) | Binary(Div | FloorDiv | Mod | Pow | Atan2)
    ) || term.dtype == DType::Float64 && matches!(op, Unary(Tanh | Erf))
}

/// Combines neighbours, then neighbouring pairs, and so on. There are a power of two of them.
fn tree(op: ReduceOp, dtype: DType, leaves: impl IntoIterator<Item = String>) -> String {
    let mut level = Vec::from_iter(leaves);
    while level.len() > 1 {
        level = level
            .chunks(2)
            .map(|two| binary(op.binary(), dtype, &two[0], &two[1]))
            .collect();
    }
    level.remove(0)
}

/// Where element `r` of result `o` lies.
fn element_position(view: &View, Reduce { kept, reduced, .. }: &Reduce) -> String {
    match view.split(kept, reduced) {
        Some([kept, reduced]) => format!("{} + {}", position(&kept, "o"), position(&reduced, "r")),
        None => {
            let index = format!(
                "(idx)({} + {})",
                position(kept, "o"),
                position(reduced, "r")
            );
            position(&view.axes, &index)
        }
    }
}

impl Renderer<'_> {
    pub(super) fn reduce(&mut self, pass: &Pass, reduce: &Reduce) -> &'static str {
        let (results, lanes, stages) = (reduce.results(), reduce.lanes, Stages::new(pass, reduce));
        let ReduceGrid {
            steps,
            chains,
            width,
            groups,
        } = reduce.grid();
        let (threads, rows) = (lanes * chains * width, results.div_ceil(width));
        (self.grid, self.longest) = ([groups * rows, threads], pass.count);
        for (index, term) in pass.terms.iter().enumerate() {
            let ty = type_name(term.dtype);
            if let Formula::Reduce(_) = term.formula {
                if chains > 1 {
                    put!(self, "SHARED {ty} chains{index}[{threads}];");
                }
                if lanes > 1 && groups == 1 && self.dialect == Dialect::OpenCl {
                    put!(self, "SHARED {ty} lanes{index}[{threads}];");
                }
            } else if stages.is_kept[index] {
                put!(self, "{ty} v{index}[{}];", stages.unrolled);
            }
        }
        put!(
            self,
            "const idx t = THREAD, group = (idx)BLOCK / {rows}, lane = t % {lanes};"
        );
        let per_slot = lanes * chains;
        match lanes {
            1 => put!(self, "const idx chain = t / {width}, slot = t % {width};"),
            _ => put!(
                self,
                "const idx chain = t / {lanes} % {chains}, slot = t / {per_slot};"
            ),
        }
        // A thread past the end repeats the last result, since it must meet the others at barriers.
        put!(
            self,
            "const idx wanted = (idx)BLOCK % {rows} * {width} + slot;"
        );
        match results.is_multiple_of(width) {
            true => self.line("const bool live = true;"),
            false => put!(self, "const bool live = wanted < {results};"),
        }
        put!(self, "const idx o = live ? wanted : {};", results - 1);
        put!(
            self,
            "const idx first = (group * {chains} + chain) * {} + lane;",
            lanes * steps
        );

        for stage in 0..=stages.of_term.iter().copied().max().unwrap_or(0) {
            for term in stages.terms(stage, Level::Result) {
                self.define(&stages, term, reduce);
            }
            self.stage_loop(&stages, stage, reduce);
            for (term, op) in stages.reductions(stage) {
                self.combine(term, op, pass.terms[term].dtype, reduce);
            }
        }
        for (write, &Store { term, .. }) in pass
            .stores
            .iter()
            .enumerate()
            .filter(|s| s.1.level == Level::Result)
        {
            if groups == 1 {
                let at = position(&self.writes[write].axes, "o");
                put!(
                    self,
                    "if (live && chain == 0 && lane == 0) w{write}[{at}] = v{term};"
                );
            } else {
                // Lanes fold by halves, which pairs neighbours once their numbers are mirrored.
                let mirrored = "((lane & 1) * 8 + (lane & 2) * 2 + (lane & 4) / 2 + lane / 8)";
                let at = format!("({mirrored} * {groups} + group) * {results} + o");
                put!(self, "if (live && chain == 0) w{write}[{at}] = v{term};");
            }
        }
        if lanes == 1 {
            "reduce_columns"
        } else {
            "reduce_rows"
        }
    }

    fn define(&mut self, stages: &Stages<'_>, index: usize, reduce: &Reduce) {
        let term = &stages.pass.terms[index];
        let value = match (term.formula, term.level) {
            (Formula::Reduce(_), _) => return,
            (Formula::Load(read), Level::Result) => {
                format!("r{read}[{}]", position(&self.reads[read].axes, "o"))
            }
            (Formula::Load(read), Level::Element) => {
                let load = format!("r{read}[{}]", element_position(&self.reads[read], reduce));
                match self
                    .mask_of(stages.pass, index)
                    .filter(|_| term.dtype.is_float())
                {
                    Some(mask) => {
                        format!("{}{} ? {load} : 0", mask.negation, stages.name(mask.term))
                    }
                    None => load,
                }
            }
            _ => formula(&stages.pass.terms, index, |operand| stages.name(operand)),
        };
        match stages.is_kept[index] {
            true => put!(self, "v{index}[e] = {value};"),
            false => put!(self, "const {} v{index} = {value};", type_name(term.dtype)),
        }
    }

    fn stage_loop(&mut self, stages: &Stages<'_>, stage: usize, reduce: &Reduce) {
        let (pass, reductions) = (stages.pass, stages.reductions(stage));
        let stores = Vec::from_iter(pass.stores.iter().enumerate().filter(
            |(_, Store { term, level })| *level == Level::Element && stages.of_term[*term] == stage,
        ));
        if stores.is_empty() && reductions.is_empty() {
            return;
        }
        let (steps, unrolled) = (reduce.grid().steps, stages.unrolled);
        for &(term, op) in &reductions {
            let (dtype, ty) = (pass.terms[term].dtype, type_name(pass.terms[term].dtype));
            put!(self, "{ty} v{term} = {};", identity(op, dtype));
            if reduce.finishes {
                put!(self, "{ty} leaves{term}[{steps}];");
            }
        }
        let (early, late): (Vec<_>, Vec<_>) = (stages.terms(stage, Level::Element))
            .partition(|&term| stages.loads_first && is_element_load(&pass.terms[term]));
        put!(
            self,
            "UNROLL(1) for (idx done = 0; done < {steps}; done += {unrolled}) {{"
        );
        if !early.is_empty() {
            self.over_steps(unrolled, reduce);
            early
                .into_iter()
                .for_each(|term| self.define(stages, term, reduce));
            self.line("}");
        }
        self.over_steps(unrolled, reduce);
        late.into_iter()
            .for_each(|term| self.define(stages, term, reduce));
        for (write, &Store { term, .. }) in stores {
            let at = element_position(&self.writes[write], reduce);
            put!(
                self,
                "if (live && inside) w{write}[{at}] = {};",
                stages.name(term)
            );
        }
        for &(term, op) in &reductions {
            let (dtype, total) = (pass.terms[term].dtype, format!("v{term}"));
            let element = stages.name(pass.terms[term].operands()[0]);
            let chained = binary(op.binary(), dtype, &total, &element);
            match reduce.finishes {
                true => put!(self, "leaves{term}[e] = inside ? {element} : {total};"),
                false => put!(self, "{total} = inside ? {chained} : {total};"),
            }
        }
        self.line("}");
        self.line("}");
    }

    /// Opens a loop over a thread's next elements, each `r`. One past the end repeats the last, since
    /// a branch would keep the loads from overlapping.
    fn over_steps(&mut self, count: usize, reduce: &Reduce) {
        let (
            ReduceGrid {
                steps,
                chains,
                groups,
                ..
            },
            lanes,
        ) = (reduce.grid(), reduce.lanes);
        let length = reduce.length();
        self.unrolled("e", count);
        put!(self, "const idx next = first + (done + e) * {lanes};");
        match groups * chains * lanes * steps == length {
            true => self.line("const bool inside = true;"),
            false => put!(self, "const bool inside = next < {length};"),
        }
        put!(self, "const idx r = inside ? next : {};", length - 1);
    }

    /// Gives every thread of a result the total of its block.
    fn combine(&mut self, term: usize, op: ReduceOp, dtype: DType, reduce: &Reduce) {
        let (
            ReduceGrid {
                steps,
                chains,
                width,
                groups,
            },
            lanes,
        ) = (reduce.grid(), reduce.lanes);
        if reduce.finishes {
            let leaves = (0..steps).map(|step| format!("leaves{term}[{step}]"));
            put!(self, "v{term} = {};", tree(op, dtype, leaves));
        }
        if chains > 1 {
            let apart = if lanes == 1 { width } else { lanes };
            let of_chain =
                |at: usize| format!("chains{term}[t - chain * {apart} + {}]", at * apart);
            put!(self, "chains{term}[t] = v{term}; BARRIER;");
            put!(
                self,
                "v{term} = {};",
                tree(op, dtype, (0..chains).map(of_chain))
            );
        }
        if lanes == 1 || groups > 1 {
            return;
        }
        if self.dialect == Dialect::Cuda {
            for half in (0..lanes.ilog2()).rev().map(|level| 1 << level) {
                let other = format!(
                    "({})__shfl_xor_sync(~0u, v{term}, {half})",
                    type_name(dtype)
                );
                let total = binary(op.binary(), dtype, &format!("v{term}"), &other);
                put!(self, "v{term} = {total};");
            }
        } else {
            let mirrored = |lane: usize| lane.reverse_bits() >> (usize::BITS - lanes.ilog2());
            let of_lane = |lane: usize| format!("lanes{term}[t - lane + {}]", mirrored(lane));
            put!(self, "lanes{term}[t] = v{term}; BARRIER;");
            put!(
                self,
                "v{term} = {};",
                tree(op, dtype, (0..lanes).map(of_lane))
            );
        }
    }
}
