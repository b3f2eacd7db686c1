//! Builds the answers that can be large: one at a time, on a thread of low priority.

use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use http::StatusCode;
use serde::Serialize;
use sluice_engine::kernel::ReadError;
use sluice_engine::problems::describe;
use sluice_engine::routing::{ObjectName, Snapshot};
use sluice_engine::sync::Engine;
use sluice_proto::admin as api;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, mpsc, oneshot};

use super::query::{Refusal, Scope, Topic};
use super::text::{MOST_BYTES, Text};
use super::unsent::{Answer, Unsent};
use super::{flows, summary, table, traffic, view};
use crate::kernel::flows::Conntrack;
use crate::kernel::{self, Socket};
use crate::process::spawn_vital;
use crate::queue::Queue;
use crate::serve::relay::Listening;
use crate::traffic::Counters;

/// Including the one whose answer is being built.
const MOST_REQUESTS: usize = 32;
/// The loop stops one past it, and the answer is refused.
const MOST_PORTS: usize = 10_000;
/// Each port lists its endpoints once, and again for each frontend.
const MOST_ADDRESSES: usize = 250_000;
/// The loop is left alone for this many times as long as a question took it.
const PAUSE: u32 = 19;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("the agent is busy with other readers: try again")]
    Busy,
    #[error(
        "the answer would have more than {MOST_PORTS} ports, {MOST_ADDRESSES} addresses or {} MiB",
        MOST_BYTES >> 20
    )]
    TooLarge,
    #[error("the client has hung up")]
    HungUp,
    #[error("the agent has not caught up with the cluster yet, so it counts nothing")]
    Starting,
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error(transparent)]
    Read(#[from] ReadError),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Busy => StatusCode::TOO_MANY_REQUESTS,
            Error::Starting => StatusCode::SERVICE_UNAVAILABLE,
            Error::TooLarge => StatusCode::UNPROCESSABLE_ENTITY,
            Error::HungUp | Error::Kernel(_) | Error::Read(_) => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, describe(&error))
    }
}

type Client = oneshot::Sender<Result<Answer, Error>>;

struct Job {
    topic: Topic,
    client: Client,
    /// The turn ends with the work, even if the client has hung up before.
    _turn: OwnedMutexGuard<()>,
}

pub struct Answers {
    places: Semaphore,
    turn: Arc<Mutex<()>>,
    jobs: mpsc::UnboundedSender<Job>,
}

impl Answers {
    /// Call it on the runtime that serves the connections.
    pub fn start(queue: Queue, counters: Counters, listening: Listening) -> std::io::Result<Self> {
        let (jobs, receiver) = mpsc::unbounded_channel();
        let builder = Builder {
            runtime: Handle::current(),
            queue,
            counters,
            listening,
            next_question: Instant::now(),
            unsent: Unsent::new(),
            table: None,
            conntrack: None,
        };
        spawn_vital("answers", move || {
            builder.run(receiver);
            Ok(())
        })?;
        Ok(Self {
            places: Semaphore::new(MOST_REQUESTS),
            turn: Arc::default(),
            jobs,
        })
    }

    pub async fn about(&self, topic: Topic) -> Result<Answer, Refusal> {
        let _place = self.places.try_acquire().or(Err(Error::Busy))?;
        let (client, answer) = oneshot::channel();
        let job = Job {
            topic,
            client,
            _turn: self.turn.clone().lock_owned().await,
        };
        self.jobs.send(job).expect("the thread never ends");
        Ok(answer.await.expect("every job is answered")?)
    }
}

struct Builder {
    runtime: Handle,
    queue: Queue,
    counters: Counters,
    listening: Listening,
    next_question: Instant,
    unsent: Unsent,
    // Both stay open once they are needed: closing a netfilter socket takes the lock of commits.
    table: Option<Socket>,
    conntrack: Option<Conntrack>,
}

impl Builder {
    fn run(mut self, mut jobs: mpsc::UnboundedReceiver<Job>) {
        // On Linux this lowers the priority of the calling thread alone.
        let _ = rustix::process::nice(10);
        while let Some(job) = jobs.blocking_recv() {
            let answer = self.build(job.topic, &job.client);
            // A client that has gone needs no answer.
            let _ = job.client.send(answer);
        }
    }

    fn build(&mut self, topic: Topic, client: &Client) -> Result<Answer, Error> {
        let mut text = Text::new().map_err(kernel::Error::from)?;
        match topic {
            Topic::Service(name) => self.service(name, client, &mut text)?,
            Topic::Endpoint(ip) => self.endpoint(ip, &mut text)?,
            Topic::Flows(query) => {
                let conntrack = opened(&mut self.conntrack, Conntrack::open)?;
                write_json(&mut text, &flows::list(conntrack, query)?)?;
            }
            Topic::Summaries(scope) => write_json(&mut text, &self.summaries(scope))?,
            Topic::Traffic(scope) => {
                let conntrack = opened(&mut self.conntrack, Conntrack::open)?;
                let mut reader = self.counters.lock();
                if !reader.refresh()? {
                    return Err(Error::Starting);
                }
                write_json(&mut text, &traffic::read(&mut reader, conntrack, &scope)?)?;
            }
            Topic::Table => {
                let socket = opened(&mut self.table, Socket::open)?;
                write_json(&mut text, &table::read(socket)?)?;
            }
        }
        write_raw(&mut text, "\n")?;
        let answer = self.runtime.block_on(self.unsent.admit(text));
        answer.ok_or(Error::Busy)
    }

