//! The models of a job's `[model]` table: their variables, and calls of them.

use croton_graph::{Expr, Result, error};

use super::{At, Call, Imported, Interpreter, Located, Span};
use crate::{
    SavedModel,
    model_graph::{Structure, TRAINING},
    registry::{self, Argument, List, Signature},
};

fn nested(structure: &Structure, outputs: &[Expr]) -> Result<Argument> {
    let list = |parts: &mut dyn Iterator<Item = &Structure>| {
        List::new(
            parts
                .map(|part| nested(part, outputs))
                .collect::<Result<_>>()?,
        )
    };
    Ok(match structure {
        Structure::None => Argument::None,
        Structure::Tensor(position) => (&outputs[*position]).into(),
        Structure::List(parts) => Argument::List(list(&mut parts.iter())?),
        Structure::Tuple(parts) => Argument::List(list(&mut parts.iter())?.tupled(true)),
        Structure::Named(parts) => {
            let names = parts.iter().map(|(name, _)| name.clone()).collect();
            Argument::List(list(&mut parts.iter().map(|(_, part)| part))?.named(names))
        }
    })
}

impl Interpreter<'_> {
    pub fn declare_models(&mut self) -> Located<()> {
        for imported in &self.host.globals.models {
            for variable in &imported.saved.variables {
                let value = Expr::constant(variable.value.clone())
                    .and_then(|start| {
                        self.model
                            .declare(&variable.name, start, variable.is_trainable)
                    })
                    .at(imported.span)?;
                variable
                    .ties
                    .iter()
                    .for_each(|tie| self.define(tie, &value));
            }
        }
        Ok(())
    }

    pub(super) fn call_model(
        &mut self,
        imported: &Imported,
        call: Call,
        span: Span,
    ) -> Result<Argument> {
        let (SavedModel { graph, variables }, name) = (&imported.saved, &imported.name);
        let mode = format!("{TRAINING}=None");
        let inputs = graph.inputs.iter().map(|(name, _)| name);
        let parameters = Vec::from_iter(inputs.chain([&mode]).map(String::as_str));
        let signature = Signature::new(name, &parameters);
        let mut given = signature.bind(call.positional, call.keywords)?;
        let inputs = graph.inputs.iter().map(|_| given.take());
        let inputs = inputs.collect::<Result<Vec<Expr>>>()?;
        let training = given.take::<Option<bool>>()?;
        let training = training.or(imported.is_frozen.then_some(false));

        let variables = variables.iter().map(|variable| {
            let declared = self.model.variable(&variable.name);
            let declared = declared.ok_or_else(|| error!(Value, "`{name}` cannot be called here"));
            Ok(declared?.value.clone())
        });
        let variables = variables.collect::<Result<Vec<_>>>()?;
        let outputs = graph.apply(&mut self.model, &inputs, &variables, training)?;
        for output in &outputs {
            registry::finish(output.into(), name, self.place(span))?;
        }
        nested(&graph.structure, &outputs)
    }
}
