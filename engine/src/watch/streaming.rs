//! A streaming list: a watch that begins with every object, and then says so in a bookmark.
//!
//! No request tells whether a server offers them. It may refuse one, or send an ERROR event if its
//! etcd is too old, and a relay may drop the parameters, so that the bookmark never comes. So each
//! list begins as a streaming one, and an ordinary one follows at once if that goes wrong.

use std::time::{Duration, Instant};

use super::messages::{Cause, Event};
use super::objects::List;
use super::{WATCH_GRACE, Watch, Watcher};

/// A server has all objects at hand before it answers, so it has no reason to pause.
const SILENCE: Duration = Duration::from_secs(5);

/// Why a streaming list came to nothing.
pub struct Unstreamed {
    pub reason: String,
    /// The server has said that it offers none, as many do.
    pub is_routine: bool,
}

impl<T> Watch<T> {
    /// A list must also be whole in the watch's time, however many objects keep being added.
    pub(super) fn note_list_bytes(&mut self, now: Instant) {
        self.hung = (now + SILENCE).min(self.asked + self.length + WATCH_GRACE);
    }
}

impl<T> Watcher<T> {
    pub(super) fn is_streaming(&self) -> bool {
        self.watch.as_ref().is_some_and(|w| w.list.is_some())
    }

    pub(super) fn take_initial_event(&mut self, mut list: List<T>, event: Event<T>, now: Instant) {
        match event {
            Event::Object(reading, encoded) if !list.contains(&reading.name) => {
                self.take_item(&mut list, reading, &encoded);
                if let Some(watch) = &mut self.watch {
                    watch.list = Some(list);
                }
            }
            Event::InitialEventsEnd(version) => {
                if let Some(watch) = &mut self.watch {
                    watch.from = version.clone();
                }
                self.take_list(list, version, now);
                self.note_open(now);
            }
            _ => {
                let reason = "the watch has gone on without marking the end of the list";
                self.fall_back(Cause::Other, reason.to_owned());
            }
        }
    }

    pub(super) fn fail_streaming(&mut self, cause: Cause, message: String, now: Instant) {
        match cause {
            // A busy server must not get a second request.
            Cause::Refused(429, _) => {
                self.watch = None;
                self.retry(cause, message, now);
            }
            Cause::Refused(_, asked @ Some(_)) => {
                self.fall_back(cause, message);
                self.resume = now + self.backoff.next(asked, self.rng.f64());
            }
            _ => self.fall_back(cause, message),
        }
    }

    /// It is no failure yet. The ordinary list will tell whether the server works.
    fn fall_back(&mut self, cause: Cause, reason: String) {
        self.watch = None;
        self.unstreamed = Some(Unstreamed {
            reason,
            is_routine: matches!(cause, Cause::Refused(422, _)),
        });
    }
}
