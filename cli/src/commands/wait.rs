//! `wait`: blocks until every node sends to a pod, or none does.

mod connections;
mod judge;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde::Serialize;

use self::judge::{Finding, Goal, Subject};
use crate::cluster::pod::{Identity, Pod};
use crate::context::Context;
use crate::error::{Error, Result, StopReason, Verdict};
use crate::fleet::admin::Admin;
use crate::fleet::health::Health;
use crate::fleet::{self, Node};
use crate::summary::{Group, Remark, count, duration, group, names};
use crate::terminal::{Page, Progress, Report, Tone};
use crate::{bypass, options};

/// As `kubectl wait` has it.
pub const TIMEOUT: Duration = Duration::from_secs(30);

const PAUSE: Duration = Duration::from_millis(250);
/// Between the rounds that look for nodes and ask them all. The others ask those that held it up.
const FULL_ROUNDS: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The pod
    #[arg(value_name = "pod/NAME", value_parser = options::pod)]
    pod: String,
    /// What to wait for
    #[arg(long = "for", value_enum, value_name = "CONDITION")]
    goal: Goal,
}

struct Waiter<'a> {
    context: &'a Context,
    subject: Subject,
    nodes: BTreeMap<String, Watched>,
    /// What holds it up before any node does.
    obstacle: Option<String>,
}

struct Watched {
    node: Node,
    admin: Option<Admin>,
    finding: Finding,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let (began, cluster) = (Instant::now(), &context.cluster);
    let pod = cluster.get::<core::Pod>(&options.pod);
    let pod = context.stop.or(pod).await?;
    let mut waiter = Waiter {
        context,
        subject: Subject::new(options.goal, &cluster.namespace, pod.into()),
        nodes: BTreeMap::new(),
        obstacle: None,
    };
    let met = match waiter.wait().await {
        Err(Error::Stopped(StopReason::Timeout)) => false,
        outcome => outcome?,
    };
    let mut report = waiter.report(met, began.elapsed());
    let (services, pod) = (waiter.subject.service_names(), waiter.subject.pod.clone());
    report.caveats = bypass::look_for(cluster, &services, &[pod]).await;
    context.terminal.print(&report)?;
    Ok(Verdict::pass_if(met))
}

