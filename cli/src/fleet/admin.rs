//! One connection to a node's admin API, through a pod port-forward.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Fuse};
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use sluice_proto::admin as api;

use super::{AgentPod, Node};
use crate::clock::{Clock, Offset};
use crate::cluster::tunnel::Guard;
use crate::context::Context;
use crate::error::{Error, Result, describe};

const MOST_BYTES: usize = 64 << 20;
const CLOCK_SAMPLES: usize = 8;
/// Before a busy agent is asked again.
const PAUSE: Duration = Duration::from_millis(250);

/// The Services that a question is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    All,
    Namespace(String),
    /// `namespace/name`
    Service(String),
}

impl Scope {
    fn query(&self) -> String {
        match self {
            Self::All => String::new(),
            Self::Namespace(name) => format!("?namespace={name}"),
            Self::Service(id) => format!("?service={id}"),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => f.write_str("all namespaces"),
            Self::Namespace(name) => write!(f, "the namespace {name}"),
            Self::Service(id) => write!(f, "the Service {id}"),
        }
    }
}

/// After an error or a cancelled request it is of no more use: open another.
pub struct Admin {
    sender: SendRequest<Empty<Bytes>>,
    _guard: Guard,
    refusal: Fuse<BoxFuture<'static, Option<String>>>,
    patience: Duration,
    clock: Clock,
}

impl Admin {
    /// Tries each of the node's agent pods. Whether anything listens shows with the first request.
    pub async fn open(context: &Context, node: &Node) -> Result<Self> {
        Self::open_port(context, node, context.options.admin_port).await
    }

    /// The status of the node's standby. Only a node with several agent pods is asked.
    pub async fn standby_status(context: &Context, node: &Node) -> Option<api::Status> {
        let port =
            api::standby_port(context.options.admin_port).filter(|_| node.agents.len() > 1)?;
        Self::open_port(context, node, port)
            .await
            .ok()?
            .status()
            .await
            .ok()
    }

    async fn open_port(context: &Context, node: &Node, port: u16) -> Result<Self> {
        let mut outcome = Err(Error::NoAgent);
        for pod in &node.agents {
            outcome = Self::through(context, pod, port).await;
            if !outcome.as_ref().is_err_and(|error| !error.is_fatal()) {
                break;
            }
        }
        outcome
    }

    async fn through(context: &Context, pod: &AgentPod, port: u16) -> Result<Self> {
        let cluster = context.cluster.within(&pod.namespace);
        let tunnel = cluster.tunnel(&pod.name, port).await.map_err(|e| match e {
            // Without the pod's name, nodes that fail alike are reported together.
            Error::Api {
                code: Some(400..500),
                message,
                ..
            } => Error::Agent(message.replace(&pod.name, "POD")),
            Error::Api { message, .. } => Error::Unreachable(message.replace(&pod.name, "POD")),
            other => other,
        })?;
        let handshake = http1::handshake(TokioIo::new(tunnel.stream)).await;
        let (sender, connection) = handshake.map_err(|error| broken(&error))?;
        tokio::spawn(connection);
        Ok(Self {
            sender,
            _guard: tunnel.guard,
            refusal: tunnel.refusal.fuse(),
            patience: context.options.request_timeout,
            clock: context.clock,
        })
    }

    pub async fn status(&mut self) -> Result<api::Status> {
        self.get("/v1/status").await
    }

    /// `id` is `namespace/name`.
    pub async fn service(&mut self, id: &str) -> Result<api::ServiceRouting> {
        self.get(&format!("/v1/services/{id}")).await
    }

    pub async fn endpoint(&mut self, ip: IpAddr) -> Result<api::EndpointRouting> {
        self.get(&format!("/v1/endpoints/{ip}")).await
    }

    /// Each call walks the node's conntrack table, so keep a pause between them.
    pub async fn flows_to(&mut self, ip: IpAddr) -> Result<api::Flows> {
        self.get(&format!("/v1/flows?endpoint={ip}")).await
    }

