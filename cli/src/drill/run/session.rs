//! The drill itself: start the traffic, roll, and watch until all is at rest.

use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use sluice_proto::admin::Pool;
use sluice_proto::drill::{Order, Report};
use tokio::time::{Interval, MissedTickBehavior};

use super::clean_up::despite_conflicts;
use super::client;
use super::link::Link;
use super::observer::Observer;
use super::preflight::Target;
use super::twin::Twin;
use crate::bypass;
use crate::clock::Offset;
use crate::context::Context;
use crate::drill::judge::baseline::Baseline;
use crate::drill::judge::findings::{Metadata, Observations};
use crate::drill::judge::progress::{self, End, MOST_OPERATIONS};
use crate::drill::judge::slow::SlowRequests;
use crate::drill::judge::timeline::Timeline;
use crate::drill::receipt::format::{Ending, Versions};
use crate::drill::record::{self, Record};
use crate::drill::workload::Workload;
use crate::error::{Error, Result, StopReason};
use crate::summary::count;
use crate::terminal::{self, Progress, Tone};

/// How often to decide. It has no part in the times.
const TICK: Duration = Duration::from_millis(50);

/// A sidecar's own connections can keep the client's flows from ever being quiet.
const LAST_FLOWS: Duration = Duration::from_secs(5);

struct Session<'a> {
    context: &'a Context,
    target: &'a Target<'a>,
    twin: Option<&'a Twin>,
    observer: Observer,
    link: Link,
    client_node: String,
    slow: SlowRequests,
    /// The last order about `--direct`.
    aim: Option<Order>,
    finished: bool,
    ticks: Interval,
}

/// An error means that no rollout was seen. What it has made is for the caller to remove.
pub async fn run(
    context: &Context,
    target: &Target<'_>,
    record: &Record,
) -> Result<(Metadata, Observations)> {
    let Some(lag) = target.setup.options.slow_routing else {
        return run_through(context, target, record, None).await;
    };
    let twin = Twin::start(context, target, lag).await?;
    let outcome = run_through(context, target, record, Some(&twin)).await;
    match (outcome, twin.stop().await) {
        (outcome, Ok(())) => outcome,
        (Ok((metadata, mut seen)), Err(error)) => {
            seen.end.1 += &format!(": {error}");
            Ok((metadata, seen))
        }
        (Err(_), Err(error)) => Err(Error::Unanswerable(error.to_string())),
    }
}

async fn run_through(
    context: &Context,
    target: &Target<'_>,
    record: &Record,
    twin: Option<&Twin>,
) -> Result<(Metadata, Observations)> {
    let stop = &context.stop;
    let routed = twin.map_or(&target.service, |twin| &twin.service);
    let mut observer = stop.or(Observer::start(context, target, routed)).await?;
    let mut metadata = stop.or(metadata(context, target, &observer)).await?;

    let nodes = client_nodes(context, &observer.timeline)?;
    let id = client::start(context, target, nodes).await?.id;
    let client_node = id.node.unwrap_or_default();
    let cluster_ip = routed.cluster_ips[0];
    let mut addresses = id.addresses.into_iter();
    let source = addresses.find(|ip| ip.is_ipv4() == cluster_ip.is_ipv4());
    if let Some(source) = source.filter(|_| target.setup.options.url.is_none()) {
        let follow = observer.follow_flows(target, &client_node, source);
        stop.or(follow).await?;
    }
    let link = stop.or(Link::open(context, &id.name)).await?;
    let plan = target.plan(cluster_ip).into();
    link.order(Order::Start { plan });

    metadata.settings.client_node.clone_from(&client_node);
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut slow = SlowRequests::default();
    slow.blind = observer.flow_node.is_none();
    let session = Session {
        context,
        target,
        twin,
        observer,
        link,
        client_node,
        slow,
        aim: None,
        finished: false,
        ticks,
    };
    Ok((metadata, session.conduct(record).await?))
}

/// Where the client may run, if not everywhere. Its connections are seen only on a node that is followed.
fn client_nodes<'a>(context: &Context, timeline: &'a Timeline) -> Result<Option<Vec<&'a str>>> {
    let nodes = timeline.history.nodes.iter();
    let followed = nodes.filter(|(_, node)| node.offset.is_some());
    let followed = followed.map(|(name, _)| name.as_str()).collect_vec();
    if followed.is_empty() {
        let why = timeline.unseen().map(|(_, why)| why).unique().join("; ");
        let message = format!("no node's agent can be followed: {why}");
        return Err(Error::Unanswerable(message));
    }
    let is_partial = is_narrowed(context) || timeline.unseen().next().is_some();
    Ok(is_partial.then_some(followed))
}

