//! Serves the admin API.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{Method, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::admin::{self as api, JournalLine};
use tokio::sync::{Mutex, Semaphore, oneshot};

use super::query::{JournalQuery, Query, Refusal};
use super::{Journal, Question, flows};
use crate::apply::{Event, Queue};
use crate::kernel::{self, Socket};
use crate::report::http::{Connections, Servers, Site, http1, respond};
use crate::report::{Report, describe};
use crate::routing::ObjectName;

const CONNECTIONS: usize = 128;
const IDLE: Duration = Duration::from_secs(60);
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Each has the kernel run a filter for every new connection of the node.
const FLOW_FOLLOWERS: usize = 16;
/// Bounds what one reader holds in text, however far behind it is.
const ENTRIES_PER_CHUNK: usize = 32;

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct Admin {
    node: String,
    report: Report,
    queue: Queue,
    /// Each lets one request at a time through, so that readers cannot crowd out the real work.
    asking: Mutex<()>,
    reading: Arc<Mutex<()>>,
    flow_followers: Arc<Semaphore>,
}

impl Admin {
    pub fn new(node: String, report: Report, queue: Queue) -> Self {
        Self {
            node,
            report,
            queue,
            asking: Mutex::new(()),
            reading: Arc::default(),
            flow_followers: Semaphore::new(FLOW_FOLLOWERS).into(),
        }
    }

    pub async fn serve(self, servers: Servers, address: SocketAddr) {
        let site = Site {
            address,
            dual_stack: true,
            purpose: "the admin API".to_owned(),
            event: None,
            hard_fail: false,
        };
        let (admin, connections) = (Arc::new(self), Connections::new(CONNECTIONS));
        let converse = |stream| {
            let admin = admin.clone();
            let service = service_fn(move |request| {
                let admin = admin.clone();
                async move { Ok::<_, Infallible>(admin.answer(request.map(drop)).await) }
            });
            let mut http = http1();
            http.timer(TokioTimer::new()).header_read_timeout(IDLE);
            connections.spawn(http.serve_connection(TokioIo::new(stream), service));
        };
        servers.accept(site, converse).await;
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
        answer.unwrap_or_else(|(status, error)| json(status, &api::Failure { error }))
    }

    async fn query(&self, query: Query) -> Result<Response<Body>, Refusal> {
        const OK: StatusCode = StatusCode::OK;
        Ok(match query {
            Query::Time => json(
                OK,
                &api::Time {
                    time: Timestamp::now(),
                },
            ),
            Query::Status => json(OK, &self.status()),
            Query::Service(name) => json(OK, &self.service(name).await?),
            Query::Endpoint(ip) => json(OK, &self.ask(|reply| Question::Endpoint(ip, reply)).await),
            Query::Flows(query) => json(OK, &self.read_kernel(move || flows::list(query)).await?),
            Query::NewFlows(source) => self.follow_flows(source)?,
            Query::Journal(query) => json_lines(journal(self.report.journal.clone(), query)),
        })
    }

    fn follow_flows(&self, source: IpAddr) -> Result<Response<Body>, Refusal> {
        let place = self
            .flow_followers
            .clone()
            .try_acquire_owned()
            .map_err(|_| {
                let why = format!("{FLOW_FOLLOWERS} readers already follow flows on this node");
                (StatusCode::TOO_MANY_REQUESTS, why)
            })?;
        let lines = flows::follow(source).map_err(unreadable)?;
        Ok(json_lines(lines.inspect(move |_| {
            let _held_with_the_stream = &place;
        })))
    }

