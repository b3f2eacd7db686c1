//! Moves one node. Both directions, and putting a node back, take the same steps.
//!
//! Ctrl-C is heeded only between steps, so that no step is left without its check.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;

use super::checks::{Checks, FROM_A_POD};
use super::claim::Claim;
use super::proxies::Proxies;
use super::{Run, daemon_set, wait};
use crate::error::{Error, Result};
use crate::migrate::node::{Assignment, Node, Proxy, Record};
use crate::migrate::plan::Move;
use crate::migrate::report::{Line, Outcome, Results, Step};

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
    proxies: Proxies<'a>,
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
            proxies: Proxies {
                run,
                node: &it.node.name,
            },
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
        // That run has removed the checks' pods, which may be all that has failed.
        if self.claim.is_held().await.is_ok_and(|is_held| !is_held) {
            return Outcome::TakenOver;
        }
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
        let patience = match self.proxies.is_any_ready().await? {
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

    async fn take_steps(&mut self, to: Proxy) -> Result<()> {
        let from = to.other();
        self.heed_stop()?;
        let first = if self.has_old_proxy {
            Assignment::Both
        } else {
            Assignment::Only(to)
        };
        self.assign(first, Some(&self.record)).await?;
        self.proxies
            .wait_until_serving(to, self.checks.as_mut())
            .await?;
        self.check_unless_putting_back().await?;
        self.say(Step::Started { proxy: to });

        self.heed_stop()?;
        self.assign(Assignment::Only(to), Some(&self.record))
            .await?;
        self.proxies.wait_until_gone(from).await?;
        self.check_unless_putting_back().await?;
        self.say(Step::Stopped { proxy: from });

        self.heed_stop()?;
        let Some(checks) = &self.checks else {
            // The record stays, so that a later run finishes.
            return Ok(());
        };
        self.claim.check().await?;
        self.proxies.remove_rules(from, checks).await?;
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
