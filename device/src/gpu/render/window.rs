//! Pooling. A thread makes one element.

use croton_compiler::view::View;
use croton_graph::ops::{Pooling, PoolingForm, ReduceOp, Window};

use super::{
    Renderer,
    scalar::{identity, type_name},
};

/// Loops over more taps than this are left rolled.
const MOST_UNROLLED: usize = 8;

/// The last two lengths.
fn plane(view: &View) -> [usize; 2] {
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

    /// Opens two loops over each `pixel` under the window at `row` and `column`.
    fn over_pixels(&mut self, window: &Window, [height, width]: [usize; 2]) {
        for (axis, (at, place, len)) in [("py", "row", height), ("px", "column", width)]
            .into_iter()
            .enumerate()
        {
            let (size, before) = (window.size[axis], window.padding[axis][0]);
            let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
            let unrolled = size.min(MOST_UNROLLED);
            put!(
                self,
                "UNROLL({unrolled}) for (pos tap = 0; tap < {size}; tap++) {{"
            );
            put!(
                self,
                "const pos {at} = {place} * {stride} + tap * {dilation} - {before};"
            );
            if window.padding[axis] != [0; 2] {
                put!(self, "if ({at} < 0 || {at} >= {len}) continue;");
            }
            self.longest = self
                .longest
                .max(len + window.padding[axis].iter().sum::<usize>());
        }
        put!(
            self,
            "const pos pixel = (plane * {height} + py) * {width} + px;"
        );
    }

    /// Opens two loops over each `row` and `column` whose window reaches `y` and `x`, in order.
    fn over_windows(&mut self, window: &Window, [rows, columns]: [usize; 2]) {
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

    fn close_both(&mut self) {
        self.line("}");
        self.line("}");
    }

    /// Declares the `best` value under a window, and the pixel that is its `winner`, or -1.
    fn find_winner(&mut self, window: &Window) {
        let images = &self.reads[0];
        let (ty, lowest) = (
            type_name(images.dtype),
            identity(ReduceOp::Max, images.dtype),
        );
        put!(self, "{ty} best = {lowest}; pos winner = -1;");
        self.over_pixels(window, plane(images));
        put!(self, "const {ty} value = r0[pixel];");
        self.line(
            "if (winner < 0 || best < value || value != value) best = value, winner = pixel;",
        );
        self.close_both();
    }

    pub(super) fn pooling(&mut self, Pooling { form, window }: &Pooling) -> &'static str {
        let last = self.reads.len() - 1;
        let [rows, columns] = plane(&self.reads[last]);
        let of_window = format!("r{last}[(plane * {rows} + row) * {columns} + column]");
        let by_pixel = matches!(form, PoolingForm::Route | PoolingForm::Spread(_));
        self.for_each_place(if by_pixel {
            ["y", "x"]
        } else {
            ["row", "column"]
        });
        match form {
            PoolingForm::Max => {
                self.find_winner(window);
                self.line("sum = best;");
            }
            PoolingForm::Pick => {
                self.find_winner(window);
                self.line("if (winner >= 0) sum = r1[winner];");
            }
            PoolingForm::Sum => {
                self.over_pixels(window, [rows, columns]);
                self.line("sum += r0[pixel];");
                self.close_both();
            }
            PoolingForm::Route => {
                self.over_windows(window, [rows, columns]);
                put!(
                    self,
                    "const {} term = {of_window};",
                    type_name(self.writes[0].dtype)
                );
                self.find_winner(window);
                self.line("if (winner == (pos)i) sum += term;");
                self.close_both();
            }
            PoolingForm::Spread(_) => {
                self.over_windows(window, [rows, columns]);
                put!(self, "sum += {of_window};");
                self.close_both();
            }
        }
        self.line("w0[i] = sum;");
        if by_pixel { "unpool" } else { "pool" }
    }
}
