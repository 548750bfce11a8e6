//! Finds out whether a GPU's tensor cores make the defined sum, from some thousand hard cases.

use std::sync::Arc;

use croton_graph::{
    Result,
    ops::Precision,
    tensor_core::{accumulate, hard_factors},
};

use super::{
    compiler::{Compiler, Function},
    context::Context,
    memory::{Memory, Staging},
};
use crate::gpu::render::Rendered;

/// Each multiplies 16 rows by 8, over two groups of terms, so that the second starts from a sum.
const WARPS: usize = 36;
const ROWS: usize = 24;

/// A row takes 64 bytes. The first half of the warps are in bfloat16, and the others in TF32.
const KERNEL: &str = r#"
#define MMA(kind) asm("mma.sync.aligned." kind ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(x[0]), "r"(x[128]), "r"(x[4]), "r"(x[132]), "r"(x[256]), "r"(x[260]))
KERNEL(32) proof(const u32* rows, f32* sums) {
    f32 d[4] = {};
    for (int group = 0; group < 2; group++) {
        const u32* x = rows + (BLOCK * 24 + THREAD / 4) * 16 + group * 8 + THREAD % 4;
        if (BLOCK < gridDim.x / 2) MMA("m16n8k16.row.col.f32.bf16.bf16");
        else MMA("m16n8k8.row.col.f32.tf32.tf32");
    }
    for (int i = 0; i < 4; i++) sums[BLOCK * 128 + i / 2 * 64 + THREAD * 2 + i % 2] = d[i];
}"#;

pub fn follows_the_definition(
    context: &Arc<Context>,
    compiler: &Compiler,
    staging: &Staging,
) -> Result<bool> {
    let (mut stored, mut expected) = (Vec::new(), Vec::new());
    for warp in 0..WARPS {
        let precision = [Precision::BFloat16, Precision::Tf32][warp * 2 / WARPS];
        let row = |at| {
            Vec::from_iter(hard_factors(
                precision,
                (at * WARPS + warp) as u64,
                2 * precision.group_len(),
            ))
        };
        let rows = Vec::from_iter((0..ROWS).map(row));
        let dropped = if precision == Precision::BFloat16 {
            2
        } else {
            0
        };
        stored.extend(
            rows.iter()
                .flatten()
                .flat_map(|x| x.to_le_bytes().into_iter().skip(dropped)),
        );
        expected.extend(
            (0..128).map(|at| accumulate(precision, 0.0, &rows[at / 8], &rows[16 + at % 8])),
        );
    }

    let source = Rendered::of_text("proof", KERNEL);
    let binary = compiler.compile_all(&[&source], 1)?.remove(0);
    let (mut rows, sums) = (
        Memory::zeroed(context, stored.len())?,
        Memory::zeroed(context, 4 * expected.len())?,
    );
    staging.write(&mut rows, 0..stored.len(), &mut |bytes| {
        bytes.copy_from_slice(&stored);
        Ok(())
    })?;
    // SAFETY: the compiler made the binary, the write has entered the context, and the kernel stays
    // within the rows and the sums of its warps.
    unsafe {
        let kernel = Function::load(context, &binary, &source)?;
        kernel.launch(
            WARPS as u32,
            32,
            &mut [rows.address, sums.address],
            context.stream,
        )?;
    }
    let made = staging.start_read(&sums, 0..4 * expected.len())?.wait()?;
    let made = made
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| f32::from_le_bytes(bytes));
    let agree = |(x, y): (f32, f32)| x.to_bits() == y.to_bits() || x.is_nan() && y.is_nan();
    Ok(made.zip(expected).all(agree))
}
