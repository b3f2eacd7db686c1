//! Carries a plan out: it looks, asks, prepares, moves the nodes in batches, and concludes.

mod checks;
mod claim;
mod daemon_set;
mod look;
mod mover;
mod pods;
mod policy;
mod proxies;
mod throwaway;
mod wait;

use std::convert::Infallible;

use futures_util::future::join_all;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1 as core;
use serde_json::json;

use self::claim::Claim;
use self::mover::Mover;
use self::throwaway::Throwaway;
use super::node::Proxy;
use super::options::Options;
use super::plan::{Change, Move, Plan};
use super::report::{Line, Preview, Summary};
use super::survey::{KUBE_SYSTEM, Survey};
use crate::context::Context;
use crate::error::{Error, Result, Verdict};
use crate::terminal::{self, Tone};

/// What every part of a run works with.
struct Run<'a> {
    context: &'a Context,
    options: &'a Options,
    survey: &'a Survey,
    throwaway: Throwaway<'a>,
}

pub async fn run(context: &Context, options: &Options) -> Result<Verdict> {
    let (survey, plan) = context.stop.or(make_plan(context, options)).await?;
    if options.target() == Proxy::Sluice && survey.sluice.is_none() {
        let why = "Sluice is not installed; `migrate --dry-run --image IMAGE` prints the command for that";
        if !options.dry_run || options.image.is_none() {
            return Err(Error::Unanswerable(why.to_owned()));
        }
    }
    let run = Run {
        context,
        options,
        survey: &survey,
        throwaway: Throwaway::new(context, &survey, plan.to),
    };
    let outcome = run.look_and_move(&plan).await;
    let removed = run.throwaway.remove_own().await;
    outcome.and_then(|verdict| removed.map(|()| verdict))
}

async fn make_plan(context: &Context, options: &Options) -> Result<(Survey, Plan)> {
    let survey = Survey::take(context).await?;
    let is_narrowed = !context.options.node.is_empty() || context.options.node_selector.is_some();
    let plan = Plan::new(&survey, options.target(), !is_narrowed);
    let plan = plan.map_err(|why| Error::Unanswerable(format!("cannot migrate: {why}")))?;
    Ok((survey, plan))
}

impl Run<'_> {
    fn kube_proxy(&self) -> &DaemonSet {
        let set = self.survey.kube_proxy.as_ref();
        set.expect("no plan is made without it")
    }

    async fn look_and_move(&self, plan: &Plan) -> Result<Verdict> {
        let Self {
            context, options, ..
        } = self;
        if !options.dry_run {
            context.stop.or(self.require_permissions()).await?;
        }
        let mut preview = Preview::new(plan, plan.describe(self.survey, options.batch_size.get()));
        if plan.to == Proxy::Sluice {
            look::add_to(&mut preview, self, plan).await?;
        }
        if options.dry_run {
            context.terminal.print(&preview)?;
            if preview.steps.is_empty() {
                terminal::note("Nothing would change.");
            }
            return Ok(Verdict::pass_if(
                preview.is_safe(false) && plan.stuck.is_empty() && plan.inconclusive.is_none(),
            ));
        }
        let steps = std::mem::take(&mut preview.steps);
        context.terminal.stream(&Line::Preview(&preview))?;
        if !preview.is_safe(options.force) {
            let advice = match preview.is_safe(true) {
                true => "Nothing was changed. --force accepts the loss.",
                false => "Nothing was changed.",
            };
            terminal::note(Tone::Bad.on(advice));
            return Ok(Verdict::Fail);
        }
        if !steps.is_empty() {
            terminal::note_steps("The migration will:", &steps);
            if !options.yes {
                context.confirm("Begin?").await?;
            }
        }

        let claim = Claim::take(context, self.throwaway.id()).await?;
        let summary = tokio::select! {
            summary = self.carry_out(plan, &claim) => summary,
            never = self.acknowledge_stop() => match never {},
        };
        let released = claim.release().await;
        let summary = summary?;
        context.terminal.stream(&Line::Summary(&summary))?;
        released?;
        context.stop.check()?;
        Ok(Verdict::pass_if(summary.is_whole()))
    }

    async fn acknowledge_stop(&self) -> Infallible {
        self.context.stop.requested().await;
        terminal::note(
            "Stopping once the steps under way are checked. Another Ctrl-C stops at once.",
        );
        std::future::pending().await
    }

    async fn require_permissions(&self) -> Result<()> {
        let cluster = &self.context.cluster;
        cluster.require::<core::Node>(&["patch"]).await?;
        for namespace in [KUBE_SYSTEM, &self.survey.namespace()] {
            let cluster = cluster.within(namespace);
            cluster.require::<DaemonSet>(&["patch"]).await?;
            cluster
                .require::<core::Pod>(&["create", "patch", "delete"])
                .await?;
        }
        Ok(())
    }

    async fn carry_out(&self, plan: &Plan, claim: &Claim<'_>) -> Result<Summary> {
        self.throwaway.remove_others().await?;
        daemon_set::finish_interrupted(self).await?;
        self.apply(&plan.preparation, claim).await?;
        let mut summary = Summary::new(plan);
        let (first, rest) = plan.moves.split_at(plan.moves.len().min(1));
        for batch in [first]
            .into_iter()
            .chain(rest.chunks(self.options.batch_size.get()))
        {
            let move_one = async |it: &Move| {
                let peer = plan.peer_of(&it.node, batch);
                Mover::new(self, claim, it, peer).run(plan.to).await
            };
            let outcomes = join_all(batch.iter().map(move_one)).await;
            let goes_on = outcomes.iter().all(|it| it.lets_run_go_on(plan.to));
            summary.add(batch, outcomes);
            if !goes_on || self.context.stop.check().is_err() {
                return Ok(summary);
            }
        }
        // Nodes may have joined meanwhile, and a manager may have undone the changes.
        let (_, now) = make_plan(self.context, self.options).await?;
        summary.add_what_is_left(&now);
        if now.moves.is_empty() && !now.conclusion.is_empty() {
            self.apply(&now.conclusion, claim).await?;
            summary.concluded = true;
        }
        Ok(summary)
    }

    async fn apply(&self, changes: &[Change], claim: &Claim<'_>) -> Result<()> {
        for change in changes {
            claim.check().await?;
            match change {
                Change::Label(node, labels) => {
                    let patch = json!({"metadata": {"labels": labels}});
                    self.context
                        .cluster
                        .patch::<core::Node>(node, &patch)
                        .await?;
                }
                Change::Place(proxy, placement) => {
                    daemon_set::place(self, *proxy, placement).await?
                }
            }
        }
        Ok(())
    }
}
