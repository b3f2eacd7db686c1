//! `status`: a row for each node.

use itertools::{Itertools, chain};
use serde::Serialize;
use sluice_proto::admin::{Problem, Status, Suspension};

use crate::clock::Offset;
use crate::context::Context;
use crate::error::{Error, Result, Verdict};
use crate::fleet::admin::Admin;
use crate::fleet::health::{Health, data_age};
use crate::fleet::{self, Node};
use crate::summary::{Group, Remark, Spread, count, duration, estimate, group};
use crate::suspensions;
use crate::terminal::{Page, Report, Span, Tone};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Show every node's row, however many there are
    #[arg(long)]
    all: bool,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let nodes = context.stop.or(fleet::discover(context)).await?;
    let ask = async |node: &Node| {
        let mut admin = Admin::open(context, node).await?;
        Ok(Answer {
            agent: admin.status().await?,
            offset: admin.offset().await?,
            standby: Admin::standby_status(context, node).await,
        })
    };
    let answers = fleet::fan_out(context, &nodes, ask).await?;
    let rows = nodes.iter().zip(answers);
    let report = Overview {
        nodes: rows.map(|(node, answer)| Row::new(node, answer)).collect(),
        all: options.all,
    };
    context.terminal.print(&report)?;
    let healthy = report.nodes.iter().all(|row| row.health == Health::Healthy);
    Ok(Verdict::pass_if(healthy))
}

struct Answer {
    agent: Status,
    offset: Offset,
    standby: Option<Status>,
}

#[derive(Serialize)]
struct Overview {
    nodes: Vec<Row>,
    #[serde(skip)]
    all: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    node: String,
    /// `namespace/name`
    pods: Vec<String>,
    health: Health,
    error: Option<String>,
    clock_offset_seconds: Option<f64>,
    clock_uncertainty_seconds: Option<f64>,
    agent: Option<Status>,
    standby: Option<Status>,
}

impl Row {
    fn new(node: &Node, answer: Result<Answer>) -> Self {
        let (health, error) = match &answer {
            Ok(answer) => (Health::of(&answer.agent), None),
            Err(Error::NoAgent) => (Health::NoAgent, None),
            Err(error) => (Health::Unreachable, Some(error.to_string())),
        };
        let offset = answer.as_ref().ok().map(|answer| answer.offset);
        let (agent, standby) = answer.ok().map(|it| (it.agent, it.standby)).unzip();
        let pods = node.agents.iter();
        Self {
            node: node.name.clone(),
            pods: pods
                .map(|p| format!("{}/{}", p.namespace, p.name))
                .collect(),
            health,
            error,
            clock_offset_seconds: offset.map(Offset::seconds),
            clock_uncertainty_seconds: offset.map(Offset::uncertainty),
            agent,
            standby: standby.flatten(),
        }
    }

    fn cells(&self) -> Vec<Span> {
        let health = match self.health {
            Health::Healthy => Tone::Good.on(self.health),
            other => Tone::Bad.on(other.to_string().to_uppercase()),
        };
        let mut cells = vec![Span::from(&self.node), health];
        let Some(agent) = &self.agent else {
            return cells;
        };
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
        let (sizes, latency) = (agent.sizes, agent.latency);
        let endpoints = sizes.ready_endpoints + sizes.draining_endpoints + sizes.unusable_endpoints;
        let clock = self
            .clock_offset_seconds
            .zip(self.clock_uncertainty_seconds);
        let texts = [
            agent.version.clone(),
            or_dash(data_age(agent).map(|age| format!("{age:.0} s"))),
            sizes.services.to_string(),
            format!("{}/{endpoints}", sizes.ready_endpoints),
            or_dash(latency.map(|latency| duration(latency.p50_seconds))),
            or_dash(latency.map(|latency| duration(latency.p90_seconds))),
            or_dash(latency.map(|latency| duration(latency.p99_seconds))),
            agent.repairs.values().sum::<u64>().to_string(),
            agent.problems.len().to_string(),
            or_dash(clock.map(|(offset, uncertainty)| estimate(offset, uncertainty))),
        ];
        cells.extend(texts.map(Span::from));
        cells
    }

