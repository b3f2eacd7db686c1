//! Follows every node's journal, and says so wherever entries may be missing.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sluice_proto::admin::{Entry, JournalLine};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::admin::Admin;
use super::lines::Lines;
use super::{Node, fan_out};
use crate::clock::Offset;
use crate::context::Context;
use crate::error::{Error, Result};

const CLOCK_PERIOD: Duration = Duration::from_secs(15);
const RETRY: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(30)];

#[derive(Clone, Debug, PartialEq)]
pub enum News {
    /// The node is being followed, and this is its clock. It comes again as that is measured.
    Following(Offset),
    /// Its times are the node's. The offset translates them.
    Entry(Box<Entry>, Offset),
    Gap(Gap),
    /// Entries are delayed until the next `Following`. If any are lost, a `Gap` comes too.
    Lost(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    Missed(u64),
    Restarted,
    /// The node could not be followed from the start.
    Joined,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missed(count) => write!(f, "{count} journal entries were dropped unread"),
            Self::Restarted => f.write_str("the agent restarted, and its journal with it"),
            Self::Joined => f.write_str("what happened until now is unknown"),
        }
    }
}

/// Stops following when it is dropped.
pub struct Journals {
    /// Each node's clock offset at the start, or why it is not being followed yet.
    pub nodes: Vec<(String, Result<Offset, String>)>,
    /// Those of the agents that were followed from the start.
    pub versions: BTreeSet<String>,
    news: mpsc::Receiver<(String, News)>,
    followers: JoinSet<()>,
}

impl Journals {
    /// Returns once each node is followed or has failed to be. Those are tried again and again.
    ///
    /// `service` is `namespace/name`.
    pub async fn follow(context: &Context, nodes: &[Node], service: &str) -> Result<Self> {
        let (sender, news) = mpsc::channel(1024);
        let turns = Arc::new(Semaphore::new(context.options.concurrency.get()));
        let follower = |node: &Node| Follower {
            context: context.clone(),
            node: node.clone(),
            service: service.to_owned(),
            cursor: Cursor::default(),
            sender: sender.clone(),
            turns: turns.clone(),
        };
        let mut followers: Vec<_> = nodes.iter().map(follower).collect();
        let begin = async |follower: &mut Follower| Ok(follower.connect(true).await?.0);
        let links = fan_out(context, &mut followers, begin).await?;
        let mut journals = Self {
            nodes: Vec::new(),
            versions: BTreeSet::new(),
            news,
            followers: JoinSet::new(),
        };
        for (follower, link) in followers.into_iter().zip(links) {
            let offset = link.as_ref().map(|link| link.offset);
            let offset = offset.map_err(Error::to_string);
            journals.nodes.push((follower.node.name.clone(), offset));
            if let Ok(link) = &link {
                journals.versions.insert(link.version.clone());
            }
            journals.followers.spawn(follower.run(link.ok()));
        }
        Ok(journals)
    }

    /// What [`Self::nodes`] says, as news.
    pub fn first_news(&self) -> impl Iterator<Item = (String, News)> {
        let nodes = self.nodes.iter().cloned();
        nodes.map(|(node, offset)| (node, offset.map_or_else(News::Lost, News::Following)))
    }

    /// The next news, and its node. Cancelling this loses none.
    pub async fn next(&mut self) -> (String, News) {
        self.news.recv().await.expect("followers never give up")
    }
}

/// How far a node's journal has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Cursor {
    /// The agent's start, which its numbers belong to.
    started: Option<Timestamp>,
    next: u64,
}

impl Cursor {
    /// Beyond any entry, so that only new ones come.
    const NOW: u64 = u64::MAX;

    /// Prepares to read from the agent that started at `started`.
    fn resume(&mut self, started: Timestamp, first: bool) -> Option<Gap> {
        let (next, gap) = match self.started.replace(started) {
            Some(known) if known == started && self.next != Self::NOW => return None,
            Some(known) if known != started => (0, Some(Gap::Restarted)),
            _ => (Self::NOW, (!first).then_some(Gap::Joined)),
        };
        self.next = next;
        gap
    }

    fn advance(&mut self, line: JournalLine, offset: Offset) -> Result<Option<News>> {
        Ok(match line {
            JournalLine::Entry(entry) => {
                self.next = entry.sequence.saturating_add(1);
                Some(News::Entry(entry.into(), offset))
            }
            JournalLine::Missed { count } => Some(News::Gap(Gap::Missed(count))),
            JournalLine::Position { started, .. } if Some(started) != self.started => {
                return Err(Error::Agent("another agent has taken over".to_owned()));
            }
            JournalLine::Position { next, .. } => {
                self.next = next;
                None
            }
            JournalLine::Unknown => None,
        })
    }
}

