//! Whether a suspect is dead. Suspending wrongly is the danger.
//!
//! A NetworkPolicy that drops or rejects one client looks like a dead endpoint to that client,
//! and so does a full accept queue. One that also stops the node's probes looks so to the node.

use sluice_proto::admin::Evidence;

use super::Reply;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// It is alive, or no endpoint is.
    Spared,
    /// It may be dead. Only the clients that failed are moved.
    Doubtful,
    Dead {
        evidence: Evidence,
        /// A control has shown that nothing keeps the node's probes from the suspect.
        is_probed_fairly: bool,
    },
}

/// What clients have met at the suspect.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// It has answered one within the last second.
    pub is_answered: bool,
    /// One has got a reset or an ICMP error, and not just silence.
    pub has_error: bool,
}

/// What is known of one control.
#[derive(Clone, Copy, Debug)]
pub struct Witness {
    /// `None` while its probe is under way.
    pub reply: Option<Reply>,
    /// See [`super::controls::Control::vouches_for`].
    pub vouches: bool,
    /// Its traffic shows that no policy shuts out the client that failed.
    pub clears_client: bool,
}

/// `None` means that a control's probe must be awaited.
pub fn verdict(suspect: Reply, traffic: Traffic, controls: &[Witness]) -> Option<Verdict> {
    let evidence = match suspect {
        Reply::Answered => return Some(Verdict::Spared),
        // Only a crash turns answers into errors from one moment to the next.
        _ if traffic.is_answered && !traffic.has_error => return Some(Verdict::Spared),
        Reply::Silent | Reply::Failed if traffic.is_answered => return Some(Verdict::Spared),
        Reply::Failed => return Some(Verdict::Doubtful),
        Reply::Refused => Evidence::Refused,
        Reply::Unreachable => Evidence::Unreachable,
        Reply::Silent => Evidence::Silent,
    };
    let answered = || {
        controls
            .iter()
            .filter(|it| it.reply == Some(Reply::Answered))
    };
    if answered().any(|it| it.vouches || it.clears_client) {
        return Some(Verdict::Dead {
            evidence,
            is_probed_fairly: answered().any(|it| it.vouches),
        });
    }
    if controls.iter().any(|it| it.reply.is_none()) {
        return None;
    }
    match evidence == Evidence::Refused && answered().next().is_none() {
        true => Some(Verdict::Spared),
        false => Some(Verdict::Doubtful),
    }
}

#[cfg(test)]
mod tests {
    use Reply::{Answered, Failed, Refused, Silent, Unreachable};

    use super::*;

    const fn far(reply: Reply) -> Witness {
        Witness {
            reply: Some(reply),
            vouches: true,
            clears_client: false,
        }
    }

    const FAR: Witness = far(Answered);
    /// On this node, while the suspect is elsewhere.
    const NEAR: Witness = Witness {
        vouches: false,
        ..FAR
    };
    const SERVING: Witness = Witness {
        clears_client: true,
        ..NEAR
    };
    const PENDING: Witness = Witness { reply: None, ..FAR };

    #[test]
    #[rustfmt::skip]
    fn an_endpoint_is_dead_only_if_nothing_else_explains_the_failure() {
        let dead = |evidence, is_probed_fairly| Some(Verdict::Dead { evidence, is_probed_fairly });
        let [spared, doubtful] = [Verdict::Spared, Verdict::Doubtful].map(Some);
        for (story, suspect, traffic, controls, expected) in [
            ("a crash", Refused, "answers errors", &[PENDING, FAR][..], dead(Evidence::Refused, true)),
            ("a lost pod", Unreachable, "answers errors", &[FAR], dead(Evidence::Unreachable, true)),
            ("the other node is lost", Silent, "", &[PENDING, SERVING], dead(Evidence::Silent, false)),
            ("a policy drops a client", Answered, "", &[FAR], spared),
            ("and the probes", Silent, "", &[far(Silent), NEAR], doubtful),
            ("or rejects both", Refused, "errors", &[far(Refused), NEAR], doubtful),
            ("it rejects the probes, and a SYN is lost", Refused, "answers", &[SERVING], spared),
            ("a full accept queue", Silent, "answers", &[FAR], spared),
            ("all are slow", Silent, "", &[far(Silent)], doubtful),
            ("all refuse", Refused, "errors", &[far(Refused), far(Refused)], spared),
            ("too early to tell", Refused, "errors", &[PENDING, NEAR], None),
            ("no descriptor is left", Failed, "", &[FAR], doubtful),
        ] {
            let traffic = Traffic {
                is_answered: traffic.contains("answers"),
                has_error: traffic.contains("errors"),
            };
            assert_eq!(verdict(suspect, traffic, controls), expected, "{story}");
        }
    }
}
