//! Attention on NVIDIA's tensor cores. Each kernel is a function in a header, which follows its constants.

use croton_compiler::{
    Target,
    ir::{Attention, AttentionPart, AttentionShape},
    view::View,
};
use croton_graph::{
    DType,
    ops::{BlockedSoftmax, Dropout},
};

use super::{Renderer, geometry::Geometry, layout, literal, mask_layout};
use crate::gpu::render::{Resources, TensorMap};

fn tensor_map(view: usize, stack: &View) -> TensorMap {
    let axes = [3, 2, 1, 0].map(|axis| stack.axes[axis]);
    // An axis of one element still needs a valid stride.
    let stride = |at: usize| match axes[at].len {
        1 => 16,
        _ => axes[at].stride as usize * size_of::<u16>(),
    };
    TensorMap {
        view,
        element_size: size_of::<u16>(),
        lens: axes.map(|axis| axis.len),
        strides: [1, 2, 3].map(stride),
    }
}

impl Renderer<'_> {
    pub(super) fn tiled_attention(&mut self, kernel: &Attention, target: &Target) -> &'static str {
        let (reads, writes, part) = (self.reads, self.writes, kernel.part);
        let (shape, softmax) = (AttentionShape::of(reads), kernel.softmax(reads));
        let (mask, seeds) = kernel.mask_and_seeds(reads.len());
        let keeps_keys = matches!(part, AttentionPart::ToKeys | AttentionPart::OnePass);
        let geometry = Geometry::new(kernel, shape, softmax.has_bias, target);
        self.grid = geometry.grid(kernel, shape, target);
        let stacks = match part {
            AttentionPart::Forward => 3,
            AttentionPart::ToKeys => 4,
            _ => 5,
        };
        let maps = (0..stacks).filter(|_| target.has_wgmma);
        let resources = Resources {
            shared_bytes: geometry.shared_bytes(target),
            tensor_maps: maps.map(|at| tensor_map(at, &reads[at])).collect(),
        };
        self.fill_processors(resources, 1);

        let has_bits = mask.is_some_and(|at| reads[at].dtype == DType::UInt64);
        let (start, mut strides) = mask.map_or(("0".into(), [0; 2]), |at| mask_layout(&reads[at]));
        if keeps_keys && !has_bits {
            strides.reverse();
        }
        let counts = [
            ("HEADS", shape.heads),
            ("GROUP", shape.group),
            ("QUERIES", shape.queries),
            ("KEYS", shape.keys),
            ("WIDTH", shape.width),
            ("VALUE_WIDTH", shape.value_width),
            ("WARPGROUPS", geometry.warpgroups),
            ("OWN_BUFFERS", geometry.own_buffers),
            ("OWN_BYTES", geometry.own_bytes),
            ("STAGES", geometry.stages(target)),
            ("STAGE_BYTES", geometry.stage_bytes),
            ("SPARE_BYTES", geometry.spare_bytes),
            ("SLICES", geometry.slices),
            ("PLANES", geometry.planes),
            ("MULTIPLIER", Dropout::MULTIPLIER as usize),
            ("THRESHOLD", softmax.threshold as usize),
        ];
        let flags = [
            ("IS_CAUSAL", kernel.op.is_causal),
            ("IS_ONE_PASS", part == AttentionPart::OnePass),
            ("HAS_ONES", geometry.has_ones),
            ("KEEPS_KEYS", keeps_keys),
            ("HAS_BITS", has_bits),
            ("HAS_BIAS", softmax.has_bias),
            ("HAS_DROPOUT", seeds.is_some()),
            ("WRITES_MASK", writes.len() > 2),
        ];
        let numbers = [
            ("SCALE", softmax.scale),
            ("TO_BASE_TWO", softmax.to_base_two),
            ("PER_UNIT", softmax.per_unit),
            ("HEADROOM", softmax.headroom),
            ("KEPT_SCALE", softmax.kept_scale),
        ];
        let cubic = ["CUBIC_0", "CUBIC_1", "CUBIC_2", "CUBIC_3"]
            .into_iter()
            .zip(BlockedSoftmax::CUBIC);
        let text = &mut self.preamble;
        text.extend(counts.map(|(name, count)| format!("constexpr u32 {name} = {count}u;\n")));
        text.extend(flags.map(|(name, flag)| format!("constexpr bool {name} = {flag};\n")));
        let numbers = numbers.into_iter().chain(cubic);
        text.extend(numbers.map(|(name, x)| format!("constexpr f32 {name} = {};\n", literal(x))));
        *text += &format!(
            "#undef KERNEL\n\
             #define KERNEL(threads) extern \"C\" __global__ __launch_bounds__(threads, {}) void\n\
             #define IS_HOPPER {}\n\
             typedef {} Mask; typedef i64 pos;\n\
             constexpr pos MASK_STRIDE = {};\n\
             FUNCTION pos mask_position(u32 head, u32 row) {{ return {start} + (pos)row * {}; }}\n",
            geometry.residents,
            u8::from(target.has_wgmma),
            if softmax.has_bias { "f32" } else { "u64" },
            strides[1],
            strides[0],
        );
        *text += concat!(
            include_str!("tiles.h"),
            include_str!("sweep.h"),
            include_str!("scores.h")
        );

        let read = |at: usize| match target.has_wgmma {
            true => format!("{{&m{at}, r{at}, {}}}", layout(&reads[at])),
            false => format!("{{nullptr, r{at}, {}}}", layout(&reads[at])),
        };
        let factors = Vec::from_iter((0..stacks).map(read)).join(", ");
        let written = |at: usize| format!("{{nullptr, w{at}, {}}}", layout(&writes[at]));
        let [mask, seeds] =
            [mask, seeds].map(|at| at.map_or("nullptr".into(), |at| format!("r{at}")));
        let (name, header, rest) = match part {
            AttentionPart::Forward => (
                "attention",
                include_str!("forward.h"),
                format!("{mask}, {seeds}, {}, w1", written(0)),
            ),
            AttentionPart::ToKeys => (
                "attention_to_keys",
                include_str!("to_keys.h"),
                format!("r4, {mask}, {}, {}", written(0), written(1)),
            ),
            AttentionPart::OnePass => (
                "attention_gradients",
                concat!(include_str!("to_keys.h"), include_str!("one_pass.h")),
                format!(
                    "r5, {mask}, {seeds}, {}, w3",
                    [0, 1, 2].map(written).join(", ")
                ),
            ),
            _ => {
                let to_mask = writes.get(2).map_or("nullptr", |_| "w2");
                let rest = format!("r5, {mask}, {seeds}, {}, w1, {to_mask}", written(0));
                ("attention_to_queries", include_str!("to_queries.h"), rest)
            }
        };
        self.preamble += header;
        put!(self, "{name}({factors}, {rest});");
        name
    }
}
