//! `croton launch kubernetes`: a standing cluster for one job, whose workers leave when it ends.

mod submit;

use std::{
    fs::File,
    io::Read,
    path::{Component, Path, PathBuf},
};

use croton_client::{Claim, SHORT_ID, former_id, say};
use croton_device::DeviceKind;
use croton_graph::{Result, ensure, error};
use croton_job::{Job, limits::MAX_JOB_BYTES, registry::Registry};
use croton_launch::{
    kubernetes::{Claimed, DATA, Manifests, MemoryEstimate, Settings, is_deployed, yaml},
    shell::text,
};
use croton_proto::{Submission, v1};
use serde_json::json;

use super::Common;
use crate::cli::{Ended, Failure, options::count, print, report, run::default_out};

const KUBERNETES: &str = "Kubernetes";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Follow the job, and write its results here. An interrupt leaves it running
    #[arg(long)]
    wait: bool,
    /// Where the results go [default: runs/NAME-HASH]
    #[arg(long, value_name = "DIR", requires = "wait")]
    out: Option<PathBuf>,
    /// Start over, and delete what an earlier launch of this job left in the cluster and in --out
    #[arg(long)]
    fresh: bool,
    /// An image with `sh` and this release of `croton`, such as Croton's Dockerfile makes
    #[arg(long, help_heading = KUBERNETES)]
    image: String,
    /// Worker pods. Each asks for --threads CPUs, or one [default: one for each stage]
    #[arg(long, value_name = "N", value_parser = count, help_heading = KUBERNETES)]
    workers: Option<usize>,
    /// The namespace [default: kubectl's]
    #[arg(long, value_name = "NAME", help_heading = KUBERNETES)]
    namespace: Option<String>,
    /// The context [default: kubectl's]
    #[arg(long, value_name = "NAME", help_heading = KUBERNETES)]
    context: Option<String>,
    /// A PersistentVolumeClaim that holds the data, with --data-dir inside it [default: upload it]
    #[arg(long, value_name = "NAME", help_heading = KUBERNETES)]
    data_claim: Option<String>,
    /// The size of the coordinator's volume, for commits and uploads
    #[arg(long, value_name = "QUANTITY", default_value = "20Gi", help_heading = KUBERNETES)]
    storage: String,
    /// That volume's StorageClass [default: the cluster's]
    #[arg(long, value_name = "NAME", help_heading = KUBERNETES)]
    storage_class: Option<String>,
    /// Each pod's request and limit [default: an estimate as its request, and no limit]
    #[arg(long, value_name = "QUANTITY", help_heading = KUBERNETES)]
    pod_memory: Option<String>,
    /// What a worker asks for one of, with a GPU as --device
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpu", help_heading = KUBERNETES)]
    gpu_resource: String,
    /// A label that the workers' nodes must have; give it again for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = label, help_heading = KUBERNETES)]
    node_selector: Vec<(String, String)>,
}

impl Args {
    fn workers(&self) -> usize {
        self.workers.or(self.common.job.stages).unwrap_or(1)
    }

