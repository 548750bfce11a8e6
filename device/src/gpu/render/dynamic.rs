//! Dynamic slices and updates, with a thread for each element of the run.

use croton_compiler::view::View;

use super::Renderer;

impl Renderer<'_> {
    /// Declares where element `i` of `part` is `at` in `whole`.
    fn place_in(&mut self, whole: &View, part: &View) {
        let ([len, inner], run) = ([1, 2].map(|axis| whole.axes[axis].len), part.axes[1].len);
        let (room, plane) = (len - run, run * inner);
        self.for_each(part.count());
        put!(
            self,
            "const idx start = r1[0] < 0 ? 0 : r1[0] > {room}l ? {room} : (idx)r1[0];"
        );
        put!(
            self,
            "const idx at = (i / {plane} * {len} + start) * {inner} + i % {plane};"
        );
    }

    pub(super) fn dynamic_slice(&mut self) -> &'static str {
        self.place_in(&self.reads[0], &self.writes[0]);
        self.line("w0[i] = r0[at];");
        "dynamic_slice"
    }

    pub(super) fn dynamic_update(&mut self) -> &'static str {
        self.place_in(&self.writes[0], &self.reads[0]);
        self.line("w0[at] = r0[i];");
        "dynamic_update"
    }
}
