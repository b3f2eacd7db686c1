//! Moves one node. Both directions, and putting a node back, take the same steps.
//!
//! Ctrl-C is heeded only between steps, so that no step is left without its check.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;

use super::checks::{Checks, FROM_A_POD};
use super::claim::Claim;
use super::wait::{self, why_not_ready};
use super::{Run, daemon_set, pods};
use crate::error::{Error, Result};
use crate::migrate::node::{Assignment, Node, Proxy, Record};
use crate::migrate::plan::Move;
use crate::migrate::report::{Line, Outcome, Results, Step};
use crate::migrate::survey::KUBE_SYSTEM;

/// For a new Service to reach the node. A path that has not worked by then is not checked.
const FIRST_ANSWER: Duration = Duration::from_secs(15);

/// How long a path that has worked may fail, before it counts as broken.
const OUTAGE: Duration = Duration::from_secs(5);

const PAUSE: Duration = Duration::from_millis(250);

pub struct Mover<'a> {
    run: &'a Run<'a>,
    claim: &'a Claim<'a>,
    node: &'a Node,
    peer: Option<&'a Node>,
    /// Whether the old proxy is assigned to the node.
    has_old_proxy: bool,
    record: Record,
    /// The paths that must work after each step.
    expected: BTreeSet<String>,
    /// `None` on the way back, if they cannot be made.
    checks: Option<Checks>,
    is_putting_back: bool,
}

impl<'a> Mover<'a> {
    pub fn new(
        run: &'a Run<'a>,
        claim: &'a Claim<'a>,
        it: &'a Move,
        peer: Option<&'a Node>,
    ) -> Self {
        Self {
            run,
            claim,
            node: &it.node,
            peer,
            has_old_proxy: it.has_old_proxy,
            record: it.node.record.clone().unwrap_or_default(),
            expected: BTreeSet::new(),
            checks: None,
            is_putting_back: false,
        }
    }

    pub async fn run(mut self, to: Proxy) -> Outcome {
        let outcome = match self.begin(to).await {
            Ok(()) => self.move_or_put_back(to).await,
            Err(Error::Stopped(_)) => Outcome::Waiting,
            Err(error) => Outcome::Unchanged {
                reason: error.to_string(),
            },
        };
        if let Some(checks) = self.checks {
            // The run tries again at its end, and reports a failure then.
            let _ = checks.remove().await;
        }
        outcome
    }

    async fn move_or_put_back(&mut self, to: Proxy) -> Outcome {
        let reason = match self.take_steps(to).await {
            Ok(()) if self.checks.is_some() => return Outcome::Moved,
            Ok(()) => return Outcome::NotCleanedUp,
            Err(Error::Stopped(_)) => return Outcome::Interrupted,
            Err(error) => error.to_string(),
        };
        self.say(Step::PuttingBack { reason: &reason });
        self.is_putting_back = true;
        self.has_old_proxy = true;
        match self.take_steps(to.other()).await {
            Ok(()) => Outcome::PutBack { reason },
            Err(error) => Outcome::Unfinished {
                reason: format!("{reason}; and on the way back: {error}"),
            },
        }
    }

    async fn begin(&mut self, to: Proxy) -> Result<()> {
        let outcome = self.start_checks().await;
        match (outcome, to) {
            (Ok(()), Proxy::Sluice) => {
                // Not so on the way back: Sluice may be what has broken them.
                self.expected.extend(self.record.worked.iter().cloned());
                let has_pods_path = self
                    .expected
                    .iter()
                    .any(|path| path.starts_with(FROM_A_POD));
                if !has_pods_path && !self.run.options.force {
                    let why = "no pod reaches a throwaway Service even now, so the steps cannot be \
                               checked; --force goes on without that";
                    return Err(Error::Unanswerable(why.to_owned()));
                }
                Ok(())
            }
            // Nothing about Sluice may stand in the way back.
            (Err(error), Proxy::KubeProxy) if !matches!(error, Error::Stopped(_)) => {
                self.checks = None;
                self.say(Step::Unchecked {
                    reason: &error.to_string(),
                });
                Ok(())
            }
            (outcome, _) => outcome,
        }
    }

