//! Translates a fused kernel to loops, and gives each value a tile.

use std::{collections::BTreeSet, ops::Range};

use croton_graph::{DType, Result, error, ops::Elementwise};

use super::{
    loops::{self, Tiles},
    native::{self, Native},
    subnormal,
};
use crate::{
    cpu::{
        memory::{CACHE_LINE, Ptr},
        simd::{LoopFn, Simd},
        strided::Walk,
    },
    kernel::{Fused, Instruction},
    view::View,
};

/// What the tiles of one kernel may take of the first-level cache, which is at least 32 KiB.
const TILE_BUDGET: usize = 24 << 10;
/// Shorter tiles spend their time on dispatch. Longer ones leave memory idle while they compute.
const TILE_LENGTHS: [usize; 3] = [1024, 512, 256];

pub enum Source {
    /// The read view with this position.
    Load(usize, Walk),
    /// Unused operands repeat the first.
    Apply { op: Elementwise, run: LoopFn<Tiles>, operands: [usize; 3] },
}

pub struct Value {
    pub source: Source,
    pub dtype: DType,
    /// Whether it is the same at every index, so that its tile is filled once.
    pub uniform: bool,
    pub home: Home,
    /// Its home in a native loop, if that is another: such a loop may write over an operand.
    pub native_home: Option<Home>,
    /// A loop with the same results, which is faster on subnormals.
    pub remedy: Option<LoopFn<Tiles>>,
}

/// Where a value is computed. A load that lies dense in memory is used there instead.
#[derive(Clone, Copy)]
pub enum Home {
    Tile(usize),
    /// Straight in the written view with this position, whose elements have this size.
    Stored(usize, usize),
}

/// A value that is copied to a written view, once all others are computed.
pub struct Store {
    pub value: usize,
    pub view: usize,
    pub walk: Walk,
}

pub enum Step {
    One(usize),
    /// With the values that it computes, for the interpreter to fall back on.
    Native(Native, Vec<usize>),
}

pub struct Code {
    pub values: Vec<Value>,
    /// They compute the values that are not uniform.
    pub steps: Vec<Step>,
    pub stores: Vec<Store>,
    /// The value that is reduced, if any is.
    pub result: usize,
    /// The dense read views, by position, with the size of their elements.
    pub streams: Vec<(usize, usize)>,
    /// Whether to fetch those ahead. A single native loop does that itself.
    pub prefetches: bool,
    pub has_remedies: bool,
    /// Elements in a tile.
    pub tile: usize,
    pub tile_bytes: usize,
    tiles: usize,
    /// Simple operations for each element, roughly.
    pub cost: usize,
}

