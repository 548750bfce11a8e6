//! Calls: of a job's own functions and models, of ops, and of Python's functions on lists.

use std::{collections::HashMap, sync::Arc};

use croton_graph::{Result, error};

use super::{
    At, Call, Interpreter, Located, Span, Syntax, SyntaxKind,
    interpreter::{Binding, Defined, Frame},
    plain,
    syntax::Function,
};
use crate::registry::{Argument, Signature, suggestion};

impl Defined {
    /// A value for each parameter.
    fn arguments(&self, mut call: Call) -> Result<Vec<Argument>> {
        let later = self.signature.parameters.iter().zip(&self.defaults);
        for (parameter, default) in later.skip(call.positional.len()) {
            if let Some(default) = default
                && !call
                    .keywords
                    .iter()
                    .any(|(name, _)| *name == parameter.name)
            {
                call.keywords
                    .push((parameter.name.clone(), default.clone()));
            }
        }
        let bound = self.signature.bind(call.positional, call.keywords)?;
        Ok(bound.into_values())
    }
}

impl Interpreter<'_> {
    pub(super) fn define_function(&mut self, function: &Arc<Function>) -> Located<()> {
        let (mut names, mut defaults) = (Vec::new(), Vec::new());
        for (name, default) in &function.parameters {
            names.push(match default {
                Some(_) => format!("{name}=…"),
                None => name.clone(),
            });
            let value = default.as_ref().map(|syntax| self.evaluate(syntax));
            defaults.push(value.transpose()?);
        }
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let defined = Defined {
            signature: Signature::new(&function.name, &names),
            function: function.clone(),
            defaults,
        };
        self.functions.insert(function.name.clone(), defined.into());
        Ok(())
    }

    /// Whether this calls one of Python's functions, which any other of its name hides.
    pub(super) fn is_list_function(&self, syntax: &Syntax) -> bool {
        matches!(&syntax.kind, SyntaxKind::Call { op, is_method: false, .. }
            if plain::FUNCTIONS.contains(&op.as_str())
                && !self.functions.contains_key(op)
                && self.host.globals.model(op).is_none()
                && !self.host.registry.has(op))
    }

    pub(super) fn call(
        &mut self,
        syntax: &Syntax,
        is_method: bool,
        target: Option<&str>,
    ) -> Located<Argument> {
        if self.is_scan(syntax) {
            return self.scan(syntax);
        }
        let (call, span) = (self.arguments_of(syntax)?, syntax.span);
        if !is_method && let Some(defined) = self.functions.get(&call.op).cloned() {
            return self.call_function(&defined, call, span);
        }
        if !is_method && let Some(imported) = self.host.globals.model(&call.op) {
            return self.call_model(imported, call, span).at(span);
        }
        if self.is_list_function(syntax) {
            return self.list_function(call, span).at(span);
        }
        let definition = self.host.registry.get(&call.op).map_err(|no_op| {
            let models = self.host.globals.models.iter().map(|model| &model.name);
            match suggestion(
                &call.op,
                self.functions.keys().chain(models).map(String::as_str),
            ) {
                remedy if remedy.is_empty() || is_method => no_op,
                remedy => error!(Value, "there is no function `{}`{remedy}", call.op),
            }
        });
        self.apply(definition.at(call.op_span)?, call, span, target)
    }

    pub(super) fn call_function(
        &mut self,
        defined: &Defined,
        call: Call,
        span: Span,
    ) -> Located<Argument> {
        let function = &defined.function;
        self.spend(function.span.bytes()).at(span)?;
        let values = defined.arguments(call).at(span)?;
        let locals = (function.parameters.iter().zip(values)).map(|((name, _), value)| {
            let (value, assigned_at) = (Ok(value), Some(span));
            (name.clone(), Binding { value, assigned_at })
        });
        let callers = self.locals.replace(HashMap::from_iter(locals));
        let site = self.model.site().to_string();
        let frame = Frame::Call(function.clone());
        let returned = self.within(frame, span, &mut |this| this.block(&function.body));
        self.locals = callers;
        self.model.draw_for(&site);
        Ok(returned?.unwrap_or(Argument::None))
    }
}