fn is_narrowed(context: &Context) -> bool {
    !context.options.node.is_empty() || context.options.node_selector.is_some()
}

async fn metadata(context: &Context, target: &Target<'_>, observer: &Observer) -> Result<Metadata> {
    let setup = target.setup;
    let cluster = &context.cluster;
    let pods = &observer.watch.pods;
    let mut bypasses = bypass::look_for(cluster, &[&target.service.name], pods).await;
    if setup.options.url.is_some() {
        bypasses.push("what answers at --url may choose pods itself".to_owned());
    }
    if is_narrowed(context) {
        bypasses.push("only the selected nodes were followed".to_owned());
    }
    Ok(Metadata {
        drill: setup.drill.clone(),

        settings: setup.settings(),
        versions: Versions {
            plugin: env!("CARGO_PKG_VERSION").to_owned(),
            agents: observer.journals.versions.iter().cloned().collect(),
            kubernetes: cluster.version().await?,
        },
        bypasses,
        publishes_unready: target.service.publishes_unready,
        pool: match target.service.is_internally_local {
            true => Pool::Local,
            false => Pool::Cluster,
        },
    })
}

impl Session<'_> {
    async fn conduct(mut self, record: &Record) -> Result<Observations> {
        let clock = self.context.clock;
        let started = clock.now();
        let baseline = self.until("checking the traffic", |this, now| {
            let timeline = &this.observer.timeline;
            let baseline = Baseline {
                options: this.target.setup.options,
                requests: &this.observer.requests,
                timeline,
                started,
                slow_ones_placed: this.slow.is_done(&old_pods(this.target, timeline)),
            };
            baseline.verdict(now)
        });
        baseline.await?.map_err(Error::Unanswerable)?;
        let excused = self.observer.requests.excuse();
        if excused > 0 {
            let failures = count(excused, "failure");
            let caveat = format!("left out: {failures} before the traffic ran clean");
            self.observer.timeline.caveats.insert(caveat);
        }

        let began = clock.now();
        self.observer.timeline.last_change = began;
        let ours = despite_conflicts(async || self.roll(record).await).await?;
        terminal::note(Tone::Faint.on(format!("The rollout of {} has begun.", ours.name)));
        let end = self.see_through(&ours).await.unwrap_or_else(cut_short);
        Ok(Observations {
            timeline: self.observer.timeline,
            requests: self.observer.requests,
            started,
            began,
            ended: clock.now(),
            end,
        })
    }

    /// The Deployment must still be the one that was inspected, and agreed to.
    async fn roll(&self, record: &Record) -> Result<Workload> {
        let cluster = &self.context.cluster;
        let before = &self.target.workload;
        let name = &before.name;
        let now = Workload::from(cluster.get::<Deployment>(name).await?);
        let same = now.uid == before.uid && now.spec.template == before.spec.template;
        if !same || now.spec.strategy != before.spec.strategy || now.is_paused() {
            let why = format!("the Deployment {name} has changed since the drill began");
            return Err(Error::Unanswerable(why));
        }
        let rolled: Deployment = cluster.patch(name, &record.roll(&now)).await?;
        Ok(rolled.into())
    }

    async fn see_through(&mut self, ours: &Workload) -> Result<End> {
        let limit = self.target.setup.options.max_errors;
        let end = self.until("rolling", |this, now| {
            let over = this.observer.requests.failures > limit;
            let why = || format!("more than {} failed", count(limit, "request"));
            let idle = progress::idle_seconds(&this.observer.timeline, now);
            let end = progress::ending(ours, this.observer.workload.as_ref(), idle);
            end.or_else(|| over.then(|| (Ending::Paused, why())))
        });
        let end = end.await?;
        if end.0 == Ending::Superseded {
            self.finish().await?;
            return Ok(end);
        }
        if end.0 == Ending::Paused {
            let cluster = &self.context.cluster;
            let pause = record::pause();
            cluster.patch::<Deployment>(&ours.name, &pause).await?;
        }
        match self.settle().await {
            // The pause stands, although its aftermath was not seen to the end.
            Err(error) if end.0 == Ending::Paused => {
                Ok((end.0, format!("{}; then {error}", end.1)))
            }
            outcome => outcome.map(|()| end),
        }
    }

    async fn settle(&mut self) -> Result<()> {
        let ended = self.context.clock.now();
        let lag = self.target.setup.options.slow_routing.unwrap_or_default();
        let settled = self.until("waiting for pods to end", |this, now| {
            progress::is_settled(&this.observer.timeline, ended, now, lag.as_secs_f64())
                .then_some(())
        });
        settled.await?;
        self.finish().await
    }

    async fn finish(&mut self) -> Result<()> {
        self.link.order(Order::Finish);
        let asked = Some(self.context.clock.now());
        let finished = self.until("finishing", |this, now| {
            // Conntrack's word on a connection comes by another way than the client's.
            let observer = &this.observer;
            let overdue = asked < Some(now - LAST_FLOWS);
            let heard = observer.flow_node.is_none() || observer.flows_quiet > asked || overdue;
            (this.finished && heard).then_some(())
        });
        finished.await
    }

    /// Takes in all news, until a decision is made.
    async fn until<T>(
        &mut self,
        doing: &str,
        decide: impl Fn(&Self, Timestamp) -> Option<T>,
    ) -> Result<T> {
        let progress = Progress::start();
        loop {
            tokio::select! {
                // Nothing is decided while news is still queued.
                biased;
                reason = self.context.stop.requested() => return Err(Error::Stopped(reason)),
                () = self.observer.listen() => {}
                report = self.link.next() => self.hear(report?)?,
                _ = self.ticks.tick() => {
                    let now = self.context.clock.now();
                    self.steer(now)?;
                    if let Some(decision) = decide(self, now) {
                        return Ok(decision);
                    }
                    let requests = &self.observer.requests;
                    let sent = count(requests.all.len(), "request");
                    progress.show(&format!("{doing}: {sent}, {} failed", requests.failures));
                }
            }
        }
    }

    fn hear(&mut self, (report, own): (Report, Offset)) -> Result<()> {
        // The client shares its node's clock. One offset for both keeps their events in order.
        let offset = self.observer.timeline.history.offset(&self.client_node);
        let same = |node: &Offset| {
            (node.seconds() - own.seconds()).abs() <= node.uncertainty() + own.uncertainty()
        };
        let offset = offset.filter(same).unwrap_or(own);
        match report {
            Report::Operation(operation) => self.observer.requests.add(operation, offset),
            Report::Dialled {
                line,
                mut connection,
            } => {
                connection.opened = offset.translate(connection.opened).middle();
                self.slow.opened(self.context.clock.now(), line, connection);
            }
            Report::Answered { until } => {
                self.observer.requests.answered_until = Some(offset.translate(until).middle());
            }
            Report::Closed { line } => self.slow.closed(line),
            Report::Finished => self.finished = true,
            Report::Failed { why } => {
                return Err(Error::Unanswerable(format!("the client pod: {why}")));
            }
            Report::Hello { .. } | Report::Time { .. } => {}
        }
        Ok(())
    }

    fn steer(&mut self, now: Timestamp) -> Result<()> {
        let requests = &self.observer.requests;
        let timeline = &self.observer.timeline;
        if self.twin.is_some_and(Twin::has_failed) {
            let why = "the twin's slices cannot be copied".to_owned();
            return Err(Error::Unanswerable(why));
        }
        if requests.all.len() > MOST_OPERATIONS {
            let why = format!("a drill holds {MOST_OPERATIONS} requests at most: lower --rate");
            return Err(Error::Unanswerable(why));
        }
        let pod_behind = |connection: &_| {
            let pod = requests.pod_behind(connection, &timeline.history)?;
            Some(pod.id.uid.clone())
        };
        let wanted = old_pods(self.target, timeline);
        for order in self.slow.orders(now, &wanted, pod_behind) {
            self.link.order(order);
        }
        if self.target.setup.options.direct {
            let addresses = timeline.targets();
            let aim = Order::Direct { addresses };
            if self.aim.as_ref() != Some(&aim) {
                self.link.order(aim.clone());
                self.aim = Some(aim);
            }
        }
        Ok(())
    }
}

/// The UIDs of those that are to have a slow request in hand.
fn old_pods<'a>(target: &Target, timeline: &'a Timeline) -> Vec<&'a str> {
    if target.setup.options.slow_path().is_none() {
        return Vec::new();
    }
    let staying = timeline.old_pods().filter(|pod| pod.deleted.is_none());
    staying.map(|pod| pod.id.uid.as_str()).collect()
}

fn cut_short(error: Error) -> End {
    match error {
        Error::Stopped(StopReason::Interrupted) => (Ending::Interrupted, "by a signal".to_owned()),
        Error::Stopped(StopReason::Timeout) => {
            (Ending::TimedOut, "--timeout has passed".to_owned())
        }
        error => (Ending::Broken, error.to_string()),
    }
}
