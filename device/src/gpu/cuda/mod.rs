//! The CUDA device. The driver and NVRTC are loaded at run time.

mod cache;
mod compiler;
mod context;
mod memory;
mod proof;
mod replay;
mod tensor_cores;
mod tensor_map;
mod timing;

use std::{ops::Range, sync::Arc};

use compiler::{Compiler, Function};
use context::{Card, Context, HOPPER, count};
use croton_compiler::Target;
use croton_graph::{Result, ensure};
use memory::{Memory, Staging};
use replay::{Callee, MOST_KERNELS, Run};
use tensor_cores::TensorCores;

use super::{
    library::Library,
    render::{Dialect, Rendered, render},
};
use crate::device::{
    Allocation, BackEnd, Buffer, Compiled, Conformance, Description, Device, Launch, Reading,
    Settings, Snapshot, own_run,
};

pub static BACK_END: BackEnd = BackEnd {
    name: "cuda",
    target: TARGET,
    count,
    describe,
    open,
};

/// An H100. An open device puts in its own figures.
const TARGET: Target = Target {
    has_tensor_cores: true,
    has_wgmma: true,
    processors: 132,
    shared_bytes: 227 << 10,
    ..super::TARGET
};

fn description(index: usize, card: &Card, compiler: &Compiler, is_exact: bool) -> Description {
    let Card {
        name, processors, ..
    } = card;
    Description {
        name: format!("{}:{index}", BACK_END.name),
        detail: format!(
            "{name}, {processors} multiprocessors, NVRTC {}",
            compiler.version
        ),
        model: name.clone(),
        units: *processors as usize,
        memory_bytes: card.memory_bytes,
        conformance: if is_exact {
            Conformance::Full
        } else {
            Conformance::ExceptTensorCores
        },
    }
}

/// Hopper's tensor cores are the definition, so only another architecture is opened to find out.
fn describe(index: usize) -> Result<Description> {
    let card = Card::new(index)?;
    let compiler = Compiler::new(card.architecture)?;
    if TensorCores::of(card.architecture)? == TensorCores::Off || card.architecture == HOPPER {
        return Ok(description(index, &card, &compiler, true));
    }
    Ok(Cuda::open(index, 1)?.description)
}

struct Cuda {
    description: Description,
    context: Arc<Context>,
    staging: Staging,
    compiler: Compiler,
    compiling_threads: usize,
    library: Library<Function>,
    target: Target,
}

fn open(Settings { index, threads, .. }: Settings) -> Result<Box<dyn Device>> {
    Ok(Box::new(Cuda::open(index, threads)?))
}

impl Cuda {
    fn open(index: usize, compiling_threads: usize) -> Result<Self> {
        let card = Card::new(index)?;
        let (compiler, tensor_cores) = (
            Compiler::new(card.architecture)?,
            TensorCores::of(card.architecture)?,
        );
        let context = Arc::new(Context::new(&card)?);
        let staging = Staging::new(&context, &compiler)?;
        let is_exact = tensor_cores == TensorCores::Off
            || proof::follows_the_definition(&context, &compiler, &staging)?;
        ensure!(
            is_exact || card.architecture != HOPPER,
            Unsupported,
            "the tensor cores of this {} gave wrong sums, so it may be faulty; use another GPU",
            card.name
        );
        Ok(Self {
            description: description(index, &card, &compiler, is_exact),
            context,
            staging,
            compiler,
            compiling_threads,
            library: Library::new(),
            target: Target {
                has_tensor_cores: tensor_cores != TensorCores::Off,
                has_wgmma: tensor_cores == TensorCores::Wgmma,
                processors: card.processors as usize,
                shared_bytes: card.shared_bytes,
                ..TARGET
            },
        })
    }
}

impl Device for Cuda {
    fn target(&self) -> Target {
        self.target
    }

    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&mut self, bytes: usize) -> Result<Allocation> {
        let Description {
            name, memory_bytes, ..
        } = &self.description;
        ensure!(
            bytes as u64 <= *memory_bytes,
            Limit,
            "cannot allocate {bytes} bytes: {name} has {memory_bytes}; use a smaller `batch` or model"
        );
        Ok(Box::new(Memory::zeroed(&self.context, bytes)?))
    }

    fn write(
        &mut self,
        buffer: &mut Buffer,
        bytes: Range<usize>,
        fill: &mut dyn FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.staging.write(buffer.memory_mut(), bytes, fill)
    }

    fn read(
        &mut self,
        buffer: &Buffer,
        bytes: Range<usize>,
        take: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        take(&self.start_read(buffer, bytes)?.wait()?)
    }

    fn start_read(&mut self, buffer: &Buffer, bytes: Range<usize>) -> Result<Reading> {
        self.staging.start_read(buffer.memory(), bytes)
    }

    fn snapshot(
        &mut self,
        parts: &[(&Buffer, Range<usize>)],
        budget: u64,
    ) -> Result<Option<Snapshot>> {
        let parts = Vec::from_iter(parts.iter().map(|(buffer, bytes)| (buffer.memory(), bytes)));
        self.staging.snapshot(&self.context, &parts, budget)
    }

    fn compile(&mut self, runs: &[Vec<Launch>]) -> Result<Vec<Compiled>> {
        self.context.enter()?;
        let launches = runs.iter().flatten();
        let sources = launches.map(|launch| render(launch, Dialect::Cuda));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        self.library.provide(sources.iter(), |new| {
            let binaries = self.compiler.compile_all(new, self.compiling_threads)?;
            // SAFETY: the compiler made each binary.
            let load = |(binary, source): (Vec<u8>, &&Rendered)| unsafe {
                Function::load(&self.context, &binary, source)
            };
            binaries.into_iter().zip(new).map(load).collect()
        })?;
        let mut callees = sources.iter().map(|source| Callee {
            function: self.library.get(source),
            blocks: source.blocks as u32,
            threads: source.threads as u32,
        });
        let mut graph = |launches| Run::new(&self.context, launches, &mut callees);
        let graphs = runs
            .iter()
            .map(|run| Vec::from_iter(run.chunks(MOST_KERNELS).map(&mut graph)));
        Ok(graphs.map(|graphs| Box::new(graphs) as _).collect())
    }

    unsafe fn launch(&mut self, run: &mut Compiled, buffers: &mut [&mut Buffer]) -> Result<()> {
        let bases = Vec::from_iter(
            buffers
                .iter()
                .map(|buffer| buffer.memory::<Memory>().address),
        );
        // SAFETY: `Device::launch` requires the views to lie within the buffers at these addresses.
        own_run::<Vec<Run>>(run)
            .iter_mut()
            .try_for_each(|run| unsafe { run.launch(&bases) })
    }

    fn is_broken(&self) -> bool {
        self.context.finish().is_err()
    }
}
