//! Runs graphs on a device.

mod config;
#[path = "cpu/host.rs"]
mod host;

use std::ops::Range;

use bytes::Bytes;
pub use config::{Config, Linker};
use croton_graph::{
    Array, Graph, Result, ensure, error,
    reference::{self, Exchange},
};
pub use host::host_memory_bytes;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub name: String,
    pub detail: String,
    pub memory_bytes: u64,
}

/// An output that ends up in the buffer of an input of the same size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InPlace {
    pub output: usize,
    pub input: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Estimate {
    pub scratch_bytes: u64,
    pub portable_ops: Vec<String>,
}

#[derive(Debug)]
pub struct Buffer(Vec<u8>);

impl Buffer {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub struct Program {
    graph: Graph,
    in_place: Vec<InPlace>,
}

pub struct Executor;

pub fn validate_environment() -> Result<()> {
    let cap = std::env::var("CROTON_SIMD").unwrap_or_default();
    let known = ["", "scalar", "avx2", "avx512"].contains(&cap.as_str());
    ensure!(known, Value, "CROTON_SIMD must be scalar, avx2 or avx512, but is `{cap}`");
    Ok(())
}

pub fn estimate(graph: &Graph, _: &[InPlace]) -> Result<Estimate> {
    let sizes = graph.nodes().iter().flat_map(|node| &node.types).map(|ty| ty.bytes());
    Ok(Estimate { scratch_bytes: sizes.sum::<Result<usize>>()? as u64, portable_ops: Vec::new() })
}

impl Executor {
    pub fn new(_: &Config) -> Result<Self> {
        validate_environment().map(|()| Self)
    }

    pub fn describe(&self) -> Description {
        Description {
            name: "cpu".into(),
            detail: "scalar, 1 thread".into(),
            memory_bytes: host_memory_bytes(),
        }
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        let mut memory = Vec::new();
        memory
            .try_reserve_exact(bytes)
            .map_err(|_| error!(Limit, "cannot allocate {bytes} bytes"))?;
        memory.resize(bytes, 0);
        Ok(Buffer(memory))
    }

    pub fn write(
        &mut self,
        buffer: &mut Buffer,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        fill(&mut buffer.0)
    }

    pub fn read(&mut self, buffer: &Buffer, bytes: Range<usize>) -> Result<Bytes> {
        let part =
            buffer.0.get(bytes).ok_or_else(|| error!(Index, "the range is outside the buffer"))?;
        Ok(Bytes::copy_from_slice(part))
    }

    pub fn compile(&mut self, graph: &Graph, in_place: &[InPlace]) -> Result<Program> {
        Ok(Program { graph: graph.clone(), in_place: in_place.to_vec() })
    }

    pub fn run(
        &mut self,
        program: &mut Program,
        inputs: &mut [&mut Buffer],
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<Array>> {
        let arrays = program.graph.inputs().zip(inputs.iter()).map(|((_, ty), buffer)| {
            Array::from_bytes(ty.dtype, ty.fixed_shape()?, Bytes::copy_from_slice(&buffer.0))
        });
        let outputs =
            reference::evaluate(&program.graph, &arrays.collect::<Result<Vec<_>>>()?, exchange)?;
        let mut returned = Vec::new();
        for (index, array) in outputs.into_iter().enumerate() {
            match program.in_place.iter().find(|pair| pair.output == index) {
                Some(pair) => inputs[pair.input].0.copy_from_slice(array.bytes()),
                None => returned.push(array),
            }
        }
        Ok(returned)
    }
}
