//! The windows that reach a pixel, and the col2im of a convolution's gradient.

use croton_compiler::view::View;
use croton_graph::ops::Window;

use super::{Renderer, scalar::type_name};

/// Loops over more taps than this are left rolled.
pub(super) const MOST_UNROLLED: usize = 8;

/// The last two lengths.
pub(super) fn plane(view: &View) -> [usize; 2] {
    [2, 1].map(|back| view.axes[view.axes.len() - back].len)
}

impl Renderer<'_> {
    /// Starts a kernel in which a thread has a `plane`, and a place in it with these two names.
    fn for_each_place(&mut self, [down, across]: [&str; 2]) {
        let [height, width] = plane(&self.writes[0]);
        self.for_each(self.writes[0].count());
        put!(self, "const pos plane = i / {};", height * width);
        put!(
            self,
            "const pos {down} = i / {width} % {height}, {across} = i % {width};"
        );
        put!(self, "{} sum = 0;", type_name(self.writes[0].dtype));
    }

    /// Opens two loops over each `row` and `column` whose window reaches `y` and `x`, in order.
    pub(super) fn over_windows(&mut self, window: &Window, [rows, columns]: [usize; 2]) {
        for (axis, (at, place, len)) in [("y", "row", rows), ("x", "column", columns)]
            .into_iter()
            .enumerate()
        {
            let (span, before) = (window.span(axis), window.padding[axis][0]);
            let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
            let most = span.div_ceil(stride);
            let unrolled = most.min(MOST_UNROLLED);
            put!(
                self,
                "UNROLL({unrolled}) for (pos back = {most} - 1; back >= 0; back--) {{"
            );
            put!(
                self,
                "const pos {place} = ({at} + {before}) / {stride} - back;"
            );
            put!(
                self,
                "const pos {at}_reach = {at} + {before} - {place} * {stride};"
            );
            put!(self, "const pos {at}_tap = {at}_reach / {dilation};");
            let is_missed = format!("{at}_reach >= {span} || {at}_reach % {dilation}");
            put!(
                self,
                "if ({place} < 0 || {place} >= {len} || {is_missed}) continue;"
            );
            self.longest = self.longest.max(len * stride + span + before);
        }
    }

    pub(super) fn close_both(&mut self) {
        self.line("}");
        self.line("}");
    }

    pub(super) fn col2im(&mut self, window: &Window) -> &'static str {
        let ([rows, columns], [tall, wide]) = (plane(&self.reads[0]), window.size);
        self.for_each_place(["y", "x"]);
        self.over_windows(
            &Window {
                padding: [[0; 2]; 2],
                ..*window
            },
            [rows, columns],
        );
        put!(
            self,
            "const pos tap = (plane * {tall} + y_tap) * {wide} + x_tap;"
        );
        put!(
            self,
            "sum += r0[(tap * {rows} + row) * {columns} + column];"
        );
        self.close_both();
        self.line("w0[i] = sum;");
        "col2im"
    }
}
