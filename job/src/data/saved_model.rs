//! What a model file holds.

use std::collections::BTreeSet;

use croton_graph::{Array, Result, ensure};

use super::Schema;
use crate::model_graph::ModelGraph;

#[derive(Clone, Debug, PartialEq)]
pub struct SavedModel {
    pub graph: ModelGraph,
    /// In the graph's order.
    pub variables: Vec<SavedVariable>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SavedVariable {
    pub name: String,
    /// The other names of a tied weight.
    pub ties: Vec<String>,
    pub value: Array,
    pub is_trainable: bool,
    /// What the inputs that it was trained on meant.
    pub schema: Schema,
}

impl SavedModel {
    pub fn validate(&self) -> Result<()> {
        self.graph.validate()?;
        let types = self.variables.iter().map(|variable| variable.value.ty());
        let fit = types.eq(self.graph.variables.iter().cloned());
        ensure!(
            fit,
            Shape,
            "the model's variables have other shapes than it was traced with"
        );
        let mut names = BTreeSet::new();
        for SavedVariable { name, ties, .. } in &self.variables {
            for name in ties.iter().chain([name]) {
                ensure!(
                    names.insert(name),
                    Value,
                    "the model has two variables `{name}`"
                );
            }
        }
        Ok(())
    }
}
