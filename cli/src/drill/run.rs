//! A drill from start to end.
//!
//! [`preflight`] and [`confirm`] come before any change, [`session`] makes the changes and watches,
//! and [`clean_up`] puts them back.

mod clean_up;
mod client;
mod confirm;
mod link;
mod observer;
mod preflight;
mod sample;
mod session;
mod twin;

use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Namespace};

use self::clean_up::Steps;
use self::confirm::Prompt;
use self::preflight::{Setup, Target};
use self::sample::Sample;
use crate::cluster::{may_exist, random_name};
use crate::context::Context;
use crate::drill::judge::findings::{self, Metadata, Observations};
use crate::drill::options::Options;
use crate::drill::receipt::file::{self, Files};
use crate::drill::receipt::format::Ending;
use crate::drill::record::Pause;
use crate::error::{Error, Result, StopReason, Verdict};
use crate::terminal::{self, Terminal, Tone};

pub const TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// What was seen if the roll was begun, and how putting things back went.
type Outcome = (Result<(Metadata, Observations)>, Steps);

pub async fn run(context: &Context, options: &Options) -> Result<Verdict> {
    if options.cleanup {
        return clean_up::run(context, options).await;
    }
    let drill = random_name("sluice-drill");
    let files = Files::at(options.receipt.as_deref().unwrap_or(drill.as_ref()))?;
    let stop = &context.stop;
    let setup = stop.or(Setup::gather(context, options, drill)).await?;
    let outcome = match (&options.deployment, options.sample) {
        (Some(name), _) => {
            let target = stop.or(Target::inspect(context, &setup, name)).await?;
            let prompt = Prompt::new(&setup, &target.subject, &target.workload, &files);
            if !prompt.is_confirmed(context, options).await? {
                return Ok(Verdict::Pass);
            }
            drill_deployment(context, &target).await
        }
        (None, reaction) => {
            let sample = Sample::new(&setup, reaction.expect("the flags' group has one"));
            let allowed = context.cluster.require::<Namespace>(&["create", "delete"]);
            stop.or(allowed).await?;
            let (subject, workload) = sample.preview();
            let prompt = Prompt::new(&setup, &subject, &workload, &files);
            if !prompt.is_confirmed(context, options).await? {
                return Ok(Verdict::Pass);
            }
            drill_sample(context, &setup, &sample).await
        }
    };
    conclude(context.terminal, outcome, &files)
}

/// Needs no cluster.
pub fn show(terminal: Terminal, path: &Path, options: &Options) -> Result<Verdict> {
    let receipt = file::read(path)?;
    if let Some(prefix) = &options.receipt {
        Files::at(prefix)?.write(&receipt)?;
    }
    terminal.print(&receipt)?;
    Ok(Verdict::pass_if(receipt.passed))
}

async fn drill_deployment(context: &Context, target: &Target<'_>) -> Outcome {
    let record = target.record(context.clock.now());
    let cluster = &context.cluster;
    let written = cluster.create::<ConfigMap>(&record.config_map()).await;
    let is_ours = may_exist(&written);
    let seen = match written {
        Ok(_) => session::run(context, target, &record).await,
        Err(error) if error.is_status(409) => Err(preflight::taken(&target.subject)),
        Err(error) => Err(error),
    };
    if !is_ours {
        return (seen, Steps::default());
    }
    let pause = match &seen {
        Ok((_, seen)) if seen.end.0 == Ending::Paused => Pause::Keep,
        _ => Pause::Lift,
    };
    (seen, clean_up::after(cluster, &record, pause).await)
}

/// The namespace takes all else with it.
async fn drill_sample(context: &Context, setup: &Setup<'_>, sample: &Sample) -> Outcome {
    let inside = Context {
        cluster: context.cluster.within(&sample.namespace),
        ..context.clone()
    };
    let work = async {
        sample.deploy(&inside).await?;
        let inspect = Target::inspect(&inside, setup, sample::NAME);
        let target = inside.stop.or(inspect).await?;
        session::run(&inside, &target, &target.record(inside.clock.now())).await
    };
    let seen = work.await;
    let steps = clean_up::namespace(&context.cluster, &sample.namespace).await;
    (seen, steps)
}

fn conclude(terminal: Terminal, (seen, steps): Outcome, files: &Files) -> Result<Verdict> {
    let (metadata, seen) = seen.inspect_err(|_| steps.complain())?;
    let receipt = findings::receipt(metadata, seen, steps.words.clone());
    // Each is tried, so that one place is enough to keep what was found.
    let written = files.write(&receipt);
    let printed = terminal.print(&receipt);
    if written.is_ok() {
        terminal::note(Tone::Faint.on(format!("The receipt is in {files}.")));
    }
    steps.outcome().and(written).and(printed)?;
    match receipt.rollout.ending {
        Ending::Interrupted => Err(Error::Stopped(StopReason::Interrupted)),
        Ending::Broken => Err(Error::Unanswerable(receipt.rollout.detail)),
        _ => Ok(Verdict::pass_if(receipt.passed)),
    }
}