    /// Writes an [`api::ServiceRouting`].
    fn service(&mut self, name: ObjectName, client: &Client, text: &mut Text) -> Result<(), Error> {
        let ((applied, suspensions, winners), ports) = self.ask_for_ports(move |engine| {
            let routing = engine.routing();
            let routes = routing.routes_of(&name);
            let ports = routes.filter_map(|(id, _)| routing.snapshot(&id));
            let ports = Vec::from_iter(ports.take(MOST_PORTS + 1));
            let applied = engine.is_applied(Some(&name));
            let winners = routing.winners(&ports);
            ((applied, engine.suspensions_of(&name), winners), ports)
        })?;
        let suspensions = view::suspensions(&suspensions);
        if ports.iter().map(addresses).sum::<usize>() > MOST_ADDRESSES {
            return Err(Error::TooLarge);
        }
        let table = opened(&mut self.table, Socket::open)?;
        let ports = ports.into_iter();
        let ports = ports.map(|port| read_port(&port, &winners, &self.listening, table, client));
        write_raw(text, &format!(r#"{{"applied":{applied},"suspensions":"#))?;
        write_json(text, &suspensions)?;
        write_last_field(text, "ports", ports)
    }

    /// Writes an [`api::EndpointRouting`].
    fn endpoint(&mut self, ip: IpAddr, text: &mut Text) -> Result<(), Error> {
        let (applied, ports) = self.ask_for_ports(move |engine| {
            let routing = engine.routing();
            let listings = routing.listings_of(ip);
            let ports = listings.filter_map(|(id, _, at)| Some((routing.snapshot(id)?, at)));
            let ports = ports.take(MOST_PORTS + 1).collect();
            (engine.is_applied(None), ports)
        })?;
        let listings = ports.into_iter();
        let listings = listings.map(|(snapshot, target)| Ok(view::listing(&snapshot, target)));
        write_raw(text, &format!(r#"{{"applied":{applied}"#))?;
        write_last_field(text, "listings", listings)
    }

    fn summaries(&mut self, scope: Scope) -> api::Summaries {
        let (unapplied, winners, mut ports) = self.ask(|engine| {
            let ports: Vec<_> = engine.routing().snapshots().collect();
            (engine.unapplied(), engine.routing().winners(&ports), ports)
        });
        ports.retain(|it| scope.has(&it.port.service));
        summary::of(ports, &winners, |name| {
            unapplied.as_ref().is_some_and(|it| !it.contains(name))
        })
    }

    /// `question` returns the answer's small fields, and the ports.
    fn ask_for_ports<F: Send + 'static, T: Send + 'static>(
        &mut self,
        question: impl FnOnce(&Engine) -> (F, Vec<T>) + Send + 'static,
    ) -> Result<(F, Vec<T>), Error> {
        let (fields, ports) = self.ask(question);
        if ports.len() > MOST_PORTS {
            return Err(Error::TooLarge);
        }
        Ok((fields, ports))
    }

    /// The loop runs `question`, which takes snapshots and copies no endpoint.
    fn ask<T: Send + 'static>(
        &mut self,
        question: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> T {
        std::thread::sleep(self.next_question.saturating_duration_since(Instant::now()));
        let (reply, took) = self.queue.read_blocking(|engine| {
            let began = Instant::now();
            let reply = question(engine);
            (reply, began.elapsed())
        });
        self.next_question = Instant::now() + took * PAUSE;
        reply
    }
}

fn opened<T>(
    kept: &mut Option<T>,
    open: fn() -> Result<T, kernel::Error>,
) -> Result<&mut T, kernel::Error> {
    match kept {
        Some(socket) => Ok(socket),
        None => Ok(kept.insert(open()?)),
    }
}

fn addresses(port: &Snapshot) -> usize {
    port.memberships.targets().count() * (1 + port.route.frontends.len())
}

fn read_port(
    snapshot: &Snapshot,
    winners: &view::Winners,
    listening: &Listening,
    table: &mut Socket,
    client: &Client,
) -> Result<api::PortRouting, Error> {
    let mut port = view::port_routing(snapshot, winners, listening);
    for (shown, &(frontend, _)) in port.frontends.iter_mut().zip(&snapshot.route.frontends) {
        if client.is_closed() {
            return Err(Error::HungUp);
        }
        shown.kernel = table.slots(frontend)?.map(view::slots);
    }
    Ok(port)
}

/// Ends an object with a list, whose items are never in memory together.
fn write_last_field<T: Serialize>(
    text: &mut Text,
    field: &str,
    items: impl Iterator<Item = Result<T, Error>>,
) -> Result<(), Error> {
    write_raw(text, &format!(r#","{field}":["#))?;
    for (index, item) in items.enumerate() {
        if index > 0 {
            write_raw(text, ",")?;
        }
        write_json(text, &item?)?;
    }
    write_raw(text, "]}")
}

fn write_json(text: &mut Text, value: &impl Serialize) -> Result<(), Error> {
    serde_json::to_writer(text, value).or(Err(Error::TooLarge))
}

fn write_raw(text: &mut Text, json: &str) -> Result<(), Error> {
    text.write_all(json.as_bytes()).or(Err(Error::TooLarge))
}