    /// Also finds out which paths work.
    async fn start_checks(&mut self) -> Result<()> {
        if !self.node.ready {
            return Err(Error::Unanswerable("the node is not ready".to_owned()));
        }
        let mut outcome = Err(Error::Unanswerable(
            "no image of Sluice is known".to_owned(),
        ));
        for source in daemon_set::sources(self.run).await? {
            outcome = Checks::start(self.run, &source, self.node, self.peer).await;
            // That is what a pod gives whose image does not start.
            if !matches!(outcome, Err(Error::Unanswerable(_))) {
                break;
            }
        }
        self.checks = Some(outcome?);
        // Without a proxy that works, waiting would only put off the one that does.
        let patience = match self.has_ready_proxy().await? {
            true => FIRST_ANSWER,
            false => Duration::ZERO,
        };
        let all_work = |results: &Results| results.values().all(Option::is_none);
        let results = self
            .run
            .context
            .stop
            .or(self.try_until(patience, all_work))
            .await?;
        self.note_working(&results);
        self.say(Step::Checked { paths: &results });
        Ok(())
    }

    async fn has_ready_proxy(&self) -> Result<bool> {
        let pods_of = |proxy| daemon_set::pods_on(self.run, proxy, &self.node.name);
        let pods = [
            pods_of(Proxy::Sluice).await?,
            pods_of(Proxy::KubeProxy).await?,
        ];
        Ok(pods.iter().flatten().any(|pod| pod.ready))
    }

    async fn take_steps(&mut self, to: Proxy) -> Result<()> {
        let from = to.other();
        self.heed_stop()?;
        let first = if self.has_old_proxy {
            Assignment::Both
        } else {
            Assignment::Only(to)
        };
        self.assign(first, Some(&self.record)).await?;
        self.wait_until_serving(to).await?;
        self.check_unless_putting_back().await?;
        self.say(Step::Started { proxy: to });

        self.heed_stop()?;
        self.assign(Assignment::Only(to), Some(&self.record))
            .await?;
        self.wait_until_gone(from).await?;
        self.check_unless_putting_back().await?;
        self.say(Step::Stopped { proxy: from });

        self.heed_stop()?;
        let Some(checks) = &self.checks else {
            // The record stays, so that a run with a working image finishes.
            return Ok(());
        };
        self.claim.check().await?;
        match from {
            Proxy::Sluice => checks.remove_sluices_tables().await?,
            Proxy::KubeProxy => self.remove_kube_proxys_rules(checks).await?,
        }
        let paths = &self.check().await?;
        self.assign(Assignment::Only(to), None).await?;
        self.say(Step::CleanedUp { proxy: from, paths });
        Ok(())
    }

    fn heed_stop(&self) -> Result<()> {
        match self.is_putting_back {
            true => Ok(()),
            false => self.run.context.stop.check(),
        }
    }

    async fn assign(&self, assignment: Assignment, record: Option<&Record>) -> Result<()> {
        let (cluster, patch) = (&self.run.context.cluster, assignment.patch(record));
        wait::until("a write to the Node", async || {
            self.claim.check().await?;
            cluster.patch::<core::Node>(&self.node.name, &patch).await?;
            Ok(Ok(()))
        })
        .await
    }

    async fn wait_until_serving(&mut self, proxy: Proxy) -> Result<()> {
        let awaited = match (&mut self.checks, proxy) {
            (Some(checks), Proxy::KubeProxy) => checks.new_service(self.run).await?,
            _ => Vec::new(),
        };
        let Some(set) = self.run.survey.daemon_set(proxy) else {
            return Err(Error::Unanswerable(format!("{proxy} is not installed")));
        };
        let (what, cluster) = (proxy.to_string(), daemon_set::cluster_of(self.run, set));
        wait::until(&what, async || {
            let pods = daemon_set::pods_on(self.run, proxy, &self.node.name).await?;
            // Beside one that is ending, an agent would be ready without having written.
            if pods.iter().any(|pod| pod.deleting) {
                return Ok(Err("an earlier pod is still ending".to_owned()));
            }
            match (pods.iter().max_by_key(|pod| pod.ready), &self.checks) {
                (None, _) => Ok(Err("its DaemonSet has made no pod for the node".to_owned())),
                (Some(pod), _) if !pod.ready => why_not_ready(&cluster, &what, pod).await,
                // kube-proxy is ready as soon as it runs.
                (_, Some(checks)) if proxy == Proxy::KubeProxy => {
                    let served = checks.kube_proxy_rules().await?.addresses;
                    let serves = awaited.iter().all(|address| served.contains(address));
                    Ok(serves
                        .then_some(())
                        .ok_or("it has not written its rules".to_owned()))
                }
                _ => Ok(Ok(())),
            }
        })
        .await
    }

