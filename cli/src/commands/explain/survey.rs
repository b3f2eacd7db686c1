//! Asks the API and every node about all Services at once, and keeps only what is wrong.

mod findings;
mod report;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::time::Duration;

use self::findings::{Look, Round};
use self::report::Survey;
use crate::cluster::Selection;
use crate::context::Context;
use crate::error::{Error, Result, StopReason, Verdict};
use crate::fleet::admin::{Admin, Scope};
use crate::fleet::health::Health;
use crate::fleet::{self, Node};

const SECOND_LOOK: Duration = Duration::from_secs(1);

pub async fn run(context: &Context, nodes: &[Node], scope: Scope, all: bool) -> Result<Verdict> {
    let stop = &context.stop;
    let mut look = look_at(context, nodes, &scope).await?;
    if look.may_pass() {
        let again = async {
            stop.sleep(SECOND_LOOK).await?;
            stop.or(look_at(context, nodes, &scope)).await
        };
        match again.await {
            Err(Error::Stopped(StopReason::Timeout)) => look.is_hasty = true,
            second => look = second?.confirmed_by(&look),
        }
    }
    let report = Survey::new(scope, look, all);
    context.terminal.print(&report)?;
    Ok(Verdict::pass_if(report.is_sound()))
}

async fn look_at(context: &Context, nodes: &[Node], scope: &Scope) -> Result<Look> {
    let selection = match scope {
        Scope::Namespace(name) => Selection::within(name),
        Scope::All | Scope::Service(_) => Selection::default(),
    };
    let inventory = context
        .stop
        .or(context.cluster.inventory(&selection))
        .await?;
    // A misspelt namespace must not pass for a sound one.
    if inventory.is_empty() {
        let why = format!("Sluice routes no Service in {scope}");
        return Err(Error::Unanswerable(why));
    }
    let round = RefCell::new(Round::new(inventory, context.clock.now()));
    let ask = async |node: &Node| {
        let mut admin = Admin::open(context, node).await?;
        if let Some(doubt) = Health::of(&admin.status().await?).doubt() {
            return Err(Error::Agent(doubt.to_owned()));
        }
        let summaries = admin.summaries(scope).await?;
        let traffic = admin.traffic(scope).await?;
        round.borrow_mut().add(&node.name, &summaries, traffic);
        Ok(())
    };
    let outcomes = fleet::fan_out(context, nodes, ask).await?;
    let outcomes: Vec<_> = nodes.iter().map(|node| &*node.name).zip(outcomes).collect();
    Ok(round.into_inner().finish(&outcomes))
}
