//! The relay behind NodePorts on localhost.
//!
//! It has a thread of its own, so that a large transfer delays no probe.

mod connection;
mod listener;
mod port;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use sluice_engine::routing::PortId;
use sluice_engine::sync::RelayUpdate;
use tokio::sync::{mpsc, oneshot};

pub use port::Listening;
use port::{Port, Shared};

use super::http::Servers;
use crate::process;

enum Order {
    Update(Vec<RelayUpdate>),
    /// Runs once the ports of all earlier updates have been tried.
    Then(Box<dyn FnOnce() + Send>),
    /// Closes every port, and answers when the last connection has ended.
    Drain(oneshot::Sender<()>),
}

/// The way to the relay's thread. Nothing here blocks.
#[derive(Clone)]
pub struct Relay(mpsc::UnboundedSender<Order>);

pub struct Orders(mpsc::UnboundedReceiver<Order>);

impl Relay {
    pub fn new() -> (Self, Orders) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), Orders(receiver))
    }

    pub fn update(&self, updates: Vec<RelayUpdate>) {
        self.send(Order::Update(updates));
    }

    /// Runs `then` once the ports of all earlier updates are open, or have failed to open.
    pub fn after_updates(&self, then: impl FnOnce() + Send + 'static) {
        self.send(Order::Then(Box::new(then)));
    }

    /// Leaves new connections to a standby, and gives the open ones this long to end.
    pub async fn drain(&self, patience: Duration) {
        let (done, drained) = oneshot::channel();
        self.send(Order::Drain(done));
        // Those that are left end with the process.
        let _ = tokio::time::timeout(patience, drained).await;
    }

    fn send(&self, order: Order) {
        // After a drain, nobody listens.
        let _ = self.0.send(order);
    }
}

pub fn start(servers: Servers, listening: Listening, orders: Orders) -> io::Result<()> {
    process::spawn_vital("relay", move || {
        process::runtime()?.block_on(run(Shared::new(servers, listening), orders));
        Ok(())
    })
}

async fn run(shared: Shared, Orders(mut orders): Orders) {
    let mut ports = Ports::default();
    while let Some(order) = orders.recv().await {
        match order {
            Order::Update(updates) => ports.update(updates, &shared).await,
            Order::Then(then) => then(),
            Order::Drain(done) => {
                for port in ports.0.into_values().flat_map(HashMap::into_values) {
                    port.close().await;
                }
                shared.until_idle().await;
                let _ = done.send(());
                return;
            }
        }
    }
}

#[derive(Default)]
struct Ports(HashMap<PortId, HashMap<SocketAddr, Port>>);

impl Ports {
    async fn update(&mut self, updates: Vec<RelayUpdate>, shared: &Shared) {
        // A NodePort may move from one Service to another, so all closing comes first.
        for RelayUpdate { port: id, relay } in &updates {
            let wanted = relay.as_ref().map_or(&[][..], |relay| &relay.addresses);
            for (address, port) in self.0.remove(id).unwrap_or_default() {
                if wanted.contains(&address) {
                    self.0.entry(id.clone()).or_default().insert(address, port);
                } else {
                    port.close().await;
                }
            }
        }
        for RelayUpdate { port: id, relay } in updates {
            let Some(relay) = relay else { continue };
            let open = self.0.entry(id.clone()).or_default();
            for address in relay.addresses {
                open.entry(address)
                    .and_modify(|port| port.lead_to(relay.frontend))
                    .or_insert_with(|| Port::open(address, relay.frontend, &id.service, shared));
            }
        }
    }
}
