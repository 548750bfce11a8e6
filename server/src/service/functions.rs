//! The service's functions. Each is stored as its text, and compiled for the shapes of each call.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use croton_graph::{
    Array, DType, ErrorKind, Len, Result, Symbol, TensorType, ensure, error, lock, philox,
};
use croton_job::call::{Function, Script, StateKind, Surroundings};
use croton_proto::{
    Token,
    calls::{Answer, Call, Definition, PRIVATE_MARK, Question},
    v1,
};
use prost::Message;
use tonic::Streaming;

use super::{
    Service, blocking, next,
    shared::variable,
    tensors::{Assembly, pieces},
    unexpected,
};

const MAX_SPECIALIZATIONS: usize = 1024;
/// A function that no client has registered.
const UNKNOWN: u64 = 0;

/// A function's id, and its arguments' types.
type Key = (String, Vec<TensorType>);

/// A function, compiled for one list of argument types.
#[derive(Clone)]
struct Specialization {
    /// Never used again, even after the cache is cleared.
    id: u64,
    function: Arc<Function>,
}

#[derive(Default)]
pub(super) struct Compiled {
    specializations: Mutex<HashMap<Key, Specialization>>,
    made: AtomicU64,
}

/// The names of the private variables that hold a function's text, and count its calls.
fn stored_as(id: &str) -> [String; 2] {
    ["function", "calls"].map(|part| format!("{part}{PRIVATE_MARK}{id}"))
}

fn declared_inputs(function: &v1::Function) -> Result<Vec<(String, TensorType)>> {
    let input = |v1::function::Input { name, dtype, shape }: &v1::function::Input| {
        let open = |axis| Len::symbol(Symbol::Named(format!("{name}.{axis}").into()));
        let lengths = shape
            .iter()
            .enumerate()
            .map(|(axis, &len)| if len == -1 { open(axis) } else { Len::new(len) });
        Ok((
            name.clone(),
            TensorType::new(dtype.parse::<DType>()?, Vec::from_iter(lengths)),
        ))
    };
    function.inputs.iter().map(input).collect()
}

impl Service {
    async fn compile(
        &self,
        id: &str,
        text: v1::Function,
        inputs: Vec<(String, TensorType)>,
    ) -> Result<Option<Function>> {
        let (mut variables, mut accumulators) = (BTreeMap::new(), BTreeMap::new());
        for shared in self.cluster_status().await?.shared {
            match shared.state_kind {
                StateKind::Accumulator(accumulator_spec) => {
                    _ = accumulators.insert(shared.name, accumulator_spec)
                }
                StateKind::Variable { .. } => {
                    variables.extend(shared.ty.map(|ty| (shared.name, ty)))
                }
            }
        }
        let [_, counter] = stored_as(id);
        let script = Script {
            graph: text.graph,
            outputs: text.outputs,
            updates: text
                .updates
                .into_iter()
                .map(|update| (update.variable, update.value))
                .collect(),
            feeds: text
                .feeds
                .into_iter()
                .map(|feed| (feed.accumulator, feed.values))
                .collect(),
            training: text.training,
            stream: philox::derive(id, &[text.seed]),
            counter,
        };
        let registry = self.registry.clone();
        blocking(move || {
            script.compile(
                &registry,
                &Surroundings {
                    inputs: &inputs,
                    variables: &variables,
                    accumulators: &accumulators,
                },
            )
        })
        .await
    }

    pub(super) async fn register(&self, function: v1::Function) -> Result<String> {
        let (encoded, inputs) = (function.encode_to_vec(), declared_inputs(&function)?);
        // Our own encoding of a message without maps is always the same.
        let id = blake3::hash(&encoded).to_string();
        self.compile(&id, function, inputs).await?;
        let values = [Array::vector(encoded), Array::scalar(0u64)].map(variable);
        self.ask(Question::Declare(
            stored_as(&id).into_iter().zip(values).collect(),
        ))
        .await
        .map(|_| id)
    }

