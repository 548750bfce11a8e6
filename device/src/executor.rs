//! The public face: buffers, programs and the executor that runs them with the chosen linker.

use std::{fmt, ops::Range};

use bytes::Bytes;
use croton_graph::{
    Array, Graph, Result, ensure,
    reference::{self, Exchange},
};

use crate::{
    Config, Description, InPlace, Linker, Simd, check,
    cpu::Cpu,
    device::{Device, DeviceBuffer},
    engine::{Engine, Executable, copy_out, upload},
    plan,
};

/// Checks the environment variables that an [`Executor`] reads.
pub fn validate_environment() -> Result<()> {
    Simd::cap_from_environment().map(drop)
}

/// Memory on a device. Freed when dropped.
pub struct Buffer(<Cpu as Device>::Buffer);

impl Buffer {
    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.bytes()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len())
    }
}

/// A graph that is ready to run.
pub struct Program(Linked);

/// `targets` holds, for each output, the input that it overwrites.
enum Linked {
    Fast(Executable<Cpu>),
    Reference { graph: Graph, targets: Vec<Option<usize>> },
    Check { graph: Graph, targets: Vec<Option<usize>>, fast: Executable<Cpu> },
}

impl Program {
    /// How many kernels a run launches.
    pub fn kernel_count(&self) -> usize {
        match &self.0 {
            Linked::Fast(fast) | Linked::Check { fast, .. } => fast.kernel_count(),
            Linked::Reference { .. } => 0,
        }
    }
}

/// A device, and the scratch memory that its programs share. One thread owns it.
pub struct Executor {
    engine: Engine<Cpu>,
    linker: Linker,
}

impl Executor {
    /// Uses the widest vectors that the processor has and `CROTON_SIMD` allows.
    pub fn new(config: &Config) -> Result<Self> {
        Self::with_simd(config, Simd::cap_from_environment()?)
    }

    /// Uses the widest vectors that the processor has, up to `cap`.
    pub fn with_simd(config: &Config, cap: Simd) -> Result<Self> {
        let device = config.device;
        ensure!(device.is_cpu(), Unsupported, "this build has no back end for {device}; use cpu");
        Ok(Self { engine: Engine::new(Cpu::new(config.threads, cap)?)?, linker: config.linker })
    }

    pub fn describe(&self) -> Description {
        self.engine.device.describe()
    }

    /// Zeroed memory, aligned to 64 bytes.
    pub fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.engine.device.allocate(bytes).map(Buffer)
    }

    /// Has `fill` set the buffer's bytes.
    pub fn write(
        &mut self,
        buffer: &mut Buffer,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let all = 0..buffer.len();
        self.engine.device.write(&mut buffer.0, all, fill)
    }

    /// Copies some of a buffer's bytes.
    pub fn read(&mut self, buffer: &Buffer, bytes: Range<usize>) -> Result<Bytes> {
        let inside = bytes.start <= bytes.end && bytes.end <= buffer.len();
        ensure!(inside, Index, "a buffer of {} bytes has no bytes {bytes:?}", buffer.len());
        copy_out(&mut self.engine.device, &buffer.0, bytes)
    }

    /// Prepares a graph whose lengths are bound.
    pub fn compile(&mut self, graph: &Graph, in_place: &[InPlace]) -> Result<Program> {
        self.compile_with(graph, in_place, None)
    }

    /// With another linker than the executor's own, if one is given.
    pub fn compile_with(
        &mut self,
        graph: &Graph,
        in_place: &[InPlace],
        linker: Option<Linker>,
    ) -> Result<Program> {
        let (targets, linker) = (plan::targets(graph, in_place)?, linker.unwrap_or(self.linker));
        let mut load = || self.engine.load(graph, in_place, linker == Linker::Fast);
        Ok(Program(match linker {
            Linker::Auto | Linker::Fast => Linked::Fast(load()?),
            Linker::Reference => Linked::Reference { graph: graph.clone(), targets },
            Linker::Check => Linked::Check { fast: load()?, graph: graph.clone(), targets },
        }))
    }

    /// Runs a program, and returns the outputs that are not in place, in order.
    ///
    /// `inputs` follow [`Graph::inputs`], each at the start of its buffer. In-place outputs end up
    /// in their inputs' buffers, though every output sees the old values; other inputs are never
    /// changed. After an error, in-place buffers may hold anything.
    pub fn run(
        &mut self,
        program: &mut Program,
        inputs: &mut [&mut Buffer],
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<Array>> {
        let inputs = &mut Vec::from_iter(inputs.iter_mut().map(|input| &mut input.0));
        let engine = &mut self.engine;
        match &mut program.0 {
            Linked::Fast(fast) => engine.run(fast, inputs, exchange),
            Linked::Check { graph, targets, fast } => {
                check::run(engine, graph, targets, fast, inputs, exchange)
            }
            Linked::Reference { graph, targets } => {
                let arrays = engine.download_inputs(graph, inputs)?;
                let mut returned = Vec::new();
                for (output, target) in
                    reference::evaluate(graph, &arrays, exchange)?.into_iter().zip(targets)
                {
                    match target {
                        Some(input) => upload(&mut engine.device, inputs[*input], 0, &output)?,
                        None => returned.push(output),
                    }
                }
                Ok(returned)
            }
        }
    }
}
