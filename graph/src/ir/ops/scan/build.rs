//! Making a loop from expressions that were written for one iteration.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{Scan, ScanOutput, stack::Stack};
use crate::{
    Array, DType, Expr, Graph, Len, Result, TensorType, ensure,
    ops::{BinaryOp, Input},
};

/// A loop while its body is written. Each pair is a placeholder, and the input that it stands for.
///
/// The body may use any other expression too. What depends on no placeholder is computed once,
/// before the loop, except that random numbers drawn after [`Loop::new`] are new in each iteration.
pub struct Loop {
    /// The index of the iteration, one int64. It is the oldest placeholder.
    pub iteration: Expr,
    pub carries: Vec<(Expr, Expr)>,
    pub slices: Vec<(Expr, Expr)>,
    pub invariants: Vec<(Expr, Expr)>,
    pub length: Len,
    pub reverse: bool,
}

/// A stream for each iteration, by SplitMix64's step and output function.
fn iteration_stream(stream: &Expr, iteration: &Expr) -> Result<Expr> {
    let word = |value: u64| Expr::constant(Array::scalar(value));
    let fold = |x: Expr, shift: u32| {
        x.binary(
            BinaryOp::Xor,
            x.binary(BinaryOp::FloorDiv, word(1 << shift)?)?,
        )
    };
    let steps = iteration.cast(DType::UInt64)?.add(word(1)?)?;
    let state = stream.add(steps.mul(word(0x9E37_79B9_7F4A_7C15)?)?)?;
    let state = fold(state, 30)?.mul(word(0xBF58_476D_1CE4_E5B9)?)?;
    let state = fold(state, 27)?.mul(word(0x94D0_49BB_1331_11EB)?)?;
    fold(state, 31)
}

/// The loop's inputs, and the copy in its body of each value that it needs.
#[derive(Default)]
struct Body {
    inputs: Vec<Expr>,
    copies: HashMap<(u64, usize), Expr>,
}

impl Body {
    fn declare(&mut self, seen_as: &Expr, input: &Expr) -> Result<Expr> {
        let parameter = Expr::input(Input::Parameter(self.inputs.len()), seen_as.ty().clone())?;
        self.inputs.push(input.clone());
        self.copies.insert(seen_as.id(), parameter.clone());
        Ok(parameter)
    }

    /// A value that has no copy is the same in every iteration, and becomes an input.
    fn copy_of(&mut self, value: &Expr) -> Result<Expr> {
        match self.copies.get(&value.id()) {
            Some(copy) => Ok(copy.clone()),
            None => self.declare(value, value),
        }
    }

    fn copies_of(&mut self, values: &[Expr]) -> Result<Vec<Expr>> {
        values.iter().map(|value| self.copy_of(value)).collect()
    }

    /// Copies all under `roots` that differs between iterations.
    fn copy_varying(&mut self, roots: &[Expr], iteration: &Expr) -> Result<()> {
        let (mut newer, mut pending) = (BTreeMap::new(), Vec::from_iter(roots));
        while let Some(Expr { node, .. }) = pending.pop() {
            if node.id > iteration.node.id && newer.insert(node.id, node).is_none() {
                pending.extend(&node.inputs);
            }
        }
        let placeholders = self.inputs.len();
        let mut stream: Option<Expr> = None;
        for node in newer.into_values() {
            let outputs = Expr::outputs_of(node);
            let varies = |input: &Expr| {
                self.copies.get(&input.id()).is_some_and(|copy| {
                    !matches!(copy.op().as_input(), Some(&Input::Parameter(at)) if at >= placeholders)
                })
            };
            let copies = if node.op.as_input() == Some(&Input::Stream) {
                if stream.is_none() {
                    let (outer, index) = (self.copy_of(&outputs[0])?, self.copy_of(iteration)?);
                    stream = Some(iteration_stream(&outer, &index)?);
                }
                Vec::from_iter(stream.clone())
            } else if node.inputs.iter().any(varies) {
                let inputs = self.copies_of(&node.inputs)?;
                Expr::apply_all(node.op.clone(), &Vec::from_iter(&inputs))?
            } else {
                continue;
            };
            if let (Some(copy), Some(origin)) = (copies.first(), node.origin.get()) {
                copy.node.origin.get_or_init(|| origin.clone());
            }
            self.copies.extend(outputs.iter().map(Expr::id).zip(copies));
        }
        Ok(())
    }
}

