//! A pass with no reduction.

use super::{
    Code, Mask, comes_in_fours, position,
    scalar::{formula, type_name},
};
use crate::{
    gpu::kernel::{Formula, Pass},
    view::View,
};

/// With fewer elements, more threads are worth more than wider loads.
const LEAST_IN_FOURS: usize = 1 << 15;

impl Code<'_> {
    pub(super) fn flat(&mut self, pass: &Pass) -> &'static str {
        let named = |prefix: char, views: &[View]| {
            let name =
                |(index, view): (usize, &View)| (format!("{prefix}{index}"), view.coalesced());
            Vec::from_iter(views.iter().enumerate().map(name))
        };
        let (reads, writes) = (named('r', self.reads), named('w', self.writes));
        let inner = |view: &View| view.axes.last().map_or((1, 0), |axis| (axis.len, axis.stride));
        let tensors = || reads.iter().chain(&writes);
        let in_fours = pass.count >= LEAST_IN_FOURS
            && tensors().all(|(_, view)| inner(view).0.is_multiple_of(4));
        let width = if in_fours { 4 } else { 1 };
        let is_packed = |view: &View| in_fours && comes_in_fours(view, &view.axes);
        let element = |(name, view): &(String, View)| match is_packed(view) {
            true => format!("{name}_pack.at[e]"),
            false => format!("{name}[{name}_at + e * {}]", inner(view).1),
        };

        self.for_each(pass.count / width);
        put!(self, "const idx first = i * {width};");
        for (name, view) in tensors() {
            put!(self, "const pos {name}_at = {};", position(&view.axes, "first"));
        }
        for (index, term) in pass.terms.iter().enumerate() {
            let Formula::Load(read) = term.formula else { continue };
            if !is_packed(&reads[read].1) {
                continue;
            }
            let ty = type_name(term.dtype);
            let for_all_four = |mask: &Mask| inner(&reads[mask.read].1).1 == 0;
            let guard =
                self.mask_of(pass, index).filter(for_all_four).map_or(String::new(), |mask| {
                    format!("if ({}r{1}[r{1}_at]) ", mask.negation, mask.read)
                });
            put!(self, "{ty}x4 r{read}_pack = {{0}};");
            put!(self, "{guard}r{read}_pack = *(GLOBAL const {ty}x4*)(r{read} + r{read}_at);");
        }
        let packed_writes = || writes.iter().filter(|write| is_packed(&write.1));
        for (name, view) in packed_writes() {
            put!(self, "{}x4 {name}_pack;", type_name(view.dtype));
        }
        put!(self, "UNROLL({width}) for (int e = 0; e < {width}; e++) {{");
        for (index, term) in pass.terms.iter().enumerate() {
            let value = match term.formula {
                Formula::Load(read) => element(&reads[read]),
                _ => formula(&pass.terms, index, |operand| format!("v{operand}")),
            };
            put!(self, "const {} v{index} = {value};", type_name(term.dtype));
        }
        for (write, (term, _)) in writes.iter().zip(&pass.stores) {
            put!(self, "{} = v{term};", element(write));
        }
        self.line("}");
        for (name, view) in packed_writes() {
            put!(self, "*(GLOBAL {}x4*)({name} + {name}_at) = {name}_pack;", type_name(view.dtype));
        }
        "map"
    }
}
