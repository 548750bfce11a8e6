//! Links over gRPC. Each is one two-way stream, on a connection of its own.

use std::{net::SocketAddr, time::Duration};

use croton_graph::{Error, Result, ensure, error};
use futures_util::{
    Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use tokio::{net::TcpListener, sync::mpsc};
use tonic::{
    Code, Response, Status, Streaming,
    codegen::http::uri::PathAndQuery,
    metadata::MetadataMap,
    transport::{Channel, Endpoint, Server, server::TcpIncoming},
};
use tonic_prost::ProstCodec;

use crate::{
    Command, Link, Nothing, Notice, Outbox, Partial, Pulse, Report, Request, Token,
    frames::{self, Assembler},
    pb::{
        Frame,
        coordinator_server::{Coordinator, CoordinatorServer},
        peer_server::{Peer, PeerServer},
    },
    wire::Message,
};

const RELEASE: &str = env!("CARGO_PKG_VERSION");
const RELEASE_HEADER: &str = "croton-release";
/// The default windows and frames move a third as many bytes a second.
const WINDOW_BYTES: u32 = 16 << 20;
const HTTP2_FRAME_BYTES: u32 = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection whose other end is frozen or cut off breaks within the sum of these.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(8);
/// Decoded messages own their tensors, so few may wait.
const DECODED_MESSAGES: usize = 4;

/// A link that someone opened to the coordinator.
pub enum Arrival {
    Worker(Link<Command, Report>),
    Pulses(Link<Nothing, Pulse>),
    Client(Link<Notice, Request>),
}

pub struct Listener(TcpListener);

impl Listener {
    pub async fn bind(address: SocketAddr) -> Result<Self> {
        ensure!(
            address.ip().is_loopback(),
            Unsupported,
            "cannot listen on {address}: links are not encrypted, so use a loopback address"
        );
        let bound = TcpListener::bind(address).await;
        bound.map(Self).map_err(|cause| error!(Value, "cannot listen on {address}: {cause}"))
    }

    pub fn address(&self) -> Result<String> {
        let address = self
            .0
            .local_addr()
            .map_err(|cause| error!(Value, "the listener has no address: {cause}"))?;
        Ok(address.to_string())
    }

    /// Hands every link that is opened to `arrivals`. Returns only if the listener fails.
    pub async fn serve_coordinator(self, token: Token, arrivals: mpsc::Sender<Arrival>) -> Error {
        let routes = server().add_service(CoordinatorServer::new(Door { token, arrivals }));
        stopped(routes.serve_with_incoming(self.connections()).await)
    }

    /// Hands every link that is opened to `arrivals`. Returns only if the listener fails.
    pub async fn serve_peers(
        self,
        token: Token,
        arrivals: mpsc::Sender<Link<Nothing, Partial>>,
    ) -> Error {
        let routes = server().add_service(PeerServer::new(Door { token, arrivals }));
        stopped(routes.serve_with_incoming(self.connections()).await)
    }

    fn connections(self) -> TcpIncoming {
        // The server's own setting does not reach a listener that it is handed.
        TcpIncoming::from(self.0).with_nodelay(Some(true))
    }
}

fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
}

fn stopped(result: Result<(), tonic::transport::Error>) -> Error {
    error!(Interrupted, "the listener stopped: {result:?}")
}

type Call = tonic::Request<Streaming<Frame>>;
type Frames = BoxStream<'static, Result<Frame, Status>>;

struct Door<A> {
    token: Token,
    arrivals: mpsc::Sender<A>,
}

impl<A> Door<A> {
    fn check(&self, headers: &MetadataMap) -> Result<(), Status> {
        if !headers.get("authorization").is_some_and(|given| self.token.admits(given.as_bytes())) {
            return Err(Status::unauthenticated(
                "the token is wrong; use this cluster's cluster.json",
            ));
        }
        match headers.get(RELEASE_HEADER).and_then(|release| release.to_str().ok()) {
            Some(RELEASE) => Ok(()),
            other => Err(Status::failed_precondition(format!(
                "it runs Croton {RELEASE}, not {}; use one release throughout",
                other.unwrap_or("an unknown release")
            ))),
        }
    }

    async fn admit<Out: Message, In: Message>(
        &self,
        call: Call,
        arrival: impl FnOnce(Link<Out, In>) -> A,
    ) -> Result<Response<Frames>, Status> {
        self.check(call.metadata())?;
        let (link, wire) = Link::pair_receiving(DECODED_MESSAGES);
        self.arrivals
            .send(arrival(link))
            .await
            .map_err(|_| Status::unavailable("it is shutting down"))?;
        tokio::spawn(receive(call.into_inner(), wire.outbox));
        Ok(Response::new(frames_of(wire.inbox).map(Ok).boxed()))
    }
}

#[tonic::async_trait]
impl Coordinator for Door<Arrival> {
    type WorkStream = Frames;
    type BeatStream = Frames;
    type RunStream = Frames;

    async fn work(&self, call: Call) -> Result<Response<Frames>, Status> {
        self.admit(call, Arrival::Worker).await
    }

