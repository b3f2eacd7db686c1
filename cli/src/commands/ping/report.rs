//! What `ping` prints.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};
use jiff::Timestamp;
use serde::Serialize;
use sluice_proto::admin::Entry;

use crate::clock::{Offset, seconds};
use crate::summary::{Group, Remark, Spread, count, duration, estimate};
use crate::terminal::{Page, Report, Span, Tone};

/// With more nodes than this, a change gets one line in place of one for each.
const FEW: usize = 5;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Line {
    Start { service: String, nodes: usize },
    Flip(Flip),
    Summary(Summary),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Flip {
    pub sequence: usize,
    /// Until the API server's answer was back.
    pub write_seconds: f64,
    pub replies: Vec<Reply>,
    pub lost: Vec<Group<Remark>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reply {
    node: String,
    /// From sending the write until the kernel's acknowledgement.
    seconds: f64,
    uncertainty_seconds: f64,
    /// The part after the event reached the agent. One clock times it, so it is exact.
    agent_seconds: f64,
}

impl Reply {
    pub fn new(node: &str, sent: Timestamp, entry: &Entry, offset: Offset) -> Option<Self> {
        let applied = entry.applied?;
        let window = offset.translate(applied);
        Some(Self {
            node: node.to_owned(),
            seconds: seconds(sent, window.middle()),
            uncertainty_seconds: window.uncertainty(),
            agent_seconds: seconds(entry.received, applied),
        })
    }

    fn time(&self) -> String {
        estimate(self.seconds, self.uncertainty_seconds)
    }
}

pub struct Tally {
    writes: Vec<f64>,
    nodes: BTreeMap<String, Samples>,
}

#[derive(Default)]
struct Samples {
    whole: Vec<f64>,
    agent: Vec<f64>,
    uncertainty: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    flips: usize,
    /// Counted once for each node.
    pub lost: usize,
    write: Option<Spread>,
    all: Option<Spread>,
    agent: Option<Spread>,
    nodes: Vec<NodeSummary>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeSummary {
    node: String,
    lost: usize,
    times: Option<Spread>,
    /// The largest of any sample.
    uncertainty_seconds: f64,
}

impl Tally {
    pub fn new<'a>(nodes: impl Iterator<Item = &'a String>) -> Self {
        Self {
            writes: Vec::new(),
            nodes: nodes
                .map(|node| (node.clone(), Samples::default()))
                .collect(),
        }
    }

    pub fn flips(&self) -> usize {
        self.writes.len()
    }

    pub fn add(&mut self, flip: &Flip) {
        self.writes.push(flip.write_seconds);
        for reply in &flip.replies {
            let samples = self.nodes.entry(reply.node.clone()).or_default();
            samples.whole.push(reply.seconds);
            samples.agent.push(reply.agent_seconds);
            samples.uncertainty = samples.uncertainty.max(reply.uncertainty_seconds);
        }
    }

    pub fn summary(&self) -> Summary {
        let node = |(node, samples): (&String, &Samples)| NodeSummary {
            node: node.clone(),
            lost: self.flips() - samples.whole.len(),
            times: Spread::of(samples.whole.iter().copied()),
            uncertainty_seconds: samples.uncertainty,
        };
        let nodes = self.nodes.iter().map(node).collect_vec();
        Summary {
            flips: self.flips(),
            lost: nodes.iter().map(|node| node.lost).sum(),
            write: Spread::of(self.writes.iter().copied()),
            all: Spread::of(self.nodes.values().flat_map(|s| &s.whole).copied()),
            agent: Spread::of(self.nodes.values().flat_map(|s| &s.agent).copied()),
            nodes,
        }
    }
}

impl Report for Line {
    fn add_to(&self, page: &mut Page) {
        match self {
            Self::Start { service, nodes } => {
                let nodes = count(*nodes, "node");
                page.line(format!(
                    "PING {service}: from API write to kernel, on {nodes}"
                ));
            }
            Self::Flip(flip) => flip.add_to(page),
            Self::Summary(summary) => summary.add_to(page),
        }
    }
}

impl Flip {
    fn add_to(&self, page: &mut Page) {
        let sequence = self.sequence;
        if self.replies.len() <= FEW {
            for reply in &self.replies {
                let node = &reply.node;
                let time = reply.time();
                let agent = duration(reply.agent_seconds);
                page.line(format!(
                    "seq={sequence} {node}: {time}, of which {agent} in the agent"
                ));
            }
        } else {
            let mut sorted = self.replies.iter().collect_vec();
            sorted.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            let nodes = sorted.len();
            let median = sorted[(nodes - 1) / 2].time();
            let last = sorted[nodes - 1];
            page.line(format!(
                "seq={sequence} {nodes} nodes: median {median}, last {} {}",
                last.node,
                last.time()
            ));
        }
        for lost in self.lost.iter().take(FEW) {
            page.line(Tone::Bad.on(format!("seq={sequence} {lost}")));
        }
        page.more(self.lost.len().saturating_sub(FEW));
    }
}

fn row(name: &str, lost: Option<usize>, times: Option<Spread>, margin: Option<f64>) -> Vec<Span> {
    let lost = match lost {
        None => "-".into(),
        Some(0) => "0".into(),
        Some(lost) => Tone::Bad.on(lost),
    };
    let mut row = vec![name.into(), lost];
    if let Some(times) = times {
        let percentiles = [times.p50_seconds, times.p90_seconds, times.p99_seconds];
        let all = chain!(
            [times.min_seconds],
            percentiles,
            [times.max_seconds],
            margin
        );
        row.extend(all.map(duration).map(Span::from));
    }
    row
}

impl Summary {
    fn add_to(&self, page: &mut Page) {
        let mut nodes = self.nodes.iter().collect_vec();
        if nodes.len() > Page::MOST_ITEMS {
            let worst = |node: &NodeSummary| node.times.map_or(0.0, |times| times.max_seconds);
            nodes.sort_by(|a, b| b.lost.cmp(&a.lost).then(worst(b).total_cmp(&worst(a))));
        }
        let uncertainty = nodes.iter().map(|n| n.uncertainty_seconds).reduce(f64::max);
        let totals = [
            row("all nodes", Some(self.lost), self.all, uncertainty),
            row("  in the agent", None, self.agent, None),
            row("API round trip", None, self.write, None),
        ];
        let nodes = nodes.iter().take(Page::MOST_ITEMS);
        let rows = nodes.map(|n| row(&n.node, Some(n.lost), n.times, Some(n.uncertainty_seconds)));
        let (flips, nodes) = (count(self.flips, "change"), count(self.nodes.len(), "node"));
        page.line(Tone::Strong.on(format!("--- {flips} on {nodes}, {} lost ---", self.lost)));
        let header = ["", "LOST", "MIN", "P50", "P90", "P99", "MAX", "±"];
        page.table(&header, totals.into_iter().chain(rows));
        page.more(self.nodes.len().saturating_sub(Page::MOST_ITEMS));
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use super::*;
    use crate::clock::at;
    use crate::summary::group;

    /// Node `n` is `n` minutes ahead, and takes `n` + `sequence` ms. The last one never answers.
    fn ping(nodes: i64) -> String {
        let names = (0..nodes).map(|n| format!("n{n:03}")).collect_vec();
        let (mut tally, mut text) = (Tally::new(names.iter()), String::new());
        let (silent, answering) = names.split_last().unwrap();
        for sequence in 1..=2 {
            let reply = |(n, name): (i64, &String)| {
                let applied = n * 60_000 + 10 + n + sequence;
                let entry = Entry {
                    sequence: 0,
                    service: String::new(),
                    object: None,
                    received: at(applied - 1),
                    applied: Some(at(applied)),
                    wrote: true,
                    rerouted: false,
                    moves: Vec::new(),
                    omitted_moves: 0,
                    suspension: None,
                };
                let offset = Offset::sample(at(0), at(n * 60_000 + 1), at(2));
                Reply::new(name, at(10), &entry, offset).unwrap()
            };
            let flip = Flip {
                sequence: tally.flips() + 1,
                write_seconds: 0.002,
                replies: (0..).zip(answering).map(reply).collect(),
                lost: group([(&**silent, "no agent".into())]),
            };
            tally.add(&flip);
            text += &Line::Flip(flip).page().to_string();
        }
        text + &Line::Summary(tally.summary()).page().to_string()
    }

    #[test]
    fn times_are_free_of_each_nodes_skew() {
        expect![[r#"
            seq=1 n000: 1.00 ms ± 1.00 ms, of which 1.00 ms in the agent
            seq=1 n001: 2.00 ms ± 1.00 ms, of which 1.00 ms in the agent
            seq=1 n002: no agent
            seq=2 n000: 2.00 ms ± 1.00 ms, of which 1.00 ms in the agent
            seq=2 n001: 3.00 ms ± 1.00 ms, of which 1.00 ms in the agent
            seq=2 n002: no agent
            --- 2 changes on 3 nodes, 2 lost ---
                            LOST  MIN      P50      P90      P99      MAX      ±
            all nodes       2     1.00 ms  2.00 ms  3.00 ms  3.00 ms  3.00 ms  1.00 ms
              in the agent  -     1.00 ms  1.00 ms  1.00 ms  1.00 ms  1.00 ms
            API round trip  -     2.00 ms  2.00 ms  2.00 ms  2.00 ms  2.00 ms
            n000            0     1.00 ms  1.00 ms  2.00 ms  2.00 ms  2.00 ms  1.00 ms
            n001            0     2.00 ms  2.00 ms  3.00 ms  3.00 ms  3.00 ms  1.00 ms
            n002            2
        "#]]
        .assert_eq(&ping(3));
    }

    #[test]
    fn a_thousand_nodes_take_a_line_for_each_change_and_the_worst_come_first() {
        let text = ping(1000);
        assert_eq!(text.lines().count(), 30);
        expect![[r#"
            seq=1 999 nodes: median 500 ms ± 1.01 ms, last n998 999 ms ± 1.02 ms
            seq=1 n999: no agent
            seq=2 999 nodes: median 501 ms ± 1.01 ms, last n998 1.00 s ± 1.02 ms
            seq=2 n999: no agent
            --- 2 changes on 1000 nodes, 2 lost ---
                            LOST  MIN      P50      P90      P99      MAX     ±
            all nodes       2     1.00 ms  500 ms   900 ms   990 ms   1.00 s  1.02 ms
              in the agent  -     1.00 ms  1.00 ms  1.00 ms  1.00 ms  1.00 ms
            API round trip  -     2.00 ms  2.00 ms  2.00 ms  2.00 ms  2.00 ms
            n999            2
            n998            0     999 ms   999 ms   1.00 s   1.00 s   1.00 s  1.02 ms"#]]
        .assert_eq(&text.lines().take(11).join("\n"));
    }
}
