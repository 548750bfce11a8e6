//! The stored form of a model.

use crate::{
    SavedModel, SavedVariable,
    model_graph::{BufferUpdate, ModelGraph, Structure},
    stored_records, stored_variants,
};

stored_records! {
    SavedModel { "forward": graph, "variables": variables }
    SavedVariable {
        "name": name, "ties": ties, "value": value, "is_trainable": is_trainable, "schema": schema
    }
    ModelGraph {
        "inputs": inputs, "variables": variables, "graph": graph, "structure": structure,
        "updates": updates
    }
    BufferUpdate { "variable": variable, "decay": decay }
}

stored_variants! { Structure {
    "none" {} => [Structure::None],
    "tensor" (position) => [Structure::Tensor(position)],
    "list" (parts) => [Structure::List(parts)],
    "tuple" (parts) => [Structure::Tuple(parts)],
    "named" (parts) => [Structure::Named(parts)],
}}
