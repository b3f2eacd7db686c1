//! Serves the admin API.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use sluice_engine::problems::describe;
use sluice_proto::admin as api;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, Semaphore};

use super::access::{Access, Forbidden};
use super::answers::Answers;
use super::body::{self, Body};
use super::query::{Query, Refusal};
use super::{flows, reader, view};
use crate::descriptors::Shares;
use crate::observe::Observer;
use crate::process;
use crate::queue::Queue;
use crate::serve::http::{Connections, Listener, Servers, Site, answer_once, http1};
use crate::serve::relay::Listening;
use crate::traffic::Counters;

/// They are counted apart, so that they take no room from clients that are answered.
const REFUSED_CONNECTIONS: usize = 16;
const IDLE: Duration = Duration::from_secs(60);
/// What the kernel takes for a client that does not read. It would take megabytes.
const UNSENT_BYTES: u32 = 32 << 10;
/// Each has the kernel run a filter for every new connection of the node.
const FLOW_FOLLOWERS: usize = 16;

/// What the API answers from.
pub struct Sources {
    pub node: String,
    pub settings: Value,
    pub observer: Observer,
    pub queue: Queue,
    pub counters: Counters,
    pub listening: Listening,
}

struct Server {
    node: String,
    settings: Value,
    observer: Observer,
    answers: Answers,
    flow_followers: Arc<Semaphore>,
}

/// Serves on a thread of its own, whose failure is the process's.
pub fn start(servers: Servers, address: SocketAddr, sources: Sources) {
    let serve = async move {
        let answers = Answers::start(sources.queue, sources.counters, sources.listening);
        let server = Arc::new(Server {
            node: sources.node,
            settings: sources.settings,
            observer: sources.observer,
            answers: answers.context("cannot start the admin API")?,
            flow_followers: Semaphore::new(FLOW_FOLLOWERS).into(),
        });
        server.serve(servers, address).await
    };
    let started = process::spawn_vital("admin", || process::runtime()?.block_on(serve));
    if let Err(error) = started.context("cannot start the admin API") {
        process::fail(&error);
    }
}

impl Server {
    async fn serve(self: Arc<Self>, servers: Servers, address: SocketAddr) -> anyhow::Result<()> {
        let site = Site {
            address,
            dual_stack: true,
            purpose: "the admin API".to_owned(),
            event: None,
            hard_fail: false,
        };
        let listen = servers.listen(&site);
        let listener = tokio::select! {
            biased;
            listener = listen => listener?,
            never = self.serve_as_standby(&servers, &site) => match never {},
        };
        match self.accept_all(listener).await {}
    }

    /// The writer holds the usual port, and `status` also asks what the standby would change.
    async fn serve_as_standby(self: &Arc<Self>, servers: &Servers, usual: &Site) -> Infallible {
        let is_standby = self.observer.health.state().standing_by;
        if let Some(port) = api::standby_port(usual.address.port()).filter(|_| is_standby) {
            let mut site = usual.clone();
            site.address.set_port(port);
            if let Ok(listener) = servers.listen(&site).await {
                return self.accept_all(listener).await;
            }
        }
        std::future::pending().await
    }

    async fn accept_all(self: &Arc<Self>, listener: Listener) -> Infallible {
        let mut access = Access::default();
        let admitted = Mutex::new(Connections::new(|| Shares::now().admin_connections));
        let mut refused = Connections::new(|| REFUSED_CONNECTIONS);
        loop {
            let (stream, mut admitted) = listener.accept(&admitted).await;
            match access.check(&stream) {
                Ok(()) => admitted.spawn(self.clone().converse(stream)).await,
                Err(why) => refused.spawn(refuse(stream, why)).await,
            }
        }
    }

    async fn converse(self: Arc<Self>, stream: TcpStream) {
        // Every kernel that can hold the table has this option.
        let _ = SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
        let service = service_fn(move |request| {
            let server = self.clone();
            async move { Ok::<_, Infallible>(server.answer(request.map(drop)).await) }
        });
        let mut http = http1();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE);
        // How a connection ends is its client's business.
        let _ = http.serve_connection(TokioIo::new(stream), service).await;
    }

    async fn answer(&self, request: Request<()>) -> Response<Body> {
        let answer = match (request.method(), Query::parse(request.uri())) {
            (&Method::GET, Ok(query)) => self.query(query).await,
            (&Method::GET, Err(refusal)) => Err(refusal),
            _ => Err((
                StatusCode::METHOD_NOT_ALLOWED,
                "this API is read-only".to_owned(),
            )),
        };
        answer.unwrap_or_else(|(status, error)| small(status, &api::Failure { error }))
    }

    async fn query(&self, query: Query) -> Result<Response<Body>, Refusal> {
        match query {
            Query::Time => {
                let time = Timestamp::now();
                Ok(small(StatusCode::OK, &api::Time { time }))
            }
            Query::Status => Ok(small(StatusCode::OK, &self.status())),
            Query::Settings => Ok(small(StatusCode::OK, &self.settings)),
            Query::Large(topic) => self.answers.about(topic).await.map(body::large_json),
            Query::NewFlows(source) => self.follow_flows(source),
            Query::Journal(query) => {
                let journal = self.observer.journal.clone();
                Ok(body::json_lines(reader::lines(journal, query)))
            }
        }
    }

    fn follow_flows(&self, source: IpAddr) -> Result<Response<Body>, Refusal> {
        let Ok(place) = self.flow_followers.clone().try_acquire_owned() else {
            let why = format!("{FLOW_FOLLOWERS} readers already follow flows on this node");
            return Err((StatusCode::TOO_MANY_REQUESTS, why));
        };
        match flows::follow(source, place) {
            Ok(lines) => Ok(body::json_lines(lines)),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, describe(&error))),
        }
    }

    fn status(&self) -> api::Status {
        let observer = &self.observer;
        let state = observer.health.state();
        let sizes = state.sizes;
        let repairs = state.counts.repairs();
        api::Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: self.node.clone(),
            started: observer.journal.started,
            live: observer.health.is_live(),
            ready: state.ready,
            node_ports_closed: state.node_ports_closed,
            data_age_seconds: observer.metrics.feeds.data_ages(),
            unwatched: observer.metrics.feeds.unwatched(),
            sizes: api::Sizes {
                services: sizes.services.try_into().unwrap_or(i64::MAX),
                ready_endpoints: sizes.ready.into(),
                draining_endpoints: sizes.draining.into(),
                unusable_endpoints: sizes.unusable.into(),
                ports_on_fallback: sizes.ports_on_fallback.into(),
                ports_without_endpoints: sizes.ports_without_endpoints.into(),
            },
            latency: observer.journal.latency(),
            repairs: repairs
                .map(|(cause, count)| (cause.to_owned(), count))
                .into(),
            problems: observer.board.list(),
            suspensions: view::suspensions(&observer.suspensions.list()),
        }
    }
}

async fn refuse(stream: TcpStream, why: Forbidden) {
    let handler = move |_: &str| {
        let error = why.to_string();
        body::json(StatusCode::FORBIDDEN, &api::Failure { error })
    };
    answer_once(stream, handler).await;
}

fn small(status: StatusCode, value: &impl Serialize) -> Response<Body> {
    body::json(status, value).map(BodyExt::boxed_unsync)
}
