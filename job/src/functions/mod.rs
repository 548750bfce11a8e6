//! The functions that users call: NumPy's where NumPy has them, and otherwise PyTorch's.
//!
//! They broadcast, promote and take negative axes, and build on the strict methods of
//! [`Expr`](croton_graph::Expr). Each file ends with its entries in the [`Registry`].

mod accumulation;
mod activation;
mod arithmetic;
mod attention;
mod axes;
mod broadcast;
mod class_loss;
mod comparison;
mod creation;
mod elementary;
mod images;
mod indexing;
mod layers;
mod linalg;
mod loss;
mod padding;
mod random;
mod reduction;
mod shape;
mod signs_and_bits;
mod stable_log;
mod standardize;
mod statistics;
mod unary;
mod variables;

pub use accumulation::{Accumulation, Measure};
pub use activation::*;
pub use arithmetic::*;
pub use attention::*;
pub(crate) use axes::with_ones;
pub use axes::{Axes, resolve_axis};
pub use comparison::compare;
pub(crate) use comparison::halves;
pub use creation::*;
pub use images::*;
pub use indexing::*;
pub use layers::*;
pub use linalg::*;
pub use loss::*;
pub use padding::*;
pub use random::*;
pub use reduction::*;
pub use shape::*;
pub use unary::*;
pub use variables::*;

use crate::registry::Registry;

impl Registry {
    /// All of Croton's own ops.
    pub fn standard() -> Self {
        let mut registry = Self::default();
        register_all(&mut registry);
        registry
    }
}

fn register_all(registry: &mut Registry) {
    arithmetic::register(registry.section("Arithmetic, comparison and logic"));
    unary::register(registry.section("Functions of one element"));
    elementary::register(registry.section("Trigonometric and other functions"));
    signs_and_bits::register(registry.section("Signs and bits"));
    reduction::register(registry.section("Reductions"));
    statistics::register(registry.section("Statistics"));
    shape::register(registry.section("Shapes"));
    padding::register(registry);
    indexing::register(registry.section("Indexing"));
    linalg::register(registry.section("Products"));
    creation::register(registry.section("New tensors"));
    random::register(registry.section("Random numbers"));
    variables::register(registry.section("Variables and gradients"));
    activation::register(registry.section("Activations"));
    attention::register(registry.section("Attention"));
    loss::register(registry.section("Losses"));
    layers::register(registry.section("Layers"));
    images::register(registry.section("Convolution and pooling"));
}
