//! An implicit GEMM's epilogue, for a run of neighbouring columns from `row` and `column`.

use croton_compiler::{
    ir::{Formula, ImplicitGemm, Level, Pass, Place, Term},
    view::{Axis, View},
};

use super::{
    super::{
        Renderer, position,
        scalar::{formula, type_name},
    },
    places::Places,
};

/// How a run reaches a view.
struct Access {
    name: String,
    ty: String,
    size: usize,
    /// The position of its first element, and of its `e`th.
    first: String,
    each: String,
    /// Whether one aligned load or store moves all of it.
    is_packed: bool,
    is_same_in_each_row: bool,
}

pub struct Epilogue<'a> {
    pass: &'a Pass,
    pub run: usize,
    /// Declares what the positions are written in.
    pub indices: String,
    /// With the term that each gives.
    loads: Vec<(usize, Access)>,
    stores: Vec<Access>,
}

/// The longest run, up to `most`, that always lies side by side in the result and starts on a multiple of itself.
fn run_len(gemm: &ImplicitGemm, most: usize) -> usize {
    let fits = |&run: &usize| {
        gemm.parts.iter().all(|[.., result]| {
            let mut loops = Vec::from_iter(result.indices.iter().flatten());
            let inner = loops.pop().filter(|_| !result.indices[2].is_empty());
            let mut steps = loops.iter().map(|each| each.step).chain([result.first]);
            inner.is_some_and(|inner| inner.step == Place::new(1) && inner.len.is_multiple_of(run))
                && steps.all(|step| step.at % run as isize == 0)
        })
    };
    [8, 4, 2]
        .into_iter()
        .filter(|&run| run <= most)
        .find(fits)
        .unwrap_or(1)
}

impl<'a> Epilogue<'a> {
    pub fn new(
        code: &Renderer<'_>,
        pass: &'a Pass,
        gemm: &ImplicitGemm,
        places: &mut Places<'_>,
        longest_run: usize,
    ) -> Self {
        let (run, [batch, m, _, n]) = (run_len(gemm, longest_run), gemm.lengths());
        let [offset, ..] = places.place(2, &[(0, "batch"), (1, "row"), (2, "column")]);
        let split_len = pass.count / gemm.splits();
        let indices = format!(
            "const idx first = (idx)split * {split_len} + {offset}, line = ((idx)split * {batch} + batch) * {m} + row;\n"
        );
        // Where the result is row-major, a view is followed by row and by column, with no division.
        let is_row_major = matches!(&gemm.parts[..], [[.., result]] if {
            let loops = result.indices.iter().flatten();
            loops.map(|each| -each.step.at).is_sorted()
        });
        let (lines, columns) = (
            [Axis {
                len: pass.count / n,
                stride: n as isize,
            }],
            [Axis { len: n, stride: 1 }],
        );
        let access = |name: String, view: &View| {
            let (outer, inner, variable) =
                match view.split(&lines, &columns).filter(|_| is_row_major) {
                    Some([outer, inner]) => (outer, inner, "column"),
                    None => (Default::default(), view.coalesced().axes, "first"),
                };
            let at = |variable: &str| {
                format!(
                    "{} + {}",
                    position(&outer, "line"),
                    position(&inner, variable)
                )
            };
            let is_packed = inner.split_last().is_some_and(|(last, others)| {
                (last.stride, last.len % run) == (1, 0)
                    && outer
                        .iter()
                        .chain(others)
                        .all(|axis| axis.stride % run as isize == 0)
                    && view
                        .offset
                        .is_multiple_of((run * view.dtype.size()).min(16))
            });
            Access {
                name,
                ty: type_name(view.dtype),
                size: view.dtype.size(),
                first: at(variable),
                each: at(&format!("({variable} + e)")),
                is_packed,
                is_same_in_each_row: view.distinct() <= n,
            }
        };
        let load = |(index, term): (usize, &Term)| match term.formula {
            Formula::Load(read) => Some((index, access(format!("r{read}"), &code.reads[read]))),
            _ => None,
        };
        let stores = code.writes[..pass.stores.len()].iter().enumerate();
        Self {
            pass,
            run,
            indices,
            loads: pass.terms_at(Level::Element).filter_map(load).collect(),
            stores: stores
                .map(|(at, view)| access(format!("w{at}"), view))
                .collect(),
        }
    }

