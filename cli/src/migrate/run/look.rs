//! The dry run on each node that is to move to Sluice.

use futures_util::{StreamExt, stream};
use sluice_proto::migrate::DryRun;

use super::pods::{self, Source};
use super::{Run, daemon_set, throwaway, wait};
use crate::error::{Error, Result};
use crate::migrate::plan::{Move, Plan};
use crate::migrate::report::Preview;
use crate::migrate::survey::KUBE_SYSTEM;
use crate::summary::count;
use crate::terminal::Progress;

pub async fn add_to(preview: &mut Preview, run: &Run<'_>, plan: &Plan) -> Result<()> {
    // Where kube-proxy has stopped, its rules say nothing any more.
    let moves = Vec::from_iter(plan.moves.iter().filter(|it| it.has_old_proxy));
    let (Some(first), Some(source)) = (moves.first(), daemon_set::source(run)) else {
        return Ok(());
    };
    let look = async |it: &&Move| {
        run.context.stop.check()?;
        match run.survey.sluice.is_some() {
            true => as_installed(run, &source, &it.node.name).await,
            false => as_kube_proxy(run, &source, &it.node.name).await,
        }
    };
    let at_each = async {
        let (total, progress) = (count(moves.len(), "node"), Progress::start());
        let mut looks = stream::iter(&moves)
            .map(look)
            .buffered(run.context.options.concurrency.get());
        let mut outcomes = Vec::new();
        while let Some(outcome) = looks.next().await {
            outcomes.push(outcome);
            progress.show(&format!("looked at {} of {total}", outcomes.len()));
        }
        outcomes
    };
    // The chart's settings may differ from kube-proxy's, in ways that no frontend shows.
    let of_kube_proxy = async {
        run.survey.sluice.as_ref()?;
        Some(as_kube_proxy(run, &source, &first.node.name).await)
    };
    let (outcomes, of_kube_proxy) = tokio::join!(at_each, of_kube_proxy);
    run.context.stop.check()?;
    for (it, outcome) in moves.iter().zip(outcomes) {
        match outcome {
            Err(error) if error.is_fatal() => return Err(error),
            outcome => preview.add_node(&it.node.name, outcome),
        }
    }
    match (of_kube_proxy, &run.options.image) {
        (Some(theirs), _) => preview.compare_settings(theirs),
        (None, Some(image)) => {
            preview.add_helm_line(image, run.options.image_pull_secret.as_deref())
        }
        (None, None) => {}
    }
    Ok(())
}

async fn as_installed(run: &Run<'_>, source: &Source, node: &str) -> Result<DryRun> {
    let sluice = run.survey.sluice.as_ref().expect("it is installed");
    let pod = pods::dry_run_as_installed(sluice, source, node);
    dry_run(run, &run.survey.namespace(), source, pod).await
}

async fn as_kube_proxy(run: &Run<'_>, source: &Source, node: &str) -> Result<DryRun> {
    let pod =
        pods::dry_run_as_kube_proxy(run.kube_proxy(), source, node).map_err(Error::Unanswerable)?;
    dry_run(run, KUBE_SYSTEM, source, pod).await
}

async fn dry_run(
    run: &Run<'_>,
    namespace: &str,
    source: &Source,
    pod: serde_json::Value,
) -> Result<DryRun> {
    let cluster = run.context.cluster.within(namespace);
    let what = format!("the dry run, from {},", source.image);
    let name = run.throwaway.create_pod(&cluster, pod).await?;
    let log = throwaway::log_at_the_end(&cluster, &what, &name);
    let log = run.context.stop.or(log).await?;
    let report = log.lines().find_map(|line| serde_json::from_str(line).ok());
    report.ok_or_else(|| {
        let words = wait::last_line(&log);
        Error::Unanswerable(format!("{what} gave no report{words}"))
    })
}
