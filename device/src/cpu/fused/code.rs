//! Translates a fused kernel to loops, and gives each value a tile.

use croton_graph::{DType, Result, error, ops::Elementwise};

use super::{
    loops::{self, Tiles},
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
    Apply(LoopFn<Tiles>, [usize; 3]),
}

pub struct Value {
    pub source: Source,
    dtype: DType,
    /// Whether it is the same at every index, so that its tile is filled once.
    pub uniform: bool,
    pub home: Home,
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

pub struct Code {
    pub values: Vec<Value>,
    /// The values that are not uniform.
    pub varying: Vec<usize>,
    pub stores: Vec<Store>,
    /// The value that is reduced, if any is.
    pub result: usize,
    /// The dense read views, by position, with the size of their elements.
    pub streams: Vec<(usize, usize)>,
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
            let clobbers = values.iter().zip(&last_use).any(|(other, &last)| {
                matches!(other.source, Source::Load(read, _) if last >= value && reads[read].may_overlap(&writes[view]))
            });
            let Value { source, uniform, home, .. } = &mut values[value];
            match (source, *home) {
                (Source::Apply(..), Home::Tile(_)) if walk.is_dense() && !*uniform && !clobbers => {
                    *home = Home::Stored(view, walk.size);
                }
                _ => stores.push(Store { value, view, walk }),
            }
        }

        let tiles = assign_tiles(&mut values, &last_use);
        let streams: Vec<_> = (reads.iter().enumerate())
            .filter(|(_, view)| view.is_dense())
            .map(|(position, view)| (position, view.dtype.size()))
            .collect();
        let widest = values.iter().map(|value| value.dtype.size()).max().unwrap_or(1);
        // Most loops read only the first element of a uniform tile.
        let uniform = values.iter().filter(|value| value.uniform).count();
        let footprint = (tiles - uniform + streams.len()) * widest;
        let fitting = TILE_LENGTHS.into_iter().find(|len| len * footprint <= TILE_BUDGET);
        let tile = fitting.unwrap_or(TILE_LENGTHS[TILE_LENGTHS.len() - 1]).min(fused.count);
        let varying: Vec<_> = (0..values.len()).filter(|&value| !values[value].uniform).collect();
        Ok(Self {
            cost: varying.len() + stored.len() + 1,
            values,
            varying,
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
    fn operands(&self) -> &[usize] {
        match &self.source {
            Source::Load(..) => &[],
            Source::Apply(_, operands) => operands,
        }
    }
}

/// Reuses a tile after its value's last use, but not in that same loop. Returns their number.
fn assign_tiles(values: &mut [Value], last_use: &[usize]) -> usize {
    let (mut count, mut free) = (0, Vec::new());
    let mut held = vec![None; values.len()];
    for (index, value) in values.iter_mut().enumerate() {
        let never_copied = matches!(&value.source, Source::Load(_, walk) if walk.is_dense());
        if let Home::Tile(tile) = &mut value.home
            && !never_copied
        {
            let reused = if value.uniform { None } else { free.pop() };
            *tile = reused.unwrap_or(count);
            count += usize::from(reused.is_none());
            held[index] = Some(*tile).filter(|_| !value.uniform);
        }
        let dying = value.operands().iter().filter(|&&operand| last_use[operand] == index);
        free.extend(dying.filter_map(|&operand| held[operand].take()));
    }
    count
}

struct Translation {
    values: Vec<Value>,
    simd: Simd,
}

impl Translation {
    fn push(&mut self, source: Source, dtype: DType, uniform: bool) -> usize {
        self.values.push(Value { source, dtype, uniform, home: Home::Tile(0), remedy: None });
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
        let value = self.push(Source::Apply(run, operands), dtype, uniform);
        self.values[value].remedy = subnormal::remedy(op, from, self.simd);
        Ok(value)
    }
}
