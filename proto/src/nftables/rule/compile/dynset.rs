//! The expression with which a rule writes to a set.

use std::time::Duration;

use netlink_bindings::utils::push_header;

use super::{Compiler, Register, data};
use crate::nftables::{Selector, Set};

const SET_NAME: u16 = 1;
const OPERATION: u16 = 3;
const KEY: u16 = 4;
const DATA: u16 = 5;
const TIMEOUT: u16 = 6;
/// With `NLA_F_NESTED`, so that what the kernel adds to it when listing makes no difference.
const EXPRESSION: u16 = 7 | 1 << 15;

#[derive(Clone, Copy)]
pub(super) enum Dynset {
    Update(Duration),
    Count(Option<Duration>),
    Delete,
}

impl Compiler {
    pub(super) fn dynset(&mut self, key: &[Selector], set: &Set, operation: Dynset) {
        let data_at = Register::FIRST.after(key, self.family);
        self.load(key, Register::FIRST);
        self.load(data(set), data_at);
        let (code, timeout) = match operation {
            Dynset::Update(timeout) => (1, Some(timeout)),
            Dynset::Count(timeout) => (1, timeout),
            Dynset::Delete => (2, None),
        };
        let name = [set.name.as_bytes(), &[0]].concat();
        let words = [code, Register::FIRST.number(), data_at.number()];
        let [code, key, data] = words.map(u32::to_be_bytes);
        let timeout = timeout.map(|timeout| milliseconds(timeout).to_be_bytes());
        let counter = counter();

        let mut attributes = vec![(SET_NAME, &*name), (OPERATION, &code), (KEY, &key)];
        if set.mapping.is_some() {
            attributes.push((DATA, &data));
        }
        if let Some(timeout) = &timeout {
            attributes.push((TIMEOUT, timeout));
        }
        if let Dynset::Count(_) = operation {
            attributes.push((EXPRESSION, &counter));
        }
        self.untyped(c"dynset", &attributes);
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_secs() * 1000 + u64::from(duration.subsec_millis())
}

/// An expression that has only a name.
fn counter() -> Vec<u8> {
    const NAME: u16 = 1;
    let mut buffer = Vec::new();
    push_header(&mut buffer, NAME, 8);
    buffer.extend(c"counter".to_bytes_with_nul());
    buffer
}
