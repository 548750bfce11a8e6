//! Tying a job to the GPUs of a standing cluster, which need not be like this machine's.

use std::collections::BTreeMap;

use croton_device::DeviceId;
use croton_graph::{ensure, job::Job};
use croton_proto::jobs::{Account, Order};

use super::client::Contact;
use crate::{Result, library::error::failure};

/// The job's bits follow from the model, and so does its new id.
pub fn tie_to_gpu(model: String, id: &mut String, job: &mut Job) {
    *id = blake3::hash(format!("{id} on {model}").as_bytes()).to_string();
    job.move_to_gpu(model);
}

impl Contact {
    /// Moves a job to the model that most of the workers with this kind of device have.
    pub async fn choose_device(&self, kind: &str, id: &mut String, job: &mut Job) -> Result<()> {
        let device: DeviceId = kind.parse()?;
        let remedy = "leave out the number, and give it to `croton worker`";
        ensure!(!kind.contains(':'), Value, "a cluster's job cannot ask for `{kind}`; {remedy}");
        if device.is_cpu() {
            return Ok(());
        }
        let mut models = BTreeMap::<String, usize>::new();
        if let Account::Status(status) = self.order(Order::Status).await? {
            let of_the_kind = status.workers.into_iter().filter(|own| own.device.starts_with(kind));
            of_the_kind
                .flat_map(|own| own.gpu)
                .for_each(|gpu| *models.entry(gpu).or_default() += 1);
        }
        let (model, _) = models.into_iter().max_by_key(|(_, workers)| *workers).ok_or_else(|| {
            failure!(
                Unsupported,
                "no worker has a {kind} device; first start one with `croton worker --device {kind}`"
            )
        })?;
        tie_to_gpu(model, id, job);
        Ok(())
    }
}
