//! Hears of other programs' commits.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use sluice_engine::kernel::Alarm;
use sluice_engine::table::{Damage, NAME};
use sluice_proto::netlink::Body;
use sluice_proto::nftables::{Change, NOTIFICATIONS, Notification};
use socket2::{SockFilter, SockRef};

use super::{Error, Socket};

/// Switches the listening on and off. It starts off.
#[derive(Debug)]
pub struct Monitor(Arc<netlink_sys::Socket>);

#[derive(Debug)]
pub struct Listener(Socket);

impl Monitor {
    /// `own` are the sockets whose commits are of no interest.
    pub fn open(own: &[&Socket]) -> Result<(Self, Listener), Error> {
        let socket = Socket::open()?;
        SockRef::from(&socket.inner).attach_filter(&ignoring(own))?;
        Ok((Self(socket.inner.clone()), Listener(socket)))
    }

    /// While anyone listens, the kernel builds a message for every element that is written.
    pub fn listen(&self, on: bool) -> io::Result<()> {
        match on {
            true => self.0.add_membership(NOTIFICATIONS),
            false => self.0.drop_membership(NOTIFICATIONS),
        }
    }
}

/// A socket filter, so that Sluice's own commits wake no thread and fill no buffer.
fn ignoring(sockets: &[&Socket]) -> Vec<SockFilter> {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    /// The offset of `nlmsg_pid`.
    const PORT: u32 = 12;
    let mut program = vec![SockFilter::new(LOAD_WORD, 0, 0, PORT)];
    for socket in sockets {
        // A filter loads words as big-endian, and netlink writes them in host order.
        program.push(SockFilter::new(JUMP_IF_EQUAL, 0, 1, socket.port().to_be()));
        program.push(SockFilter::new(RETURN, 0, 0, 0));
    }
    program.push(SockFilter::new(RETURN, 0, 0, u32::MAX));
    program
}

impl Listener {
    /// Runs until the socket fails. `hear` gets the changes to every table.
    pub fn run(mut self, mut hear: impl FnMut(Change<'_>), mut raise: impl FnMut(Alarm)) -> Error {
        let mut damage = Damage::default();
        let mut overrun = false;
        loop {
            // An overrun socket drops all until it is empty, so the alarm waits for that.
            let flags = if overrun {
                RecvFlags::DONTWAIT
            } else {
                RecvFlags::empty()
            };
            let messages = match self.0.receive(flags) {
                Ok(messages) => messages,
                Err(Errno::NOBUFS) => {
                    overrun = true;
                    continue;
                }
                Err(Errno::AGAIN) => {
                    damage = Damage::default();
                    overrun = false;
                    raise(Alarm::Overrun);
                    continue;
                }
                Err(errno) => return errno.into(),
            };
            for message in messages {
                let notification = message.and_then(|message| match message.body {
                    Body::Data(data) => Notification::read(data),
                    _ => Ok(None),
                });
                match notification {
                    Ok(Some(Notification::Changed(change))) => {
                        if change.table == NAME.as_bytes() {
                            note(change, &mut damage);
                        }
                        hear(change);
                    }
                    Ok(Some(Notification::Committed { process, pid, .. }))
                        if !damage.is_empty() =>
                    {
                        // Some of this commit's notifications may have been lost.
                        if overrun {
                            damage = Damage::unknown();
                        }
                        // The number is that of the machine's first PID namespace.
                        let program = format!("{process} (pid {pid})");
                        raise(Alarm::Tampered(program, std::mem::take(&mut damage)));
                    }
                    Ok(_) => {}
                    Err(_) => overrun = true,
                }
            }
        }
    }
}

fn note(change: Change<'_>, damage: &mut Damage) {
    let Some((set, elements)) = change.elements() else {
        return *damage = Damage::unknown();
    };
    for element in elements {
        damage.note(change.family, &set, element);
    }
}
