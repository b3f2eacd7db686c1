//! The four kinds of traffic, each at a bounded rate.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use sluice_proto::drill::{
    Connection, DIRECT_RATE, Operation, Outcome, PERSISTENT_RATE, Plan, Report, Traffic,
};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, Interval, MissedTickBehavior, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::exchange::{Fault, Link};
use super::target::Target;

/// When nothing answers, requests are left out instead of piling up.
const MOST_IN_FLIGHT: usize = 500;

/// Enough for a pod's name, or an address.
const LONGEST_HEADER: usize = 300;

/// Unbounded, because waiting for the plugin would distort the traffic. A silent plugin ends the client.
pub type Reports = mpsc::UnboundedSender<Report>;

pub struct Generator {
    sender: Arc<Sender>,
    /// Connections that wait for the order to hold them. Dropping one hangs up.
    lines: HashMap<u32, oneshot::Sender<()>>,
    direct: watch::Sender<Vec<SocketAddr>>,
}

struct Sender {
    plan: Plan,
    target: Target,
    reports: Reports,
    operations: AtomicU64,
    /// When each request began that is under way, but for the slow ones.
    unanswered: Mutex<BTreeMap<u64, Timestamp>>,
    finishing: CancellationToken,
    tasks: TaskTracker,
}

/// A connection that may be used again.
struct Kept {
    link: Link,
    connection: Connection,
    answers: u32,
}

impl Generator {
    pub async fn start(plan: Plan, reports: Reports) -> Result<Self> {
        let sender = Arc::new(Sender {
            target: Target::resolve(&plan).await?,
            plan,
            reports,
            operations: AtomicU64::new(1),
            unanswered: Mutex::default(),
            finishing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        });
        let (direct, addresses) = watch::channel(Vec::new());
        let (_, service) = watch::channel(vec![sender.target.address]);
        let tasks = &sender.tasks;
        let rate = sender.plan.rate;
        let stream = |traffic, rate, to| sender.clone().stream(traffic, rate, to);
        tasks.spawn(stream(Traffic::Short, rate, service));
        tasks.spawn(stream(Traffic::Direct, DIRECT_RATE, addresses));
        for _ in 0..sender.plan.persistent_connections {
            tasks.spawn(sender.clone().persist());
        }
        let lines = HashMap::new();
        Ok(Self {
            sender,
            lines,
            direct,
        })
    }

    pub fn dial(&mut self, line: u32) {
        let (hold, held) = oneshot::channel();
        let sender = self.sender.clone();
        self.lines.retain(|_, waiting| !waiting.is_closed());
        self.lines.insert(line, hold);
        tokio::spawn(async move {
            let work = sender.keep_busy(line, held);
            sender.finishing.run_until_cancelled(work).await;
            sender.report(Report::Closed { line });
        });
    }

    pub fn hold(&mut self, line: u32) {
        self.lines.remove(&line).map(|hold| hold.send(()));
    }

    pub fn hang_up(&mut self, line: u32) {
        self.lines.remove(&line);
    }

    pub fn aim_at(&self, addresses: Vec<SocketAddr>) {
        self.direct.send_replace(addresses);
    }

    pub fn report_progress(&self) {
        let oldest = self.sender.unanswered().values().next().copied();
        let until = oldest.unwrap_or_else(Timestamp::now);
        self.sender.report(Report::Answered { until });
    }

    pub fn finish(&self) {
        let sender = self.sender.clone();
        sender.finishing.cancel();
        sender.tasks.close();
        tokio::spawn(async move {
            sender.tasks.wait().await;
            sender.report(Report::Finished);
        });
    }
}

impl Sender {
    /// A connection for each request, to each address in turn.
    async fn stream(
        self: Arc<Self>,
        traffic: Traffic,
        rate: u32,
        to: watch::Receiver<Vec<SocketAddr>>,
    ) {
        let mut ticks = pace(rate);
        let mut turn = 0;
        while self.tick(&mut ticks).await {
            let addresses = to.borrow();
            if addresses.is_empty() || self.tasks.len() >= MOST_IN_FLIGHT {
                continue;
            }
            turn = (turn + 1) % addresses.len();
            let sender = self.clone();
            let address = addresses[turn];
            self.tasks.spawn(async move {
                let operation = sender.operate(traffic, address, &mut None).await;
                sender.report(Report::Operation(operation));
            });
        }
    }

