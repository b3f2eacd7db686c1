//! One client's way through the journal.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use sluice_proto::admin::JournalLine;
use tokio::time::{Instant, timeout_at};

use super::query::JournalQuery;
use super::view;
use crate::observe::Journal;

const HEARTBEAT: Duration = Duration::from_secs(5);

struct Reader {
    journal: Arc<Journal>,
    /// Its `since` moves on with each portion.
    query: JournalQuery,
    /// The entry before which this round ends. A round is what the journal had when it began.
    end: u64,
    has_caught_up: bool,
    next_position: Instant,
}

pub fn lines(
    journal: Arc<Journal>,
    query: JournalQuery,
) -> impl Stream<Item = Vec<JournalLine>> + Send {
    let reader = Reader {
        end: journal.next(),
        journal,
        query,
        has_caught_up: false,
        next_position: Instant::now(),
    };
    stream::unfold(reader, |mut reader| async move {
        if reader.has_caught_up {
            if !reader.query.follow {
                return None;
            }
            reader.await_round().await;
        }
        Some((reader.read(), reader))
    })
}

impl Reader {
    async fn await_round(&mut self) {
        let grown = self.journal.grown.notified();
        if Some(self.journal.next()) == self.query.since {
            // Without news, the round has only a position.
            let _ = timeout_at(self.next_position, grown).await;
        }
        self.end = self.journal.next();
    }

    fn read(&mut self) -> Vec<JournalLine> {
        let unread = self.journal.read(self.query.since, self.end);
        self.query.since = Some(unread.next);
        self.has_caught_up = unread.next >= self.end;

        let mut lines = Vec::new();
        if unread.missed > 0 {
            lines.push(JournalLine::Missed {
                count: unread.missed,
            });
        }
        let wanted = self.query.service.as_ref();
        for record in unread.entries {
            if wanted.is_none_or(|service| record.entry.service == *service) {
                lines.push(JournalLine::Entry(view::entry(&record)));
            }
        }
        if self.has_caught_up && Instant::now() >= self.next_position {
            self.next_position = Instant::now() + HEARTBEAT;
            lines.push(JournalLine::Position {
                next: unread.next,
                started: self.journal.started,
            });
        }
        lines
    }
}
