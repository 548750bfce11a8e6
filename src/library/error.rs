//! The library's one error type.

use std::fmt;

use croton_graph as graph;

/// A result whose error is Croton's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the cause and, where there is one, the remedy. Messages may be
/// reworded in any release; [kinds](ErrorKind) stay.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(graph::Error);

macro_rules! kinds {
    ($($(#[$doc:meta])+ $kind:ident,)+) => {
        /// What went wrong, for programs to branch on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind {
            $($(#[$doc])+ $kind,)+
        }

        impl Error {
            /// An error of your own, as a custom op or an initializer returns.
            pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
                let kind = match kind {
                    $(ErrorKind::$kind => graph::ErrorKind::$kind,)+
                };
                Self(graph::Error::new(kind, message))
            }

            /// What went wrong.
            pub fn kind(&self) -> ErrorKind {
                match self.0.kind {
                    $(graph::ErrorKind::$kind => ErrorKind::$kind,)+
                }
            }
        }
    };
}

kinds! {
    /// Ranks or lengths do not fit.
    Shape,
    /// A dtype does not fit.
    DType,
    /// An index or a label is out of range.
    Index,
    /// An argument, a setting or a computed value is not acceptable.
    Value,
    /// A file is missing, malformed or changed.
    Data,
    /// A stated limit, or the device's memory, would be exceeded.
    Limit,
    /// The device, linker or worker cannot do this.
    Unsupported,
    /// A cluster has no job or variable of that name.
    NotFound,
    /// Another user of a variable came first, or a running job has it.
    Conflict,
    /// The session was closed, a wait was interrupted, or the cluster was lost.
    Interrupted,
    /// This client or another cancelled the job.
    Cancelled,
}

impl Error {
    pub(crate) fn within(self, context: impl fmt::Display) -> Self {
        Self(self.0.within(context))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Keeps the message's lines, since this is what a `main` that fails prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

#[doc(hidden)]
impl From<graph::Error> for Error {
    fn from(error: graph::Error) -> Self {
        Self(error)
    }
}

#[doc(hidden)]
impl From<Error> for graph::Error {
    fn from(error: Error) -> Self {
        error.0
    }
}

/// Makes an [`Error`] from a kind and a format string.
macro_rules! failure {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}
pub(crate) use failure;
