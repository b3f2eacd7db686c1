//! Verdicts, which both rules and the elements of maps give.

use std::fmt;

use netlink_bindings::nftables::{PushDataAttrs, VerdictCode};
use netlink_bindings::traits::Pusher;

use super::Name;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Accept,
    Drop,
    Continue,
    Return,
    Jump(Name),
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

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Accept => f.write_str("accept"),
            Self::Drop => f.write_str("drop"),
            Self::Continue => f.write_str("continue"),
            Self::Return => f.write_str("return"),
            Self::Jump(chain) => write!(f, "jump {chain}"),
            Self::Goto(chain) => write!(f, "goto {chain}"),
        }
    }
}
