//! Attention, a block of queries at a time. Scores are held with a row for each key, so that vectors
//! run across the queries, and a softmax never looks across one.

mod bfloat16;
mod float32;
mod multiply;
mod task;

use std::marker::PhantomData;

use croton_compiler::{
    ir::{Attention, AttentionPart},
    view::View,
};
use croton_graph::{DType, Result};
use task::{Plan, TASK_QUERIES, Task};

use super::{
    Operands, Routine,
    simd::{Loop, Simd},
    team::Team,
};

pub struct Attender(Plan);

impl Attender {
    pub fn new(kernel: &Attention, reads: &[View], writes: &[View], simd: Simd) -> Self {
        Self(Plan::new(kernel, reads, writes, simd))
    }
}

impl Routine for Attender {
    unsafe fn run(&self, operands: &Operands, team: &mut Team) -> Result<()> {
        let (shape, reads, writes) = (self.0.shape, operands.reads, operands.writes);
        let tasks = match self.0.kernel.part {
            AttentionPart::Forward => shape.heads * shape.queries.div_ceil(TASK_QUERIES),
            _ => shape.heads / shape.group,
        };
        let cost = shape.heads * shape.queries / tasks * shape.keys * shape.width;
        team.each(tasks, cost, |index, _| {
            // SAFETY: the caller gives this routine's views, each index comes once, and `Tuning`
            // has a width that the processor has.
            unsafe { self.0.simd.compile::<Sweep>()(&Task::new(&self.0, reads, writes, index)) }
        });
        Ok(())
    }
}

struct Sweep<'a>(PhantomData<Task<'a>>);

impl<'a> Loop for Sweep<'a> {
    type Args = Task<'a>;

    #[inline(always)]
    unsafe fn run(task: &Task<'a>) {
        match (task.plan.dtype(), task.plan.kernel.part) {
            (DType::BFloat16, AttentionPart::Forward) => bfloat16::forward(task),
            (DType::BFloat16, _) => bfloat16::backward(task),
            (_, AttentionPart::Forward) => float32::forward(task),
            _ => float32::backward(task),
        }
    }
}
