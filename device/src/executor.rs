//! The public face: buffers, programs and the executor that runs them with the chosen linker.

use std::{
    any::Any,
    fmt,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use croton_graph::{
    Array, Graph, Result, ensure, error,
    reference::{self, Exchange},
};

use crate::{
    Config, Description, DeviceId, DeviceKind, InPlace, Linker, Pending, Reading, Simd, check,
    cpu::Cpu,
    describe_device,
    device::{Device, copy_out},
    engine::{Engine, Executable, upload},
    gpu::{cuda::Cuda, opencl::OpenCl},
    plan,
};

/// Checks the environment variables that an [`Executor`] reads.
pub fn validate_environment() -> Result<()> {
    Simd::cap_from_environment().map(drop)
}

/// Something that a device made. Any CPU executor may use another's; a GPU's are its own.
struct Made<T: ?Sized> {
    owner: u64,
    thing: Box<T>,
}

impl Made<dyn Any + Send + Sync> {
    fn get<T: Any>(&self, owner: u64) -> Result<&T> {
        self.thing.downcast_ref().filter(|_| self.owner == owner).ok_or_else(foreign)
    }

    fn get_mut<T: Any>(&mut self, owner: u64) -> Result<&mut T> {
        self.thing.downcast_mut().filter(|_| self.owner == owner).ok_or_else(foreign)
    }
}

fn foreign() -> croton_graph::Error {
    error!(Value, "a buffer or a program belongs to another device; copy it to this one first")
}

/// Memory on a device. Freed when dropped.
pub struct Buffer {
    memory: Made<dyn Any + Send + Sync>,
    len: usize,
}

impl Buffer {
    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn check_range(&self, bytes: &Range<usize>) -> Result<()> {
        let inside = bytes.start <= bytes.end && bytes.end <= self.len;
        ensure!(inside, Index, "a buffer of {} bytes has no bytes {bytes:?}", self.len);
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

/// A graph that is ready to run.
pub struct Program {
    linked: Made<dyn Any + Send>,
    kernel_count: usize,
}

/// `targets` holds, for each output, the input that it overwrites.
enum Linked<D: Device> {
    Fast(Executable<D>),
    Reference { graph: Graph, targets: Vec<Option<usize>> },
    Check { graph: Graph, targets: Vec<Option<usize>>, fast: Executable<D> },
}

impl Program {
    /// How many kernels a run launches.
    pub fn kernel_count(&self) -> usize {
        self.kernel_count
    }
}

enum AnyEngine {
    Cpu(Engine<Cpu>),
    Cuda(Engine<Cuda>),
    OpenCl(Engine<OpenCl>),
}

/// Runs `$body` with `$engine` naming the engine, whatever its device.
macro_rules! with_engine {
    ($any:expr, $engine:ident => $body:expr) => {
        match $any {
            AnyEngine::Cpu($engine) => $body,
            AnyEngine::Cuda($engine) => $body,
            AnyEngine::OpenCl($engine) => $body,
        }
    };
}

/// A device, and the scratch memory that its programs share. One thread uses it at a time.
pub struct Executor {
    engine: AnyEngine,
    device: DeviceId,
    linker: Linker,
    owner: u64,
}

impl Executor {
    /// On the CPU, it uses the widest vectors that the processor has and `CROTON_SIMD` allows.
    pub fn new(config: &Config) -> Result<Self> {
        Self::with_simd(config, Simd::cap_from_environment()?)
    }

    /// On the CPU, it uses the widest vectors that the processor has, up to `cap`.
    pub fn with_simd(&Config { device, threads, linker }: &Config, cap: Simd) -> Result<Self> {
        static GPUS: AtomicU64 = AtomicU64::new(1);
        if device != DeviceId::CPU {
            describe_device(device)?;
        }
        let engine = match device.kind {
            DeviceKind::Cpu => AnyEngine::Cpu(Engine::new(Cpu::new(threads, cap)?)?),
            DeviceKind::Cuda => AnyEngine::Cuda(Engine::new(Cuda::new(device.index, threads)?)?),
            DeviceKind::OpenCl => AnyEngine::OpenCl(Engine::new(OpenCl::new(device.index)?)?),
        };
        let owner = if device.is_cpu() { 0 } else { GPUS.fetch_add(1, Relaxed) };
        Ok(Self { engine, device, linker, owner })
    }

    pub fn device(&self) -> DeviceId {
        self.device
    }

    pub fn describe(&self) -> Description {
        with_engine!(&self.engine, engine => engine.device.describe())
    }

    /// Whether the device has failed in a way that only a new process can mend.
    pub fn is_broken(&self) -> bool {
        with_engine!(&self.engine, engine => engine.device.is_broken())
    }

    /// Zeroed memory, aligned to 64 bytes.
    pub fn allocate(&mut self, len: usize) -> Result<Buffer> {
        let thing: Box<dyn Any + Send + Sync> =
            with_engine!(&mut self.engine, engine => Box::new(engine.device.allocate(len)?));
        Ok(Buffer { memory: Made { owner: self.owner, thing }, len })
    }

    /// Has `fill` set all the buffer's bytes. Only on the CPU does it see the old ones.
    pub fn write(
        &mut self,
        buffer: &mut Buffer,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.write_part(buffer, 0..buffer.len, fill)
    }

    /// As [`Self::write`], for some of the bytes.
    pub fn write_part(
        &mut self,
        buffer: &mut Buffer,
        bytes: Range<usize>,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        buffer.check_range(&bytes)?;
        with_engine!(&mut self.engine, engine => engine.device.write(buffer.memory.get_mut(self.owner)?, bytes, fill))
    }

    /// Copies some of a buffer's bytes.
    pub fn read(&mut self, buffer: &Buffer, bytes: Range<usize>) -> Result<Bytes> {
        buffer.check_range(&bytes)?;
        with_engine!(&mut self.engine, engine => copy_out(&mut engine.device, buffer.memory.get(self.owner)?, bytes))
    }

    /// As [`Self::read`], but a GPU copies while the caller goes on. The bytes may then be in pinned
    /// memory, so they should not be kept for long.
    pub fn start_read(&mut self, buffer: &Buffer, bytes: Range<usize>) -> Result<Reading> {
        buffer.check_range(&bytes)?;
        with_engine!(&mut self.engine, engine => engine.device.start_read(buffer.memory.get(self.owner)?, bytes))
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
        let (linker, owner) = (linker.unwrap_or(self.linker), self.owner);
        with_engine!(&mut self.engine, engine => link(engine, owner, linker, graph, in_place))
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
        self.start(program, inputs, exchange)?.wait()
    }

    /// As [`Self::run`], but a GPU works on while the caller queues more.
    pub fn start(
        &mut self,
        program: &mut Program,
        inputs: &mut [&mut Buffer],
        exchange: &mut dyn Exchange,
    ) -> Result<Pending> {
        let inputs = inputs.iter_mut().map(|input| &mut input.memory);
        let is_ours = program.linked.owner == self.owner;
        with_engine!(&mut self.engine, engine => {
            let inputs = inputs.map(|input| input.get_mut(self.owner)).collect::<Result<Vec<_>>>();
            let linked = program.linked.thing.downcast_mut().filter(|_| is_ours);
            start(engine, linked.ok_or_else(foreign)?, &mut inputs?, exchange)
        })
    }

    /// The outputs that a graph must have here, bit for bit: the reference evaluator's. But where a
    /// GPU may round an op in its own way, that op is run alone on it. Its result must be within a
    /// few roundings of the reference's, and stands in for it.
    pub fn expected(
        &mut self,
        graph: &Graph,
        inputs: &[Array],
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<Array>> {
        if self.linker == Linker::Reference {
            return reference::evaluate(graph, inputs, exchange);
        }
        with_engine!(&mut self.engine, engine => check::expected(engine, graph, inputs, exchange))
    }
}

fn link<D: Device>(
    engine: &mut Engine<D>,
    owner: u64,
    linker: Linker,
    graph: &Graph,
    in_place: &[InPlace],
) -> Result<Program> {
    let targets = plan::targets(graph, in_place)?;
    let fast =
        (linker != Linker::Reference).then(|| engine.load(graph, in_place, linker == Linker::Fast));
    let fast = fast.transpose()?;
    let kernel_count = fast.as_ref().map_or(0, |fast| fast.kernel_count);
    let linked = match fast {
        None => Linked::Reference { graph: graph.clone(), targets },
        Some(fast) if linker == Linker::Check => {
            Linked::Check { graph: graph.clone(), targets, fast }
        }
        Some(fast) => Linked::Fast(fast),
    };
    Ok(Program { linked: Made { owner, thing: Box::new(linked) }, kernel_count })
}

fn start<D: Device>(
    engine: &mut Engine<D>,
    linked: &mut Linked<D>,
    inputs: &mut [&mut D::Buffer],
    exchange: &mut dyn Exchange,
) -> Result<Pending> {
    match linked {
        Linked::Fast(fast) => engine.start(fast, inputs, exchange),
        Linked::Check { graph, targets, fast } => {
            check::run(engine, graph, targets, fast, inputs, exchange).map(Pending::ready)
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
            Ok(Pending::ready(returned))
        }
    }
}
