//! Orders to the client pod and its reports, through a port-forward.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use jiff::Timestamp;
use sluice_proto::drill::{Order, PORT, Report, SILENCE, VERSION};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::clock::{Clock, Offset, seconds};
use crate::cluster::tunnel::{Duplex, Guard};
use crate::context::Context;
use crate::error::{Error, Result, describe};

const HEARTBEAT: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(250);

/// Dropping it ends the client, and so the traffic.
pub struct Link {
    orders: UnboundedSender<Order>,
    reports: UnboundedReceiver<Result<(Report, Offset)>>,
    _task: JoinSet<()>,
}

struct Wire {
    lines: Lines<BufReader<Box<dyn Duplex>>>,
    _guard: Guard,
    clock: Clock,
    /// When each unanswered question for the time was sent.
    asked: VecDeque<Timestamp>,
}

impl Link {
    pub async fn open(context: &Context, pod: &str) -> Result<Self> {
        // A container runs a moment before it listens.
        let deadline = Instant::now() + SILENCE;
        let (mut wire, hello) = loop {
            match Wire::open(context, pod).await {
                Err(error) if !error.is_fatal() && Instant::now() < deadline => {
                    tokio::time::sleep(RETRY).await;
                }
                outcome => break outcome?,
            }
        };
        if hello != (Report::Hello { version: VERSION }) {
            let why = "it is of another version; --image names another image";
            return Err(lost(&why));
        }
        let (orders, queue) = mpsc::unbounded_channel();
        let (sender, reports) = mpsc::unbounded_channel();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let Err(error) = wire.run(queue, &sender).await;
            let _ = sender.send(Err(error));
        });
        Ok(Self {
            orders,
            reports,
            _task: task,
        })
    }

    /// If it cannot be sent, [`Self::next`] says why.
    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    /// With the client's clock. Cancelling this loses none.
    pub async fn next(&mut self) -> Result<(Report, Offset)> {
        let report = self.reports.recv().await;
        report.unwrap_or_else(|| Err(lost(&"it has gone")))
    }
}

impl Wire {
    async fn open(context: &Context, pod: &str) -> Result<(Self, Report)> {
        let tunnel = context.cluster.tunnel(pod, PORT).await?;
        let mut wire = Self {
            lines: BufReader::new(tunnel.stream).lines(),
            _guard: tunnel.guard,
            clock: context.clock,
            asked: VecDeque::new(),
        };
        let patience = context.options.request_timeout;
        let hello = tokio::select! {
            Some(why) = tunnel.refusal => Err(lost(&why)),
            hello = timeout(patience, wire.read()) => hello.map_err(|_| lost(&Error::Silent(patience)))?,
        };
        Ok((wire, hello?))
    }

    /// Asking for the time also keeps the client going.
    async fn run(
        &mut self,
        mut orders: UnboundedReceiver<Order>,
        reports: &UnboundedSender<Result<(Report, Offset)>>,
    ) -> Result<Infallible> {
        let mut beats = tokio::time::interval(HEARTBEAT);
        let mut offset = None::<Offset>;
        loop {
            tokio::select! {
                _ = beats.tick() => self.ask_for_the_time().await?,
                // So every report comes after a reading of the clock.
                Some(order) = orders.recv(), if offset.is_some() => self.write(&order).await?,
                report = self.read() => match (report?, offset) {
                    (Report::Time { time }, _) => {
                        let sent = self.asked.pop_front().ok_or_else(|| lost(&"it speaks out of turn"))?;
                        let sample = Offset::sample(sent, time, self.clock.now());
                        offset = Some(offset.map_or(sample, |known| known.refine(sample)));
                    }
                    (report, Some(offset)) => drop(reports.send(Ok((report, offset)))),
                    (_, None) => return Err(lost(&"it speaks out of turn")),
                },
            }
        }
    }

    async fn ask_for_the_time(&mut self) -> Result<()> {
        let now = self.clock.now();
        if (self.asked.front()).is_some_and(|&sent| seconds(sent, now) > SILENCE.as_secs_f64()) {
            return Err(lost(&Error::Silent(SILENCE)));
        }
        self.asked.push_back(now);
        self.write(&Order::Time).await
    }

    async fn read(&mut self) -> Result<Report> {
        let line = self.lines.next_line().await;
        let line = line.map_err(|error| lost(&describe(&error)))?;
        let line = line.ok_or_else(|| lost(&"it has hung up"))?;
        serde_json::from_str(&line).map_err(|error| lost(&error))
    }

    async fn write(&mut self, order: &Order) -> Result<()> {
        let line = serde_json::to_string(order).expect("orders are plain data") + "\n";
        let written = timeout(SILENCE, self.lines.get_mut().write_all(line.as_bytes())).await;
        let written = written.map_err(|_| lost(&Error::Silent(SILENCE)))?;
        written.map_err(|error| lost(&describe(&error)))
    }
}

fn lost(why: &dyn std::fmt::Display) -> Error {
    Error::Unanswerable(format!("cannot work with the client pod: {why}"))
}
