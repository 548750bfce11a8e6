//! Hands a snapshot of the variables over, while the device goes on to the next spans.

use std::sync::Arc;

use croton_job::Job;
use croton_proto::Span;

use super::diagnosis::Symptom;
use crate::{
    core::Holding,
    driver::Driver,
    variables::{Findings, Snapshot},
};

pub(super) fn elements(holdings: &[Holding]) -> usize {
    holdings.iter().map(|(_, elements)| elements.len()).sum()
}

/// Reads the snapshot's `unread` elements as the core asks for them, and then frees it.
pub(super) fn start(
    driver: Arc<Driver>,
    job: Arc<Job>,
    span: Arc<Span>,
    snapshot: Snapshot,
    mut unread: usize,
) -> std::io::Result<()> {
    let log = tracing::Span::current();
    let read_all = move || {
        let _entered = log.entered();
        let (mut findings, mut done) = (Findings::default(), None);
        while let Some(holdings) = driver.next_read(done) {
            unread -= elements(&holdings);
            let read = snapshot.read(holdings, &mut findings);
            let symptom = (unread == 0).then(|| Symptom::in_variables(&job, &span, &mut findings));
            done = Some(
                symptom
                    .flatten()
                    .map_or(read, |found| Err(found.undiagnosed(&job))),
            );
        }
    };
    let thread = std::thread::Builder::new().name("snapshot".into());
    thread.spawn(read_all).map(drop)
}