    async fn beat(&self, call: Call) -> Result<Response<Frames>, Status> {
        self.admit(call, Arrival::Pulses).await
    }

    async fn run(&self, call: Call) -> Result<Response<Frames>, Status> {
        self.admit(call, Arrival::Client).await
    }
}

#[tonic::async_trait]
impl Peer for Door<Link<Nothing, Partial>> {
    type ExchangeStream = Frames;

    async fn exchange(&self, call: Call) -> Result<Response<Frames>, Status> {
        self.admit(call, |link| link).await
    }
}

fn frames_of<M: Message>(mut messages: mpsc::Receiver<M>) -> BoxStream<'static, Frame> {
    let messages = stream::poll_fn(move |context| messages.poll_recv(context));
    messages.flat_map(|message| stream::iter(frames::split(message))).boxed()
}

/// Decodes frames until either side is gone, or a message is malformed.
async fn receive<M: Message>(mut frames: Streaming<Frame>, messages: Outbox<M>) {
    let mut assembler = Assembler::default();
    loop {
        let frame = tokio::select! {
            frame = frames.message() => frame,
            () = messages.broken() => return,
        };
        let Ok(Some(frame)) = frame else { return };
        match assembler.push(frame) {
            Ok(None) => {}
            Ok(Some(message)) => _ = messages.send(message).await,
            Err(error) => return tracing::warn!("closing a link: {error}"),
        }
    }
}

/// All methods have one signature, so one client serves them.
fn call<S: Stream<Item = Frame> + Send + 'static>(
    channel: Channel,
    method: &'static str,
    request: tonic::Request<S>,
) -> BoxFuture<'static, Result<Response<Streaming<Frame>>, Status>> {
    Box::pin(async move {
        let mut client = tonic::client::Grpc::new(channel);
        client.ready().await.map_err(|cause| Status::unavailable(cause.to_string()))?;
        client.streaming(request, PathAndQuery::from_static(method), ProstCodec::default()).await
    })
}

/// Opens a link. The error is `Interrupted` where trying again may help.
pub(crate) async fn dial<Out: Message, In: Message>(
    address: &str,
    token: &Token,
    method: &'static str,
) -> Result<Link<Out, In>> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))
        .map_err(|_| error!(Value, "`{address}` is not an address; write it as host:port"))?
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT);
    let (link, wire) = Link::pair_receiving(DECODED_MESSAGES);
    let mut request = tonic::Request::new(frames_of(wire.inbox));
    for (header, value) in [("authorization", token.bearer()), (RELEASE_HEADER, RELEASE.into())] {
        let value =
            value.parse().map_err(|_| error!(Value, "the cluster file's token is malformed"))?;
        request.metadata_mut().insert(header, value);
    }
    let answer =
        tokio::time::timeout(CONNECT_TIMEOUT, call(endpoint.connect_lazy(), method, request)).await;
    match answer.map_err(|_| error!(Interrupted, "{address} does not answer"))? {
        Ok(response) => {
            tokio::spawn(receive(response.into_inner(), wire.outbox));
            Ok(link)
        }
        Err(status)
            if matches!(status.code(), Code::Unauthenticated | Code::FailedPrecondition) =>
        {
            Err(error!(Value, "{address} refused the connection: {}", status.message()))
        }
        Err(status) => Err(error!(Interrupted, "cannot reach {address}: {}", status.message())),
    }
}

pub async fn dial_peer(address: &str, token: &Token) -> Result<Link<Partial, Nothing>> {
    dial(address, token, "/croton.internal.Peer/Exchange").await
}

#[cfg(test)]
mod tests {
    use croton_graph::ErrorKind;

    use super::*;

    async fn dial_as_client(address: &str, token: &Token) -> Result<Link<Request, Notice>> {
        dial(address, token, "/croton.internal.Coordinator/Run").await
    }

    #[tokio::test]
    async fn links_need_the_token_and_end_when_dropped() {
        let listener = Listener::bind("127.0.0.1:0".parse().unwrap()).await.unwrap();
        let (address, token) = (listener.address().unwrap(), Token::generate().unwrap());
        let (arrivals, mut arrived) = mpsc::channel(1);
        tokio::spawn(listener.serve_coordinator(token.clone(), arrivals));

        let refusal = dial_as_client(&address, &Token::generate().unwrap()).await.err().unwrap();
        assert_eq!(refusal.kind, ErrorKind::Value);
        assert!(refusal.message.contains("the token is wrong"), "{refusal}");

        let mut client = dial_as_client(&address, &token).await.unwrap();
        let Some(Arrival::Client(mut served)) = arrived.recv().await else { panic!("no client") };
        client.outbox.post(Request::Stop).unwrap();
        assert_eq!(served.inbox.recv().await, Some(Request::Stop));
        served.outbox.post(Notice::Message("last words".into())).unwrap();
        drop(served);
        assert_eq!(client.inbox.recv().await, Some(Notice::Message("last words".into())));
        assert_eq!(client.inbox.recv().await, None);
    }
}
