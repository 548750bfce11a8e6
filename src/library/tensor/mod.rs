//! Tensors: handles to values, and to expressions that have none yet.

mod apply;
mod call;
mod gradient;
mod index;
mod initializer;
mod loops;
mod methods;
mod operators;
mod running_updates;
mod scope;
mod shared;
mod symbols;
mod value;
mod write;

use std::{
    fmt,
    sync::{Arc, Mutex},
};

pub(crate) use apply::results;
pub use call::Call;
pub(crate) use call::standard_ops;
use croton_graph::{Len, ensure, show_shape};
pub use gradient::{grad, grads};
pub use index::Index;
pub use initializer::Initializer;
pub use loops::{Loop, scan};
pub use methods::Axes;
use ndarray::{ArrayD, ArrayRef, Dimension};
pub use running_updates::with_running_updates;
pub use scope::{Scope, ScopeGuard};
pub use shared::{IntoShared, Shared, SharedBuilder, shared};
pub use symbols::{epoch, example_wise_mean, input, row, step, total_steps, training};
pub use value::Value;

use self::write::sources_of;
use super::{
    error::failure,
    lock, next_id,
    node::{Kind, Node, history, place::Place, read::evaluate},
};
use crate::{Array, Buffer, DType, Device, Element, IntoDevice, Result};

/// A value on a device, or an expression that is computed when it is read.
///
/// Building an expression never fails or panics. A bad op gives a tensor that carries its error and
/// the caller's line, and whatever reads that tensor reports it. Clones are independent: a write to
/// one leaves the other alone.
///
/// ```
/// use croton::{Index, Tensor, index};
///
/// let t = Tensor::from_value([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]);
/// let spread = (1 - t.t().get(index![Index::every(2)])).std(0);
/// assert_eq!(spread.to_vec::<f64>()?, [1.0, 1.0]);
///
/// let wrong = t.matmul(&t) + 1;
/// assert_eq!(wrong.to_array().unwrap_err().kind(), croton::ErrorKind::Shape);
/// # Ok::<(), croton::Error>(())
/// ```
pub struct Tensor {
    seq_id: u64,
    /// What it holds now. Handles from [`Tensor::as_shape`] share it.
    storage: Arc<Mutex<Arc<Node>>>,
    view: Option<View>,
}

struct View {
    shape: Vec<usize>,
    /// The storage's last node in this shape, so that all uses of it are one tensor to `grad`.
    last: Mutex<Option<(u64, Arc<Node>)>>,
}

impl Tensor {
    pub(crate) fn of(node: Result<Arc<Node>>) -> Self {
        let storage = Arc::new(node.unwrap_or_else(Node::failed).into());
        Self {
            seq_id: next_id(),
            storage,
            view: None,
        }
    }

    /// Credits a failure to `op` at the caller's line.
    #[track_caller]
    fn made_by(op: &str, make: impl FnOnce(Place) -> Result<Arc<Node>>) -> Self {
        let place = Place::caller();
        Self::of(make(place).map_err(|error| error.within(format_args!("{op} at {place}"))))
    }

    pub(crate) fn node(&self) -> Arc<Node> {
        let stored = lock(&self.storage).clone();
        let Some(View { shape, last }) = &self.view else {
            return stored;
        };
        let mut last = lock(last);
        last.take_if(|(source, _)| *source != stored.id);
        let reshaped = || {
            (
                stored.id,
                Self::of(Ok(stored.clone())).reshape(&shape[..]).node(),
            )
        };
        last.get_or_insert_with(reshaped).1.clone()
    }

    /// A tensor whose initializer runs once, when its value is first needed.
    ///
    /// ```
    /// use croton::{DType, Initializer, Tensor};
    ///
    /// let noise = Tensor::new(&[2, 3], DType::Float32, "cpu", Initializer::normal(0.0, 1.0));
    /// let zeros = Tensor::new(&[2, 3], DType::Float32, None, None);
    /// assert_eq!((&noise + zeros).to_array()?, noise.to_array()?);
    /// # Ok::<(), croton::Error>(())
    /// ```
    #[track_caller]
    pub fn new(
        shape: &[usize],
        dtype: DType,
        device: impl IntoDevice,
        initializer: impl Into<Option<Initializer>>,
    ) -> Self {
        let initializer = initializer
            .into()
            .unwrap_or_else(|| Initializer::constant(0));
        Self::made_by("Tensor::new", |_| {
            initializer.lazily(shape, dtype, device.into_device()?)
        })
    }

    /// The value of an array, a tensor, a list or a number. A plain float gives float64, and a plain
    /// integer int64.
    #[track_caller]
    pub fn from_value(value: impl Into<Value>) -> Self {
        let value = value.into();
        let device = if let Value::Tensor(tensor) = &value {
            tensor.node().device.clone()
        } else {
            None
        };
        Self::from_value_with(value, None, device)
    }