struct Follower {
    context: Context,
    node: Node,
    service: String,
    cursor: Cursor,
    sender: mpsc::Sender<(String, News)>,
    /// Bounds how many nodes reconnect at a time.
    turns: Arc<Semaphore>,
}

/// The journal occupies its connection, so the clock is read over a second one.
struct Link {
    control: Admin,
    version: String,
    offset: Offset,
    lines: Lines,
}

impl Follower {
    async fn run(mut self, mut link: Option<Link>) {
        let mut pause = RETRY[0];
        loop {
            if let Some(link) = link {
                let Err(error) = self.read(link).await;
                self.tell(News::Lost(error.to_string())).await;
                pause = RETRY[0];
            }
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = RETRY[1].min(pause * 2);
            link = self.reconnect().await.ok();
        }
    }

    async fn reconnect(&mut self) -> Result<Link> {
        let _turn = self.turns.clone().acquire_owned().await;
        self.node.refresh(&self.context).await?;
        let before = self.cursor;
        // If this fails half-way, the next attempt must find the same gap.
        let outcome = self.connect(false).await;
        let (link, gap) = outcome.inspect_err(|_| self.cursor = before)?;
        self.tell(News::Following(link.offset)).await;
        if let Some(gap) = gap {
            self.tell(News::Gap(gap)).await;
        }
        Ok(link)
    }

    async fn connect(&mut self, first: bool) -> Result<(Link, Option<Gap>)> {
        let mut control = Admin::open(&self.context, &self.node).await?;
        let status = control.status().await?;
        let gap = self.cursor.resume(status.started, first);
        let offset = control.offset().await?;
        let since = self.cursor.next;
        let path = format!(
            "/v1/journal?follow=true&since={since}&service={}",
            self.service
        );
        let admin = Admin::open(&self.context, &self.node).await?;
        let mut lines = Lines::open(admin, &path, "the journal").await?;
        // Only the first position says when "now" was. No entry comes before it.
        while self.cursor.next == Cursor::NOW {
            self.cursor.advance(lines.next().await?, offset)?;
        }
        let link = Link {
            control,
            version: status.version,
            offset,
            lines,
        };
        Ok((link, gap))
    }

    async fn read(&mut self, mut link: Link) -> Result<Infallible> {
        let mut due = Instant::now() + CLOCK_PERIOD;
        loop {
            let news = match tokio::time::timeout_at(due, link.lines.next()).await {
                Ok(line) => self.cursor.advance(line?, link.offset)?,
                Err(_) => {
                    link.offset = link.offset.refine(link.control.sample_offset().await?);
                    due = Instant::now() + CLOCK_PERIOD;
                    Some(News::Following(link.offset))
                }
            };
            if let Some(news) = news {
                self.tell(news).await;
            }
        }
    }

    async fn tell(&mut self, news: News) {
        // Without a reader, the task is about to be aborted.
        let _ = self.sender.send((self.node.name.clone(), news)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    #[test]
    fn reading_resumes_where_it_left_off_or_names_the_gap() {
        for (known, next, first, expected) in [
            (None, 0, true, (Cursor::NOW, None)),
            (None, 0, false, (Cursor::NOW, Some(Gap::Joined))),
            (
                Some(1),
                Cursor::NOW,
                false,
                (Cursor::NOW, Some(Gap::Joined)),
            ),
            (Some(1), 7, false, (7, None)),
            (Some(0), 7, false, (0, Some(Gap::Restarted))),
        ] {
            let started = known.map(at);
            let mut cursor = Cursor { started, next };
            let gap = cursor.resume(at(1), first);
            assert_eq!((cursor.next, gap), expected, "{known:?} {next} {first}");
        }
    }

    #[test]
    fn missed_entries_and_another_agent_are_noticed() {
        let offset = Offset::sample(at(0), at(0), at(0));
        let mut cursor = Cursor::default();
        cursor.resume(at(1), true);
        let position = |next, started| JournalLine::Position { next, started };
        let missed = cursor.advance(JournalLine::Missed { count: 3 }, offset);
        assert_eq!(missed.unwrap(), Some(News::Gap(Gap::Missed(3))));
        assert_eq!(cursor.advance(position(9, at(1)), offset).unwrap(), None);
        assert!(cursor.advance(position(2, at(5)), offset).is_err());
        assert_eq!(cursor.next, 9);
    }
}
