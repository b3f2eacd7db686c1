//! The thread `apply`: it gives the engine its turns, and passes on what comes out.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use sluice_engine::sync::{Applied, CheckUpdate, Engine, Event, Extent, Output, Rehearsal};
use tokio::sync::mpsc;

use super::failover::Failover;
use super::workers::Workers;
use crate::firewall::Firewall;
use crate::kernel::Netfilter;
use crate::kube_proxy::Activity;
use crate::observe::Observer;
use crate::process;
use crate::queue::{self, Message};
use crate::serve::relay::Relay;

/// Where the engine's outputs go.
pub struct Outputs {
    pub observer: Observer,
    pub checks: mpsc::UnboundedSender<Vec<CheckUpdate>>,
    pub relay: Relay,
    pub workers: Workers,
    pub failover: Failover,
    pub kube_proxy: Arc<Activity>,
    pub firewall: Firewall,
    pub rehearsed: Sender<Rehearsal>,
}

/// A turn comes whenever messages wait, or the engine's deadline has come.
pub fn run(
    mut engine: Engine,
    mut kernel: Netfilter,
    mut receiver: mpsc::Receiver<Message>,
    outputs: &Outputs,
) -> anyhow::Result<Infallible> {
    let timer = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    let mut messages = Vec::new();
    loop {
        let next = receiver.recv_many(&mut messages, queue::LENGTH);
        timer.block_on(async {
            match engine.deadline() {
                Some(deadline) => drop(tokio::time::timeout_at(deadline.into(), next).await),
                None => drop(next.await),
            }
        });
        let mut events = Vec::new();
        let mut reads = Vec::new();
        for message in messages.drain(..) {
            match message {
                Message::Event(event) => {
                    if let Event::Update(update, _) = &event {
                        outputs.observer.metrics.compatible.taken(update);
                    }
                    if let Event::Locked = event {
                        outputs.firewall.set_may_write(true);
                    }
                    events.push(event);
                }
                Message::Read(read) => reads.push(read),
                Message::Retire => {
                    outputs.firewall.set_may_write(false);
                    kernel.socket.tear_down()?;
                    process::exit(0);
                }
            }
        }
        engine.turn(events, &mut kernel, &mut |output| outputs.take(output))?;
        for read in reads {
            read(&engine);
        }
    }
}

impl Outputs {
    fn take(&self, output: Output) {
        let compatible = &self.observer.metrics.compatible;
        match output {
            Output::State(state) => {
                if state.waiting_since.is_some() {
                    compatible.sync_requested();
                }
                self.observer.health.set_state(state);
            }
            Output::Synced(synced) => {
                compatible.synced(&synced);
                if synced.extent == Extent::Partial {
                    self.kube_proxy.cluster_changed(synced.family, synced.began);
                }
            }
            Output::Applied(applied) => self.follow_up(applied),
            Output::Suspects(suspects) => self.workers.clear_flows(suspects),
            Output::Failover(order) => self.failover.send(order),
            Output::Suspensions(newest) => self.observer.suspensions.set(newest),
            Output::Audit(audit) => self.workers.audit(audit),
            Output::Relays(updates) => self.relay.update(updates),
            Output::Rehearsed(rehearsal) => {
                let rehearsed = self.rehearsed.clone();
                // The writer may go only once this agent listens on localhost too.
                self.relay.after_updates(move || {
                    // Nobody listens any more if the lock fell free before.
                    let _ = rehearsed.send(rehearsal);
                });
            }
        }
    }

    fn follow_up(&self, applied: Applied) {
        let observer = &self.observer;
        let samples = applied.samples.into_iter();
        observer
            .metrics
            .applied(samples.map(|sample| (sample, applied.sent)));
        observer.journal.record(applied.journal);
        self.workers.clear_flows(applied.suspects);
        self.workers.sweep_pins(applied.sweeps);
        if !applied.checks.is_empty() {
            self.firewall.update_checks(&applied.checks);
            let sent = self.checks.send(applied.checks);
            sent.expect("the servers never end");
        }
        observer.metrics.compatible.in_sync();
        observer.health.set_updated();
    }
}
