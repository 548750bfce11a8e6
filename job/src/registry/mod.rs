//! The named ops, with their parameters and help text. The job language, the libraries and the op
//! reference all read them from here.

mod argument;
mod convert;
mod custom;
mod signature;
mod suggest;

use std::{collections::HashMap, fmt::Write, sync::Arc};

pub use argument::{Argument, List};
pub(crate) use convert::expected;
pub use convert::{FromArgument, OneOrMore, Takes};
use croton_graph::{Array, Origin, Result, error, ops::CustomDefinition};
pub use signature::{Bound, Parameter, Signature};
pub use suggest::{one_of, suggestion};

use crate::{Term, model::Model};

/// What an op may use besides its arguments.
pub struct Context<'a> {
    pub model: &'a mut Model,
    /// Reads the array at a path.
    pub load: &'a dyn Fn(&str) -> Result<Array>,
    /// The name that the result is about to be given, if any.
    pub target: Option<&'a str>,
}

type Build = dyn Fn(&mut Context<'_>, &mut Bound<'_>) -> Result<Argument> + Send + Sync;

#[derive(Clone)]
pub struct Definition {
    pub signature: Signature,
    pub help: String,
    /// Its heading in the op reference.
    pub section: String,
    custom: Option<Arc<CustomDefinition>>,
    build: Arc<Build>,
}

impl Definition {
    pub fn is_custom(&self) -> bool {
        self.custom.is_some()
    }

    /// Builds the op, and credits its nodes to `place` in the user's source.
    pub fn call(
        &self,
        context: &mut Context<'_>,
        positional: Vec<Argument>,
        keywords: Vec<(String, Argument)>,
        place: String,
    ) -> Result<Argument> {
        let given = positional
            .iter()
            .chain(keywords.iter().map(|(_, value)| value));
        self.check_dtypes(given)?;
        let result = (self.build)(context, &mut self.signature.bind(positional, keywords)?)?;
        self.check_dtypes([&result])?;
        finish_all(&result, &self.signature.name, &place).map(|()| result)
    }

    fn check_dtypes<'a>(&self, values: impl IntoIterator<Item = &'a Argument>) -> Result<()> {
        let op = &self.signature.name;
        match values.into_iter().find_map(Argument::complex_dtype) {
            Some(dtype) if self.custom.is_none() && !takes_complex(op) => Err(error!(
                DType,
                "{op} is not defined on {dtype}; complex values can be moved, added, subtracted, \
                 multiplied, divided and summed"
            )),
            _ => Ok(()),
        }
    }
}

/// The ops that store, move, add, subtract, multiply, divide or sum. The others refuse complex values.
const ON_COMPLEX_VALUES: &str = "
    add subtract multiply divide negative sum where cast astype
    reshape flatten transpose swapaxes moveaxis squeeze expand_dims broadcast_to concat concatenate
    stack pad flip tril triu take take_along_axis dynamic_slice dynamic_update_slice
    zeros ones full zeros_like ones_like full_like array arange eye one_hot load shared stop_gradient";

fn takes_complex(op: &str) -> bool {
    ON_COMPLEX_VALUES.split_whitespace().any(|name| name == op)
}

/// [`finish`] for each of an op's outputs.
pub fn finish_all(result: &Argument, op: &str, place: &str) -> Result<()> {
    result.outputs().iter().try_for_each(|output| match output {
        Argument::Term(term) => finish(term.clone(), op, place.into()).map(drop),
        _ => Ok(()),
    })
}

/// Checks the lengths of what the user's `op` made, and labels its nodes.
pub(crate) fn finish(result: Term, op: &str, place: String) -> Result<Term> {
    match &result {
        Term::Weak(expr) | Term::Tensor(expr) => {
            convert::check_lengths(expr.shape())?;
            expr.label(&Origin::new(op, place));
        }
        Term::Length(len) => convert::check_lengths(std::slice::from_ref(len))?,
        Term::Bool(_) | Term::Int(_) | Term::Float(_) => {}
    }
    Ok(result)
}

#[derive(Clone, Default)]
pub struct Registry {
    definitions: Vec<Definition>,
    positions: HashMap<String, usize>,
    section: String,
}

impl Registry {
    /// Sets the heading of the ops that are defined next.
    pub fn section(&mut self, heading: &str) -> &mut Self {
        heading.clone_into(&mut self.section);
        self
    }

    /// Adds a built-in op.
    pub fn define(
        &mut self,
        signature: Signature,
        help: &str,
        build: impl Fn(&mut Context<'_>, &mut Bound<'_>) -> Result<Argument> + Send + Sync + 'static,
    ) {
        let section = self.section.clone();
        let build: Arc<Build> = Arc::new(build);
        self.insert(Definition {
            signature,
            help: help.trim().into(),
            section,
            custom: None,
            build,
        });
    }

    fn insert(&mut self, definition: Definition) {
        self.positions
            .insert(definition.signature.name.clone(), self.definitions.len());
        self.definitions.push(definition);
    }

    /// In the order of the op reference.
    pub fn definitions(&self) -> &[Definition] {
        &self.definitions
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.positions.contains_key(name)
    }

    pub fn get(&self, name: &str) -> Result<&Definition> {
        self.positions
            .get(name)
            .map(|&position| &self.definitions[position])
            .ok_or_else(|| {
                let names = self.definitions.iter().map(|op| op.signature.name.as_str());
                error!(Value, "there is no op `{name}`{}", suggestion(name, names))
            })
    }

    /// Croton's own op of this name, even if a custom one hides it.
    pub fn built_in(&self, name: &str) -> Result<&Definition> {
        let latest = self.get(name)?;
        let first = || {
            self.definitions
                .iter()
                .find(|definition| definition.signature.name == name)
        };
        Ok(latest.is_custom().then(first).flatten().unwrap_or(latest))
    }

    /// A Markdown table of the ops under each heading.
    pub fn reference(&self) -> String {
        let mut text = String::new();
        for section in self.definitions.chunk_by(|a, b| a.section == b.section) {
            let _ = write!(
                text,
                "\n## {}\n\n| op | gives |\n|---|---|\n",
                section[0].section
            );
            for Definition {
                signature, help, ..
            } in section
            {
                let _ = writeln!(text, "| `{signature}` | {} |", help.replace('|', "\\|"));
            }
        }
        text
    }
}

/// Makes a `register` function from entries of the form
///
/// ```text
/// /// Help text.
/// name(x: Expr, axis: i64 = -1) => an expression that gives a Result of an Expr, a Term or a tuple;
/// ```
///
/// Defaults are spelt as in the job language. A first line `with NAME;` names the [`Context`].
macro_rules! define_ops {
    (with $context:ident; $(
        $(#[doc = $help:literal])+
        $name:ident($($parameter:ident: $Type:ty $(= $default:expr)?),*) => $body:expr;
    )+) => {
        #[allow(non_snake_case, unused_variables)]
        pub(super) fn register(registry: &mut $crate::registry::Registry) {
            $(registry.define(
                $crate::registry::Signature::new(
                    stringify!($name),
                    &[$(concat!(stringify!($parameter) $(, "=", stringify!($default))?)),*],
                )
                .taking(&[$(<$Type as $crate::registry::FromArgument>::TAKES),*]),
                concat!($($help),+),
                |$context, arguments| {
                    $(let $parameter: $Type = arguments.take()?;)*
                    $body.map(Into::into)
                },
            );)+
        }
    };
    (#$($entries:tt)+) => {
        define_ops! { with context; #$($entries)+ }
    };
}
pub(crate) use define_ops;
