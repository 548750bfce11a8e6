//! One thread for each sum, in integers: for a device without tensor cores, and for shapes that would
//! leave their tiles nearly empty.

use croton_compiler::ir::{ImplicitGemm, Pass, SumOrder};

use super::{
    super::{Renderer, scalar::widened},
    epilogue::Epilogue,
    places::Places,
};

impl Renderer<'_> {
    pub(super) fn emulated_gemm(
        &mut self,
        pass: &Pass,
        gemm: &ImplicitGemm,
        reads: [usize; 2],
    ) -> &'static str {
        let ([batch, m, k, n], splits, leaves) = (gemm.lengths(), gemm.splits(), gemm.leaves());
        let (group, mut places) = (gemm.precision.group_len(), Places::new(gemm));
        let factors = [(0, "row"), (1, "column")]
            .map(|(at, x)| places.place(at, &[(0, "batch"), (1, x), (2, "k")]));
        let (rows, terms) = (places.len(2, 1), places.len(0, 2));
        let epilogue = Epilogue::new(self, pass, gemm, &mut places, 1);
        self.preamble += include_str!("../tensor_core.h");
        self.body += &places.declarations();
        self.longest =
            k + gemm.order.shard_len + gemm.order.block_len * gemm.order.slots_per_shard();

        // Neighbours take neighbouring matrices where a row has one sum, as in a depthwise convolution.
        self.for_each(gemm.parts.len() * splits * m * batch * n);
        put!(
            self,
            "const idx column = i % {n}, batch = i / {n} % {batch}, row = i / {} % {m};",
            n * batch
        );
        put!(
            self,
            "const idx split = i / {} % {splits}, part = i / {};",
            n * batch * m,
            n * batch * m * splits
        );
        put!(self, "if (row >= {rows}) return;");
        put!(self, "f32 sum, stack[{}];", gemm.levels() + 1);
        put!(
            self,
            "for (idx leaf = 0, waiting = 0; leaf < {leaves}; leaf++) {{"
        );
        let (
            SumOrder {
                shard_len,
                block_len,
                ..
            },
            slots,
        ) = (gemm.order, gemm.order.slots_per_shard());
        put!(
            self,
            "const idx slot = split * {leaves} + leaf, shard = slot / {slots};"
        );
        put!(
            self,
            "const idx start = shard * {shard_len} + slot % {slots} * {block_len};"
        );
        put!(
            self,
            "const idx end = min_u64(min_u64(start + {block_len}, (shard + 1) * {shard_len}), {terms});"
        );
        self.line("sum = 0;");
        put!(
            self,
            "for (idx first = start; first < end; first += {group}) {{"
        );
        put!(self, "f32 factors[2][{group}];");
        put!(
            self,
            "UNROLL({group}) for (idx k = first; k < first + {group}; k++) {{"
        );
        for (at, [offset, y, x]) in factors.iter().enumerate() {
            let [height, width] = gemm.planes[at];
            let element = widened(
                self.reads[reads[at]].dtype,
                &format!("r{}[{offset}]", reads[at]),
            );
            put!(
                self,
                "factors[{at}][k - first] = k < end && (u64)({y}) < {height} && (u64)({x}) < {width} ? {element} : 0.0f;"
            );
        }
        self.line("}");
        put!(
            self,
            "sum = add_group(sum, factors[0], factors[1], {group});"
        );
        self.line("}");
        put!(
            self,
            "for (idx path = leaf; waiting > 0 && (path % 2 == 1 || leaf == {}); path /= 2) sum += stack[--waiting];",
            leaves - 1
        );
        self.line("stack[waiting++] = sum;");
        self.line("}");
        self.body += &epilogue.indices;
        self.body += &epilogue.element("sum");
        "emulated_gemm"
    }
}
