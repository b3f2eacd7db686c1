//! A repair that looks only at the elements which another program has touched.

use tracing::warn;

use super::{Writer, report_sync};
use crate::problems::describe;
use crate::sync::batches::Written;
use crate::sync::output::Extent;
use crate::sync::repairs::Repair;
use crate::sync::ruleset;
use crate::sync::turn::Turn;
use crate::table::{Damage, Scope};

impl Writer {
    /// Does one step.
    pub(super) fn mend(&mut self, mut repair: Repair, turn: &mut Turn<'_>) {
        turn.begin_waiting();
        let began = turn.kernel.now();
        let written = match self.write_mending(&mut repair.damage, turn) {
            Ok(written) => written,
            Err(error) => {
                warn!("{}; reading the table back", describe(&error));
                self.ruleset.forget();
                return self.repairs.ask(repair.cause, turn.kernel.now());
            }
        };
        let now = turn.kernel.now();
        repair.took += now - began;
        repair.elements += written.elements;
        if !repair.damage.is_empty() {
            self.repairs.go_on_later(repair, now);
            return self.settle(written, turn);
        }
        let Repair { took, elements, .. } = repair;
        let families: Vec<_> = turn.desired.routing.families().collect();
        report_sync(&families, Extent::Full, took, false, turn);
        self.repairs.note(now, took, None);
        let wrong = match elements {
            0 => None,
            _ => repair.cause.count(&mut turn.state.counts),
        };
        self.settle(written, turn);
        if let Some(why) = wrong {
            let plural = if elements == 1 { "" } else { "s" };
            warn!("repaired the table after {why}: wrote {elements} element{plural} in {took:.1?}");
        }
    }

    fn write_mending(
        &mut self,
        damage: &mut Damage,
        turn: &mut Turn<'_>,
    ) -> Result<Written, ruleset::Error> {
        let scopes = self.ruleset.plan_mending(damage, turn)?;
        for scope in &scopes {
            if let Scope::Frontend(frontend) = *scope {
                self.pending().suspects().note_rerouted(frontend);
            }
        }
        Ok(self.ruleset.commit(turn)?)
    }
}
