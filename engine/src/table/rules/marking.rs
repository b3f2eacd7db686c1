//! Marks, while they pass `FORWARD`, the connections that kube-proxy's accept there would cover.
//!
//! The mark is kube-proxy's own, so its rule accepts them too for as long as it is there. It is
//! cleared at once: a tunnel's outer packet would inherit it, and be masqueraded for it.

use sluice_proto::nftables::Statement::{self, In};
use sluice_proto::nftables::{Chain, Hook};

use super::{RETURN, Rules, SetId, filter, goto, regular};
use crate::routing::Marking;

/// On either side of iptables' table `filter`.
const BEFORE_FILTER: i32 = -1;
const AFTER_FILTER: i32 = 1;

impl Rules<'_> {
    pub(super) fn marking(&self, marking: Marking) -> [Chain; 6] {
        let entrance = |name, priority, next| {
            let mut rules = self.rule(&[Statement::NotNew, RETURN]);
            // The proxy that translated it has set the mark, and still needs it.
            let offered = SetId::Offered.set();
            rules.extend(self.rule(&[In(offered.key, &offered), RETURN]));
            rules.extend(self.was_listed(SetId::Frontends, goto(next)));
            filter(name, Hook::Forward, priority, rules)
        };
        let decide = match marking.only_masqueraded {
            true => "mark-masqueraded",
            false => "set-mark",
        };
        let mark = goto("set-mark");
        [
            entrance("forward-early", BEFORE_FILTER, decide),
            entrance("forward-late", AFTER_FILTER, "clear-mark"),
            regular(
                "mark-masqueraded",
                [self.masquerading(mark.clone(), goto("mark-external"))],
            ),
            regular(
                "mark-external",
                [
                    self.was_listed(SetId::LocalOnly, RETURN),
                    self.rule(&[mark]),
                ],
            ),
            regular("set-mark", [self.rule(&[Statement::SetMark(marking.mark)])]),
            regular(
                "clear-mark",
                [self.rule(&[Statement::ClearMark(marking.mark)])],
            ),
        ]
    }
}
