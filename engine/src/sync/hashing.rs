//! Adds the rules that hash, once a Service needs them and the kernel is known to take them.

use std::time::Duration;

use rustix::io::Errno;

use super::support::{BETWEEN_REHEARSALS, Support, rehearse};
use super::turn::Turn;
use super::writer::Writer;
use crate::kernel::CommitError;

/// Until the rules are there, clients go to other endpoints than on the other nodes.
const AFTER_PASSING_FAILURE: Duration = Duration::from_secs(1);

pub fn find_support(support: &mut Support, writer: &mut Writer, turn: &mut Turn<'_>) {
    let routing = &turn.desired.routing;
    if !support.needs_rehearsal(routing.wants_hashing(), turn.began) {
        return;
    }
    let is_supported = match rehearse(routing.shapes(), |it| it.hashing = true, turn.kernel) {
        Ok(()) => {
            support.note_present();
            true
        }
        Err(error) if !may_pass(&error) => {
            let problem = format!(
                "Services are served without hashing, which needs the module nft_hash: {error}"
            );
            support.note_missing(problem, turn.began + BETWEEN_REHEARSALS);
            false
        }
        Err(error) => {
            let problem = format!("cannot tell whether the kernel can hash: {error}");
            return support.note_missing(problem, turn.began + AFTER_PASSING_FAILURE);
        }
    };
    let changes = turn.desired.set_hashing(is_supported);
    writer.plan_unjournalled(&changes);
}

fn may_pass(error: &CommitError) -> bool {
    match error {
        CommitError::Rejected(why) => why[0].errno == Errno::NOMEM,
        CommitError::Unconfirmed => true,
    }
}
