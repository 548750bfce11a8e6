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

use super::{Renderer, layout, literal, mask_layout};
use crate::gpu::render::{Resources, TensorMap};

const BLOCK: usize = BlockedSoftmax::BLOCK;
const MOST_STAGES: usize = 8;
/// What the driver takes of a multiprocessor's shared memory for each thread block.
const RESERVED_BYTES: usize = 1024;
const BARRIER_BYTES: usize = 256;
/// Sixteen rows of ones, by which Hopper totals the weights in the product with the values.
const ONES_BYTES: usize = 2048;
/// One plane of statistics about a block of queries.
const PLANE_BYTES: usize = 512;

/// How a kernel shares out a multiprocessor. None of it changes a bit.
#[derive(Clone, Copy)]
struct Occupancy {
    /// Thread blocks at once, and the warpgroups of each.
    blocks: usize,
    warpgroups: usize,
    /// With two, a warpgroup's next tiles arrive while it works on its own.
    own_buffers: usize,
}

impl Occupancy {
    /// From the fastest to the smallest. Registers bound the warpgroups.
    fn choices(part: AttentionPart, is_narrow: bool, is_short: bool) -> Vec<Self> {
        let best: &[[usize; 3]] = match (part, is_narrow, is_short) {
            (AttentionPart::Forward, true, true) => &[[4, 1, 2]],
            (AttentionPart::Forward, true, false) => &[[2, 2, 2]],
            (_, _, true) => &[[2, 1, 2]],
            _ => &[],
        };
        let choices = best.iter().chain(&[[1, 2, 2], [1, 2, 1], [1, 1, 1]]);
        Vec::from_iter(choices.map(|&[blocks, warpgroups, own_buffers]| Self {
            blocks,
            warpgroups,
            own_buffers,
        }))
    }
}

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
        let (keeps_keys, is_causal) = (part == AttentionPart::ToKeys, kernel.op.is_causal);

        let [tile, value_tile] = [shape.width, shape.value_width].map(Attention::tile_bytes);
        let planes = if softmax.has_bias || seeds.is_some() {
            2
        } else {
            1
        };
        let (stacks, own_bytes, stage_bytes) = match part {
            AttentionPart::Forward => (3, tile, tile + value_tile),
            AttentionPart::ToKeys => (
                4,
                tile + value_tile,
                tile + value_tile + planes * PLANE_BYTES,
            ),
            _ => (5, tile + 2 * value_tile, tile + value_tile),
        };
        let has_ones = part == AttentionPart::Forward && target.has_wgmma && seeds.is_none();
        let (ones_bytes, stage_space) = (
            ONES_BYTES * usize::from(has_ones),
            stage_bytes.next_multiple_of(1024),
        );
        let beside_stages = |choice: &Occupancy| {
            choice.warpgroups * choice.own_buffers * own_bytes + ones_bytes + BARRIER_BYTES
        };
        let stages = |choice: &Occupancy| {
            let room = (target.shared_bytes + RESERVED_BYTES) / choice.blocks - RESERVED_BYTES;
            (room.saturating_sub(beside_stages(choice)) / stage_space).min(MOST_STAGES)
        };
        let panels = shape.width.max(shape.value_width).div_ceil(64);
        let choices = Occupancy::choices(
            part,
            panels == 1,
            shape.queries.max(shape.keys) <= 4 * BLOCK,
        );
        // `Attention::fits_tensor_cores` has found room for the last.
        let choice = choices.iter().find(|choice| stages(choice) >= 2);
        let choice = choice.unwrap_or(&choices[choices.len() - 1]);

        let (matrices, rows, slices) = match keeps_keys {
            true => (shape.heads / shape.group, shape.keys, panels.div_ceil(2)),
            false => (shape.heads, shape.queries, 1),
        };
        let tiles = rows.div_ceil(BLOCK * choice.warpgroups);
        let units = matrices * slices * tiles.div_ceil(if is_causal { 2 } else { 1 });
        self.grid = [
            units.min(target.processors * choice.blocks),
            128 * choice.warpgroups,
        ];
        let maps = (0..stacks).filter(|_| target.has_wgmma);
        let resources = Resources {
            shared_bytes: stages(choice) * stage_space + beside_stages(choice),
            tensor_maps: maps.map(|at| tensor_map(at, &reads[at])).collect(),
        };
        self.fill_processors(resources);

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
            ("WARPGROUPS", choice.warpgroups),
            ("OWN_BUFFERS", choice.own_buffers),
            ("OWN_BYTES", own_bytes),
            ("STAGES", stages(choice)),
            ("STAGE_BYTES", stage_bytes),
            ("ONES_BYTES", ones_bytes),
            ("SLICES", slices),
            ("PLANES", planes),
            ("MULTIPLIER", Dropout::MULTIPLIER as usize),
            ("THRESHOLD", softmax.threshold as usize),
        ];
        let flags = [
            ("IS_CAUSAL", is_causal),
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
            choice.blocks,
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
