//! A job and the devices of a standing cluster, which need not be like this machine's.

use croton_device::{DeviceId, DeviceKind};
use croton_graph::{ErrorKind, Gpu, Result, ensure, error};
use croton_job::Job;
use croton_proto::{
    Devices,
    jobs::{AdminRequest, AdminResponse, JobStatus, Status},
};

use crate::Contact;

/// The id that Croton 0.1.0 gave a job on this kind of device.
pub fn former_id(id: &str, device: DeviceKind) -> String {
    match device {
        DeviceKind::Cpu => id.into(),
        _ => blake3::hash(format!("{id} on {}", device.name()).as_bytes()).to_string(),
    }
}

/// The id under which a job `is_stored`, or else its own. 0.1.0 may have stored a run for each kind of
/// device: that of the `preferred` kind goes first.
pub fn stored_id(id: &str, preferred: &str, is_stored: impl Fn(&str) -> bool) -> String {
    let mut kinds = DeviceKind::ALL;
    kinds.sort_by_key(|kind| kind.name() != preferred);
    let mut ids = kinds.into_iter().map(|kind| former_id(id, kind));
    ids.find(|id| is_stored(id)).unwrap_or_else(|| id.into())
}

/// The workers that a cluster's job asks for by this name.
pub fn devices_named(name: &str) -> Result<Devices> {
    let devices = Devices::named(name);
    if let Devices::Kind(name) = &devices {
        name.parse::<DeviceId>().map_err(|cause| {
            error!(
                Value,
                "{}. A cluster also takes auto and all", cause.message
            )
        })?;
        ensure!(
            !name.contains(':'),
            Value,
            "a cluster's job cannot ask for `{name}`; leave out the number, and give it to `croton worker`"
        );
    }
    Ok(devices)
}

impl Contact {
    async fn status(&self) -> Result<Status> {
        Ok(match self.admin(AdminRequest::Status).await? {
            AdminResponse::Status(status) => status,
            _ => Status::default(),
        })
    }

    /// Gives a job the id that the cluster knows it by. If it asks for a kind of GPU, that must be
    /// among the workers', or be `coming`; and the job is tied to one if none follows the arithmetic.
    pub async fn choose_devices(
        &self,
        devices: &Devices,
        coming: Option<Gpu>,
        id: &mut String,
        job: &mut Job,
    ) -> Result<()> {
        let (Status { jobs, workers, .. }, kind) = (self.status().await?, devices.to_string());
        let listing = |id: &str| jobs.iter().find(|listed| listed.id == id);
        *id = stored_id(id, &kind, |id| listing(id).is_some());
        let is_done = listing(id).is_some_and(|listed| listed.status == JobStatus::Done);
        if is_done || !matches!(devices, Devices::Kind(kind) if kind != DeviceKind::Cpu.name()) {
            return Ok(());
        }
        let asked = workers
            .into_iter()
            .filter(|worker| devices.include(&worker.device));
        let gpus = Vec::from_iter(asked.filter_map(|worker| worker.gpu).chain(coming));
        let units = |gpu: &&Gpu| -> usize {
            gpus.iter()
                .filter(|other| other.model == gpu.model)
                .map(|other| other.units)
                .sum()
        };
        let strongest = gpus.iter().max_by_key(units).ok_or_else(|| {
            error!(Unsupported, "no worker has a {kind} device; first start one with `croton worker --device {kind}`")
        })?;
        let is_served = |job: &Job| gpus.iter().map(Some).any(job.device_test());
        match self.admin(AdminRequest::Follow(id.clone())).await {
            Ok(AdminResponse::Following(_, known)) => {
                ensure!(
                    is_served(&known),
                    Conflict,
                    "the job began {}, and {} would give other bits; start a worker with such a device, \
                 or `croton cancel` and `croton remove` the job to start over",
                    began(known.gpu.as_deref()),
                    strongest.model
                );
            }
            Err(error) if error.kind != ErrorKind::NotFound => return Err(error),
            _ if !is_served(job) => job.start_on(strongest),
            _ => {}
        }
        Ok(())
    }
}

/// How a job with this tie began.
pub(crate) fn began(tie: Option<&str>) -> String {
    match tie {
        Some(model) => format!("on {model}, which has arithmetic of its own"),
        None => "with the defined arithmetic".into(),
    }
}