    async fn specialization(&self, key: &Key, is_stale: bool) -> Result<Specialization> {
        let specializations = || lock(&self.compiled.specializations);
        if let Some(known) = specializations().get(key).filter(|_| !is_stale) {
            return Ok(known.clone());
        }
        let (id, given) = key;
        let stored = self
            .entry(&stored_as(id)[0])
            .await
            .map_err(|error| match error.kind {
                ErrorKind::NotFound => {
                    error!(NotFound, "there is no function `{id}`; register it first")
                }
                _ => error,
            })?;
        let text = v1::Function::decode(stored.shown(id)?.bytes().clone());
        let text = text.map_err(|cause| error!(Data, "the stored function is damaged: {cause}"))?;
        let mut inputs = declared_inputs(&text)?;
        let (needed, count) = (inputs.len(), given.len());
        ensure!(
            needed == count,
            Value,
            "the function takes {needed} arguments, but got {count}"
        );
        for ((name, ty), given) in inputs.iter_mut().zip(given) {
            ensure!(
                ty.dtype == given.dtype,
                DType,
                "the input `{name}` must be {ty}, but got {given}"
            );
            let fits = ty.rank() == given.rank()
                && ty
                    .shape
                    .iter()
                    .zip(&given.shape)
                    .all(|(a, b)| a.may_equal(b));
            ensure!(
                fits,
                Shape,
                "the input `{name}` must be {ty}, but got {given}"
            );
            *ty = given.clone();
        }
        let function = self
            .compile(id, text, inputs)
            .await?
            .ok_or_else(unexpected)?;
        let id = self.compiled.made.fetch_add(1, Relaxed) + 1;
        let (specialization, mut specializations) = (
            Specialization {
                id,
                function: Arc::new(function),
            },
            specializations(),
        );
        if specializations.len() >= MAX_SPECIALIZATIONS {
            specializations.clear();
        }
        specializations.insert(key.clone(), specialization.clone());
        Ok(specialization)
    }

    async fn call_as(
        &self,
        client: &str,
        sequence: u64,
        id: String,
        arguments: Vec<Array>,
    ) -> Result<Vec<Array>> {
        let key = (id, arguments.iter().map(Array::ty).collect());
        let mut last = Answer::Done;
        loop {
            let specialization = self
                .specialization(&key, matches!(last, Answer::Types(_)))
                .await;
            let is_wanted = last != Answer::Done;
            let definition = specialization
                .iter()
                .find(|_| is_wanted)
                .map(|compiled| Definition {
                    function: compiled.function.clone(),
                    linker: None,
                });
            // A call that no longer compiles may still be one that was applied, and has its reply.
            let function = specialization
                .as_ref()
                .map_or(UNKNOWN, |compiled| compiled.id);
            let call = Call {
                function,
                definition,
                arguments: arguments.clone(),
            };
            match self.ask_as(client, sequence, Question::Call(call)).await? {
                Answer::Results(results) => return Ok(results),
                other => last = specialization.map(|_| other)?,
            }
        }
    }

    pub(super) async fn call_function(
        &self,
        mut requests: Streaming<v1::CallRequest>,
    ) -> Result<Vec<v1::CallResponse>> {
        let (mut first, mut assembly) = (None, Assembly::default());
        while let Some(mut request) = next(&mut requests).await? {
            request
                .arguments
                .drain(..)
                .try_for_each(|piece| assembly.add(piece))?;
            first.get_or_insert(request);
        }
        let v1::CallRequest {
            function,
            client_id,
            sequence,
            ..
        } = first.unwrap_or_default();
        ensure!(
            client_id.len() <= 256,
            Value,
            "`client_id` may have 256 bytes"
        );
        let named = !client_id.is_empty();
        ensure!(
            named == (sequence > 0),
            Value,
            "`client_id` needs a `sequence` from 1, and that needs it"
        );
        let client = if named {
            format!("v1 {client_id}")
        } else {
            Token::unique_name()?
        };
        let results = self
            .call_as(&client, sequence, function, assembly.finish()?)
            .await;
        if !named {
            let service = self.clone();
            tokio::spawn(async move { service.ask_as(&client, 1, Question::Leave).await });
        }
        Ok(results?
            .iter()
            .flat_map(pieces)
            .map(|piece| v1::CallResponse {
                output: Some(piece),
            })
            .collect())
    }
}
