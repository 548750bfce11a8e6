//! Loops with a fixed trip count, whose body is built once.

use std::sync::Arc;

use croton_graph::ensure;

use super::apply::{intrinsic, results};
use crate::{
    Result, Tensor,
    library::node::{Node, intrinsic::Intrinsic, loops::LoopPart, op::Op, place::Place},
};

/// Runs `body` for each index of the first axis of `xs`, as JAX's `scan` does.
///
/// `body` is called once. It takes the carries and a slice of each of `xs`, and gives the next
/// carries and its outputs. This gives the last carries, and each output stacked along a new first
/// axis. The body may use any other tensor, and gradients reach them all.
///
/// ```
/// use croton::{Tensor, scan};
///
/// let (zero, xs) = (Tensor::from_value(0.0), Tensor::from_value([1.0, 2.0, 3.0]));
/// let add = |total: &[Tensor], x: &[Tensor]| (vec![&total[0] + &x[0]], vec![total[0].clone()]);
/// let (total, before) = scan(add, &[zero], &[xs])?;
/// assert_eq!(total[0].item::<f64>()?, 6.0);
/// assert_eq!(before[0].to_vec::<f64>()?, [0.0, 1.0, 3.0]);
/// # Ok::<(), croton::Error>(())
/// ```
#[track_caller]
pub fn scan(
    body: impl FnOnce(&[Tensor], &[Tensor]) -> (Vec<Tensor>, Vec<Tensor>),
    carry: &[Tensor],
    xs: &[Tensor],
) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
    let steps = Loop::new(carry, xs);
    let (next, ys) = body(&steps.carry(), &steps.slices());
    steps.finish(&next, &ys)
}

/// [`scan`] in steps, with its other settings. The body is all that is built from [`Loop::new`] to
/// [`Loop::finish`], and random numbers that are drawn there differ in each iteration.
#[must_use]
pub struct Loop {
    iteration: Arc<Node>,
    /// Each placeholder, and what it stands for.
    carries: Vec<[Arc<Node>; 2]>,
    slices: Vec<[Arc<Node>; 2]>,
    length: Option<usize>,
    reverse: bool,
    place: Place,
}

fn placeholders(pairs: &[[Arc<Node>; 2]]) -> Vec<Tensor> {
    let tensor = |pair: &[Arc<Node>; 2]| Tensor::of(Ok(pair[0].clone()));
    pairs.iter().map(tensor).collect()
}

impl Loop {
    /// A loop whose carries start as `carry`, over the first axis of each of `xs`.
    #[track_caller]
    pub fn new(carry: &[Tensor], xs: &[Tensor]) -> Self {
        let place = Place::caller();
        let make = |part, operands| intrinsic(Intrinsic::Loop(part), place, operands).node();
        let iteration = make(LoopPart::Iteration, Vec::new());
        let pairs = |part: LoopPart, sources: &[Tensor]| {
            let pair =
                |source: Arc<Node>| [make(part, vec![iteration.clone(), source.clone()]), source];
            sources.iter().map(Tensor::node).map(pair).collect()
        };
        Self {
            carries: pairs(LoopPart::Carry, carry),
            slices: pairs(LoopPart::Slice, xs),
            iteration,
            length: None,
            reverse: false,
            place,
        }
    }

    /// How many times it runs. Without `xs`, it needs this.
    pub fn length(self, length: usize) -> Self {
        let length = Some(length);
        Self { length, ..self }
    }

    /// Has it go from the last index to the first. Outputs are stacked by their index all the same.
    pub fn reverse(self, reverse: bool) -> Self {
        Self { reverse, ..self }
    }

    /// The carries, as one iteration finds them.
    pub fn carry(&self) -> Vec<Tensor> {
        placeholders(&self.carries)
    }

    /// One iteration's slice of each of `xs`.
    pub fn slices(&self) -> Vec<Tensor> {
        placeholders(&self.slices)
    }

    /// Takes the carries' next values and the iteration's outputs, and gives what [`scan`] does.
    pub fn finish(&self, carry: &[Tensor], ys: &[Tensor]) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let (carries, place) = (self.carries.len(), self.place);
        ensure!(
            carry.len() == carries,
            Value,
            "scan at {place}: it starts with {carries} carries, but its body gives {}",
            carry.len()
        );
        let mut operands = vec![self.iteration.clone()];
        operands.extend(self.carries.iter().chain(&self.slices).flatten().cloned());
        operands.extend(carry.iter().chain(ys).map(Tensor::node));
        let end = LoopPart::End {
            carries,
            slices: self.slices.len(),
            length: self.length,
            reverse: self.reverse,
        };
        let mut lasts = results(Op::intrinsic(Intrinsic::Loop(end), place), operands)?;
        let stacks = lasts.split_off(carries);
        Ok((lasts, stacks))
    }
}