    fn status(&self) -> api::Status {
        let Report {
            metrics,
            health,
            journal,
            ..
        } = &self.report;
        let health = health.status(Instant::now());
        api::Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: self.node.clone(),
            started: journal.started,
            live: health.live,
            ready: health.ready,
            data_age_seconds: metrics.data_ages(),
            unwatched: metrics.unwatched(),
            sizes: metrics.sizes(),
            latency: journal.latency(),
            repairs: metrics.repairs_by_cause(),
            problems: metrics.board.list(),
        }
    }

    async fn service(&self, name: ObjectName) -> Result<api::ServiceRouting, Refusal> {
        let (mut routing, frontends) = self.ask(|reply| Question::Service(name, reply)).await;
        self.read_kernel(move || {
            let mut socket = Socket::open()?;
            let views = routing
                .ports
                .iter_mut()
                .flat_map(|port| &mut port.frontends);
            for (view, frontend) in views.zip(frontends) {
                let slots = socket.slots(frontend)?;
                let slots =
                    slots.map(|lanes| lanes.map(|l| l.into_iter().map(Into::into).collect()));
                view.kernel = slots.map(|[endpoints, outside_endpoints]| api::Slots {
                    endpoints,
                    outside_endpoints,
                });
            }
            Ok(routing)
        })
        .await
    }

    async fn ask<T>(&self, question: impl FnOnce(oneshot::Sender<T>) -> Question) -> T {
        let (_turn, (reply, answer)) = (self.asking.lock().await, oneshot::channel());
        self.queue.send(Event::Ask(question(reply))).await;
        answer.await.expect("the loop answers every question")
    }

    async fn read_kernel<T: Send + 'static>(
        &self,
        read: impl FnOnce() -> Result<T, kernel::Error> + Send + 'static,
    ) -> Result<T, Refusal> {
        // The turn ends with the work, even if the asker has hung up before.
        let turn = self.reading.clone().lock_owned().await;
        let work = tokio::task::spawn_blocking(move || (read(), drop(turn)).0);
        let outcome = work.await.expect("a panic ends the process");
        outcome.map_err(unreadable)
    }
}

fn unreadable(error: kernel::Error) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, describe(&error))
}

fn journal(journal: Arc<Journal>, query: JournalQuery) -> impl Stream<Item = JournalLine> + Send {
    let rounds = stream::unfold(
        (query, None),
        move |(mut query, told): (_, Option<Instant>)| {
            let journal = journal.clone();
            async move {
                if let Some(told) = told {
                    let grown = journal.grown.notified();
                    let behind = Some(journal.next()) != query.since;
                    match (query.follow, behind) {
                        (false, _) => return None,
                        (true, true) => {}
                        (true, false) => {
                            drop(tokio::time::timeout_at((told + HEARTBEAT).into(), grown).await)
                        }
                    }
                }
                let unread = journal.read(query.since.take());
                query.since = Some(unread.next);
                let missed = (unread.missed > 0).then_some(JournalLine::Missed {
                    count: unread.missed,
                });
                let service = query.service.clone();
                let entries = unread.entries.into_iter();
                let entries =
                    entries.filter(move |e| service.as_ref().is_none_or(|s| e.service() == s));
                let recent = told.filter(|told| told.elapsed() < HEARTBEAT);
                let position = JournalLine::Position {
                    next: unread.next,
                    started: journal.started,
                };
                let lines = missed
                    .into_iter()
                    .chain(entries.map(|e| JournalLine::Entry(e.to_api())));
                let lines = lines.chain(recent.is_none().then_some(position));
                Some((
                    stream::iter(lines),
                    (query, Some(recent.unwrap_or_else(Instant::now))),
                ))
            }
        },
    );
    rounds.flatten()
}

/// The stream is pulled by the connection, so a reader that stalls costs nothing.
fn json_lines(lines: impl Stream<Item: Serialize + Send> + Send + 'static) -> Response<Body> {
    let chunks = lines.ready_chunks(ENTRIES_PER_CHUNK);
    let frames = chunks.map(|lines| Ok(Frame::data(lines.iter().flat_map(line).collect())));
    let body = StreamBody::new(frames).boxed_unsync();
    respond(StatusCode::OK, "application/x-ndjson", body)
}

fn json(status: StatusCode, value: &impl Serialize) -> Response<Body> {
    let body = Full::new(line(value).into()).boxed_unsync();
    respond(status, "application/json", body)
}

fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("the API's types are plain data");
    line.push(b'\n');
    line
}
