//! nflog: its groups, and the packets that rules log to them.

use netlink_bindings::utils::{align, push_header};

use crate::netlink::{ACK, Data, Request, attributes};

/// `NFNL_SUBSYS_ULOG`, and `enum nfulnl_msg_types` within it.
const PACKET: u16 = 4 << 8;
const CONFIG: u16 = PACKET + 1;

/// `enum nfulnl_attr_config`.
const COMMAND: u16 = 1;
const MODE: u16 = 2;
const THRESHOLD: u16 = 5;

/// Fails with `EPERM` if another socket has the group.
pub fn bind(group: u16) -> Request {
    configure(group, &[(COMMAND, &[1])])
}

pub fn unbind(group: u16) -> Request {
    configure(group, &[(COMMAND, &[2])])
}

/// Has a bound group send the first `bytes` of each packet, without waiting for more packets.
pub fn deliver_at_once(group: u16, bytes: u32) -> Request {
    const COPY_PACKET: u8 = 2;
    let mode = [&bytes.to_be_bytes()[..], &[COPY_PACKET, 0]].concat();
    configure(group, &[(MODE, &mode), (THRESHOLD, &1u32.to_be_bytes())])
}

/// A logged packet, from its IP header on. `None` for any other message.
pub fn payload(data: Data<'_>) -> Option<&[u8]> {
    const PAYLOAD: u16 = 9;
    let payload = attributes(data.attributes).find(|attribute| attribute.kind == PAYLOAD)?;
    (data.kind == PACKET).then_some(payload.value)
}

fn configure(group: u16, settings: &[(u16, &[u8])]) -> Request {
    let mut attributes = Vec::new();
    for &(kind, value) in settings {
        let len = u16::try_from(value.len()).expect("a setting is short");
        push_header(&mut attributes, kind, len);
        attributes.extend(value);
        align(&mut attributes);
    }
    Request {
        kind: CONFIG,
        flags: ACK,
        family: 0,
        resource: group,
        attributes,
    }
}