    async fn wait_until_gone(&self, proxy: Proxy) -> Result<()> {
        // An agent that cannot see kube-proxy's rules, as with legacy iptables, uses all of it.
        let set = self.run.survey.daemon_set(proxy).map(pods::template);
        let grace = set.and_then(|it| it["spec"]["terminationGracePeriodSeconds"].as_u64());
        let patience = wait::PATIENCE + Duration::from_secs(grace.unwrap_or(0));
        wait::within(patience, &format!("{proxy} to stop"), async || {
            let pods = daemon_set::pods_on(self.run, proxy, &self.node.name).await?;
            Ok(pods
                .is_empty()
                .then_some(())
                .ok_or("its pod is still there".to_owned()))
        })
        .await
    }

    async fn remove_kube_proxys_rules(&self, checks: &Checks) -> Result<()> {
        let Run {
            context,
            survey,
            throwaway,
            ..
        } = self.run;
        let rules = checks.kube_proxy_rules().await?;
        let mut said = String::new();
        // Beside Calico the agent removes the rules, and leaves the table that Calico looks for.
        if !rules.needed_by_calico {
            let set = survey
                .kube_proxy
                .as_ref()
                .expect("no plan is made without it");
            let pod = pods::kube_proxy_cleanup(set, &self.node.name, rules.in_ipvs_mode);
            let cluster = context.cluster.within(KUBE_SYSTEM);
            said = wait::last_line(
                &throwaway
                    .complete(&cluster, "kube-proxy --cleanup", pod)
                    .await?,
            );
        }
        // Its exit code says little: it fails for a mode that was never used, and skips one silently.
        wait::until("kube-proxy's rules to go", async || {
            let left = checks.kube_proxy_rules().await?.addresses.len();
            Ok((left == 0)
                .then_some(())
                .ok_or(format!("they still serve {left} frontends{said}")))
        })
        .await
    }

    /// What made the node go back lasts until the clean-up.
    async fn check_unless_putting_back(&mut self) -> Result<()> {
        match self.is_putting_back {
            true => Ok(()),
            false => self.check().await.map(drop),
        }
    }

    /// Fails if a path that has worked no longer does.
    async fn check(&mut self) -> Result<Results> {
        let expected = &self.expected;
        let broken = |results: &Results| {
            let failures = results
                .iter()
                .filter_map(|(path, why)| Some((path, why.as_ref()?)));
            let broken = failures.filter(|(path, _)| expected.contains(*path));
            broken
                .map(|(path, why)| format!("{path}: {why}"))
                .join("; ")
        };
        let results = self
            .try_until(OUTAGE, |results| broken(results).is_empty())
            .await?;
        let broken = broken(&results);
        self.note_working(&results);
        match broken.is_empty() {
            true => Ok(results),
            false => Err(Error::Unanswerable(format!(
                "connections no longer work {broken}"
            ))),
        }
    }

    async fn try_until(
        &self,
        patience: Duration,
        is_good: impl Fn(&Results) -> bool,
    ) -> Result<Results> {
        let Some(checks) = &self.checks else {
            return Ok(Results::new());
        };
        let began = Instant::now();
        loop {
            let is_last = began.elapsed() >= patience;
            let results = checks.try_paths().await?;
            if is_last || is_good(&results) {
                return Ok(results);
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    fn note_working(&mut self, results: &Results) {
        let working = results.iter().filter(|(_, failure)| failure.is_none());
        self.expected.extend(working.map(|(path, _)| path.clone()));
        self.record.worked.extend(self.expected.iter().cloned());
    }

    /// A reader that has gone is no reason to leave a node halfway. The summary reports it.
    fn say(&self, step: Step<'_>) {
        let node = &self.node.name;
        let _ = self.run.context.terminal.stream(&Line::Step { node, step });
    }
}