    /// Declares each term. `load` spells a loaded one.
    fn terms(&self, sum: &str, load: impl Fn(&Access) -> String) -> String {
        let declare = |(index, term): (usize, &Term)| {
            let value = match self.loads.iter().find(|load| load.0 == index) {
                Some((_, access)) => load(access),
                None if term.formula == Formula::Product => sum.into(),
                None => formula(&self.pass.terms, index, |operand| format!("v{operand}")),
            };
            format!("const {} v{index} = {value};\n", type_name(term.dtype))
        };
        self.pass.terms_at(Level::Element).map(declare).collect()
    }

    /// All of it, for a run of one.
    pub fn element(&self, sum: &str) -> String {
        let element = |access: &Access| format!("{}[{}]", access.name, access.first);
        let stores = self.stores.iter().zip(&self.pass.stores);
        let stores =
            stores.map(|(access, store)| format!("{} = v{};\n", element(access), store.term));
        self.terms(sum, element) + &String::from_iter(stores)
    }

    /// Declares `Fetched` and the kernel's two closures, `fetch` and `finish`.
    pub fn closures(&self) -> String {
        let (mut fields, mut early, mut late) = (String::new(), String::new(), String::new());
        for (_, access) in &self.loads {
            let Access {
                name,
                ty,
                first,
                each,
                ..
            } = access;
            let is_opaque = access.is_packed && access.size < 4 && access.size * self.run >= 4;
            let (holder, opening) = if is_opaque {
                ("Packed", ".open()")
            } else {
                ("Run", "")
            };
            fields += &format!("{holder}<{ty}> {name}; ");
            // A bias is in cache, and would only hold registers.
            let code = if access.is_same_in_each_row {
                &mut late
            } else {
                &mut early
            };
            *code += &match access.is_packed {
                true => format!("fetched.{name} = *(const {holder}<{ty}>*)({name} + {first});\n"),
                false => format!("EACH(e, RUN) fetched.{name}.at[e] = {name}[{each}];\n"),
            };
            late += &format!("const Run<{ty}> {name}_run = fetched.{name}{opening};\n");
        }
        let mut each_element =
            self.terms("sums.at[e]", |access| format!("{}_run.at[e]", access.name));
        let mut stores = String::new();
        for (
            Access {
                name,
                ty,
                first,
                each,
                is_packed,
                ..
            },
            store,
        ) in self.stores.iter().zip(&self.pass.stores)
        {
            late += &format!("Run<{ty}> {name}_run;\n");
            each_element += &format!("{name}_run.at[e] = v{};\n", store.term);
            stores += &match is_packed {
                true => format!("*(Run<{ty}>*)({name} + {first}) = {name}_run;\n"),
                false => format!("EACH(e, RUN) {name}[{each}] = {name}_run.at[e];\n"),
            };
        }
        let opening = format!(
            "const u32 part = tile.part, batch = tile.batch, split = tile.split;\n{}",
            self.indices
        );
        format!(
            "struct Fetched {{ {fields}}};\n\
             const auto fetch = [=](const Tile& tile, u32 row, u32 column) {{\n\
             {opening}Fetched fetched;\n{early}return fetched;\n}};\n\
             const auto finish = [=](const Tile& tile, u32 row, u32 column, Fetched fetched, Run<f32> sums) {{\n\
             {opening}{late}EACH(e, RUN) {{\n{each_element}}}\n{stores}}};\n"
        )
    }

    /// How many strips of 16 elements it can fetch ahead, in the registers that so many sums leave.
    pub fn strips_ahead(&self, sums: usize) -> usize {
        let early = self.loads.iter().filter(|load| !load.1.is_same_in_each_row);
        let registers: usize = early.map(|load| (4 * load.1.size).max(16 / self.run)).sum();
        (160usize.saturating_sub(sums) / registers.max(1)).clamp(1, 4)
    }

    /// Whether its code is too long to repeat for each sum of a thread.
    pub fn is_long(&self) -> bool {
        use croton_graph::ops::{BinaryOp::*, Elementwise::*};
        let cost = |(_, term): (usize, &Term)| match term.formula {
            Formula::Apply(Unary(_) | Binary(Div | FloorDiv | Mod | Pow)) => 16,
            Formula::Apply(_) => 1,
            _ => 0,
        };
        self.pass.terms_at(Level::Element).map(cost).sum::<usize>() > 12
    }
}