    fn problems(&self) -> impl Iterator<Item = (&str, Remark)> {
        let own = self.agent.iter().flat_map(|agent| &agent.problems);
        let doubt = self.error.as_deref().or(self.health.doubt());
        let all = chain(doubt, own.map(|problem| &*problem.message));
        all.map(|message| (&*self.node, message.into()))
    }

    /// What only the standby reports, but for the ports that it waits for.
    fn standbys_problems(&self) -> impl Iterator<Item = (&str, Remark)> {
        let is_known =
            |problem: &Problem| self.agent.iter().any(|it| it.problems.contains(problem));
        let all = self.standby.iter().flat_map(|standby| &standby.problems);
        let own = all.filter(move |problem| problem.kind != "bind" && !is_known(problem));
        own.map(|problem| (&*self.node, Remark::from(&problem.message)))
    }

    fn suspensions(&self) -> impl Iterator<Item = (&str, &Suspension)> {
        let all = self.agent.iter().flat_map(|agent| &agent.suspensions);
        all.map(|suspension| (&*self.node, suspension))
    }

    fn p99(&self) -> Option<f64> {
        Some(self.agent.as_ref()?.latency?.p99_seconds)
    }
}

impl Report for Overview {
    fn add_to(&self, page: &mut Page) {
        const HEADER: [&str; 12] = [
            "NODE", "HEALTH", "VERSION", "DATA AGE", "SERVICES", "READY", "P50", "P90", "P99",
            "REPAIRS", "PROBLEMS", "CLOCK",
        ];
        let mut rows = self.nodes.iter().collect_vec();
        let abridged = !self.all && rows.len() > Page::MOST_ITEMS;
        if abridged {
            let p99 = |row: &Row| row.p99().unwrap_or_default();
            rows.sort_by(|a, b| a.health.cmp(&b.health).then(p99(b).total_cmp(&p99(a))));
            rows.truncate(Page::MOST_ITEMS);
        }
        page.table(&HEADER, rows.into_iter().map(Row::cells));
        if abridged {
            let more = self.nodes.len() - Page::MOST_ITEMS;
            let text =
                format!("These are the least healthy and the slowest. --all shows {more} more.");
            page.line(Tone::Faint.on(text));
        }
        page.gap();
        let healths = group(self.nodes.iter().map(|row| (&*row.node, row.health)));
        let mut healths = healths
            .iter()
            .map(|g| format!("{} {}", g.nodes.len(), g.what));
        let total = count(self.nodes.len(), "node");
        page.line(format!("{total}: {}", healths.join(", ")));
        if abridged {
            self.add_totals(page);
        }
        let problems = group(self.nodes.iter().flat_map(Row::problems));
        page.list(Tone::Warning.on("Problems:"), &problems);
        let of_standbys = group(self.nodes.iter().flat_map(Row::standbys_problems));
        page.list(
            Tone::Warning.on("New agents that are standing by:"),
            &of_standbys,
        );
        let suspended = suspensions::merge(self.nodes.iter().flat_map(Row::suspensions));
        suspensions::add_to(page, &suspended);
    }
}

