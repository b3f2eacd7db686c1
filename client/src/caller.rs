//! Who wants to reach the API server.

use std::time::Duration;

use crate::bounded::Limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// Nobody watches it, so nothing may ask a question or take long.
    Agent,
    /// `kubectl sluice`. Its user may be logging in, and can press Ctrl-C.
    Kubectl,
}

impl Caller {
    pub fn file_limits(self) -> Limits {
        match self {
            Self::Agent => Limits {
                // The most that a ConfigMap or a Secret holds.
                mebibytes: 1,
                // Leaves time for the program behind a pipe, as in `--config=<(command)`.
                time: Some(Duration::from_secs(5)),
            },
            Self::Kubectl => Limits {
                // An administrator's kubeconfig may have hundreds of clusters.
                mebibytes: 16,
                time: None,
            },
        }
    }

    pub(crate) fn exec_limits(self) -> Limits {
        let time = match self {
            Self::Agent => Some(Duration::from_secs(30)),
            Self::Kubectl => None,
        };
        Limits { mebibytes: 1, time }
    }
}
