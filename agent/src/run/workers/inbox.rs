//! Carries suspects to the thread that clears flows.
//!
//! Nearly every change has suspects that wait for the next pass anyway. A channel would wake
//! the thread for each of them.

use std::sync::{Condvar, Mutex};
use std::time::Instant;

use sluice_engine::flows::Suspects;

const POISONED: &str = "a panic ends the process";

#[derive(Default)]
pub struct Inbox {
    suspects: Mutex<Suspects>,
    news: Condvar,
}

impl Inbox {
    pub fn add(&self, more: Suspects) {
        if more.is_empty() {
            return;
        }
        let mut suspects = self.suspects.lock().expect(POISONED);
        let is_news = suspects.is_empty() || more.has_urgent();
        suspects.merge(more);
        drop(suspects);
        if is_news {
            self.news.notify_one();
        }
    }

    /// Waits for suspects. If a pass is due at some time, only urgent ones end the wait sooner.
    pub fn take(&self, next_pass: Option<Instant>) -> Suspects {
        let suspects = self.suspects.lock().expect(POISONED);
        let mut suspects = match next_pass {
            None => {
                let waited = self.news.wait_while(suspects, |it| it.is_empty());
                waited.expect(POISONED)
            }
            Some(due) => {
                let time = due - Instant::now();
                let waited = self
                    .news
                    .wait_timeout_while(suspects, time, |it| !it.has_urgent());
                waited.expect(POISONED).0
            }
        };
        std::mem::take(&mut suspects)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;
    use std::time::Duration;

    use sluice_engine::routing::Frontend;
    use sluice_engine::routing::fixtures::ip;
    use sluice_proto::netlink::Protocol;

    use super::*;

    fn gone(protocol: Protocol) -> Suspects {
        let mut suspects = Suspects::default();
        suspects.note_gone(Frontend {
            ip: ip("10.96.0.10"),
            protocol,
            port: 53,
        });
        suspects
    }

    /// Returns what another thread has taken, and whether that was before the pass.
    fn deliver(sent: &[Protocol], pass_in: Option<Duration>) -> (Suspects, bool) {
        let inbox = Inbox::default();
        let pass = pass_in.map(|time| Instant::now() + time);
        let started = Barrier::new(2);
        inbox.add(gone(sent[0]));
        let taken = thread::scope(|scope| {
            let taker = scope.spawn(|| {
                started.wait();
                inbox.take(pass)
            });
            started.wait();
            for &protocol in &sent[1..] {
                inbox.add(gone(protocol));
            }
            taker.join().unwrap()
        });
        (taken, pass.is_none_or(|pass| Instant::now() < pass))
    }

    #[test]
    fn deferred_suspects_wait_for_a_planned_pass_and_for_nothing_else() {
        for (pass_in, expected) in [(None, true), (Some(Duration::from_millis(50)), false)] {
            let (taken, is_early) = deliver(&[Protocol::Tcp], pass_in);
            assert!(!taken.is_empty());
            assert_eq!(is_early, expected);
        }
    }

    #[test]
    fn urgent_suspects_do_not_wait_behind_deferred_ones() {
        let minute = Some(Duration::from_secs(60));
        // Often, so that the other thread is sometimes asleep already and sometimes not.
        for _ in 0..200 {
            let (taken, is_early) = deliver(&[Protocol::Tcp, Protocol::Udp], minute);
            assert!(taken.has_urgent() && is_early);
        }
    }
}
