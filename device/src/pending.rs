//! A run that a device may still be working on.

use std::sync::Arc;

use bytes::Bytes;
use croton_graph::{Array, Result};

use crate::{
    device::Reading,
    plan::{Action, Step},
};

/// The outputs of a run that are not in place. It borrows nothing, so that later runs can be queued.
pub struct Pending(State);

enum State {
    Ready(Vec<Array>),
    /// The steps begin with an [`Action::Fetch`], whose bytes these are.
    Fetching(Reading, Arc<[Step]>),
}

impl Pending {
    pub(crate) fn ready(outputs: Vec<Array>) -> Self {
        Self(State::Ready(outputs))
    }

    pub(crate) fn fetching(reading: Reading, closing: Arc<[Step]>) -> Self {
        Self(State::Fetching(reading, closing))
    }

    /// On a GPU, an index that was out of range is reported only here.
    pub fn wait(self) -> Result<Vec<Array>> {
        let (fetched, closing) = match self.0 {
            State::Ready(outputs) => return Ok(outputs),
            State::Fetching(reading, closing) => (reading.wait()?, closing),
        };
        let (first, mut outputs) = (closing[0].reads[0].offset, Vec::new());
        for Step { action, reads, .. } in &closing[1..] {
            let (view, span) = (&reads[0], reads[0].span());
            // A copy, since the caller may keep an output long, and pinned memory is scarce.
            let bytes =
                Bytes::copy_from_slice(&fetched[span.start.saturating_sub(first)..][..span.len()]);
            let array = Array::from_bytes(view.dtype, view.shape(), bytes)?;
            let Action::Verify { indexing, choices, node } = action else {
                outputs.push(array);
                continue;
            };
            for &index in array.elements() {
                indexing.resolve(index, *choices).map_err(|error| node.blame(error))?;
            }
        }
        Ok(outputs)
    }
}
