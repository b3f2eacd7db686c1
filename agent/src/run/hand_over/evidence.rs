//! Decides whether kube-proxy serves this node.

#[derive(Debug)]
pub struct Evidence {
    /// Its process or one of its ports is in sight, or it has committed during the hand-over.
    pub is_running: bool,
    /// One for each family in which Sluice serves a Service.
    pub families: Vec<FamilyEvidence>,
}

#[derive(Clone, Copy, Debug)]
pub struct FamilyEvidence {
    /// These may be what it left behind long ago.
    pub has_rules: bool,
    /// The kernel has announced a commit to those rules in this agent's time.
    pub has_committed: bool,
    /// The cluster has changed, and those rules have not.
    pub is_behind: bool,
    /// What its health port says. That counts only if the cluster has given it no cause to commit.
    pub reports_sync: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Serves,
    /// Its rules look right, and it could show on the health port that it keeps them so.
    NeedsHealthPort,
    /// Load balancers probe the health port, so the agent keeps it.
    DoesNotServe,
}

impl Evidence {
    pub fn verdict(&self) -> Verdict {
        let looks_right = |family: &FamilyEvidence| family.has_rules && !family.is_behind;
        if self.families.is_empty() || !self.families.iter().all(looks_right) {
            return Verdict::DoesNotServe;
        }
        let has_synced = |family: &FamilyEvidence| family.has_committed || family.reports_sync;
        match self.is_running && self.families.iter().all(has_synced) {
            true => Verdict::Serves,
            false => Verdict::NeedsHealthPort,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::{DoesNotServe, NeedsHealthPort, Serves};
    use super::*;

    fn family(facts: &str) -> FamilyEvidence {
        FamilyEvidence {
            has_rules: facts.contains("rules"),
            has_committed: facts.contains("committed"),
            is_behind: facts.contains("behind"),
            reports_sync: facts.contains("reports"),
        }
    }

    #[test]
    fn kube_proxy_serves_if_it_runs_and_its_rules_are_current_in_every_family() {
        for (is_running, families, verdict) in [
            (true, &["rules committed", "rules committed"][..], Serves),
            (true, &["rules committed", "rules reports"], Serves),
            (true, &["rules committed", "rules"], NeedsHealthPort),
            (false, &["rules committed"], NeedsHealthPort),
            (true, &["rules committed", "reports"], DoesNotServe),
            (true, &["rules committed behind reports"], DoesNotServe),
            (true, &["committed reports"], DoesNotServe),
            (true, &[], DoesNotServe),
        ] {
            let evidence = Evidence {
                is_running,
                families: families.iter().copied().map(family).collect(),
            };
            assert_eq!(evidence.verdict(), verdict, "{evidence:?}");
        }
    }
}
