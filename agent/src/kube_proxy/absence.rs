//! Decides when kube-proxy has gone for good.

use std::time::{Duration, Instant};

use super::Record;

/// How long there must be no sign of it before it is offered the port.
const QUIET: Duration = Duration::from_secs(3);

/// A kube-proxy that lacks its metrics port tries to bind it every five seconds.
const OFFER: Duration = Duration::from_secs(7);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    /// Leave the metrics port free. A kube-proxy that runs takes it, and so shows itself.
    OfferPort,
    RemoveRules,
}

/// Follows one set of rules, for as long as they exist.
#[derive(Debug)]
pub struct Absence {
    /// How long a kube-proxy that runs may take to follow a change.
    patience: Duration,
    sight: Sight,
    /// Since when nothing has spoken for a kube-proxy that runs.
    quiet_since: Option<Instant>,
    offered_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
enum Sight {
    Never,
    Visible,
    Lost(Instant),
}

impl Absence {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            sight: Sight::Never,
            quiet_since: None,
            offered_since: None,
        }
    }

    /// `visible` says whether its process, or one of its ports, can be seen now.
    pub fn step(&mut self, visible: bool, record: &Record, now: Instant) -> Step {
        self.sight = match (visible, self.sight) {
            (true, _) => Sight::Visible,
            (false, Sight::Visible) => Sight::Lost(now),
            (false, unchanged) => unchanged,
        };
        if self.may_be_running(record, now) {
            self.quiet_since = None;
            self.offered_since = None;
            return Step::Wait;
        }
        if now < *self.quiet_since.get_or_insert(now) + QUIET {
            return Step::Wait;
        }
        if now < *self.offered_since.get_or_insert(now) + OFFER {
            return Step::OfferPort;
        }
        Step::RemoveRules
    }

    /// One that has committed out of sight runs until it fails to follow a change. Until then
    /// its rules are up to date, and do no harm.
    fn may_be_running(&self, record: &Record, now: Instant) -> bool {
        let committed_unseen = match self.sight {
            Sight::Visible => return true,
            Sight::Never => record.last_commit().is_some(),
            Sight::Lost(lost) => record.last_commit().is_some_and(|commit| commit > lost),
        };
        let overdue = |since| now >= since + self.patience;
        committed_unseen && !record.unfollowed_since.is_some_and(overdue)
    }
}

#[cfg(test)]
mod tests {
    use sluice_proto::netlink::Family;

    use super::*;

    /// Takes a letter for each second: kube-proxy is `v`isible, it `c`ommits, `b`oth, or the
    /// cluster changes (`x`). Gives a letter for each step: `o`ffer and `R`emove.
    fn steps(history: &str) -> String {
        let mut absence = Absence::new(Duration::from_secs(5));
        let mut record = Record::default();
        let mut now = Instant::now();
        let step = |event| {
            now += Duration::from_secs(1);
            match event {
                'c' | 'b' => record.note_commit(Family::Ip, now),
                'x' => record.note_change(Family::Ip, now),
                _ => {}
            }
            match absence.step(matches!(event, 'v' | 'b'), &record, now) {
                Step::Wait => '.',
                Step::OfferPort => 'o',
                Step::RemoveRules => 'R',
            }
        };
        history.chars().map(step).collect()
    }

    #[test]
    fn rules_go_only_after_every_sign_has_failed() {
        for (case, history, expected) in [
            ("stopped before", "...........", "...oooooooR"),
            ("stops", "vb...........", ".....oooooooR"),
            ("runs and hangs", "vxvvvvvvvvvvvvvvvv", ".................."),
            ("takes the port", ".......vvvvvvv", "...oooo......."),
            (
                "idle out of sight",
                "c...................",
                "....................",
            ),
            (
                "follows out of sight",
                "cx...cx...cx...c....",
                "....................",
            ),
            (
                "stops out of sight",
                "cx...............",
                ".........oooooooR",
            ),
            (
                "restarts out of sight",
                "v.....c..........",
                "....oo...........",
            ),
        ] {
            assert_eq!(steps(history), expected, "{case}");
        }
    }
}
