//! Functions.

pub(crate) mod builder;
mod form;
mod linker;
mod packed;

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, Mutex},
};

pub use builder::{FunctionBuilder, function};
use croton_graph::{self as graph, TensorType, ensure, show_shape};
pub use linker::Linker;

use self::form::Form;
use super::{
    lock,
    session::Cluster,
    state::{Cell, Site, gather},
    tensor::node::{Node, placeholder},
    value::Leniency,
};
use crate::{Accumulator, Array, Device, Result, Value};

/// The sets of shapes that a function stays compiled for.
const FORMS: usize = 64;

struct Recipe {
    inputs: Vec<Arc<Node>>,
    parameters: Vec<TensorType>,
    outputs: Vec<Arc<Node>>,
    updates: Vec<(Arc<Cell>, Arc<Node>)>,
    givens: Vec<(Arc<Node>, Arc<Node>)>,
    feeds: Vec<(Accumulator, Vec<Arc<Node>>)>,
    linker: Option<Linker>,
    training: bool,
    leniency: Leniency,
    stream: u64,
    counter: Arc<Cell>,
    /// All that a call reads or changes.
    cells: Vec<Arc<Cell>>,
    /// Where it runs in this process.
    device: Device,
}

/// A compiled function, from [`function`]. Clones are the same function.
///
/// It runs in the session that its variables have joined, or else in the current one. Calls are
/// serializable, from any number of threads or clients, and each applies exactly once.
#[derive(Clone)]
pub struct Function(Arc<(Recipe, Mutex<VecDeque<Arc<Form>>>)>);

impl Function {
    fn of(recipe: Recipe) -> Self {
        Self(Arc::new((recipe, Mutex::default())))
    }

    /// Calls it with a value for each input, and gives its outputs. Where the arguments differ in
    /// type, make each a [`Value`] first.
    pub fn call(
        &self,
        arguments: impl IntoIterator<Item = impl Into<Value>>,
    ) -> Result<Vec<Array>> {
        let arguments = self.admit(arguments.into_iter().map(Into::into).collect())?;
        let recipe = &self.0.0;
        let results = loop {
            match gather(&recipe.cells)? {
                Site::Home(home) => {
                    break self.form(None, &arguments)?.run_at_home(recipe, &home, &arguments)?;
                }
                Site::Away(cluster) => {
                    // Another client may have resized a variable since it was last heard of.
                    let form = self.form(Some(&cluster), &arguments).or_else(|_| {
                        cluster.get(&recipe.cells)?;
                        self.form(Some(&cluster), &arguments)
                    })?;
                    if let Some(results) = form.run_in(recipe, &cluster, &arguments)? {
                        break results;
                    }
                }
            }
        };
        Ok(results.into_iter().map(Array).collect())
    }

    /// Calls a function that has no inputs.
    pub fn run(&self) -> Result<Vec<Array>> {
        self.call(Vec::<Value>::new())
    }

    fn admit(&self, arguments: Vec<Value>) -> Result<Vec<graph::Array>> {
        let Recipe { inputs, parameters, leniency, .. } = &self.0.0;
        let (needed, given) = (inputs.len(), arguments.len());
        ensure!(needed == given, Value, "{self:?} takes {needed} arguments, but got {given}");
        let admit = |value: &Value, ty: &TensorType| -> Result<graph::Array> {
            let array = value.admit(ty.dtype, *leniency)?;
            let mut lengths = ty.shape.iter().zip(array.shape());
            let fits = ty.rank() == array.shape().len()
                && lengths
                    .all(|(own, &given)| own.as_constant().is_none_or(|own| own == given as i64));
            ensure!(fits, Shape, "it must be {ty}, but got {}", show_shape(array.shape()));
            Ok(array)
        };
        let admitted = arguments.iter().zip(parameters).zip(inputs).map(|((value, ty), input)| {
            admit(value, ty).map_err(|error| {
                error.within(format_args!("the input `{}`", input.input_name().unwrap_or_default()))
            })
        });
        admitted.collect()
    }

    fn form(
        &self,
        cluster: Option<&Arc<Cluster>>,
        arguments: &[graph::Array],
    ) -> Result<Arc<Form>> {
        let (recipe, forms) = &*self.0;
        let known = lock(forms).iter().find(|form| form.fits(cluster, arguments)).cloned();
        let form = match known {
            Some(form) => form,
            None => {
                let form = Arc::new(Form::trace(recipe, cluster, arguments)?);
                let mut forms = lock(forms);
                forms.push_front(form.clone());
                forms.truncate(FORMS);
                form
            }
        };
        form.check_free().map(|()| form)
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.0.inputs.iter().filter_map(|input| input.input_name()).collect();
        write!(f, "function({})", names.join(", "))
    }
}
