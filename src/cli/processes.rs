//! `croton coordinator` and `croton worker`.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use croton_coordinator::{
    Setup, Uploads,
    store::{DiskStore, MemoryStore, Store},
};
use croton_data::Roots;
use croton_graph::{ErrorKind, Result, error, registry::Registry};
use croton_proto::{
    ClusterFile, Credentials,
    grpc::Listener,
    jobs::{Account, Order},
    route::Route,
};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{
    Ended, FAILED, Failure, READY,
    display::invitation,
    heap,
    options::{DeviceOptions, TimingOptions},
    print,
};
use crate::{dashboard, launch::lease, library::session::client::Contact, service::Service};

/// How often a worker with `--until-done` asks.
const DONE_POLL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct CoordinatorArgs {
    /// The folder for commits and for cluster.json
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// The address to listen on. Port 0 takes this folder's last one, or else a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// The host that cluster.json names [default: that of --listen, or this machine's name]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// Use TLS on loopback too. Elsewhere it is always used
    #[arg(long)]
    tls: bool,
    /// Take the token and the TLS keys from this cluster file
    #[arg(long, value_name = "FILE")]
    secrets: Option<PathBuf>,
    /// A folder under which jobs may read their data; give it again for more
    #[arg(long = "data-root", value_name = "DIR")]
    data_roots: Vec<PathBuf>,
    /// Keep commits in memory only
    #[arg(long)]
    volatile: bool,
    #[command(flatten)]
    timing: TimingOptions,
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// The coordinator's cluster.json
    #[arg(long, value_name = "FILE", env = "CROTON_CLUSTER")]
    cluster: PathBuf,
    /// What messages and results call this worker [default: from its process id]
    #[arg(long)]
    name: Option<String>,
    /// Where other workers reach it [default: a free port, on the way to the coordinator]
    #[arg(long, value_name = "ADDRESS", value_parser = reachable)]
    listen: Option<SocketAddr>,
    /// Leave once the cluster has jobs, and none is under way. Leaving before that is a failure
    #[arg(long)]
    until_done: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

impl WorkerArgs {
    /// Whether its supervisor is on another machine.
    pub fn has_a_lease(&self) -> bool {
        self.cluster.as_os_str() == lease::ON_STANDARD_INPUT
    }
}

fn reachable(text: &str) -> Result<SocketAddr, String> {
    let address = text.parse::<SocketAddr>().ok().filter(|address| !address.ip().is_unspecified());
    address
        .ok_or("it must be one of this machine's own addresses and a port, as in 10.0.0.5:0".into())
}

/// Standard input is a pipe from the parent, which closes however the parent ends. Exiting at once
/// is safe, since any process may be killed at any time.
pub fn exit_with_the_parent() {
    std::thread::spawn(|| {
        _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(FAILED.into());
    });
}

/// Resolves at the first SIGTERM or SIGINT.
pub fn asked_to_end() -> Result<impl Future<Output = ()>> {
    let listen = |kind| {
        signal(kind).map_err(|cause| error!(Unsupported, "cannot listen for signals: {cause}"))
    };
    let (mut terminate, mut interrupt) =
        (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn open_store(args: &CoordinatorArgs) -> Result<Box<dyn Store>> {
    if !args.volatile {
        return Ok(Box::new(DiskStore::open(&args.state)?));
    }
    std::fs::create_dir_all(&args.state)
        .map_err(|cause| error!(Data, "cannot make {}: {cause}", args.state.display()))?;
    // With no log to count in, the clock makes the term rise.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    Ok(Box::new(MemoryStore::new(now.as_millis() as u64)))
}

/// Keeps an earlier coordinator's secrets, and its port if it may, so that copies of the file and
/// open dashboards hold.
async fn listen(args: &CoordinatorArgs) -> Result<(Listener, ClusterFile)> {
    let path = args.state.join(ClusterFile::NAME);
    let earlier = ClusterFile::read(&path).ok();
    let last_port = earlier.as_ref().and_then(|own| own.address.rsplit_once(':')?.1.parse().ok());
    let listener = match last_port.filter(|_| args.listen.port() == 0) {
        Some(port) => Listener::bind(SocketAddr::new(args.listen.ip(), port)).await.ok(),
        None => None,
    };
    let listener =
        if let Some(same) = listener { same } else { Listener::bind(args.listen).await? };
    let bound = listener.address()?;
    let host = args.advertise.clone().unwrap_or_else(|| match bound.ip().is_unspecified() {
        true => rustix::system::uname().nodename().to_string_lossy().into_owned(),
        false => bound.ip().to_string(),
    });
    let earlier = args.secrets.as_deref().map(ClusterFile::read).transpose()?.or(earlier);
    let mut credentials = earlier.map_or_else(Credentials::generate, |own| Ok(own.credentials))?;
    if args.tls || !bound.ip().is_loopback() {
        credentials = credentials.with_tls(&host)?;
    }
    let address = if host.contains(':') {
        format!("[{host}]:{}", bound.port())
    } else {
        format!("{host}:{}", bound.port())
    };
    let cluster = ClusterFile { address, credentials };
    cluster.write(&path)?;
    tracing::info!(
        "listening on {}; workers join with --cluster {}",
        cluster.address,
        path.display()
    );
    tracing::info!("{}", invitation(&cluster, &path));
    Ok((listener, cluster))
}

fn roots(args: &CoordinatorArgs, uploads: &Uploads, supervised: bool) -> Result<Roots> {
    // The only client of a supervised coordinator is the user who started it.
    if supervised {
        return Ok(Roots::everywhere());
    }
    Roots::new(args.data_roots.iter().map(PathBuf::as_path).chain([uploads.folder()?]))
}

pub async fn coordinate(args: CoordinatorArgs, registry: Arc<Registry>, supervised: bool) -> Ended {
    let asked_to_end = asked_to_end().map_err(Failure::Refused)?;
    heap::keep_freed_blocks();
    let store = open_store(&args).map_err(Failure::Refused)?;
    let uploads = Uploads::open(&args.state).map_err(Failure::Refused)?;
    let roots = roots(&args, &uploads, supervised).map_err(Failure::Refused)?;
    let (listener, cluster) = listen(&args).await.map_err(Failure::Refused)?;
    if supervised {
        print(READY);
    }
    let (arrivals, arrived) = mpsc::channel(64);
    let public = Service::new(
        Route::Within(arrivals.clone()),
        registry.clone(),
        roots.clone(),
        uploads.clone(),
    );
    let pages = dashboard::router(Route::Within(arrivals.clone()), &cluster, &args.state);
    let serving =
        tokio::spawn(listener.serve_coordinator(cluster.credentials, arrivals, public, pages));
    let setup = Setup { settings: args.timing.settings(), registry, roots, uploads: Some(uploads) };
    let driving = croton_coordinator::drive(setup, store, arrived, asked_to_end);
    tokio::select! {
        biased;
        Ok(error) = serving => Err(Failure::Failed(error)),
        result = driving => result.map_err(Failure::Failed),
    }
}

/// Fails early and aloud if there is no way to the coordinator, so that its supervisor can tell.
async fn leased_route() -> Result<Route, Failure> {
    let route = lease::hold().map_err(Failure::Refused)?;
    // A login script may have left a line unfinished.
    print("");
    route.as_client().await.map_err(Failure::Failed)?;
    Ok(route)
}

/// Resolves once the cluster has jobs, and none is under way.
async fn all_done(contact: Contact) {
    loop {
        if let Ok(Account::Status(status)) = contact.order(Order::Status).await
            && !status.jobs.is_empty()
            && !status.jobs.iter().any(|job| job.standing.is_active())
        {
            return tracing::info!("no job is under way; leaving");
        }
        tokio::time::sleep(DONE_POLL).await;
    }
}

pub async fn work(args: WorkerArgs, registry: Arc<Registry>, supervised: bool) -> Ended {
    let drain = asked_to_end().map_err(Failure::Refused)?;
    let route = if args.has_a_lease() { leased_route().await? } else { Route::File(args.cluster) };
    let done = all_done(Contact::new(route.clone()));
    let name = args.name.unwrap_or_else(|| format!("worker-pid-{}", std::process::id()));
    let on_joining = if supervised { || print(READY) } else { || () };
    let options = croton_worker::Options {
        coordinator: route,
        listen: args.listen,
        registry,
        name,
        on_joining,
        memory: args.device.memory,
        device: args.device.config(1),
    };
    if !options.device.device.is_cpu() {
        heap::keep_freed_blocks();
    }
    let worked = tokio::select! {
        worked = croton_worker::run(options, drain) => worked,
        () = done, if args.until_done => return Ok(()),
    };
    match worked {
        // Kubernetes replaces no worker once one has ended well.
        Ok(()) if args.until_done => Err(Failure::Interrupted("left before the end".into())),
        Ok(()) => Ok(()),
        Err(error) if error.kind == ErrorKind::Interrupted => Err(Failure::Failed(error)),
        Err(error) => Err(Failure::Refused(error)),
    }
}
