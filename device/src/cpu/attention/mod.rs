//! Attention, a block of queries at a time. Scores are held with a row for each key, so that vectors
//! run across the queries, and a softmax never looks across one.

mod bfloat16;
mod float32;
mod multiply;
mod room;
mod task;

use std::marker::PhantomData;

use croton_compiler::{
    ir::{Attention, AttentionPart},
    view::View,
};
use croton_graph::{DType, Result};
use room::Room;
use task::{Plan, TASK_QUERIES, Task};

use super::{
    Operands, Routine,
    memory::Ptr,
    simd::{Loop, Simd},
    team::{Team, Workspace},
};

pub struct Attender {
    plan: Plan,
    /// The float32s of each thread's workspace.
    room: usize,
}

impl Attender {
    pub fn new(kernel: &Attention, reads: &[View], writes: &[View], simd: Simd) -> Self {
        let plan = Plan::new(kernel, reads, writes, simd);
        let room = match plan.dtype() {
            DType::BFloat16 => bfloat16::room_needed(plan.shape),
            _ => float32::room_needed(plan.shape),
        };
        Self { plan, room }
    }
}

impl Routine for Attender {
    fn workspace(&self) -> Workspace {
        Workspace {
            per_thread: self.room * size_of::<f32>(),
            shared: 0,
        }
    }

    unsafe fn run(&self, operands: &Operands, team: &mut Team) -> Result<()> {
        let (plan, reads, writes) = (&self.plan, operands.reads, operands.writes);
        let shape = plan.shape;
        let tasks = match plan.kernel.part {
            AttentionPart::Forward => shape.heads * shape.queries.div_ceil(TASK_QUERIES),
            _ => shape.heads / shape.group,
        };
        let cost = shape.heads * shape.queries / tasks * shape.keys * shape.width;
        team.each(tasks, cost, |index, workspace| {
            // SAFETY: the caller gives this routine's views and workspace, each index comes once, and
            // `Tuning` has a width that the processor has.
            unsafe {
                let task = Task::new(plan, reads, writes, index);
                plan.simd.compile::<Sweep>()(&(task, workspace, self.room));
            }
        });
        Ok(())
    }
}

struct Sweep<'a>(PhantomData<Task<'a>>);

impl<'a> Loop for Sweep<'a> {
    /// With a workspace of so many float32s, which nothing else uses.
    type Args = (Task<'a>, Ptr, usize);

    #[inline(always)]
    unsafe fn run((task, workspace, len): &Self::Args) {
        // SAFETY: the caller lends this workspace, whose bytes are all initialised.
        let room = Room(unsafe { workspace.slice_mut(*len) });
        match (task.plan.dtype(), task.plan.kernel.part) {
            (DType::BFloat16, AttentionPart::Forward) => bfloat16::forward(task, room),
            (DType::BFloat16, _) => bfloat16::backward(task, room),
            (_, AttentionPart::Forward) => float32::forward(task, room),
            _ => float32::backward(task, room),
        }
    }
}
