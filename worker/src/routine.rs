//! A graph that runs on one device, and leaves some of its outputs there.

use std::ops::Range;

use croton_device::{Buffer, Executor, InPlace, Linker, Program};
use croton_graph::{
    Array, DType, Graph, Result, TensorType,
    ops::{Input, Source},
    reference::Alone,
};

/// It never writes to an input, so a run that fails changes nothing.
pub struct Routine {
    program: Program,
    inputs: Vec<Input>,
    kept_bytes: Vec<usize>,
}

impl Routine {
    /// The outputs in `kept` stay on the device. With no `linker`, it is the executor's own.
    pub fn compile(
        executor: &mut Executor,
        graph: &Graph,
        kept: Range<usize>,
        linker: Option<Linker>,
    ) -> Result<Self> {
        let inputs: Vec<_> = graph.inputs().map(|(input, _)| input.clone()).collect();
        let (mut graph, mut in_place, mut kept_bytes) = (graph.clone(), Vec::new(), Vec::new());
        // Each overwrites a further input, which nothing reads.
        for (input, output) in (inputs.len()..).zip(kept) {
            let bytes = graph.ty(graph.outputs()[output]).bytes()?;
            let ty = TensorType::fixed(DType::UInt8, &[bytes]);
            let room = Source::Input(Input::Parameter(usize::MAX - output), ty);
            graph.push(room.into(), Vec::new(), None)?;
            in_place.push(InPlace { output, input });
            kept_bytes.push(bytes);
        }
        let program = executor.compile_with(&graph, &in_place, linker)?;
        Ok(Self { program, inputs, kept_bytes })
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    pub fn kept_bytes(&self) -> &[usize] {
        &self.kept_bytes
    }

    /// Takes a buffer for each input and then for each kept output, and gives the other outputs.
    pub fn run(
        &mut self,
        executor: &mut Executor,
        buffers: &mut [&mut Buffer],
    ) -> Result<Vec<Array>> {
        let outputs = executor.run(&mut self.program, buffers, &mut Alone)?;
        Ok(outputs.into_iter().map(Array::with_canonical_nans).collect())
    }
}

/// Copies an array into a buffer of its size.
pub fn upload(executor: &mut Executor, buffer: &mut Buffer, array: &Array) -> Result<()> {
    executor.write(buffer, &mut |into| {
        into.copy_from_slice(array.bytes());
        Ok(())
    })
}

pub fn download(executor: &mut Executor, buffer: &Buffer, ty: &TensorType) -> Result<Array> {
    let bytes = executor.read(buffer, 0..buffer.len())?;
    Array::from_bytes(ty.dtype, ty.fixed_shape()?, bytes).map(Array::with_canonical_nans)
}
