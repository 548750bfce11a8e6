//! Gathers, and the check of indices.

use croton_compiler::view::row_major;
use croton_graph::ops::{IndexLayout, Indexing};

use super::{Renderer, THREADS, comes_in_fours, scalar::type_name};

impl Renderer<'_> {
    /// Declares `choice`, which is below `choices` only if the index is good.
    pub(super) fn resolve(&mut self, indexing: Indexing, choices: usize, index: &str) {
        let wrap = if indexing.wraps { choices } else { 0 };
        put!(self, "const i64 index = {index};");
        put!(
            self,
            "const u64 choice = (u64)index + (index < 0 ? {wrap}ul : 0ul);"
        );
    }

    /// How many neighbours in an item one thread moves, and their type.
    pub(super) fn runs_of(&self, item: usize) -> (usize, String) {
        let mut views = [&self.reads[0], &self.writes[0]].into_iter();
        let ty = type_name(self.writes[0].dtype);
        match views.all(|view| comes_in_fours(view, &row_major(&[item]))) {
            true => (4, format!("{ty}x4")),
            false => (1, ty),
        }
    }

    /// A bad index gives zeros. Another kernel reports it.
    pub(super) fn gather(&mut self, indexing: Indexing, layout: IndexLayout) -> &'static str {
        let (IndexLayout { choices, picks, .. }, (width, ty)) = (layout, self.runs_of(layout.item));
        let runs = layout.item / width;
        self.for_each(self.writes[0].count() / width);
        put!(self, "const idx pick = i / {runs};");
        self.resolve(indexing, choices, "r1[pick]");
        put!(
            self,
            "const idx entry = pick / {picks} * {choices} + (idx)choice;"
        );
        put!(self, "const idx at = entry * {runs} + i % {runs};");
        put!(self, "{ty} value = {{0}};");
        put!(
            self,
            "if (choice < {choices}ul) value = ((GLOBAL const {ty}*)r0)[at];"
        );
        put!(self, "((GLOBAL {ty}*)w0)[i] = value;");
        "gather"
    }

    pub(super) fn check_indices(&mut self, indexing: Indexing, choices: usize) -> &'static str {
        let (count, blocks) = (self.reads[0].count(), self.writes[0].count());
        let run = count.div_ceil(blocks);
        self.grid = [blocks, THREADS];
        put!(self, "SHARED idx firsts[{THREADS}];");
        put!(self, "const idx start = (idx)BLOCK * {run}, t = THREAD;");
        put!(self, "idx first = {count};");
        put!(
            self,
            "const idx end = start + {run} < {count} ? start + {run} : {count};"
        );
        put!(
            self,
            "for (idx at = start + t; at < end; at += {THREADS}) {{"
        );
        self.resolve(indexing, choices, "r0[at]");
        put!(self, "if (choice >= {choices}ul && at < first) first = at;");
        self.line("}");
        self.line("firsts[t] = first; BARRIER;");
        self.line("if (t == 0) {");
        put!(self, "for (idx at = 1; at < {THREADS}; at++)");
        self.line("    first = firsts[at] < first ? firsts[at] : first;");
        put!(self, "w0[BLOCK] = first < {count} ? r0[first] : 0;");
        self.line("}");
        "check_indices"
    }
}