impl Loop {
    /// A value that is told from others by its identity.
    pub fn placeholder(ty: TensorType) -> Result<Expr> {
        Expr::input(Input::Parameter(usize::MAX), ty)
    }

    /// The type of each slice of `x`.
    pub fn slice_type(x: &Expr) -> Result<TensorType> {
        ensure!(
            x.rank() > 0,
            Shape,
            "scan needs a first axis to go along, but got {}",
            x.ty()
        );
        Ok(TensorType::new(x.dtype(), &x.shape()[1..]))
    }

    pub fn new(length: Len, reverse: bool) -> Result<Self> {
        Ok(Self {
            iteration: Self::placeholder(TensorType::new(DType::Int64, []))?,
            carries: Vec::new(),
            slices: Vec::new(),
            invariants: Vec::new(),
            length,
            reverse,
        })
    }

    /// The value, in one iteration, of a carry that starts at `first`.
    pub fn carry(&mut self, first: &Expr) -> Result<Expr> {
        let placeholder = Self::placeholder(first.ty().clone())?;
        self.carries.push((placeholder.clone(), first.clone()));
        Ok(placeholder)
    }

    /// One iteration's index of the first axis of `x`.
    pub fn slice(&mut self, x: &Expr) -> Result<Expr> {
        let placeholder = Self::placeholder(Self::slice_type(x)?)?;
        self.slices.push((placeholder.clone(), x.clone()));
        Ok(placeholder)
    }

    /// All of `x`, with none of its history.
    pub(super) fn invariant(&mut self, x: &Expr) -> Result<Expr> {
        let placeholder = Self::placeholder(x.ty().clone())?;
        self.invariants.push((placeholder.clone(), x.clone()));
        Ok(placeholder)
    }

    /// Takes the next value of each carry. Gives their last values, and then each of `stacked` from
    /// every iteration, along a new first axis.
    pub fn finish(self, next: &[Expr], stacked: &[Expr]) -> Result<Vec<Expr>> {
        let carries = self.carries.len();
        ensure!(
            next.len() == carries,
            Value,
            "scan starts with {carries} carries, but its body gives {}",
            next.len()
        );
        if carries == 0 && stacked.is_empty() {
            return Ok(Vec::new());
        }
        let indices = [(self.iteration.clone(), Expr::iota(self.length.clone())?)];
        let mut body = Body::default();
        let pairs = [&self.carries[..], &self.slices, &indices, &self.invariants];
        for (placeholder, input) in pairs.into_iter().flatten() {
            body.declare(placeholder, input)?;
        }
        body.copy_varying(&[next, stacked].concat(), &self.iteration)?;
        let mut results = body.copies_of(next)?;
        let stacks = body.copies_of(stacked)?;
        let stacks = stacks
            .iter()
            .map(|y| Stack::of(y, &self.length, &mut results));
        let stacks = Vec::from_iter(stacks);

        let output = |at| match at < carries {
            true => ScanOutput::Last(at),
            false => ScanOutput::Stacked(at),
        };
        let scan = Scan {
            body: Arc::new(Graph::new(&results)?),
            carries,
            slices: self.slices.len() + 1,
            length: self.length,
            reverse: self.reverse,
            outputs: (0..results.len()).map(output).collect(),
        };
        let outputs = Expr::apply_all(scan, &Vec::from_iter(&body.inputs))?;
        let lasts = outputs[..carries].iter().cloned().map(Ok);
        lasts
            .chain(stacks.iter().map(|stack| stack.build(&outputs)))
            .collect()
    }
}
