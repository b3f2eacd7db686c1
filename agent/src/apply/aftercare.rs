//! The slow work after a commit, on two threads that the loop never waits for.
//!
//! Pins are swept before flows are cleared. Otherwise a client's next packet
//! would follow its stale pin, and start a new flow to the same dead endpoint.

mod flows;
mod pins;

use std::collections::HashSet;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use flows::Lookup;

use super::Queue;
use crate::kernel::Socket;
use crate::report::Metrics;
use sluice_engine::event::Sample;
use sluice_engine::routing::{Frontend, ObjectName, PortChange, Routing, Serving, Suspects};
use sluice_engine::table::Pool;

pub struct Aftercare {
    sweeper: Sender<pins::Sweep>,
    cleaner: flows::Handle,
    failures: Arc<Mutex<Failures>>,
}

/// Where work has failed, and is yet to be done.
#[derive(Default)]
struct Failures {
    pins: HashSet<ObjectName>,
    flows: HashSet<Frontend>,
}

impl Aftercare {
    pub fn start(socket: Socket, queue: Queue, metrics: &Arc<Metrics>) -> anyhow::Result<Self> {
        let failures = Arc::<Mutex<Failures>>::default();
        let cleaner = flows::start(queue, failures.clone(), metrics.clone())?;
        let sweeper = pins::start(socket, cleaner.clone(), failures.clone(), metrics.clone())?;
        Ok(Self {
            sweeper,
            cleaner,
            failures,
        })
    }

    /// Called before the commit, so that a pass under way spares the flows of a new endpoint.
    pub fn learn(&self, changes: Vec<PortChange>) {
        for change in changes.into_iter().filter(Serving::is_concerned) {
            self.cleaner.learn(change);
        }
    }

    pub fn follow_up(
        &self,
        pools: Vec<Pool>,
        suspects: Suspects,
        samples: Vec<Sample>,
        sent: Instant,
    ) {
        // The usual change, a TCP endpoint that leaves, is not worth waking a thread for.
        if pools.is_empty() && samples.is_empty() && suspects.can_wait() {
            return self.cleaner.clear(suspects);
        }
        let sweep = pins::Sweep {
            pools,
            suspects,
            samples,
            sent,
        };
        self.sweeper.send(sweep).expect("the sweeper never ends");
    }

    /// Whether stale pins or flows of a Service, or of any, could not be deleted yet.
    pub fn has_failed(&self, service: Option<&ObjectName>, routing: &Routing) -> bool {
        let Failures { pins, flows } = &*self.failures.lock().unwrap();
        let Some(service) = service else {
            return !pins.is_empty() || !flows.is_empty();
        };
        let mut owners = flows.iter().filter_map(|&frontend| routing.owner(frontend));
        pins.contains(service) || owners.any(|port| port.service == *service)
    }
}

/// The pause after work that is in no hurry, or that has failed: it gets a twentieth of the time.
fn long_pause(took: Duration) -> Duration {
    (took * 20).clamp(Duration::from_secs(1), Duration::from_secs(20))
}