impl Waiter<'_> {
    async fn wait(&mut self) -> Result<bool> {
        let (stop, progress) = (&self.context.stop, Progress::start());
        let once = self.context.options.timeout == Some(Duration::ZERO);
        let mut last_full = None::<Instant>;
        loop {
            let full = last_full.is_none_or(|at| at.elapsed() >= FULL_ROUNDS);
            match stop.or(self.read_api(full)).await {
                Ok(()) => self.ask_nodes(full).await?,
                // An outage in the middle of a wait may pass.
                Err(error @ Error::Api { .. }) if !self.nodes.is_empty() => {
                    self.obstacle = Some(error.to_string());
                }
                Err(error) => return Err(error),
            }
            let holding = self.nodes.values().filter(|w| w.finding.holds()).count();
            last_full = match (self.obstacle.is_none() && holding == 0, full) {
                (met, _) if once => return Ok(met),
                (true, true) => return Ok(true),
                // A node that was done earlier may have changed since, or a new one have joined.
                (true, false) => None,
                (false, _) => {
                    progress.show(&format!("waiting for {}", count(holding, "node")));
                    stop.sleep(PAUSE).await?;
                    full.then(Instant::now).or(last_full)
                }
            };
        }
    }

    async fn read_api(&mut self, discover: bool) -> Result<()> {
        let (cluster, all) = (&self.context.cluster, self.context.cluster.here());
        let (pod, services, slices) = tokio::try_join!(
            cluster.find::<core::Pod>(&self.subject.pod.id.name),
            cluster.read::<core::Service, _>(&all),
            cluster.read::<EndpointSlice, _>(&all),
        )?;
        self.subject.update(pod.map(Pod::from), services, slices);
        if discover {
            let nodes = fleet::discover(self.context).await?;
            let mut known = std::mem::take(&mut self.nodes);
            for node in nodes {
                let unasked = || (None, Finding::Holds(StopReason::Timeout.to_string()));
                let old = known.remove(&node.name).map(|old| (old.admin, old.finding));
                let (admin, finding) = old.unwrap_or_else(unasked);
                let watched = Watched {
                    node,
                    admin,
                    finding,
                };
                self.nodes.insert(watched.node.name.clone(), watched);
            }
        }
        self.obstacle = self.subject.obstacle();
        Ok(())
    }

    async fn ask_nodes(&mut self, all: bool) -> Result<()> {
        let (context, subject) = (self.context, &self.subject);
        let due = self.nodes.values_mut().filter(|w| all || w.finding.holds());
        let mut due: Vec<_> = due.collect();
        let ask = async |watched: &mut &mut Watched| {
            let mut admin = match watched.admin.take() {
                Some(admin) => admin,
                None => Admin::open(context, &watched.node).await?,
            };
            let finding = examine(&mut admin, subject).await?;
            watched.admin = Some(admin);
            Ok(finding)
        };
        let findings = fleet::fan_out(context, &mut due, ask).await?;
        let mut outcome = Ok(());
        for (watched, finding) in due.into_iter().zip(findings) {
            match finding {
                // Its last answer says more than that this round was cut short.
                Err(error @ Error::Stopped(_)) => outcome = Err(error),
                Err(error) => watched.finding = Finding::Holds(error.to_string()),
                Ok(finding) => watched.finding = finding,
            }
        }
        if self.nodes.values().all(|w| w.finding == Finding::Exempt) {
            self.obstacle =
                Some("a traffic policy, a hint or its weight keeps every node from it".to_owned());
        }
        outcome
    }

    fn report(&self, met: bool, took: Duration) -> Outcome {
        let findings = || self.nodes.iter().map(|(name, w)| (&**name, &w.finding));
        let holding = findings().filter_map(|(node, finding)| match finding {
            Finding::Holds(why) => Some((node, Remark::from(why))),
            _ => None,
        });
        let connected = findings().filter_map(|(node, finding)| match finding {
            Finding::Connected(open) => Some((node, &open[..])),
            _ => None,
        });
        let connected = connections::count_once(connected).map(|(node, why)| (node, why.into()));
        let exempt = findings().filter(|(_, finding)| **finding == Finding::Exempt);
        Outcome {
            pod: self.subject.pod.id.clone(),
            condition: self.subject.goal,
            met,
            seconds: took.as_secs_f64(),
            nodes: self.nodes.len(),
            exempt_nodes: exempt.map(|(node, _)| node.to_owned()).collect(),
            may_fall_back: self.subject.may_fall_back(),
            obstacle: self.obstacle.clone(),
            holding: group(holding.chain(connected)),
            caveats: Vec::new(),
        }
    }
}

async fn examine(admin: &mut Admin, subject: &Subject) -> Result<Finding> {
    let addresses = &subject.pod.id.addresses;
    let (mut applied, mut listings) = (true, Vec::new());
    for &ip in addresses {
        let routing = admin.endpoint(ip).await?;
        applied &= routing.applied;
        listings.extend(routing.listings);
    }
    let health = Health::of(&admin.status().await?);
    let finding = subject.judge(health, applied, &listings);
    if subject.goal != Goal::Drained || finding.holds() {
        return Ok(finding);
    }
    let mut flows = Vec::new();
    for &ip in addresses {
        flows.push(admin.flows_to(ip).await?);
    }
    Ok(subject.judge_flows(&flows))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Outcome {
    pod: Identity,
    condition: Goal,
    met: bool,
    seconds: f64,
    nodes: usize,
    /// A Local policy or a hint keeps them from the pod.
    exempt_nodes: Vec<String>,
    may_fall_back: bool,
    obstacle: Option<String>,
    holding: Vec<Group<Remark>>,
    caveats: Vec<String>,
}

impl Report for Outcome {
    fn add_to(&self, page: &mut Page) {
        let (pod, goal, took) = (&self.pod.name, self.condition, duration(self.seconds));
        let done = self.nodes - self.exempt_nodes.len();
        let nodes = count(self.nodes, "node");
        page.line(match self.met {
            true => Tone::Good.on(format!(
                "pod/{pod} is {goal} on {done} of {nodes}, after {took}"
            )),
            false => Tone::Bad.on(format!("pod/{pod} is not confirmed as {goal} after {took}")),
        });
        if let Some(obstacle) = &self.obstacle {
            page.line(format!("  {obstacle}"));
        }
        if !self.exempt_nodes.is_empty() {
            let nodes = names(&self.exempt_nodes);
            page.line(format!(
                "  A Local policy or a hint keeps these from it: {nodes}"
            ));
        }
        if self.met && self.may_fall_back {
            page.line("  It still serves, so it gets traffic again if no other endpoint is ready.");
        }
        page.list(Tone::Bad.on("Held up by:"), &self.holding);
        bypass::add_to(page, &self.caveats);
    }
}
