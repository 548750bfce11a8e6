//! Rounds float32s to a product's precision.

use croton_graph::{Result, ops::Precision};

use super::{Operands, Routine, team::Team};

pub struct Round {
    pub precision: Precision,
    pub count: usize,
}

impl Routine for Round {
    unsafe fn run(&self, Operands { reads, writes }: &Operands, team: &mut Team) -> Result<()> {
        team.split(self.count, 4, &|run, _| {
            let (start, precision) = (run.start * size_of::<f32>(), self.precision);
            // SAFETY: the run lies within both views, which are apart, and is this task's.
            let (from, to) = unsafe {
                ((reads[0] + start).slice(run.len()), (writes[0] + start).slice_mut(run.len()))
            };
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = precision.round(from));
        });
        Ok(())
    }
}
