//! Failover's threads: `notices` hears of logged packets, and `probes` carries out the loop's orders.
//!
//! They start when a Service first uses failover.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use sluice_engine::failover::Notice;
use sluice_engine::problems::{Board, ProblemKind, Problems, describe};
use sluice_engine::sync::{Event, FailoverOrder};
use sluice_engine::table::LOG_GROUP;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tracing::debug;

use crate::kernel::flows::Conntrack;
use crate::kernel::packets::Packets;
use crate::prober;
use crate::process::{self, spawn_vital};
use crate::queue::{Message, Queue};

pub struct Failover {
    queue: Queue,
    board: Arc<Board>,
    orders: OnceLock<UnboundedSender<FailoverOrder>>,
}

impl Failover {
    pub fn new(queue: Queue, board: Arc<Board>) -> Self {
        let orders = OnceLock::new();
        Self {
            queue,
            board,
            orders,
        }
    }

    pub fn send(&self, order: FailoverOrder) {
        let start = || self.start().unwrap_or_else(|error| process::fail(&error));
        let sent = self.orders.get_or_init(start).send(order);
        sent.expect("the thread never ends");
    }

    fn start(&self) -> anyhow::Result<UnboundedSender<FailoverOrder>> {
        const FAILURE: &str = "cannot start failover";
        let (orders, received) = mpsc::unbounded_channel();
        let queue = self.queue.clone();
        spawn_vital("probes", || {
            process::runtime()?.block_on(obey(received, queue))
        })
        .context(FAILURE)?;
        let queue = self.queue.clone();
        let problems = Problems::new(&self.board, ProblemKind::Preflight);
        spawn_vital("notices", move || hear(listen(problems), &queue)).context(FAILURE)?;
        Ok(orders)
    }
}

async fn obey(mut orders: UnboundedReceiver<FailoverOrder>, queue: Queue) -> anyhow::Result<()> {
    let mut conntrack = Conntrack::open()?;
    while let Some(order) = orders.recv().await {
        match order {
            FailoverOrder::Listen => {}
            FailoverOrder::Probe(probe) => {
                let queue = queue.clone();
                tokio::spawn(async move {
                    let reply = prober::send(probe).await;
                    queue
                        .send(Message::Event(Event::Probed(probe, reply)))
                        .await;
                });
            }
            FailoverOrder::Forget(notice) => {
                if let Err(error) = conntrack.delete_if_stuck(&notice) {
                    debug!("cannot retry a connection: {}", describe(&error));
                }
            }
        }
    }
    Ok(())
}

/// The last writer may not have closed its socket yet, so the first failure is no problem.
fn listen(mut problems: Problems<()>) -> Packets {
    let mut pause = Duration::from_millis(100);
    let mut failure = None;
    loop {
        match Packets::listen(LOG_GROUP) {
            Ok(packets) => return packets,
            Err(error) => {
                problems.set(&(), failure);
                failure = Some(format!(
                    "failover suspends no endpoint, because it cannot have the nflog group {LOG_GROUP}: {}",
                    describe(&error)
                ));
            }
        }
        std::thread::sleep(pause);
        pause = Duration::from_secs(5);
    }
}

fn hear(mut packets: Packets, queue: &Queue) -> anyhow::Result<()> {
    let mut conntrack = Conntrack::open()?;
    loop {
        for packet in packets.next().context("cannot hear of logged packets")? {
            let notice = match Notice::tuple(&packet) {
                Some(tuple) => conntrack.find(packet.protocol, tuple, |flow| {
                    Notice::new(&packet, Some(flow))
                }),
                None => Ok(None),
            };
            match notice.map(|found| found.unwrap_or_else(|| Notice::new(&packet, None))) {
                Ok(Some(notice)) => queue.send_blocking(Event::Notice(notice)),
                Ok(None) => {}
                Err(error) => debug!("cannot look up a logged packet: {}", describe(&error)),
            }
        }
    }
}
