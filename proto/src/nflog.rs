//! nflog: binding and unbinding its groups.

use netlink_bindings::utils::push_header;

use crate::netlink::{ACK, Request};

/// `NFULNL_MSG_CONFIG`, of `NFNL_SUBSYS_ULOG`.
const CONFIG: u16 = 4 << 8 | 1;

/// Fails with `EPERM` if another socket has the group.
pub fn bind(group: u16) -> Request {
    command(group, 1)
}

pub fn unbind(group: u16) -> Request {
    command(group, 2)
}

fn command(group: u16, command: u8) -> Request {
    const COMMAND: u16 = 1;
    let mut attributes = Vec::new();
    push_header(&mut attributes, COMMAND, 1);
    attributes.push(command);
    Request {
        kind: CONFIG,
        flags: ACK,
        family: 0,
        resource: group,
        attributes,
    }
}