    /// [`Tensor::from_value`], converted to a dtype if one is given, and on a device.
    #[track_caller]
    pub fn from_value_with(
        value: impl Into<Value>,
        dtype: impl Into<Option<DType>>,
        device: impl IntoDevice,
    ) -> Self {
        let (value, dtype) = (value.into(), dtype.into().map(DType::inner));
        Self::made_by("from_value", |_| {
            let buffer = Buffer::new(&device.into_device()?, value.to_array(dtype)?);
            Node::holding(buffer, sources_of(&value, None))
        })
    }

    /// The tensor, or the error that it carries. It computes nothing.
    pub fn check(&self) -> Result<&Self> {
        self.node().result().map(|_| self)
    }

    /// Rises with each tensor that the process makes.
    pub fn seq_id(&self) -> u64 {
        self.seq_id
    }

    /// The name of an input or a named variable, and otherwise `#` and the [`seq_id`](Self::seq_id).
    pub fn name(&self) -> String {
        match &self.node().kind {
            Kind::Input(name) => Some(name.clone()),
            Kind::Variable(cell) => cell.name.clone(),
            _ => None,
        }
        .unwrap_or_else(|| format!("#{}", self.seq_id))
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Result<DType> {
        Ok(DType::of(self.node().ty()?.dtype))
    }

    /// The number of its axes.
    pub fn ndim(&self) -> Result<usize> {
        Ok(self.node().ty()?.rank())
    }

    /// The length of each axis, or `None` where that follows from an input's open length.
    pub fn lengths(&self) -> Result<Vec<Option<usize>>> {
        Ok(self
            .node()
            .ty()?
            .shape
            .iter()
            .map(|len| len.fixed().ok())
            .collect())
    }

    /// The length of each axis, if all are known.
    pub fn shape(&self) -> Result<Vec<usize>> {
        let ty = self.node().ty()?;
        ty.fixed_shape().map_err(|_| {
            failure!(
                Shape,
                "the shape of {ty} follows from an input; use `lengths` or `length`"
            )
        })
    }

    /// Where it is computed.
    pub fn device(&self) -> Device {
        self.node().device.clone().unwrap_or_default()
    }

    /// Computes the value, and gives the memory that holds it.
    pub fn buffer(&self) -> Result<Buffer> {
        let stored = lock(&self.storage).clone();
        evaluate(&stored)
    }

    /// Computes the value, with the variables as they are now.
    pub fn to_array(&self) -> Result<Array> {
        let array = self.buffer()?.read()?;
        Ok(Array(
            self.view
                .as_ref()
                .map_or(Ok(array.clone()), |view| array.reshape(&view.shape[..]))?,
        ))
    }

    /// The value as an `ndarray` array, if `T` is the elements' type.
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        self.to_array()?.to_ndarray()
    }

    /// The elements in row-major order, if `T` is their type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Ok(self.to_array()?.as_slice()?.to_vec())
    }

    /// The only element, if `T` is its type.
    pub fn item<T: Element>(&self) -> Result<T> {
        self.to_array()?.item()
    }

    /// Writes the value into an `ndarray` array of its dtype and shape.
    pub fn read_into<T: Element, D: Dimension>(&self, out: &mut ArrayRef<T, D>) -> Result<()> {
        let array = self.to_array()?;
        let (shape, given) = (show_shape(array.shape()), show_shape(out.shape()));
        ensure!(
            shape == given,
            Shape,
            "the tensor is {shape}, but the array to fill is {given}"
        );
        out.assign(&array.view()?);
        Ok(())
    }

    /// Its value, on another device. Gradients do not cross.
    #[track_caller]
    pub fn to(&self, device: impl IntoDevice) -> Self {
        Self::made_by("to", |_| {
            let (node, device) = (self.node(), device.into_device()?);
            if node.device.as_ref() == Some(&device) {
                return Ok(node);
            }
            Node::holding(evaluate(&node)?.on(&device)?, history::sources([&node]))
        })
    }

    /// A second handle on the same storage, in another shape: a write through one shows in the other.
    #[track_caller]
    pub fn as_shape(&self, shape: &[usize]) -> Self {
        let fits = Self::made_by("as_shape", |_| {
            let (node, count) = (
                self.node(),
                Vec::from_iter(shape.iter().map(|&len| Len::from(len))),
            );
            let (ty, asked) = (node.ty()?, show_shape(shape));
            ensure!(
                node.is_plain,
                Value,
                "only a value has storage to share; use `reshape`"
            );
            let is_kept = ty.count() == count.iter().product();
            ensure!(
                is_kept,
                Shape,
                "it must keep the number of elements, but got {ty} and {asked}"
            );
            Ok(node)
        });
        if fits.check().is_err() {
            return fits;
        }
        let view = Some(View {
            shape: shape.to_vec(),
            last: Mutex::default(),
        });
        Self {
            seq_id: fits.seq_id,
            storage: self.storage.clone(),
            view,
        }
    }
}

impl Clone for Tensor {
    fn clone(&self) -> Self {
        Self {
            seq_id: self.seq_id,
            storage: Arc::new(self.node().into()),
            view: None,
        }
    }
}

/// Shows its name and type, and computes nothing.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.node().ty() {
            Ok(ty) => write!(f, "Tensor({}: {ty} on {})", self.name(), self.device()),
            Err(error) => write!(f, "Tensor({}: {error})", self.name()),
        }
    }
}
