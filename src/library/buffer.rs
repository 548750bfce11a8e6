//! The immutable values that devices hold, and running a routine over them.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use croton_device::Executor;
use croton_graph::{Array, TensorType};
use croton_worker::routine::{Routine, download, upload};

use super::{error::failure, interrupt, lock};
use crate::{Device, Result};

/// The memory behind a tensor. Two are equal when they are the same memory.
#[derive(Clone)]
pub struct Buffer(Arc<Storage>);

struct Storage {
    device: Device,
    ty: TensorType,
    bytes: usize,
    content: Mutex<Content>,
}

enum Content {
    /// It moves to the device when something computes with it.
    Waiting(Array),
    Held(croton_device::Buffer),
    /// With a run, which has the device locked.
    Lent,
}

/// One input of a run.
#[derive(Clone, Copy)]
pub(crate) enum Operand<'a> {
    Kept(&'a Buffer),
    Passing(&'a Array),
}

impl Buffer {
    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.0.bytes
    }

    /// Where it is.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    fn with(device: &Device, ty: TensorType, bytes: usize, content: Content) -> Self {
        device.count_in(bytes);
        Self(Arc::new(Storage { device: device.clone(), ty, bytes, content: content.into() }))
    }

    pub(crate) fn new(device: &Device, array: Array) -> Self {
        Self::with(device, array.ty(), array.bytes().len(), Content::Waiting(array))
    }

    pub(crate) fn ty(&self) -> &TensorType {
        &self.0.ty
    }

    pub(crate) fn read(&self) -> Result<Array> {
        if let Content::Waiting(array) = &*lock(&self.0.content) {
            return Ok(array.clone());
        }
        self.device().with_machine(|machine| match &*lock(&self.0.content) {
            Content::Held(held) => Ok(download(&mut machine.executor, held, self.ty())?),
            _ => Err(failure!(Interrupted, "the value was lost when a kernel panicked")),
        })
    }

    /// The same value on `device`.
    pub(crate) fn on(&self, device: &Device) -> Result<Self> {
        if self.device() == device { Ok(self.clone()) } else { Ok(Self::new(device, self.read()?)) }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.device.count_out(self.bytes);
        if let Content::Held(held) = std::mem::replace(&mut *lock(&self.content), Content::Lent) {
            self.device.recycle(held);
        }
    }
}

/// The buffers of one run. Each goes back where it came from, however the run ends.
struct Loan<'a> {
    device: &'a Device,
    buffers: Vec<(Option<&'a Buffer>, croton_device::Buffer)>,
}

impl<'a> Loan<'a> {
    fn holding(&self, executor: &mut Executor, array: &Array) -> Result<croton_device::Buffer> {
        let mut room = self.device.room(executor, array.bytes().len())?;
        upload(executor, &mut room, array)?;
        Ok(room)
    }

    fn add(&mut self, executor: &mut Executor, operand: Operand<'a>) -> Result<()> {
        let lent = match operand {
            Operand::Passing(array) => (None, self.holding(executor, array)?),
            Operand::Kept(owner) => {
                let mut content = lock(&owner.0.content);
                if let Content::Waiting(array) = &*content {
                    *content = Content::Held(self.holding(executor, array)?);
                }
                match std::mem::replace(&mut *content, Content::Lent) {
                    Content::Held(held) => (Some(owner), held),
                    // Two inputs are one value, and a run needs them apart.
                    _ => {
                        let first = self.buffers.iter().find(|(other, _)| *other == Some(owner));
                        let first =
                            first.ok_or_else(|| failure!(Interrupted, "a value was lost"))?;
                        let copy = download(executor, &first.1, owner.ty())?;
                        (None, self.holding(executor, &copy)?)
                    }
                }
            }
        };
        self.buffers.push(lent);
        Ok(())
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        for (owner, held) in self.buffers.drain(..) {
            match owner {
                Some(owner) => *lock(&owner.0.content) = Content::Held(held),
                None => self.device.recycle(held),
            }
        }
    }
}

/// Gives the outputs that come to the host, and those that stay on the device, which have `kept`
/// for their types.
pub(crate) fn run<'a>(
    device: &'a Device,
    executor: &mut Executor,
    routine: &mut Routine,
    operands: impl IntoIterator<Item = Operand<'a>>,
    kept: impl IntoIterator<Item = &'a TensorType>,
) -> Result<(Vec<Array>, Vec<Buffer>)> {
    let mut loan = Loan { device, buffers: Vec::new() };
    operands.into_iter().try_for_each(|operand| loan.add(executor, operand))?;
    let rooms = routine.kept_bytes().iter().map(|&bytes| device.room(executor, bytes));
    let mut rooms = rooms.collect::<Result<Vec<_>>>()?;
    let lent = loan.buffers.iter_mut().map(|(_, held)| held);
    let mut buffers = Vec::from_iter(lent.chain(&mut rooms));
    let returned = interrupt::heeding(|| routine.run(executor, &mut buffers))?;
    let kept = (kept.into_iter().zip(rooms))
        .map(|(ty, held)| Buffer::with(device, ty.clone(), held.len(), Content::Held(held)));
    Ok((returned, kept.collect()))
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Buffer {}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.size(), self.device())
    }
}
