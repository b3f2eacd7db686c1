//! The Unix sockets that listen, as sock_diag lists them.

use crate::netlink::{DUMP, Data, Request, attributes};

/// `SOCK_DIAG_BY_FAMILY`.
const BY_FAMILY: u16 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener<'a> {
    /// An abstract name begins with a zero byte.
    pub name: &'a [u8],
    pub owner: u32,
}

impl<'a> Listener<'a> {
    /// `struct unix_diag_req` begins as netfilter's header does.
    pub fn request() -> Request {
        const AF_UNIX: u8 = 1;
        const LISTENING: u32 = 1 << 10;
        const SHOW_NAME_AND_OWNER: u32 = 0x01 | 0x40;
        // The states, an inode, what to show, and a cookie.
        let fields = [LISTENING, 0, SHOW_NAME_AND_OWNER, 0, 0];
        Request {
            kind: BY_FAMILY,
            flags: DUMP,
            family: AF_UNIX,
            resource: 0,
            attributes: fields.map(u32::to_ne_bytes).concat(),
        }
    }

    pub fn read(data: Data<'a>) -> Option<Self> {
        const INODE_AND_COOKIE: usize = 12;
        const NAME: u16 = 0;
        const OWNER: u16 = 7;
        let list = data.attributes.get(INODE_AND_COOKIE..)?;
        let find = |kind| attributes(list).find(|attribute| attribute.kind == kind);
        Some(Self {
            name: find(NAME)?.value,
            owner: u32::from_ne_bytes(find(OWNER)?.value.try_into().ok()?),
        })
    }
}
