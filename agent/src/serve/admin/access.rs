//! Who is answered.

use std::net::IpAddr;

use rustix::process::geteuid;
use tokio::net::TcpStream;

use crate::kernel::peers::{Peer, Peers};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Forbidden {
    #[error("on its node, the admin API answers only root and the agent's own user")]
    OtherUser,
    #[error("on loopback, the admin API answers only its own node")]
    OtherHost,
    #[error(
        "cannot tell which user has connected: connect directly, and see that the node's \
         kernel has the modules inet_diag and tcp_diag"
    )]
    Unknown,
}

#[derive(Default)]
pub struct Access {
    /// Opened for the first client.
    peers: Option<Peers>,
}

impl Access {
    pub fn check(&mut self, stream: &TcpStream) -> Result<(), Forbidden> {
        if self.peers.is_none() {
            self.peers = Peers::open().ok();
        }
        let peers = self.peers.as_mut().ok_or(Forbidden::Unknown)?;
        let ours = stream.local_addr().or(Err(Forbidden::Unknown))?;
        let theirs = stream.peer_addr().or(Err(Forbidden::Unknown))?;
        decide(peers.identify(ours, theirs), ours.ip(), geteuid().as_raw())
    }
}

fn decide(peer: Peer, dialled: IpAddr, own_user: u32) -> Result<(), Forbidden> {
    match peer {
        Peer::User(user) if user == 0 || user == own_user => Ok(()),
        Peer::User(_) => Err(Forbidden::OtherUser),
        // With `route_localnet`, a neighbour can dial loopback.
        Peer::Remote if dialled.to_canonical().is_loopback() => Err(Forbidden::OtherHost),
        // The operator has put the API on this address.
        Peer::Remote => Ok(()),
        Peer::Unknown => Err(Forbidden::Unknown),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_clients_need_the_right_user_and_remote_ones_an_address_that_is_not_loopback() {
        const AGENT: u32 = 999;
        for (peer, dialled, expected) in [
            (Peer::User(0), "127.0.0.1", Ok(())),
            (Peer::User(AGENT), "::1", Ok(())),
            (Peer::User(1000), "127.0.0.1", Err(Forbidden::OtherUser)),
            (Peer::User(1000), "10.0.0.1", Err(Forbidden::OtherUser)),
            (Peer::Unknown, "10.0.0.1", Err(Forbidden::Unknown)),
            (Peer::Remote, "10.0.0.1", Ok(())),
            (Peer::Remote, "127.0.0.9", Err(Forbidden::OtherHost)),
            (Peer::Remote, "::ffff:127.0.0.1", Err(Forbidden::OtherHost)),
        ] {
            let decision = decide(peer, dialled.parse().unwrap(), AGENT);
            assert_eq!(decision, expected, "{peer:?} dials {dialled}");
        }
    }
}