impl Code {
    pub fn new(fused: &Fused, reads: &[View], writes: &[View], simd: Simd) -> Result<Self> {
        let mut translation = Translation { values: Vec::new(), simd };
        let mut made: Vec<usize> = Vec::with_capacity(fused.instructions.len());
        for instruction in &fused.instructions {
            made.push(match instruction {
                &Instruction::Load(view) => translation.load(view, &reads[view]),
                Instruction::Apply { op, operands, dtype } => {
                    translation.apply(*op, operands.iter().map(|&i| made[i]).collect(), *dtype)?
                }
            });
        }
        let mut values = translation.values;
        let stored: Vec<_> = fused.stores.iter().map(|&value| made[value]).collect();
        let result = fused.reduce.as_ref().map(|reduce| made[reduce.value]);

        let mut last_use: Vec<_> = (0..values.len()).collect();
        for (index, value) in values.iter().enumerate() {
            value.operands().iter().for_each(|&operand| last_use[operand] = index);
        }
        stored.iter().chain(&result).for_each(|&value| last_use[value] = usize::MAX);

        let mut stores = Vec::new();
        for (view, &value) in stored.iter().enumerate() {
            let walk = Walk::new(&writes[view]);
            let overwritten = values.iter().zip(&last_use).filter(|(other, _)| {
                matches!(other.source, Source::Load(read, _) if reads[read].may_overlap(&writes[view]))
            });
            // The last op that needs what the view holds now.
            let needed = overwritten.map(|(_, &last)| last).max();
            let Value { source, uniform, home, native_home, .. } = &mut values[value];
            let stored = Home::Stored(view, walk.size);
            let is_free = matches!((source, *home), (Source::Apply { .. }, Home::Tile(_)));
            if is_free && walk.is_dense() && !*uniform {
                if needed < Some(value) {
                    *home = stored;
                    continue;
                }
                *native_home = native_home.or((needed == Some(value)).then_some(stored));
            }
            stores.push(Store { value, view, walk });
        }

        let steps = steps(&values, native::compile(&values, &last_use, fused.count, simd));
        let tiles = assign_tiles(&mut values, &steps, &last_use);
        let streams: Vec<_> = (reads.iter().enumerate())
            .filter(|(_, view)| view.is_dense())
            .map(|(position, view)| (position, view.dtype.size()))
            .collect();
        let widest = values.iter().map(|value| value.dtype.size()).max().unwrap_or(1);
        let has_remedies = values.iter().any(|value| value.remedy.is_some());
        let footprint = (busy_tiles(&values, &steps, has_remedies) + streams.len()) * widest;
        let fitting = TILE_LENGTHS.into_iter().find(|len| len * footprint <= TILE_BUDGET);
        let tile = fitting.unwrap_or(TILE_LENGTHS[TILE_LENGTHS.len() - 1]).min(fused.count);
        let loops = steps.iter().filter(|own| !values[own.values()[0]].operands().is_empty());
        let is_one_loop = matches!(Vec::from_iter(loops)[..], [Step::Native(..)]) && !has_remedies;
        Ok(Self {
            prefetches: !steps.is_empty() && !is_one_loop,
            has_remedies,
            cost: values.iter().filter(|value| !value.uniform).count() + stored.len() + 1,
            values,
            steps,
            stores,
            result: result.unwrap_or(0),
            streams,
            tile,
            tile_bytes: (tile * widest).next_multiple_of(CACHE_LINE),
            tiles,
        })
    }

    /// The bytes that a machine needs: the tiles, and then a pointer to each value.
    pub fn workspace_bytes(&self) -> usize {
        (self.pointers_offset() + self.values.len() * size_of::<Ptr>()).next_multiple_of(CACHE_LINE)
    }

    pub fn pointers_offset(&self) -> usize {
        self.tiles * self.tile_bytes
    }
}

impl Value {
    pub fn operands(&self) -> &[usize] {
        match &self.source {
            Source::Load(..) => &[],
            Source::Apply { operands, .. } => operands,
        }
    }
}

impl Step {
    fn values(&self) -> &[usize] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::Native(_, values) => values,
        }
    }

    /// The values that it writes to memory, unless it is interpreted.
    fn kept(&self) -> &[usize] {
        match self {
            Self::One(_) => self.values(),
            Self::Native(native, _) => &native.kept,
        }
    }
}

/// The loads among a native loop's values go before it.
fn steps(values: &[Value], natives: Vec<Native>) -> Vec<Step> {
    let varying = |range: Range<usize>| range.filter(|&value| !values[value].uniform);
    let (mut steps, mut done) = (Vec::new(), 0);
    for native in natives {
        let (loads, computed): (Vec<_>, _) =
            varying(native.values.clone()).partition(|&own| values[own].operands().is_empty());
        steps.extend(varying(done..native.values.start).chain(loads).map(Step::One));
        done = native.values.end;
        steps.push(Step::Native(native, computed));
    }
    steps.extend(varying(done..values.len()).map(Step::One));
    steps
}