impl Overview {
    /// What the missing rows would have shown.
    fn add_totals(&self, page: &mut Page) {
        let rows = self.nodes.iter();
        let agents = rows.filter_map(|row| Some((&*row.node, row.agent.as_ref()?)));
        let versions = group(agents.clone().map(|(node, agent)| (node, &agent.version)));
        let describe = |g: &Group<_>| format!("{} on {}", g.what, g.nodes.len());
        let versions = versions.iter().map(describe).join(", ");
        let repairs: u64 = agents.flat_map(|(_, agent)| agent.repairs.values()).sum();
        page.line(format!("Versions: {versions}. Repairs: {repairs}"));
        if let Some(p99) = Spread::of(self.nodes.iter().filter_map(Row::p99)) {
            let [median, worst] = [p99.p50_seconds, p99.max_seconds].map(duration);
            page.line(format!(
                "P99: {median} on the median node, {worst} on the slowest"
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use serde_json::json;

    use super::*;
    use crate::clock::at;
    use crate::cluster::fixtures::suspension;
    use crate::fleet::health::status;

    fn row(number: u32) -> Row {
        let p99 = f64::from(number) / 1e6;
        let latency =
            json!({"samples": 9, "p50Seconds": 1e-4, "p90Seconds": 2e-4, "p99Seconds": p99});
        let answer = match number {
            301 => Err(Error::NoAgent),
            302 | 700 => Err(Error::Agent("nothing listens".into())),
            303 => Ok(json!({"dataAgeSeconds": {"services": 400.0}, "version": "1.2.2"})),
            304 => Ok(json!({"problems": [{"kind": "value", "message": "bad \x1b[2J"}]})),
            _ => Ok(json!({"latency": latency, "repairs": {"audit": number / 999}})),
        };
        let node = Node {
            name: format!("n{number:03}"),
            agents: Vec::new(),
        };
        let offset = Offset::sample(at(0), at(4), at(2));
        let answer = answer.map(|patch| Answer {
            agent: status(patch),
            offset,
            standby: None,
        });
        Row::new(&node, answer)
    }

    #[test]
    fn nodes_without_a_healthy_agent_stand_out() {
        let nodes = (300..305).map(row).collect();
        expect![[r#"
            NODE  HEALTH   VERSION  DATA AGE  SERVICES  READY  P50      P90      P99      REPAIRS  PROBLEMS  CLOCK
            n300  healthy  1.2.3    40 s      0         0/0    0.10 ms  0.20 ms  0.30 ms  0        0         3.00 ms ± 1.00 ms
            n301  NO AGENT
            n302  UNREACHABLE
            n303  STALE    1.2.2    400 s     0         0/0    -        -        -        0        0         3.00 ms ± 1.00 ms
            n304  healthy  1.2.3    40 s      0         0/0    -        -        -        0        1         3.00 ms ± 1.00 ms

            5 nodes: 2 healthy, 1 no agent, 1 unreachable, 1 stale

            Problems:
              n304: bad \u{1b}[2J
              n301: no agent
              n302: nothing listens
              n303: the agent is out of touch with the API server, so its data is stale
        "#]].assert_eq(&Overview { nodes, all: false }.page().to_string());
    }

    #[test]
    fn suspensions_are_merged_and_keep_their_first_time() {
        let observed = Suspension {
            observed: true,
            ..suspension("3", 0)
        };
        let mut nodes = vec![row(1), row(2)];
        nodes[0].agent.as_mut().unwrap().suspensions = vec![suspension("1", 4000), observed];
        nodes[1].agent.as_mut().unwrap().suspensions =
            vec![suspension("1", 2000), suspension("2", 3000)];
        let page = Overview { nodes, all: false }.page().to_string();
        expect![[r#"
            Suspended by failover:
              10.1.0.2:8080/TCP of shop/web, on n002 since 00:00:03 UTC: it refused a probe
              10.1.0.1:8080/TCP of shop/web, on n001, n002 since 00:00:02 UTC: it refused a probe

            Failover only observes, and would suspend:
              10.1.0.3:8080/TCP of shop/web, on n001 since 00:00:00 UTC: it refused a probe"#]]
        .assert_eq(&page.lines().skip(6).join("\n"));
    }

    #[test]
    fn a_thousand_nodes_fit_on_a_screen() {
        let overview = |all| {
            let nodes = (0..1000).map(row).collect();
            Overview { nodes, all }.page().to_string()
        };
        let page = overview(false);
        let words = |line: &str| line.split_whitespace().next().unwrap().to_owned();
        let first = page.lines().skip(1).take(6).map(words).join(" ");
        assert_eq!(first, "n301 n302 n700 n303 n999 n998");
        expect![[r#"
            These are the least healthy and the slowest. --all shows 980 more.

            1000 nodes: 996 healthy, 2 unreachable, 1 no agent, 1 stale
            Versions: 1.2.3 on 996, 1.2.2 on 1. Repairs: 1
            P99: 0.50 ms on the median node, 1.00 ms on the slowest

            Problems:
              n302, n700: nothing listens
              n304: bad \u{1b}[2J
              n301: no agent
              n303: the agent is out of touch with the API server, so its data is stale"#]]
        .assert_eq(&page.lines().skip(21).join("\n"));
        assert_eq!(
            overview(true)
                .lines()
                .filter(|l| l.starts_with('n'))
                .count(),
            1000
        );
    }
}