    async fn persist(self: Arc<Self>) {
        let mut ticks = pace(PERSISTENT_RATE);
        let mut kept = None::<Kept>;
        let mut lost = None;
        while self.tick(&mut ticks).await {
            if let Some(Kept { link, answers, .. }) = &mut kept
                && !link.is_open().await
            {
                // A server that closes after each answer keeps no connection to lose.
                lost = (*answers > 1).then(Timestamp::now);
                kept = None;
            }
            let was_open = kept.is_some();
            let operation = self.operate(Traffic::Persistent, self.target.address, &mut kept);
            let operation = Operation {
                lost,
                ..operation.await
            };
            match (was_open, &kept) {
                (true, None) => lost = Some(operation.ended),
                (_, Some(_)) => lost = None,
                (false, None) => {}
            }
            self.report(Report::Operation(operation));
        }
    }

    /// One slow request after another, so that one is in hand whenever the pod is told to stop.
    async fn keep_busy(&self, line: u32, held: oneshot::Receiver<()>) -> Option<()> {
        let mut connection = unopened(self.target.address);
        let link = self.target.connect(&mut connection, Traffic::Slow);
        // The short requests already count the connections that fail.
        let link = timeout(self.plan.patience, link).await.ok()?.ok()?;
        self.report(Report::Dialled { line, connection });
        held.await.ok()?;
        let mut kept = Some(Kept {
            link,
            connection,
            answers: 0,
        });
        let mut ticks = pace(1);
        loop {
            ticks.tick().await;
            kept.as_mut()?.link.is_open().await.then_some(())?;
            let operation = self.operate(Traffic::Slow, connection.destination, &mut kept);
            self.report(Report::Operation(operation.await));
        }
    }

    /// Makes one request, on `kept` if there is one. What is left there afterwards is sound.
    async fn operate(
        &self,
        traffic: Traffic,
        to: SocketAddr,
        kept: &mut Option<Kept>,
    ) -> Operation {
        let id = self.operations.fetch_add(1, Ordering::Relaxed);
        let started = Timestamp::now();
        let begun = Instant::now();
        let patience = match traffic {
            Traffic::Slow => self.plan.slow_patience,
            _ => self.plan.patience,
        };
        let answers = kept.as_ref().map_or(0, |kept| kept.answers);
        let awaited = (traffic != Traffic::Slow).then_some((id, started));
        self.unanswered().extend(awaited);
        let mut connection = kept.as_ref().map_or(unopened(to), |kept| kept.connection);
        let mut connected = false;
        let mut head = None;
        let work = async {
            let mut link = match kept.take() {
                Some(kept) => kept.link,
                None => self.target.connect(&mut connection, traffic).await?,
            };
            connected = true;
            link.get(self.target.request(traffic, id), &mut head)
                .await?;
            Ok(link)
        };
        let result = timeout_at(begun + patience, work).await;
        let result = result.unwrap_or(Err(Fault::timeout(patience)));
        let status = head.as_ref().map(|head| head.status.as_u16());
        let outcome = match &result {
            Ok(_) if status < Some(400) => Outcome::Accepted,
            Ok(_) => Outcome::ErrorStatus,
            Err(fault)
                if answers > 0
                    && head.is_none()
                    && fault.crossed_a_close(traffic, begun.elapsed()) =>
            {
                Outcome::Retried
            }
            Err(fault) => fault.outcome,
        };
        self.unanswered().remove(&id);
        let error = result.as_ref().err().map(|fault| fault.message.clone());
        *kept = result.ok().map(|link| Kept {
            link,
            connection,
            answers: answers + 1,
        });
        let named = head.zip(self.target.pod_header.as_ref());
        let named = named.and_then(|(mut head, name)| head.headers.remove(name));
        let named = named.filter(|value| value.len() <= LONGEST_HEADER);
        Operation {
            id,
            traffic,
            started,
            ended: Timestamp::now(),
            connection,
            connected,
            lost: None,
            outcome,
            status,
            error,
            pod_header: named.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned()),
        }
    }

    fn unanswered(&self) -> MutexGuard<'_, BTreeMap<u64, Timestamp>> {
        self.unanswered.lock().expect("a panic ends the process")
    }

    /// False once the drill is finishing.
    async fn tick(&self, ticks: &mut Interval) -> bool {
        self.finishing
            .run_until_cancelled(ticks.tick())
            .await
            .is_some()
    }

    fn report(&self, report: Report) {
        // Without a reader, the process is about to end.
        let _ = self.reports.send(report);
    }
}

/// A tick that comes late is never made up for by a burst.
fn pace(rate: u32) -> Interval {
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / rate.max(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

fn unopened(destination: SocketAddr) -> Connection {
    Connection {
        source_port: 0,
        destination,
        opened: Timestamp::now(),
    }
}
