//! The CUDA device. The driver, NVRTC and cuBLASLt are loaded at run time.

mod blas;
mod cache;
mod compiler;
mod context;
mod environment;
mod memory;
mod replay;
mod tensor_map;
mod timing;

use std::{ops::Range, sync::Arc};

use blas::{Handle, Multiplication};
use compiler::{Compiler, Function};
use context::{Card, Context, HOPPER, count};
use croton_compiler::{
    Target,
    ir::{GridKernel, Kernel},
};
use croton_graph::{Result, ensure};
use memory::{Memory, Staging};
use replay::{Callee, MOST_KERNELS, Run};

use super::{
    library::Library,
    render::{Dialect, Rendered, render},
};
use crate::device::{
    Allocation, BackEnd, Buffer, Compiled, Conformance, Description, Device, Launch, Reading,
    Settings, own_run,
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
    has_blas: true,
    has_tensor_cores: true,
    has_wgmma: true,
    processors: 132,
    shared_bytes: 227 << 10,
    ..super::TARGET
};
const FIRST_WITH_BFLOAT16: i32 = 80;

/// The detail names all that a result's bits depend on. Jobs store it,
/// so its wording is part of their format.
fn describe(index: usize) -> Result<Description> {
    let Card {
        name,
        architecture,
        processors,
        memory_bytes,
        ..
    } = Card::new(index)?;
    environment::check()?;
    let (nvrtc, blas) = (Compiler::new(architecture)?.version, blas::version()?);
    Ok(Description {
        name: format!("{}:{index}", BACK_END.name),
        detail: format!("{name}, {processors} multiprocessors, NVRTC {nvrtc}, cuBLASLt {blas}"),
        memory_bytes,
        conformance: Conformance::Full,
    })
}

struct Cuda {
    description: Description,
    context: Arc<Context>,
    staging: Staging,
    compiler: Compiler,
    compiling_threads: usize,
    library: Library<Function>,
    blas: Arc<Handle>,
    card: Card,
}

/// A kernel that is yet to be compiled, or a library's.
enum Planned {
    Own(Rendered),
    Library(Multiplication),
}

fn open(Settings { index, threads, .. }: Settings) -> Result<Box<dyn Device>> {
    let (description, card) = (describe(index)?, Card::new(index)?);
    let context = Arc::new(Context::new(&card)?);
    let compiler = Compiler::new(card.architecture)?;
    Ok(Box::new(Cuda {
        description,
        staging: Staging::new(&context, &compiler)?,
        compiler,
        compiling_threads: threads,
        library: Library::new(),
        blas: Arc::new(Handle::new(&context)?),
        context,
        card,
    }))
}

impl Cuda {
    fn plan(&self, launch: &Launch) -> Result<Planned> {
        if let Kernel::Grid(GridKernel::Blas { tf32 }) = launch.kernel
            && let Some(product) =
                Multiplication::new(&self.blas, tf32, &launch.reads, &launch.writes)?
        {
            return Ok(Planned::Library(product));
        }
        render(launch, Dialect::Cuda).map(Planned::Own)
    }
}

impl Device for Cuda {
    fn target(&self) -> Target {
        Target {
            has_tensor_cores: self.card.architecture >= FIRST_WITH_BFLOAT16,
            has_wgmma: self.card.architecture == HOPPER,
            processors: self.card.processors as usize,
            shared_bytes: self.card.shared_bytes,
            ..TARGET
        }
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

    fn compile(&mut self, runs: &[Vec<Launch>]) -> Result<Vec<Compiled>> {
        self.context.enter()?;
        let planned = runs.iter().flatten().map(|launch| self.plan(launch));
        let planned = planned.collect::<Result<Vec<_>>>()?;
        let sources = planned.iter().filter_map(|planned| match planned {
            Planned::Own(source) => Some(source),
            Planned::Library(_) => None,
        });
        self.library.provide(sources, |new| {
            let binaries = self.compiler.compile_all(new, self.compiling_threads)?;
            // SAFETY: the compiler made each binary.
            let load = |(binary, source): (Vec<u8>, &&Rendered)| unsafe {
                Function::load(&self.context, &binary, source)
            };
            binaries.into_iter().zip(new).map(load).collect()
        })?;
        let mut callees = planned.into_iter().map(|planned| match planned {
            Planned::Library(product) => Callee::Library(product),
            Planned::Own(source) => Callee::Own {
                function: self.library.get(&source),
                blocks: source.blocks as u32,
                threads: source.threads as u32,
            },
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