    pub async fn summaries(&mut self, scope: &Scope) -> Result<api::Summaries> {
        self.get(&format!("/v1/services{}", scope.query())).await
    }

    /// This walks the conntrack table too.
    pub async fn traffic(&mut self, scope: &Scope) -> Result<api::Traffic> {
        self.get(&format!("/v1/traffic{}", scope.query())).await
    }

    pub async fn table(&mut self) -> Result<api::Table> {
        self.get("/v1/table").await
    }

    /// One reading of the node's clock.
    pub async fn sample_offset(&mut self) -> Result<Offset> {
        let sent = self.clock.now();
        let api::Time { time } = self.get("/v1/time").await?;
        Ok(Offset::sample(sent, time, self.clock.now()))
    }

    pub async fn offset(&mut self) -> Result<Offset> {
        let mut offset = self.sample_offset().await?;
        for _ in 1..CLOCK_SAMPLES {
            offset = offset.refine(self.sample_offset().await?);
        }
        Ok(offset)
    }

    async fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T> {
        serde_json::from_slice(&self.bytes(path).await?)
            .map_err(|error| Error::Agent(format!("cannot read the agent's answer: {error}")))
    }

    /// An answer as it is, with any fields that this plugin does not know.
    pub async fn bytes(&mut self, path: &str) -> Result<Bytes> {
        let deadline = tokio::time::Instant::now() + self.patience;
        let mut response = self.send(path).await?;
        while response.status() == StatusCode::TOO_MANY_REQUESTS
            && tokio::time::Instant::now() < deadline
        {
            self.read(response.into_body()).await?;
            tokio::time::sleep(PAUSE).await;
            response = self.send(path).await?;
        }
        let body = self.success(response).await?;
        self.read(body).await
    }

    /// The body of a successful answer. It flows for as long as `self` lives.
    pub(super) async fn stream(&mut self, path: &str) -> Result<Incoming> {
        let response = self.send(path).await?;
        self.success(response).await
    }

    async fn success(&mut self, response: Response<Incoming>) -> Result<Incoming> {
        let (head, body) = response.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let failure = serde_json::from_slice::<api::Failure>(&self.read(body).await?);
        let why = failure.map_or_else(|_| "is it Sluice?".to_owned(), |failure| failure.error);
        let status = head.status;
        Err(Error::Agent(format!(
            "the admin port answered {status}: {why}"
        )))
    }

    async fn send(&mut self, path: &str) -> Result<Response<Incoming>> {
        let request = Request::get(path).header(header::HOST, "localhost");
        let request = request.body(Empty::new()).map_err(|error| broken(&error))?;
        let answer = async {
            self.sender.ready().await?;
            self.sender.send_request(request).await
        };
        tokio::select! {
            biased;
            Some(text) = &mut self.refusal => Err(refused(&text)),
            answer = answer => answer.map_err(|error| broken(&error)),
            () = tokio::time::sleep(self.patience) => Err(Error::Silent(self.patience)),
        }
    }

    async fn read(&mut self, body: Incoming) -> Result<Bytes> {
        let body = Limited::new(body, MOST_BYTES).collect();
        let body = tokio::time::timeout(self.patience, body).await;
        let body = body.map_err(|_| Error::Silent(self.patience))?;
        Ok(body.map_err(|error| broken(&*error))?.to_bytes())
    }
}

pub(super) fn broken(error: &(dyn std::error::Error + 'static)) -> Error {
    Error::Agent(format!("the port-forward broke: {}", describe(error)))
}

/// The runtime's text names the sandbox, which would keep nodes that fail alike apart.
fn refused(text: &str) -> Error {
    Error::Agent(match text.contains("connection refused") {
        true => "nothing listens on the admin port".to_owned(),
        false => text.to_owned(),
    })
}
