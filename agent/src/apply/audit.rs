//! The backstop: plans from scratch now and then, and compares that with the kernel.
//!
//! Dumping a large set is slow, so an audit has a thread of its own, and the
//! table may change under it. It only names suspects.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_engine::problems::{ProblemKind, Problems, describe};
use sluice_engine::routing::{Routing, Shape, Snapshot};
use sluice_engine::table::{Scope, Table, Unit};
use sluice_proto::nftables::Operation;

use super::pace::Pace;
use super::{Event, Queue};
use crate::kernel::{Error, Socket};
use crate::report::Metrics;

/// Five minutes, by default.
const SYNC_PERIODS: u32 = 10;

/// One true suspect is enough to call for a repair.
const MOST_SUSPECTS: usize = 1000;

pub struct Auditor {
    period: Duration,
    next: Instant,
    hurried: bool,
    running: Option<Running>,
    pace: Pace,
    queue: Queue,
    metrics: Arc<Metrics>,
    problems: Problems<()>,
}

struct Running {
    began: Instant,
    hurried: bool,
}

impl Auditor {
    pub fn new(sync_period: Duration, queue: Queue, metrics: Arc<Metrics>) -> Self {
        let period = sync_period * SYNC_PERIODS;
        Self {
            period,
            next: Instant::now() + period,
            hurried: false,
            running: None,
            pace: Pace::default(),
            queue,
            problems: Problems::new(&metrics.board, ProblemKind::Kernel),
            metrics,
        }
    }

    /// `None` while one is running.
    pub fn due(&self) -> Option<Instant> {
        self.running.is_none().then(|| self.pace.allows(self.next))
    }

    /// Something may have happened unheard.
    pub fn hurry(&mut self) {
        self.hurried = true;
        self.next = self.next.min(Instant::now());
    }

    /// The kernel must be in step with `routing`.
    pub fn start(&mut self, routing: &Routing) {
        let now = Instant::now();
        let hurried = std::mem::take(&mut self.hurried);
        self.running = Some(Running {
            began: now,
            hurried,
        });
        self.next = now + self.period;
        let (shapes, ports) = (routing.shapes().to_vec(), routing.snapshots().collect());
        let queue = self.queue.clone();
        let work = move || {
            // On Linux this lowers the priority of the calling thread alone.
            let _ = rustix::process::nice(10);
            queue.send_blocking(Event::Audited(suspects(shapes, ports)));
        };
        if let Err(error) = std::thread::Builder::new().name("audit".into()).spawn(work) {
            self.conclude(Err(error.into()), HashSet::new());
        }
    }

    /// Whether a repair is needed. What was `written` meanwhile differs for good reason,
    /// unless there was cause to look: then the doubt cannot wait for the next audit.
    pub fn conclude(
        &mut self,
        suspects: Result<Vec<Scope>, Error>,
        written: HashSet<Scope>,
    ) -> bool {
        let Some(Running { began, hurried }) = self.running.take() else {
            return false;
        };
        self.pace.charge(began, began.elapsed());
        let failure = suspects.as_ref().err().map(|error| describe(error));
        self.problems.set(
            &(),
            failure.map(|why| format!("cannot audit the table: {why}")),
        );
        self.metrics.audits.inc_by(suspects.is_ok().into());
        suspects.is_ok_and(|suspects| {
            suspects
                .iter()
                .any(|scope| hurried || !written.contains(scope))
        })
    }
}

fn suspects(shapes: Vec<Shape>, mut ports: Vec<Snapshot>) -> Result<Vec<Scope>, Error> {
    let (mut socket, mut suspects) = (Socket::open()?, Vec::new());
    for shape in shapes {
        let (family, found) = (shape.family, socket.table(shape.family)?);
        let ports = ports.extract_if(.., |snapshot| snapshot.port.family == family);
        let table = Table::adopt(shape, ports.map(Snapshot::change), &found);
        let mut units = Vec::from_iter(found.wake());
        let leftovers = table.resync(found, &mut |unit| {
            units.extend((units.len() < MOST_SUSPECTS).then_some(unit));
        });
        for unit in units.into_iter().chain(leftovers) {
            if is_needed(&mut socket, &unit)? {
                suspects.push(unit.scope);
            }
        }
    }
    Ok(suspects)
}

/// A dump skips elements when others are deleted meanwhile. A lookup does not.
fn is_needed(socket: &mut Socket, unit: &Unit) -> Result<bool, Error> {
    for operation in &unit.operations {
        let (set, elements, adding) = match operation {
            Operation::AddElements(set, elements) => (set, elements, true),
            Operation::DeleteElements(set, elements) => (set, elements, false),
            _ => return Ok(true),
        };
        for element in elements {
            if socket.element(unit.family, &set.name, element)?.is_none() == adding {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
