//! Copies a run of the middle axis of `[outer, len, inner]`, out of it or into it.

use croton_compiler::view::View;
use croton_graph::{Result, ops::Dynamic};

use super::{Operands, Routine, team::Team};

pub struct RunCopy {
    is_update: bool,
    outer: usize,
    len: usize,
    run: usize,
    inner_bytes: usize,
}

impl RunCopy {
    pub fn new(whole: &View, part: &View, is_update: bool) -> Self {
        Self {
            is_update,
            outer: whole.axes[0].len,
            len: whole.axes[1].len,
            run: part.axes[1].len,
            inner_bytes: whole.axes[2].len * whole.dtype.size(),
        }
    }
}

impl Routine for RunCopy {
    unsafe fn run(&self, Operands { reads, writes, .. }: &Operands, team: &mut Team) -> Result<()> {
        // SAFETY: the second read view is one int64.
        let start = Dynamic::clamp(unsafe { reads[1].cast::<i64>().read() }, self.run, self.len);
        let bytes = self.run * self.inner_bytes;
        team.each(self.outer, bytes.div_ceil(4), |plane, _| {
            let (in_whole, in_part) =
                ((plane * self.len + start) * self.inner_bytes, plane * bytes);
            let (to, from) = match self.is_update {
                true => (in_whole, in_part),
                false => (in_part, in_whole),
            };
            // SAFETY: the clamped run lies within both views, and the plane is this task's.
            unsafe { (writes[0] + to).copy_from(reads[0] + from, bytes) };
        });
        Ok(())
    }
}
