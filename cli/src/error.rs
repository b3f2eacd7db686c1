//! How a command ends.

use std::time::Duration;
use std::{fmt, io, iter};

use itertools::Itertools;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StopReason {
    #[error("interrupted")]
    Interrupted,
    #[error("no answer before the timeout")]
    Timeout,
}

/// The answer of a command that ran to its end, and its exit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass = 0,
    /// Something is wrong, or could not be confirmed.
    Fail = 1,
}

impl Verdict {
    pub fn pass_if(condition: bool) -> Self {
        if condition { Self::Pass } else { Self::Fail }
    }
}

/// A request to the API server, in RBAC's words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    pub verb: String,
    pub resource: String,
    pub namespace: Option<String>,
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.resource)?;
        match &self.namespace {
            Some(namespace) => write!(f, " in the namespace {namespace}"),
            None => write!(f, " across the cluster"),
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the kubeconfig: {0}")]
    Kubeconfig(String),
    #[error("you need the permission to {access}: {message}")]
    Forbidden { access: Access, message: String },
    #[error("cannot {access}: {message}")]
    Api {
        access: Access,
        /// The HTTP status, if the server answered.
        code: Option<u16>,
        message: String,
    },
    #[error("no answer within {0:?}")]
    Silent(Duration),
    #[error("no agent")]
    NoAgent,
    /// No port-forward can be opened, as when the node is cut off.
    #[error("{0}")]
    Unreachable(String),
    /// The admin API cannot be reached, or has refused.
    #[error("{0}")]
    Agent(String),
    /// The question has no answer in this cluster.
    #[error("{0}")]
    Unanswerable(String),
    /// Something that the cluster should do has not happened in time.
    #[error("{0}")]
    Overdue(String),
    #[error("{0}")]
    Stopped(StopReason),
    #[error("cannot write the output: {0}")]
    Output(io::Error),
    #[error("cannot listen for signals: {0}")]
    Signals(io::Error),
}

impl Error {
    /// Clap exits with 2.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Stopped(StopReason::Interrupted) => 130,
            _ => 3,
        }
    }

    pub fn is_status(&self, status: u16) -> bool {
        matches!(self, Self::Api { code, .. } if *code == Some(status))
    }

    /// Whether it ends the command, even though it came from a single node.
    pub fn is_fatal(&self) -> bool {
        matches!(
            self,
            Self::Forbidden { .. } | Self::Stopped(StopReason::Interrupted)
        )
    }

    pub fn from_kube(mut access: Access, error: kube::Error) -> Self {
        let (code, message) = match error {
            kube::Error::Api(status) => (Some(status.code), status.message),
            kube::Error::Service(source) => (None, describe(&*source)),
            other => (None, describe(&other)),
        };
        // A quota or an admission policy answers 403 too, and names no verb.
        match refused_verb(&message).filter(|_| code == Some(403)) {
            Some(verb) => {
                access.verb = verb.to_owned();
                Self::Forbidden { access, message }
            }
            None => Self::Api {
                access,
                code,
                message,
            },
        }
    }
}

/// The server knows best: which verb a port-forward needs depends on its version.
fn refused_verb(message: &str) -> Option<&str> {
    let mut words = message.split(' ').tuple_windows();
    words.find_map(|(a, verb, b)| ((a, b) == ("cannot", "resource")).then_some(verb))
}

/// An error and its causes, less those that the text repeats.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = iter::successors(error.source(), |cause| cause.source());
    causes.fold(error.to_string(), |text, cause| {
        match text.contains(&cause.to_string()) {
            true => text,
            false => format!("{text}: {cause}"),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_by_rbac_asks_for_a_permission() {
        for (code, message, expected) in [
            (
                403,
                r#"User "u" cannot create resource "pods/portforward""#,
                "you need the permission to create pods/portforward in the namespace n: ",
            ),
            (
                403,
                "exceeded quota",
                "cannot get pods/portforward in the namespace n: ",
            ),
        ] {
            let access = Access {
                verb: "get".into(),
                resource: "pods/portforward".into(),
                namespace: Some("n".into()),
            };
            let status = kube::core::Status {
                code,
                message: message.into(),
                ..Default::default()
            };
            let error = Error::from_kube(access, kube::Error::Api(status.into()));
            assert_eq!(error.to_string(), format!("{expected}{message}"));
        }
    }
}