/// Reuses a tile after its value's last use, but not in that same step, since a native loop reads and
/// writes all its tiles at once. Returns their number.
fn assign_tiles(values: &mut [Value], steps: &[Step], last_use: &[usize]) -> usize {
    let (mut count, mut free, mut held) = (0, Vec::new(), vec![None; values.len()]);
    let mut assign = |value: &mut Value, free: &mut Vec<usize>| {
        let never_copied = matches!(&value.source, Source::Load(_, walk) if walk.is_dense());
        let (Home::Tile(tile), false) = (&mut value.home, never_copied) else { return None };
        *tile = free.pop().unwrap_or(count);
        count = count.max(*tile + 1);
        Some(*tile)
    };
    values.iter_mut().filter(|own| own.uniform).for_each(|own| _ = assign(own, &mut Vec::new()));
    for step in steps {
        step.kept().iter().for_each(|&own| held[own] = assign(&mut values[own], &mut free));
        let mut read = Vec::new();
        for &index in step.values() {
            if !step.kept().contains(&index) {
                held[index] = assign(&mut values[index], &mut free);
            }
            for &dying in values[index].operands().iter().filter(|&&own| last_use[own] == index) {
                let list = if step.values().contains(&dying) { &mut free } else { &mut read };
                list.extend(held[dying].take());
            }
        }
        free.extend(read);
    }
    count
}

/// The tiles that must stay in cache. Most loops read only the first element of a uniform one.
fn busy_tiles(values: &[Value], steps: &[Step], may_be_interpreted: bool) -> usize {
    let written =
        steps.iter().flat_map(|own| if may_be_interpreted { own.values() } else { own.kept() });
    let tiles = written.filter_map(|&value| match &values[value] {
        Value { source: Source::Load(_, walk), .. } if walk.is_dense() => None,
        Value { home: Home::Tile(tile), .. } => Some(tile),
        _ => None,
    });
    BTreeSet::from_iter(tiles).len()
}

struct Translation {
    values: Vec<Value>,
    simd: Simd,
}

impl Translation {
    fn push(&mut self, source: Source, dtype: DType, uniform: bool) -> usize {
        self.values.push(Value {
            source,
            dtype,
            uniform,
            home: Home::Tile(0),
            native_home: None,
            remedy: None,
        });
        self.values.len() - 1
    }

    fn load(&mut self, position: usize, view: &View) -> usize {
        let walk = Walk::new(view);
        let uniform = walk.is_uniform();
        self.push(Source::Load(position, walk), view.dtype, uniform)
    }

    /// 16-bit floats compute in float32, and are rounded after each op.
    fn apply(&mut self, op: Elementwise, mut operands: Vec<usize>, dtype: DType) -> Result<usize> {
        if op == Elementwise::Select {
            return self.emit(op, &operands, dtype);
        }
        let given = self.values[operands[0]].dtype;
        for operand in &mut operands {
            *operand = self.convert(*operand, self.values[*operand].dtype.for_sums())?;
        }
        let from = self.values[operands[0]].dtype;
        let exact = match op {
            Elementwise::Cast(_) if dtype == from && from != given => operands[0],
            Elementwise::Cast(_) if dtype == dtype.for_sums() => self.emit(op, &operands, dtype)?,
            Elementwise::Cast(_) if from.is_float() => operands[0],
            // float32 would round a large integer twice.
            Elementwise::Cast(_) => self.convert(operands[0], DType::Float64)?,
            _ => self.emit(op, &operands, dtype.for_sums())?,
        };
        self.convert(exact, dtype)
    }

    fn convert(&mut self, value: usize, dtype: DType) -> Result<usize> {
        if self.values[value].dtype == dtype {
            return Ok(value);
        }
        self.emit(Elementwise::Cast(dtype), &[value], dtype)
    }

    fn emit(&mut self, op: Elementwise, operands: &[usize], dtype: DType) -> Result<usize> {
        let from = self.values[operands[operands.len() - 1]].dtype;
        let is_uniform = |&operand: &usize| self.values[operand].uniform;
        let run = (operands.iter().position(is_uniform))
            .and_then(|position| loops::find_with_uniform(op, from, position == 0, self.simd))
            .or_else(|| loops::find(op, from, self.simd))
            .ok_or_else(|| error!(Unsupported, "the cpu has no loop for {op:?} on {from}"))?;
        let uniform = operands.iter().all(is_uniform);
        let operands = std::array::from_fn(|i| *operands.get(i).unwrap_or(&operands[0]));
        let value = self.push(Source::Apply { op, run, operands }, dtype, uniform);
        self.values[value].remedy = subnormal::remedy(op, from, self.simd);
        Ok(value)
    }
}
