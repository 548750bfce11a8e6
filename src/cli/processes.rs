//! `croton coordinator` and `croton worker`.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use croton_coordinator::{
    Setup,
    store::{DiskStore, MemoryStore, Store},
};
use croton_graph::{ErrorKind, Result, error, registry::Registry};
use croton_proto::{ClusterFile, Token, grpc::Listener, route::Route};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::{
    Ended, FAILED, Failure, READY,
    options::{DeviceOptions, TimingOptions},
    print,
};

#[derive(clap::Args)]
pub struct CoordinatorArgs {
    /// The folder for commits and for cluster.json
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// The loopback address to listen on; port 0 takes a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:0")]
    listen: SocketAddr,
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
    #[command(flatten)]
    device: DeviceOptions,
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

async fn open(args: &CoordinatorArgs) -> Result<(Box<dyn Store>, Listener, ClusterFile)> {
    let listener = Listener::bind(args.listen).await?;
    let store: Box<dyn Store> = if args.volatile {
        std::fs::create_dir_all(&args.state)
            .map_err(|cause| error!(Data, "cannot make {}: {cause}", args.state.display()))?;
        // With no log to count in, the clock makes the term rise.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        Box::new(MemoryStore::new(now.as_millis() as u64))
    } else {
        Box::new(DiskStore::open(&args.state)?)
    };
    let path = args.state.join(ClusterFile::NAME);
    // Workers that outlive a coordinator keep its token.
    let token =
        ClusterFile::read(&path).map(|earlier| earlier.token).or_else(|_| Token::generate())?;
    let cluster = ClusterFile { address: listener.address()?, token };
    cluster.write(&path)?;
    tracing::info!(
        "listening on {}; workers join with --cluster {}",
        cluster.address,
        path.display()
    );
    Ok((store, listener, cluster))
}

pub async fn coordinate(args: CoordinatorArgs, registry: Arc<Registry>, supervised: bool) -> Ended {
    let asked_to_end = asked_to_end().map_err(Failure::Refused)?;
    let roots = args.data_roots.iter().map(|root| {
        root.canonicalize()
            .map_err(|cause| error!(Data, "cannot use --data-root {}: {cause}", root.display()))
    });
    let data_roots = roots.collect::<Result<_>>().map_err(Failure::Refused)?;
    let setup = Setup { settings: args.timing.settings(), registry, data_roots };
    let (store, listener, cluster) = open(&args).await.map_err(Failure::Refused)?;
    if supervised {
        print(READY);
    }
    let (arrivals, arrived) = mpsc::channel(64);
    let serving = tokio::spawn(listener.serve_coordinator(cluster.token, arrivals));
    let driving = croton_coordinator::drive(setup, store, arrived, asked_to_end);
    tokio::select! {
        biased;
        Ok(error) = serving => Err(Failure::Failed(error)),
        result = driving => result.map_err(Failure::Failed),
    }
}

pub async fn work(args: WorkerArgs, registry: Arc<Registry>, supervised: bool) -> Ended {
    let drain = asked_to_end().map_err(Failure::Refused)?;
    let name = args.name.unwrap_or_else(|| format!("worker-pid-{}", std::process::id()));
    let on_joining = if supervised { || print(READY) } else { || () };
    let options = croton_worker::Options {
        coordinator: Route::File(args.cluster),
        registry,
        name,
        on_joining,
        device: args.device.config(1),
    };
    croton_worker::run(options, drain).await.map_err(|error| match error.kind {
        ErrorKind::Interrupted => Failure::Failed(error),
        _ => Failure::Refused(error),
    })
}
