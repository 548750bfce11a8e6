//! Runs plans on any [`Device`].

use std::ops::Range;

use bytes::Bytes;
use croton_graph::{
    Array, Graph, Result, TensorType, ensure, error,
    ops::Input,
    reference::{self, Exchange},
};

use crate::{
    device::{Device, DeviceBuffer},
    plan::{Action, InPlace, Plan, Step},
    view::View,
};

pub struct Engine<D: Device> {
    pub device: D,
    /// Programs run one at a time, so they share it.
    scratch: D::Buffer,
}

/// A plan, with its kernels compiled and its constants on the device.
pub struct Executable<D: Device> {
    inputs: Signature,
    steps: Vec<Step<D::Compiled>>,
    scratch_bytes: usize,
    constants: D::Buffer,
}

impl<D: Device> Executable<D> {
    pub fn kernel_count(&self) -> usize {
        self.steps.iter().filter(|step| matches!(step.action, Action::Launch(..))).count()
    }
}

/// A graph's inputs, with their sizes in bytes.
struct Signature(Vec<(Input, usize)>);

impl Signature {
    fn of(graph: &Graph) -> Result<Self> {
        let sized = |(input, ty): (&Input, &TensorType)| Ok((input.clone(), ty.bytes()?));
        graph.inputs().map(sized).collect::<Result<_>>().map(Self)
    }

    fn check(&self, buffers: &[&mut impl DeviceBuffer]) -> Result<()> {
        let (needed, given) = (self.0.len(), buffers.len());
        ensure!(needed == given, Value, "the program takes {needed} inputs, but got {given}");
        for ((input, needed), given) in
            self.0.iter().zip(buffers.iter().map(|buffer| buffer.bytes()))
        {
            ensure!(
                *needed <= given,
                Shape,
                "{input} takes {needed} bytes, but its buffer has {given}"
            );
        }
        Ok(())
    }
}

impl<D: Device> Engine<D> {
    pub fn new(mut device: D) -> Result<Self> {
        Ok(Self { scratch: device.allocate(0)?, device })
    }

    pub fn load(
        &mut self,
        graph: &Graph,
        in_place: &[InPlace],
        only_fast: bool,
    ) -> Result<Executable<D>> {
        let plan = Plan::new(graph, in_place)?;
        if only_fast && let Some(node) = plan.portable_nodes().next() {
            let error = error!(Unsupported, "this op has no fast kernel; use the `auto` linker");
            return Err(node.blame(error));
        }
        self.reserve(plan.scratch_bytes)?;
        let mut constants = self.device.allocate(plan.constant_bytes)?;
        for (offset, array) in &plan.constants {
            upload(&mut self.device, &mut constants, *offset, array)?;
        }
        let compile = |Step { action, reads, writes }: Step| {
            let action = match action {
                Action::Launch(kernel, node) => {
                    Action::Launch(self.device.compile(&kernel, &reads, &writes)?, node)
                }
                Action::Send { channel, to } => Action::Send { channel, to },
                Action::Receive { channel, from } => Action::Receive { channel, from },
                Action::Portable(node) => Action::Portable(node),
                Action::Return => Action::Return,
            };
            Ok(Step { action, reads, writes })
        };
        let steps = plan.steps.into_iter().map(compile).collect::<Result<_>>()?;
        Ok(Executable {
            inputs: Signature::of(graph)?,
            steps,
            scratch_bytes: plan.scratch_bytes,
            constants,
        })
    }

    fn reserve(&mut self, bytes: usize) -> Result<()> {
        if self.scratch.bytes() < bytes {
            // Frees the old one first, so that the two never add up.
            self.scratch = self.device.allocate(0)?;
            self.scratch = self.device.allocate(bytes)?;
        }
        Ok(())
    }

    pub fn run(
        &mut self,
        executable: &mut Executable<D>,
        inputs: &mut [&mut D::Buffer],
        exchange: &mut dyn Exchange,
    ) -> Result<Vec<Array>> {
        executable.inputs.check(inputs)?;
        self.reserve(executable.scratch_bytes)?;
        let own = [&mut self.scratch, &mut executable.constants];
        let mut buffers: Vec<_> = inputs.iter_mut().map(|input| &mut **input).chain(own).collect();
        let device = &mut self.device;
        let mut returned = Vec::new();
        for Step { action, reads, writes } in &executable.steps {
            match action {
                Action::Launch(kernel, node) => {
                    // SAFETY: the plan made the views for this kernel, and within buffers of the
                    // sizes that were checked and reserved above.
                    let outcome = unsafe { device.launch(kernel, &mut buffers) };
                    outcome.map_err(|error| {
                        node.iter().fold(error, |error, node| node.blame(error))
                    })?;
                }
                Action::Send { channel, to } => {
                    let mut send = |data: &[u8]| exchange.send(*channel, to, data);
                    device.read(buffers[reads[0].buffer], reads[0].span(), &mut send)?;
                }
                Action::Receive { channel, from } => {
                    device.sync()?;
                    let mut receive = |into: &mut [u8]| exchange.receive(*channel, *from, into);
                    device.write(buffers[writes[0].buffer], writes[0].span(), &mut receive)?;
                }
                Action::Portable(node) => {
                    device.sync()?;
                    let operands =
                        reads.iter().map(|view| download(device, buffers[view.buffer], view));
                    let operands = operands.collect::<Result<Vec<_>>>()?;
                    let operands = Vec::from_iter(&operands);
                    let results = match node.op.as_native() {
                        Some(op) => op.run_native(&operands).map_err(|error| node.blame(error))?,
                        None => reference::evaluate_node(node, &operands, exchange)?,
                    };
                    for (view, array) in writes.iter().zip(&results) {
                        upload(device, buffers[view.buffer], view.span().start, array)?;
                    }
                }
                Action::Return => {
                    returned.push(download(device, buffers[reads[0].buffer], &reads[0])?)
                }
            }
        }
        device.sync()?;
        Ok(returned)
    }

    /// Copies a graph's inputs to the host.
    pub fn download_inputs(
        &mut self,
        graph: &Graph,
        inputs: &[&mut D::Buffer],
    ) -> Result<Vec<Array>> {
        Signature::of(graph)?.check(inputs)?;
        let arrays = graph.inputs().zip(inputs).map(|((_, ty), buffer)| {
            download(&mut self.device, buffer, &View::dense(0, ty.dtype, &ty.fixed_shape()?))
        });
        arrays.collect()
    }
}

pub fn copy_out<D: Device>(
    device: &mut D,
    buffer: &D::Buffer,
    bytes: Range<usize>,
) -> Result<Bytes> {
    let (mut copy, count) = (Vec::new(), bytes.len());
    copy.try_reserve_exact(count).map_err(|_| error!(Limit, "cannot allocate {count} bytes"))?;
    device.read(buffer, bytes, &mut |data| {
        copy.extend_from_slice(data);
        Ok(())
    })?;
    Ok(copy.into())
}

/// Copies a dense view to the host.
pub fn download<D: Device>(device: &mut D, buffer: &D::Buffer, view: &View) -> Result<Array> {
    Array::from_bytes(view.dtype, view.shape(), copy_out(device, buffer, view.span())?)
}

pub fn upload<D: Device>(
    device: &mut D,
    buffer: &mut D::Buffer,
    offset: usize,
    array: &Array,
) -> Result<()> {
    device.write(buffer, offset..offset + array.bytes().len(), &mut |into| {
        into.copy_from_slice(array.bytes());
        Ok(())
    })
}
