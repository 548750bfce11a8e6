//! Workers on other machines, each started through a program such as `ssh` or `srun`.

use std::{
    fmt::Debug,
    future::pending,
    io,
    net::{Ipv4Addr, TcpListener},
    process::Command,
};

use croton_graph::Gpu;
use croton_proto::ClusterFile;
use tokio::{io::copy_bidirectional_with_sizes, net::TcpStream, sync::watch, task::JoinSet};

const RELAY_BYTES: usize = 256 << 10;

/// The machines of a run whose workers are not on this one.
pub trait Fleet: Debug + Send + Sync {
    /// The options with which a coordinator listens where the workers reach it.
    fn listen_options(&self) -> Vec<String>;
    fn host(&self, worker: usize) -> &str;
    fn threads(&self, worker: usize) -> usize;
    /// The first worker's GPU, if it has one that this machine may lack.
    fn gpu(&self) -> Option<&Gpu>;
    /// What runs `croton` with these arguments on the worker's machine.
    fn remote_command(&self, worker: usize, arguments: Vec<String>) -> io::Result<RemoteCommand>;
    /// What to try if no worker ever joins.
    fn remedy(&self) -> &str;
}

/// A local process that stands for a remote one, and joins their standard streams.
pub struct RemoteCommand {
    pub command: Command,
    pub tunnel: Option<Tunnel>,
}

/// This end of a port that `ssh` forwards. It stays put when the coordinator restarts on another.
pub struct Tunnel {
    listener: TcpListener,
    /// The other end, as the worker sees it.
    pub(super) remote_address: String,
}

impl Tunnel {
    pub fn open(remote_address: String) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true).map(|()| Self {
            listener,
            remote_address,
        })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    /// Passes each connection on to the latest coordinator, until the future is dropped.
    pub(super) async fn relay(
        self,
        cluster: watch::Receiver<Option<ClusterFile>>,
    ) -> io::Result<()> {
        let (listener, mut relays) = (
            tokio::net::TcpListener::from_std(self.listener)?,
            JoinSet::new(),
        );
        loop {
            let (mut worker, _) = listener.accept().await?;
            while relays.try_join_next().is_some() {}
            let Some(ClusterFile { address, .. }) = cluster.borrow().clone() else {
                continue;
            };
            relays.spawn(async move {
                let mut coordinator = TcpStream::connect(address).await?;
                [&worker, &coordinator]
                    .into_iter()
                    .try_for_each(|end| end.set_nodelay(true))?;
                copy_bidirectional_with_sizes(
                    &mut worker,
                    &mut coordinator,
                    RELAY_BYTES,
                    RELAY_BYTES,
                )
                .await
            });
        }
    }
}

/// Waits for the future, or forever if there is none.
pub(super) async fn if_any<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
