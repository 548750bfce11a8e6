//! Blocked attention. Tensor cores get the kernels of `tiled`, and any other GPU those of `emulated`.

mod emulated;
mod geometry;
mod tiled;

use croton_compiler::{
    ir::Attention,
    view::{View, coalesce},
};
use croton_graph::ops::BlockedSoftmax;

use super::{Renderer, position};

/// As C spells it, exactly.
fn literal(x: f32) -> String {
    format!("{x:e}f")
}

/// The fields that lead to a stack's rows: its matrices to each outer index, and three strides.
fn layout(stack: &View) -> String {
    let [outer, inner, rows] = [0, 1, 2].map(|axis| stack.axes[axis]);
    let strides = [outer, inner, rows].map(|axis| axis.stride.to_string());
    format!("{}, {}", inner.len, strides.join(", "))
}

/// Where the matrix of the variable `head` starts in a mask, and the strides within it.
fn mask_layout(mask: &View) -> (String, [isize; 2]) {
    let (stack, matrix) = mask.axes.split_at(mask.axes.len() - 2);
    let start = position(&coalesce(stack.iter().copied()), "head");
    (start, [matrix[0].stride, matrix[1].stride])
}

impl Renderer<'_> {
    pub(super) fn attention(&mut self, kernel: &Attention) -> &'static str {
        match &kernel.tensor_cores {
            Some(target) => self.tiled_attention(kernel, target),
            None => self.emulated_attention(kernel),
        }
    }

    pub(super) fn pack_bools(&mut self) -> &'static str {
        const BITS: usize = BlockedSoftmax::BLOCK;
        let (rows, row) = self.reads[0].axes.split_at(self.reads[0].axes.len() - 1);
        let (len, stride) = (row[0].len, row[0].stride);
        let (words, start) = (len.div_ceil(BITS), coalesce(rows.iter().copied()));
        self.for_each(self.writes[0].count());
        put!(
            self,
            "const idx row = i / {words}, first = i % {words} * {BITS};"
        );
        put!(
            self,
            "GLOBAL const u8* bools = r0 + {};",
            position(&start, "row")
        );
        self.line("u64 word = 0;");
        put!(
            self,
            "UNROLL({BITS}) for (u32 bit = 0; bit < {BITS}; bit++) {{"
        );
        put!(
            self,
            "if (first + bit < {len}) word |= (u64)bools[(pos)(first + bit) * {stride}] << bit;"
        );
        self.line("}");
        self.line("w0[i] = word;");
        "pack_bools"
    }
}
