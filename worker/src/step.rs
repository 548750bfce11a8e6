//! One worker's share of a batch, compiled for its device and wired to its inputs.

use std::{collections::HashMap, ops::Range, sync::Arc};

use croton_data::{Order, Reader};
use croton_device::{Buffer, Executor, InPlace, Program};
use croton_graph::{
    Array, Result, ensure, error,
    job::{Job, Phase, Role},
    ops::Input,
    plan::Share,
    reference::Exchange,
};

use crate::variables::Variables;

/// The columns that this worker has opened, by dataset and name.
#[derive(Default)]
pub struct Columns(HashMap<(usize, Arc<str>), Arc<Reader>>);

impl Columns {
    fn open(&mut self, job: &Job, dataset: usize, name: &Arc<str>) -> Result<Arc<Reader>> {
        let key = (dataset, name.clone());
        if !self.0.contains_key(&key) {
            let column = job.datasets[dataset].columns.get(&**name);
            let column =
                column.ok_or_else(|| error!(Value, "the dataset has no column `{name}`"))?;
            self.0.insert(key.clone(), Arc::new(Reader::open(column)?));
        }
        Ok(self.0[&key].clone())
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.0.values().try_for_each(|reader| reader.check_unchanged())
    }
}

/// What tells one batch from another.
pub struct Batch<'a> {
    pub order: &'a Order,
    /// The place of the batch's first row in that order.
    pub first_position: usize,
    pub step: u64,
    pub epoch: u64,
    pub stream: u64,
}

/// What is written to a buffer before each batch.
enum Fresh {
    Column(Arc<Reader>),
    Row,
    Step,
    Epoch,
    Stream,
}

impl Fresh {
    fn write(&self, batch: &Batch<'_>, rows: &[usize], into: &mut [u8]) -> Result<()> {
        let numbers = match self {
            Self::Column(reader) => return reader.read_rows(rows, into),
            Self::Row => rows.iter().map(|&row| row as u64).collect(),
            Self::Step => vec![batch.step],
            Self::Epoch => vec![batch.epoch],
            Self::Stream => vec![batch.stream],
        };
        ensure!(
            into.len() == size_of_val(&*numbers),
            Shape,
            "a counter is declared with the wrong type"
        );
        into.copy_from_slice(bytemuck::cast_slice(&numbers));
        Ok(())
    }
}

enum Feed {
    Variable(usize),
    Fresh(Fresh, Buffer),
}

pub struct Step {
    program: Program,
    feeds: Vec<Feed>,
    /// The roles of the outputs that come back to the host: all but the updates.
    roles: Vec<Role>,
    rows: Range<usize>,
}

impl Step {
    pub fn compile(
        executor: &mut Executor,
        job: &Job,
        phase: &Phase,
        share: Share,
        columns: &mut Columns,
    ) -> Result<Self> {
        let variables: HashMap<_, _> =
            job.variables.iter().map(|variable| variable.name.as_str()).zip(0..).collect();
        let mut feeds = Vec::new();
        for (input, ty) in share.graph.inputs() {
            let fresh = match input {
                Input::Variable(name) => {
                    feeds.push(Feed::Variable(variables[&**name]));
                    continue;
                }
                Input::Column(name) => Fresh::Column(columns.open(job, phase.dataset, name)?),
                Input::Row => Fresh::Row,
                Input::Step => Fresh::Step,
                Input::Epoch => Fresh::Epoch,
                Input::Stream => Fresh::Stream,
                Input::Accumulator(_) | Input::Parameter(_) | Input::Training => {
                    return Err(error!(Value, "{input} has no value within a batch"));
                }
            };
            feeds.push(Feed::Fresh(fresh, executor.allocate(ty.bytes()?)?));
        }
        let in_place: Vec<_> =
            share.in_place.iter().map(|&(output, input)| InPlace { output, input }).collect();
        let program = executor.compile(&share.graph, &in_place)?;
        let roles =
            share.roles.into_iter().filter(|role| !matches!(role, Role::Update(_))).collect();
        Ok(Self { program, feeds, roles, rows: share.rows })
    }

    /// How many of a batch's rows this worker reads.
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Updates the variables in place, and gives the other outputs.
    pub fn run(
        &mut self,
        executor: &mut Executor,
        batch: &Batch<'_>,
        variables: &mut Variables,
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<(Role, Array)>> {
        let rows: Vec<_> =
            self.rows.clone().map(|row| batch.order.row(batch.first_position + row)).collect();
        let mut held = variables.buffers();
        let mut inputs = Vec::with_capacity(self.feeds.len());
        for feed in &mut self.feeds {
            inputs.push(match feed {
                Feed::Variable(index) => held[*index]
                    .take()
                    .ok_or_else(|| error!(Value, "variable {index} is not held"))?,
                Feed::Fresh(fresh, buffer) => {
                    executor.write(buffer, &mut |into| fresh.write(batch, &rows, into))?;
                    buffer
                }
            });
        }
        let outputs = executor.run(&mut self.program, &mut inputs, exchange)?;
        Ok(self
            .roles
            .iter()
            .copied()
            .zip(outputs.into_iter().map(Array::with_canonical_nans))
            .collect())
    }
}
