//! Shared variables.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use croton_job::call::StateKind;

use crate::{
    Array, Device, IntoDevice, Result, Tensor, Value,
    library::{
        error::failure,
        node::{Kind, Node},
        state::{CastPolicy, Cell},
    },
};

/// A variable that keeps its value between calls. It works as a tensor in any expression, and is read
/// when that is computed. Clones are the same variable.
///
/// Its lengths may change at any write; its rank and dtype never do.
///
/// ```
/// use croton::{Shared, shared};
///
/// let s = shared([1.0, 2.0])?;
/// let next = &s + 1;
/// s.set_value([5.0, 6.0, 7.0])?;
/// assert_eq!(next.to_vec::<f64>()?, [6.0, 7.0, 8.0]);
///
/// let picky = Shared::builder().name("w").strict(true).build(0.5f32)?;
/// assert!(picky.set_value(0.25).is_err());
/// # Ok::<(), croton::Error>(())
/// ```
#[derive(Clone)]
pub struct Shared {
    tensor: Tensor,
    pub(crate) cell: Arc<Cell>,
}

/// A shared variable with the default settings. An array keeps its dtype and rank; a plain integer
/// gives int64, a float float64, and a complex number complex128.
pub fn shared(value: impl IntoShared) -> Result<Shared> {
    Shared::builder().build(value)
}

/// What a shared variable can be made from. Implement it for a type of your own.
pub trait IntoShared {
    /// Makes the variable, usually by handing `settings` an array.
    fn into_shared(self, settings: SharedBuilder) -> Result<Shared>;
}

impl<T: Into<Value>> IntoShared for T {
    fn into_shared(self, settings: SharedBuilder) -> Result<Shared> {
        let SharedBuilder {
            name,
            cast_policy,
            broadcastable,
            target,
            is_frozen,
        } = settings;
        let value = self.into();
        let source = if let Value::Tensor(tensor) = &value {
            Some(tensor.device())
        } else {
            None
        };
        let device = target.transpose()?.or(source).unwrap_or_default();
        let array = value.to_array(None)?;
        let (ty, flags) = (array.ty(), broadcastable.as_deref().unwrap_or_default());
        if broadcastable.is_some() && flags.len() != ty.rank() {
            return Err(failure!(
                Shape,
                "`broadcastable` needs a flag for each axis of {ty}"
            ));
        }
        let broadcastable = (0..flags.len()).filter(|&axis| flags[axis]).collect();
        let mut cell = Cell::new(name, StateKind::Variable { broadcastable });
        (cell.device, cell.cast_policy) = (Some(device), cast_policy);
        cell.is_trainable = !is_frozen;
        cell.check_next(&ty)?;
        let variable = Shared::of(cell.holding_arrays(vec![array]));
        variable.check()?;
        Ok(variable)
    }
}

/// The settings of a new shared variable.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SharedBuilder {
    name: Option<String>,
    cast_policy: CastPolicy,
    broadcastable: Option<Vec<bool>>,
    target: Option<Result<Device>>,
    is_frozen: bool,
}

impl SharedBuilder {
    /// Its name in messages and in a job's results. On a standing cluster, variables with one name
    /// are one variable, whichever client made it first.
    pub fn name(self, name: &str) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// Whether `set_value` takes only arrays of exactly the variable's dtype.
    pub fn strict(mut self, strict: bool) -> Self {
        self.cast_policy.strict = strict;
        self
    }

    /// Whether `set_value` converts values that it cannot hold exactly. Left unset, it does so only
    /// for a plain float into float32.
    pub fn allow_downcast(mut self, allow: bool) -> Self {
        self.cast_policy.allow_downcast = Some(allow);
        self
    }

    /// For each axis, whether it must stay of length 1.
    pub fn broadcastable(self, axes: &[bool]) -> Self {
        Self {
            broadcastable: Some(axes.to_vec()),
            ..self
        }
    }

    /// The device that holds it in this process.
    pub fn target(self, device: impl IntoDevice) -> Self {
        Self {
            target: Some(device.into_device()),
            ..self
        }
    }

    /// Whether an optimizer may change it. By default it may.
    pub fn trainable(self, is_trainable: bool) -> Self {
        Self {
            is_frozen: !is_trainable,
            ..self
        }
    }

    /// Makes the variable. Borrowed data is copied, and owned data is moved in.
    pub fn build(self, value: impl IntoShared) -> Result<Shared> {
        value.into_shared(self)
    }
}

impl Shared {
    /// Settings for a new variable.
    pub fn builder() -> SharedBuilder {
        SharedBuilder::default()
    }

    pub(crate) fn of(cell: Arc<Cell>) -> Self {
        Self {
            tensor: Tensor::of(Ok(Node::variable(cell.clone()))),
            cell,
        }
    }

    /// The variable that a tensor is, if it is one.
    pub(crate) fn from_tensor(tensor: &Tensor) -> Option<Self> {
        let Kind::Variable(cell) = &tensor.node().kind else {
            return None;
        };
        Some(Self {
            tensor: tensor.clone(),
            cell: cell.clone(),
        })
    }

    /// Whether an optimizer may change it.
    pub fn is_trainable(&self) -> bool {
        self.cell.is_trainable
    }

    /// Its value. Arrays are immutable, so this copies nothing that it need not.
    pub fn get_value(&self) -> Result<Array> {
        self.get_versioned().map(|(value, _)| value)
    }

    /// Its value, and a version that rises with each change.
    pub fn get_versioned(&self) -> Result<(Array, u64)> {
        let (version, mut value) = self.cell.get()?;
        let value = value
            .pop()
            .ok_or_else(|| failure!(Value, "{} has no value", self.cell))?;
        Ok((Array(value), version))
    }

    /// Replaces its value. What it accepts follows from [`strict`](SharedBuilder::strict) and
    /// [`allow_downcast`](SharedBuilder::allow_downcast). By default that is an array whose dtype
    /// casts safely, or plain numbers that all survive the cast.
    pub fn set_value(&self, value: impl Into<Value>) -> Result<()> {
        self.cell.set(Some(self.admit(&value.into())?), None)
    }

    /// [`set_value`](Self::set_value), if the variable is still at the version that
    /// [`get_versioned`](Self::get_versioned) gave. If not, it fails as a `Conflict`.
    pub fn compare_and_set(&self, version: u64, value: impl Into<Value>) -> Result<()> {
        self.cell
            .set(Some(self.admit(&value.into())?), Some(version))
    }

    fn admit(&self, value: &Value) -> Result<croton_graph::Array> {
        let admitted = match self.cell.ty() {
            Some(ty) => value.admit(ty.dtype, self.cell.cast_policy),
            None => value.to_array(None),
        };
        admitted.map_err(|error| error.within(&self.cell))
    }
}

impl From<Shared> for Value {
    fn from(variable: Shared) -> Self {
        Self::Tensor(variable.tensor)
    }
}

impl From<&Shared> for Value {
    fn from(variable: &Shared) -> Self {
        Self::from(&variable.tensor)
    }
}

impl Deref for Shared {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}

impl Borrow<Tensor> for Shared {
    fn borrow(&self) -> &Tensor {
        self
    }
}

impl Borrow<Tensor> for &Shared {
    fn borrow(&self) -> &Tensor {
        self
    }
}

/// Whether the two are the same variable.
impl PartialEq for Shared {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.cell, &other.cell)
    }
}

impl Eq for Shared {}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cell.ty() {
            Some(ty) => write!(f, "Shared({}: {ty})", self.name()),
            None => write!(f, "Shared({}: no value)", self.name()),
        }
    }
}
