//! The two ways into the loop: by its thread, or on the caller's while that thread rests.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use sluice_engine::event::{Origin, Stamp};
use sluice_engine::routing::Update;
use tokio::sync::mpsc;

use super::{Applier, Event};

/// A full queue makes the watches wait, which bounds memory under any burst.
const LENGTH: usize = 256;

/// The way to the loop, which lives as long as the process.
#[derive(Clone)]
pub struct Queue {
    sender: mpsc::Sender<Event>,
    shared: Arc<Shared>,
}

pub(super) struct Receiver {
    events: mpsc::Receiver<Event>,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    seat: OnceLock<Mutex<Seat>>,
    /// Events that were sent and have not had their turn. None may be overtaken.
    waiting: AtomicUsize,
}

/// Whoever holds it runs the loop.
struct Seat {
    applier: Applier,
    rest: Rest,
}

/// Tells a lone event from one of a burst, whose events are better off sharing batches.
#[derive(Debug)]
struct Rest {
    until: Instant,
}

impl Rest {
    /// An event that comes sooner than the last turn took has probably been waiting for it.
    fn after(began: Instant, ended: Instant) -> Self {
        let until = ended + (ended - began);
        Self { until }
    }

    fn is_over(&self, received: Instant) -> bool {
        received >= self.until
    }
}

impl Queue {
    pub(super) fn new() -> (Self, Receiver) {
        let ((sender, events), shared) = (mpsc::channel(LENGTH), Arc::<Shared>::default());
        let receiver = Receiver {
            events,
            shared: shared.clone(),
        };
        (Self { sender, shared }, receiver)
    }

    pub async fn send(&self, event: Event) {
        // Counted only once there is room, since the caller may give up waiting.
        let room = self.sender.reserve().await.expect("the loop never ends");
        self.shared.waiting.fetch_add(1, Ordering::SeqCst);
        room.send(event);
    }

    pub(super) fn send_blocking(&self, event: Event) {
        self.shared.waiting.fetch_add(1, Ordering::SeqCst);
        let sent = self.sender.blocking_send(event);
        sent.expect("the loop never ends");
    }

    /// Commits a slice's event here and now if the loop is idle, and queues any other update.
    ///
    /// Waking the loop's thread takes about as long as a bare commit. Only a slice
    /// bounds its own work, and so the time for which the caller reads nothing.
    pub async fn update(&self, update: Update, cause: Option<(Origin, Stamp)>) {
        if let Some(event) = self.try_here(update, cause) {
            self.send(event).await;
        }
    }

    /// Returns what is left for the loop's thread to do.
    fn try_here(&self, update: Update, cause: Option<(Origin, Stamp)>) -> Option<Event> {
        let seat = match (&update, &cause) {
            (Update::Slices(_), Some((_, stamp))) => self.shared.free_seat(stamp.received),
            _ => None,
        };
        let Some(mut seat) = seat else {
            return Some(Event::Update(update, cause));
        };
        let (began, deadline) = (Instant::now(), seat.applier.deadline());
        seat.applier.update(update, cause);
        seat.applier.announce(began);
        seat.applier.commit(began);
        seat.rest = Rest::after(began, Instant::now());
        // The commit may have called for a repair.
        (seat.applier.deadline() != deadline).then_some(Event::Wake)
    }
}

impl Shared {
    fn free_seat(&self, received: Instant) -> Option<std::sync::MutexGuard<'_, Seat>> {
        let seat = self.seat.get()?.try_lock().ok()?;
        let idle = self.waiting.load(Ordering::SeqCst) == 0 && seat.rest.is_over(received);
        (idle && seat.applier.is_in_step()).then_some(seat)
    }
}

impl Receiver {
    /// Gives the applier a turn whenever events wait or its deadline has come.
    pub fn run(mut self, applier: Applier) -> anyhow::Result<Infallible> {
        let timer = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()?;
        let (mut events, mut deadline) = (Vec::new(), applier.deadline());
        let until = Instant::now();
        let rest = Rest { until };
        let seat = (self.shared.seat).get_or_init(|| Mutex::new(Seat { applier, rest }));
        loop {
            let next = self.events.recv_many(&mut events, LENGTH);
            timer.block_on(async {
                match deadline {
                    Some(deadline) => drop(tokio::time::timeout_at(deadline.into(), next).await),
                    None => drop(next.await),
                }
            });
            let mut seat = seat.lock().expect("a panic ends the process");
            let began = Instant::now();
            self.shared
                .waiting
                .fetch_sub(events.len(), Ordering::SeqCst);
            seat.applier.turn(events.drain(..), began)?;
            deadline = seat.applier.deadline();
            seat.rest = Rest::after(began, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_event_on_the_heels_of_a_turn_is_part_of_a_burst() {
        let began = Instant::now();
        let at = |micros| began + Duration::from_micros(micros);
        let rest = Rest::after(began, at(200));
        assert!(!rest.is_over(at(100)));
        assert!(!rest.is_over(at(399)));
        assert!(rest.is_over(at(400)));
    }
}
