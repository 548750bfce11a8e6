//! Kernels for NVIDIA's tensor cores. Each is a function in a header, which follows its constants.

use croton_compiler::view::{View, count};

use super::Renderer;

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
}
