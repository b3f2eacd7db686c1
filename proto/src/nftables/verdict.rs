//! Verdicts, which both rules and the elements of maps give.

use netlink_bindings::nftables::{PushDataAttrs, VerdictCode};
use netlink_bindings::traits::Pusher;

use super::Name;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    #[strum(to_string = "jump {0}")]
    Jump(Name),
    #[strum(to_string = "goto {0}")]
    Goto(Name),
}

impl Verdict {
    pub(super) fn write<P: Pusher>(&self, to: PushDataAttrs<P>) -> PushDataAttrs<P> {
        let (code, chain) = match self {
            Self::Accept => (VerdictCode::Accept, None),
            Self::Drop => (VerdictCode::Drop, None),
            Self::Continue => (VerdictCode::Continue, None),
            Self::Return => (VerdictCode::Return, None),
            Self::Jump(chain) => (VerdictCode::Jump, Some(chain)),
            Self::Goto(chain) => (VerdictCode::Goto, Some(chain)),
        };
        let verdict = to.nested_verdict().push_code(code as u32);
        match chain {
            Some(chain) => verdict.push_chain_bytes(chain.as_bytes()).end_nested(),
            None => verdict.end_nested(),
        }
    }
}
