//! C expressions for where the elements of an implicit GEMM lie. They may name the variable `part`.

use croton_compiler::ir::{ImplicitGemm, Matrices, Place};

pub struct Places<'a> {
    gemm: &'a ImplicitGemm,
    /// For each number that differs between the parts, its values.
    tables: Vec<Vec<isize>>,
}

impl<'a> Places<'a> {
    pub fn new(gemm: &'a ImplicitGemm) -> Self {
        let tables = Vec::new();
        Self { gemm, tables }
    }

    /// A number about an operand: a literal if the parts agree on it.
    fn number(&mut self, operand: usize, of: impl Fn(&Matrices) -> isize) -> String {
        let values = Vec::from_iter(self.gemm.parts.iter().map(|part| of(&part[operand])));
        if values.iter().all(|&value| value == values[0]) {
            return values[0].to_string();
        }
        let known = self.tables.iter().position(|table| *table == values);
        let table = known.unwrap_or_else(|| {
            self.tables.push(values);
            self.tables.len() - 1
        });
        format!("table{table}[part]")
    }

    /// The length of an operand's batch, rows or columns.
    pub fn len(&mut self, operand: usize, index: usize) -> String {
        self.number(operand, |matrices| matrices.lengths()[index] as isize)
    }

    /// The offset, the row and the column to which some of an operand's indices lead, each given by
    /// its position and an unsigned variable. The batch brings the first place with it.
    pub fn place(&mut self, operand: usize, variables: &[(usize, &str)]) -> [String; 3] {
        let coordinates: [fn(Place) -> isize; 3] = [|p| p.at, |p| p.pixel[0], |p| p.pixel[1]];
        coordinates.map(|coordinate| {
            let mut sum = vec!["0".to_string()];
            for &(index, variable) in variables {
                if index == 0 {
                    sum.push(self.number(operand, |matrices| coordinate(matrices.first)));
                }
                for depth in 0..self.gemm.parts[0][operand].indices[index].len() {
                    let step = self.number(operand, |matrices| {
                        coordinate(matrices.indices[index][depth].step)
                    });
                    if step != "0" {
                        let counter = self.counter(operand, index, depth, variable);
                        sum.push(format!("(Offset)({counter}) * {step}"));
                    }
                }
            }
            sum.join(" + ")
        })
    }

    /// How far one of the loops behind an index has come.
    fn counter(&mut self, operand: usize, index: usize, depth: usize, variable: &str) -> String {
        let len =
            |matrices: &Matrices, depth: usize| matrices.indices[index][depth].len.max(1) as isize;
        let mut counter = variable.to_string();
        for inner in (depth + 1..self.gemm.parts[0][operand].indices[index].len()).rev() {
            counter += &format!(
                " / {}",
                self.number(operand, |matrices| len(matrices, inner))
            );
        }
        if depth > 0 {
            counter += &format!(
                " % {}",
                self.number(operand, |matrices| len(matrices, depth))
            );
        }
        counter
    }

    /// The most that a coordinate of any operand lies from zero.
    pub fn reach(&self, coordinate: fn(Place) -> isize) -> usize {
        let operands = self.gemm.parts.iter().flatten();
        let bounds = operands.flat_map(|matrices| matrices.bounds(coordinate));
        bounds.map(isize::unsigned_abs).max().unwrap_or(0)
    }

    /// Declares the type `Offset`, and the tables that the expressions so far have named.
    pub fn declarations(&self) -> String {
        let reach = self.reach(|place| place.at) * self.gemm.splits();
        let bits = if reach < 1 << 29 { 32 } else { 64 };
        let tables = self.tables.iter().enumerate().map(|(at, values)| {
            let values = Vec::from_iter(values.iter().map(isize::to_string)).join(", ");
            format!("TABLE Offset table{at}[] = {{{values}}};\n")
        });
        format!("typedef i{bits} Offset;\n{}", String::from_iter(tables))
    }
}
