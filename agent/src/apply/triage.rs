//! What to do about a batch that the kernel rejected.
//!
//! A rejection costs milliseconds, so batches are never bisected: each error
//! names its message, and so its Service.

use rustix::io::Errno;
use sluice_engine::kernel::Rejection;
use sluice_engine::routing::ObjectName;
use sluice_engine::table::Scope;

/// Who is at fault when something is missing, or is there already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// Someone has changed the table.
    Drift,
    /// The Service: reading the table back has not helped. A kernel that lacks
    /// an expression also says `ENOENT`.
    Service,
}

#[derive(Debug, PartialEq)]
pub enum Remedy {
    Retry,
    /// Commit the rest. Each Service comes with its reason.
    SetAside(Vec<(ObjectName, String)>),
    ReadBack,
}

pub fn triage(
    rejections: &[Rejection],
    blame: Blame,
    owner: impl Fn(&Scope) -> Option<ObjectName>,
) -> Remedy {
    let passing = |r: &Rejection| matches!(r.errno, Errno::NOMEM | Errno::NOBUFS | Errno::AGAIN);
    if rejections.iter().any(passing) {
        return Remedy::Retry;
    }
    let drift = |r: &Rejection| {
        matches!(
            r.errno,
            Errno::NOENT | Errno::EXIST | Errno::BUSY | Errno::NOTEMPTY
        )
    };
    // Later errors of a batch are often only the echo of an earlier one.
    let faults = rejections
        .iter()
        .filter(|r| blame == Blame::Service || !drift(r));
    let culprits = faults.map(|fault| Some((owner(&fault.scope)?, fault.to_string())));
    let culprits: Vec<_> = culprits.map_while(|culprit| culprit).collect();
    match culprits.is_empty() {
        true => Remedy::ReadBack,
        false => Remedy::SetAside(culprits),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sluice_engine::routing::fixtures::{frontend, name};

    /// Each error is in the Service that is named, or else in the rules.
    fn check(errors: &[(Option<u16>, Errno)], blame: Blame) -> Remedy {
        let rejection = |&(port, errno): &(Option<u16>, Errno)| Rejection {
            scope: port.map_or(Scope::Table, |port| {
                Scope::Frontend(frontend("10.96.0.1", port))
            }),
            operation: "add".to_owned(),
            errno,
        };
        let rejections: Vec<_> = errors.iter().map(rejection).collect();
        triage(&rejections, blame, |scope| match scope {
            Scope::Frontend(frontend) => Some(name(&format!("s{}", frontend.port))),
            _ => None,
        })
    }

    fn aside(service: &str, errno: Errno) -> Remedy {
        Remedy::SetAside(vec![(
            name(service),
            format!("the kernel rejected `add`: {errno}"),
        )])
    }

    #[test]
    fn each_kind_of_rejection_has_its_remedy() {
        use {Blame::*, Errno as E};
        for (errors, blame, remedy) in [
            (
                &[(Some(1), E::NOMEM), (Some(2), E::NOENT)][..],
                Drift,
                Remedy::Retry,
            ),
            (&[(Some(1), E::NOENT)], Drift, Remedy::ReadBack),
            (&[(Some(1), E::BUSY)], Drift, Remedy::ReadBack),
            (&[(Some(1), E::NOENT)], Service, aside("s1", E::NOENT)),
            (
                &[(Some(1), E::NOENT), (Some(2), E::INVAL)],
                Drift,
                aside("s2", E::INVAL),
            ),
            (&[(None, E::PERM)], Drift, Remedy::ReadBack),
            (
                &[(None, E::NOENT), (Some(1), E::NOENT)],
                Service,
                Remedy::ReadBack,
            ),
        ] {
            assert_eq!(check(errors, blame), remedy, "{errors:?}, {blame:?}");
        }
    }
}
