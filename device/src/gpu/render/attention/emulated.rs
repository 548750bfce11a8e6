//! Attention for a GPU without tensor cores: a thread for each query or key, which adds in integers.

use croton_compiler::{
    ir::{Attention, AttentionPart, AttentionShape},
    view::View,
};
use croton_graph::ops::{BlockedSoftmax, Dropout};

use super::{Renderer, layout, literal, mask_layout};

impl Renderer<'_> {
    pub(super) fn emulated_attention(&mut self, kernel: &Attention) -> &'static str {
        let (reads, writes) = (self.reads, self.writes);
        let AttentionShape {
            heads,
            group,
            queries,
            keys,
            width,
            value_width,
        } = AttentionShape::of(reads);
        let (softmax, (mask, seeds)) = (kernel.softmax(reads), kernel.mask_and_seeds(reads.len()));
        let cubic = BlockedSoftmax::CUBIC.map(literal);
        self.preamble += include_str!("../tensor_core.h");
        self.preamble += &format!(
            "#ifndef ATTENTION_ROWS\n#define ATTENTION_ROWS\n\
             #define DROPOUT_MULTIPLIER {}u\n#define WEIGHT_CUBIC {{{}}}\n{}#endif\n",
            Dropout::MULTIPLIER,
            cubic.join(", "),
            include_str!("rows.h")
        );

        let is_for_keys = kernel.part == AttentionPart::ToKeys;
        let (matrices, rows) = match is_for_keys {
            true => (heads / group, keys),
            false => (heads, queries),
        };
        self.for_each(matrices * rows);
        let stack = |name: String, view: &View| format!("{{{name}, {}}}", layout(view));
        let read = |at: usize| stack(format!("r{at}"), &reads[at]);
        let arriving = read(if kernel.part == AttentionPart::Forward {
            0
        } else {
            3
        });
        let (start, [down, across]) =
            mask.map_or(("0".into(), [0; 2]), |at| mask_layout(&reads[at]));
        let pointer = |at: Option<usize>| at.map_or("0".into(), |at| format!("r{at}"));
        let [bools, bias] =
            [false, true].map(|is_bias| pointer(mask.filter(|_| softmax.has_bias == is_bias)));
        let numbers = [
            softmax.scale,
            softmax.to_base_two,
            softmax.per_unit,
            softmax.headroom,
            softmax.kept_scale,
        ];
        self.line("const AttentionRows a = {");
        put!(self, "{}, {}, {}, {arriving},", read(0), read(1), read(2));
        put!(
            self,
            "{group}, {queries}, {keys}, {width}, {value_width}, {},",
            u8::from(kernel.op.is_causal)
        );
        put!(
            self,
            "{bools}, {bias}, {down}, {across}, {}, {}u,",
            pointer(seeds),
            softmax.threshold
        );
        self.line(&numbers.map(literal).join(", "));
        self.line("};");
        put!(self, "const u32 matrix = i / {rows}, row = i % {rows};");
        put!(
            self,
            "f32 sums[{width}] = {{0}}, value_sums[{value_width}] = {{0}};"
        );
        let written = |at: usize| {
            let [outer, inner, rows] = [0, 1, 2].map(|axis| writes[at].axes[axis]);
            format!(
                "w{at} + (pos)(matrix / {0}) * {1} + (pos)(matrix % {0}) * {2} + (pos)row * {3}",
                inner.len, outer.stride, inner.stride, rows.stride
            )
        };
        if is_for_keys {
            put!(
                self,
                "for (u32 head = matrix * {group}; head < (matrix + 1) * {group}; head++) {{"
            );
            put!(
                self,
                "gradients_of_key(&a, head, row, {start}, r5, r4, sums, value_sums);"
            );
            self.line("}");
            put!(self, "finish_row({}, sums, {width}, a.scale);", written(0));
            put!(
                self,
                "finish_row({}, value_sums, {value_width}, a.kept_scale);",
                written(1)
            );
            return "attention_to_keys";
        }
        self.line("const u32 head = matrix;");
        if kernel.part == AttentionPart::Forward {
            put!(
                self,
                "const f32 factor = attend(&a, head, row, {start}, value_sums, w1 + 2 * i);"
            );
            put!(
                self,
                "finish_row({}, value_sums, {value_width}, factor);",
                written(0)
            );
            return "attention";
        }
        let to_mask = writes
            .get(2)
            .map_or("0".into(), |_| format!("w2 + i * {keys}"));
        put!(self, "const StackRows result = {};", read(4));
        put!(
            self,
            "w1[i] = gradient_of_query(&a, head, row, {start}, r5, result, sums, {to_mask});"
        );
        put!(self, "finish_row({}, sums, {width}, a.scale);", written(0));
        "attention_to_queries"
    }
}
