//! The passes of a merge sort. Each thread finds the rank of one element in its run, and so no two
//! threads meet.

use croton_graph::ops::CompareOp;

use super::{
    Renderer,
    scalar::{compare, type_name},
};

impl Renderer<'_> {
    /// Declares whether the element at position `other` of the row `precedes` the thread's own.
    fn compare_with_own(&mut self, descending: bool) {
        let dtype = self.reads[0].dtype;
        let is_below = |a: &str, b: &str| {
            let [a_is_nan, b_is_nan] = [a, b].map(|x| compare(CompareOp::Ne, dtype, x, x));
            let is_less = compare(CompareOp::Lt, dtype, a, b);
            format!("({is_less} || ({b_is_nan} && !{a_is_nan}))")
        };
        let (mut before, mut after) = (is_below("y", "x"), is_below("x", "y"));
        if descending {
            (before, after) = (after, before);
        }
        put!(self, "const {} y = r0[row + other];", type_name(dtype));
        put!(
            self,
            "const bool precedes = {before} || (!{after} && other < own);"
        );
    }

    pub(super) fn rank_in_runs(&mut self, descending: bool, run: usize) -> &'static str {
        let x = &self.reads[0];
        let (len, ty, half) = (x.axes[1].len, type_name(x.dtype), run / 2);
        self.for_each(x.count());
        put!(self, "const idx at = i % {len}, row = i - at;");
        put!(self, "const idx start = at / {run} * {run};");
        put!(
            self,
            "const idx end = start + {run} < {len} ? start + {run} : {len};"
        );
        if self.reads.len() == 1 {
            put!(self, "const idx own = at; const {ty} x = r0[i];");
            self.line("idx rank = 0;");
            self.line("for (idx other = start; other < end; other++) {");
            self.compare_with_own(descending);
            self.line("rank += precedes ? 1 : 0;");
            self.line("}");
        } else {
            put!(self, "const idx own = r1[i]; const {ty} x = r0[row + own];");
            put!(
                self,
                "const idx middle = start + {half} < end ? start + {half} : end;"
            );
            // A binary search of the other half, for how many of it come first.
            self.line("idx low = at < middle ? middle : start, high = at < middle ? end : middle;");
            self.line("while (low < high) {");
            self.line("const idx probe = (low + high) / 2, other = r1[row + probe];");
            self.compare_with_own(descending);
            self.line("if (precedes) low = probe + 1; else high = probe;");
            self.line("}");
            self.line("const idx rank = (at - start) + (low - start) - (middle - start);");
        }
        self.line("w0[row + start + rank] = own;");
        "sort"
    }
}