    fn settings(&self) -> Result<Settings> {
        let Common { device, timing, .. } = &self.common;
        Ok(Settings {
            context: self.context.clone(),
            namespace: self.namespace.clone(),
            image: self.image.clone(),
            workers: self.workers(),
            threads: device.threads.unwrap_or(1),
            gpu_resource: (!device.device.first.is_cpu()).then(|| self.gpu_resource.clone()),
            node_selector: self.node_selector.clone(),
            pod_memory: self.pod_memory.clone(),
            storage: self.storage.clone(),
            storage_class: self.storage_class.clone(),
            coordinator_options: timing.words_but(&[])?,
            worker_options: device.words_but(&["threads"])?,
        })
    }
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("it must be KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

/// A job whose data is on this machine, and which this process submits.
struct Local {
    id: String,
    job: Job,
}

fn claimed(common: &Common, claim: &str) -> Result<Claimed> {
    let Common { job, device, .. } = common;
    let (name, mut job_text) = (job.job.display(), String::new());
    let read = File::open(&job.job).and_then(|file| {
        file.take(MAX_JOB_BYTES as u64 + 1)
            .read_to_string(&mut job_text)
    });
    let remedy = "--data-claim takes a job file, and no saved job";
    read.map_err(|cause| error!(Data, "cannot read {name} as text: {cause}; {remedy}"))?;
    ensure!(
        job_text.len() <= MAX_JOB_BYTES,
        Limit,
        "{name} is over {MAX_JOB_BYTES} bytes"
    );
    let inside = job.data_dir.as_deref().unwrap_or(Path::new(""));
    ensure!(
        inside
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
        Value,
        "with --data-claim, --data-dir is a folder inside that volume, as in `datasets/mnist`"
    );
    let mut options = job.words_but(&["data-dir"])?;
    let data_dir = format!("{DATA}/{}", text(inside)?);
    options.push(format!("--data-dir={data_dir}"));
    if !device.device.first.is_cpu() {
        options.extend([
            format!("--device={}", device.device.first),
            "--own-gpu".into(),
        ]);
    }
    let request = v1::SubmitRequest {
        name: common.plain_name(),
        job: Some(v1::submit_request::Job::Text(job_text.clone())),
        data_dir,
        set: job.overrides.clone(),
        device: device.device.first.kind.name().into(),
        stages: job.stages.unwrap_or(0) as u32,
        ..Default::default()
    };
    let file_name = format!("{}.toml", common.plain_name());
    Ok(Claimed {
        claim: claim.into(),
        file_name,
        text: job_text,
        options,
        request,
    })
}

/// The objects are named after the job, so that launching it again finds them.
fn plan(args: &Args, registry: &Registry) -> Result<(Manifests, Option<Local>)> {
    let (common, settings) = (&args.common, args.settings()?);
    let name = |hash: &str| format!("croton-{}-{}", common.plain_name(), &hash[..SHORT_ID]);
    // 0.1.0 named them after the device too.
    let device = common.device.device.first.kind;
    let named = |hash: &dyn Fn(DeviceKind) -> String| -> Result<String> {
        let former = name(&hash(device));
        let is_kept =
            device != DeviceKind::Cpu && !common.dry_run && is_deployed(&settings, &former)?;
        Ok(if is_kept {
            former
        } else {
            name(&hash(DeviceKind::Cpu))
        })
    };
    if let Some(claim) = &args.data_claim {
        let claimed = claimed(common, claim)?;
        common.check_stages(args.workers())?;
        let (job, memory) = (&common.job, MemoryEstimate::default());
        let name = named(&|device| {
            let identity = json!([
                claim,
                claimed.text,
                job.data_dir,
                job.overrides,
                device.name()
            ]);
            blake3::hash(identity.to_string().as_bytes()).to_string()
        })?;
        return Ok((
            Manifests {
                settings,
                name,
                claimed: Some(claimed),
                memory,
            },
            None,
        ));
    }
    let (compiled, inputs) = common.job.compile(registry)?;
    let name = named(&|device| former_id(&compiled.identity, device))?;
    let is_former = name.ends_with(&former_id(&compiled.identity, device)[..SHORT_ID]);
    let id = former_id(
        &compiled.identity,
        if is_former { device } else { DeviceKind::Cpu },
    );
    let job = compiled.job;
    if args.wait && !common.dry_run {
        // The folder is taken only at the fetch, when the job no longer names this machine's files.
        let path = &args
            .out
            .clone()
            .unwrap_or_else(|| default_out(&common.job.name(), &id));
        let submission = &Submission::new(id.clone(), job.clone().into());
        Claim {
            path,
            submission,
            fresh: args.fresh,
            inputs: inputs.paths(),
        }
        .check()?;
    }
    let footprint = common.footprint(&job, args.workers())?;
    let memory = MemoryEstimate {
        coordinator: footprint.coordinator_bytes,
        worker: footprint.arrangement.worker_bytes(),
    };
    Ok((
        Manifests {
            settings,
            name,
            claimed: None,
            memory,
        },
        Some(Local { id, job }),
    ))
}

pub fn run(args: &Args, registry: &Registry, as_json: bool) -> Ended {
    let (manifests, local) = plan(args, registry).map_err(Failure::Refused)?;
    if !args.common.dry_run {
        return submit::run(args, &manifests, local, as_json);
    }
    let objects = manifests.all().map_err(Failure::Refused)?;
    say("the Secret holds a new token and key; keep it private");
    if local.is_some() {
        say("the job is in none of these objects: the same command, without --dry-run, uploads it");
    }
    if as_json {
        return report(json!({"apiVersion": "v1", "kind": "List", "items": objects}));
    }
    print(yaml::documents(&objects));
    Ok(())
}
