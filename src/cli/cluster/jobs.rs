//! `croton submit` and `croton fetch`.

use std::{future::pending, path::PathBuf, sync::Arc};

use croton_graph::{error, job::Job, registry::Registry};
use croton_proto::{
    Submission,
    jobs::{Account, Listing, Order, Standing},
};

use super::{OnJob, Target, failure, status::show, unexpected};
use crate::{
    cli::{
        Ended, Failure, block_on,
        display::ProgressDisplay,
        options::JobOptions,
        print,
        processes::asked_to_end,
        run::{SHORT_ID, default_out, show_results},
        say,
    },
    launch::{Observer, OutFolder},
    library::session::follow::Followed,
    results::file_names,
};

#[derive(clap::Args)]
pub struct Submit {
    #[command(flatten)]
    job: JobOptions,
    #[command(flatten)]
    target: Target,
    /// cpu, cuda or opencl. It runs only on workers that have such a device
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Follow it and write its results, as `run` does. An interrupt cancels it
    #[arg(long)]
    wait: bool,
    /// Where the results go [default: runs/NAME-HASH]
    #[arg(long, value_name = "DIR", requires = "wait")]
    out: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Fetch {
    #[command(flatten)]
    on: OnJob,
    /// If the job is under way, wait for its end
    #[arg(long)]
    wait: bool,
    /// Where the results go [default: runs/NAME-HASH]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

fn claim(out: &std::path::Path, id: &str, job: &Arc<Job>) -> Result<OutFolder, Failure> {
    OutFolder::claim(out, &Submission::new(id.into(), job.clone()), false).map_err(Failure::Refused)
}

pub fn submit(args: &Submit, registry: &Registry, as_json: bool) -> Ended {
    let (compiled, inputs) = args.job.compile(registry).map_err(Failure::Refused)?;
    let name = args.job.job.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let (mut id, mut job, contact) = (compiled.identity, compiled.job, args.target.contact());
    block_on(async {
        contact.choose_device(&args.device, &mut id, &mut job).await.map_err(failure)
    })?;
    let job = Arc::new(job);
    let out = args.wait.then(|| {
        let out = args.out.clone().unwrap_or_else(|| default_out(&name, &id));
        inputs
            .check_spared(file_names(&job).map(|name| out.join(name)))
            .map_err(Failure::Refused)?;
        claim(&out, &id, &job)
    });
    let out = out.transpose()?;
    let announce = |file: &std::path::Path| say(format_args!("uploading {}", file.display()));
    let account = Account::Job(block_on(async {
        contact.enqueue(&id, &name, &job, args.job.stages, announce).await.map_err(failure)
    })?);
    match out {
        Some(out) => {
            say(format_args!("job {}", &id[..SHORT_ID]));
            wait(&args.target, Followed::Listed(id, job.clone()), job, &out, true, as_json)
        }
        None if as_json => show(account, as_json),
        None => {
            print(&id[..SHORT_ID]);
            Ok(())
        }
    }
}

pub fn fetch(args: &Fetch, as_json: bool) -> Ended {
    let OnJob { job: start, target } = &args.on;
    let Account::Following(Listing { id, name, standing, .. }, job) =
        target.order(Order::Follow(start.clone()))?
    else {
        return Err(unexpected());
    };
    if standing == Standing::Cancelled || standing.is_active() && !args.wait {
        let remedy = if standing.is_active() { "add --wait" } else { "resume it" };
        return Err(failure(error!(
            Value,
            "job {start} is {}, and has no results yet; {remedy}",
            standing.name()
        )));
    }
    job.validate().map_err(Failure::Refused)?;
    let out = claim(&args.out.clone().unwrap_or_else(|| default_out(&name, &id)), &id, &job)?;
    wait(target, Followed::Listed(id, job.clone()), job, &out, false, as_json)
}

fn wait(
    target: &Target,
    followed: Followed,
    job: Arc<Job>,
    out: &OutFolder,
    may_cancel: bool,
    as_json: bool,
) -> Ended {
    let mut display = ProgressDisplay::new(job);
    let results = block_on(async {
        let interrupt = asked_to_end().map_err(Failure::Refused)?;
        let (contact, observe) = (target.contact(), |notice: &_| drop(display.observe(notice)));
        let results = match may_cancel {
            true => contact.follow(&followed, out, observe, interrupt).await,
            false => tokio::select! {
                results = contact.follow(&followed, out, observe, pending()) => results,
                () = interrupt => return Err(Failure::Interrupted("interrupted; the job goes on".into())),
            },
        };
        let results = results.map_err(|error| Failure::Failed(error.into()))?;
        results.ok_or_else(|| {
            Failure::Interrupted("interrupted; the same command resumes the job".into())
        })
    });
    drop(display);
    show_results(results?, out, as_json)
}
