//! Products and convolutions in bfloat16 and TF32: on NVIDIA's tensor cores, or in integers.

mod emulated;
mod epilogue;
mod places;
mod tiled;

use croton_compiler::ir::{Formula, ImplicitGemm, Pass};

use super::Renderer;

impl Renderer<'_> {
    pub(super) fn implicit_gemm(&mut self, pass: &Pass, gemm: &ImplicitGemm) -> &'static str {
        let reads = pass.factors().map(|term| match pass.terms[term].formula {
            Formula::Load(read) => read,
            _ => unreachable!("fusion gives it no prologue"),
        });
        match &gemm.plan {
            Some(plan) => self.tiled_gemm(pass, gemm, plan, reads),
            None => self.emulated_gemm(pass, gemm, reads),
        }
    }
}
