//! What to do about a batch that the kernel rejected.
//!
//! A rejection costs milliseconds, so batches are never bisected: each error
//! names its message, and so its Service.

use crate::kernel::{CommitError, Rejection};
use crate::routing::ObjectName;
use crate::table::Scope;

/// Who is at fault when something is missing, or is there already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    SetAside(Vec<(ObjectName, Rejection)>),
    ReadBack,
}

pub fn triage(
    error: &CommitError,
    blame: Blame,
    owner: impl Fn(&Scope) -> Option<ObjectName>,
) -> Remedy {
    let CommitError::Rejected(rejections) = error else {
        return Remedy::ReadBack;
    };
    if rejections.iter().any(Rejection::is_transient) {
        return Remedy::Retry;
    }
    let mut culprits = Vec::new();
    for rejection in rejections {
        if blame == Blame::Drift && rejection.suggests_drift() {
            continue;
        }
        // What follows an error in the rules is often only its echo.
        let Some(service) = owner(&rejection.scope) else {
            break;
        };
        culprits.push((service, rejection.clone()));
    }
    if culprits.is_empty() {
        Remedy::ReadBack
    } else {
        Remedy::SetAside(culprits)
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;
    use crate::routing::fixtures::{frontend, name};

    /// An error in the Service that has this port, or else in the rules.
    fn rejection(&(port, errno): &(Option<u16>, Errno)) -> Rejection {
        Rejection {
            scope: port.map_or(Scope::Table, |port| {
                Scope::Frontend(frontend("10.96.0.1", port))
            }),
            operation: "add".to_owned(),
            errno,
        }
    }

    fn check(errors: &[(Option<u16>, Errno)], blame: Blame) -> Remedy {
        let error = CommitError::Rejected(errors.iter().map(rejection).collect());
        triage(&error, blame, |scope| match scope {
            Scope::Frontend(frontend) => Some(name(&format!("s{}", frontend.port))),
            _ => None,
        })
    }

    fn aside(port: u16, errno: Errno) -> Remedy {
        let service = name(&format!("s{port}"));
        Remedy::SetAside(vec![(service, rejection(&(Some(port), errno)))])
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
            (&[(Some(1), E::NOENT)], Service, aside(1, E::NOENT)),
            (
                &[(Some(1), E::NOENT), (Some(2), E::INVAL)],
                Drift,
                aside(2, E::INVAL),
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
