//! Kernels for NVIDIA's tensor cores. Each is a function in a header, which follows its constants.

use croton_compiler::{
    ir::AttentionPart,
    view::{View, coalesce, count},
};
use croton_graph::ops::REDUCE_CHAIN;

const REDUCE_LANES: usize = 16;

use super::{Renderer, position, scalar::type_name};

/// As in the headers.
const THREADS: usize = 128;
const BLOCK_ROWS: usize = 64;

/// The number of matrices, and the rows and the columns of each.
fn stack(view: &View) -> [usize; 3] {
    let (batch, matrix) = view.axes.split_at(view.axes.len() - 2);
    [count(batch), matrix[0].len, matrix[1].len]
}

impl Renderer<'_> {
    fn declare(&mut self, constants: &[(&str, usize)]) {
        self.preamble += include_str!("tiles.h");
        for (name, value) in constants {
            self.preamble += &format!("constexpr u32 {name} = {value};\n");
        }
    }

    pub(super) fn stacked_product(&mut self) -> &'static str {
        let ([batch, m, k], [.., n]) = (stack(&self.reads[0]), stack(&self.reads[1]));
        let is_transposed = |view: &View| usize::from(view.axes[view.axes.len() - 1].stride != 1);
        let [a, b] = [0, 1].map(|read| is_transposed(&self.reads[read]));
        self.declare(&[
            ("M", m),
            ("K", k),
            ("N", n),
            ("TRANSPOSES_A", a),
            ("TRANSPOSES_B", b),
        ]);
        self.preamble += include_str!("product.h");
        self.grid = [
            batch * m.div_ceil(BLOCK_ROWS) * n.div_ceil(BLOCK_ROWS),
            THREADS,
        ];
        self.line("stacked_product(r0, r1, w0);");
        "stacked_product"
    }

    pub(super) fn attention(&mut self, part: AttentionPart, is_causal: bool) -> &'static str {
        const CHAINED_KEYS: usize = REDUCE_LANES * REDUCE_CHAIN;
        const _: () = assert!(
            REDUCE_LANES == 16,
            "the header deals 16 lanes out to threads"
        );
        let ([batch, queries, width], [_, keys, value_width]) =
            (stack(&self.reads[0]), stack(&self.reads[2]));
        let (name, fixed_reads, rows) = match part {
            AttentionPart::Forward => ("attention", 4, queries),
            AttentionPart::ToQueries => ("attention_to_queries", 6, queries),
            AttentionPart::ToKeys => ("attention_to_keys", 6, keys),
        };
        let (mask, chains) = (self.reads.get(fixed_reads), keys.div_ceil(CHAINED_KEYS));
        self.declare(&[
            ("QUERIES", queries),
            ("KEYS", keys),
            ("WIDTH", width),
            ("VALUE_WIDTH", value_width),
            ("IS_CAUSAL", is_causal.into()),
            ("HAS_MASK", mask.is_some().into()),
            ("CHAINED_KEYS", CHAINED_KEYS),
            (
                "CHAIN_LEVELS",
                if chains == 1 {
                    0
                } else {
                    chains.ilog2() as usize + 1
                },
            ),
        ]);
        let (ty, at) = mask.map_or(("u8".into(), "0".into()), |View { axes, dtype, .. }| {
            let (batch, matrix) = axes.split_at(axes.len() - 2);
            let batch = coalesce(batch.iter().copied());
            let parts = [
                (&batch[..], "batch"),
                (&matrix[..1], "query"),
                (&matrix[1..], "key"),
            ];
            (
                type_name(*dtype),
                parts.map(|(axes, index)| position(axes, index)).join(" + "),
            )
        });
        self.preamble += &format!(
            "typedef {ty} Mask; typedef i64 pos;
            FUNCTION pos mask_position(u32 batch, u32 query, u32 key) {{ return {at}; }}\n"
        );
        self.preamble += include_str!("attention.h");
        self.grid = [batch * rows.div_ceil(BLOCK_ROWS), THREADS];
        let reads = String::from_iter((0..self.reads.len()).map(|read| format!("r{read}, ")));
        put!(
            self,
            "{name}({reads}{}w0, w1);",
            if mask.is_some() { "" } else { "nullptr, " }
        );
        name
    }
}
