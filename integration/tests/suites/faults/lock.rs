//! One writer, whatever other users do with `@sluice`, and beside the release that had only that.

use std::io::{ErrorKind, Read};
use std::thread;

use rustix::process::Uid;
use sluice_integration::{Bed, Node, eventually};
use socket2::{Domain, SockAddr, Socket, Type};

use super::scene::sluice;

// Each needs a second user id.
tests![
    a_stranger_who_holds_the_name_changes_nothing,
    a_stranger_who_connects_is_no_successor_and_no_writer,
    an_agent_of_the_release_is_waited_for_even_behind_a_full_backlog,
];

const ROOT: u32 = 0;
const STRANGER: u32 = 1000;

const IN_STEP: &str = "in step with the cluster";
const STANDING_BY: &str = "standing by";

fn as_user<T: Send>(user: u32, node: &Node, work: impl FnOnce() -> T + Send) -> T {
    let switch = || {
        let user = Uid::from_raw(user);
        rustix::thread::set_thread_res_uid(user, user, user).expect("another user");
        work()
    };
    let outcome = node
        .netns
        .enter(|| thread::scope(|scope| scope.spawn(switch).join()));
    outcome.expect("no panic")
}

fn name() -> SockAddr {
    SockAddr::unix("\0sluice").expect("an abstract name")
}

fn socket() -> Socket {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None).expect("a socket")
}

fn listen(user: u32, node: &Node) -> Socket {
    as_user(user, node, || {
        let listener = socket();
        listener.bind(&name()).expect("a free name");
        listener.listen(8).expect("a listener");
        listener
    })
}

/// Connects until the backlog is full, or there is no point in going on.
fn crowd(node: &Node) -> Vec<Socket> {
    let connect = |_| {
        let client = socket();
        client.connect(&name()).ok().map(|()| client)
    };
    as_user(STRANGER, node, || (0..200).map_while(connect).collect())
}

fn a_stranger_who_holds_the_name_changes_nothing() {
    for backlog_is_full in [false, true] {
        let bed = Bed::without_proxies();
        let _squatter = listen(STRANGER, &bed.a);
        let _crowd = backlog_is_full.then(|| crowd(&bed.a));
        let first = bed.start_proxy(&bed.a, &sluice().flag("--hand-over=60s"));
        let cleanup = || bed.run_proxy(&bed.a, &sluice().flag("--cleanup"));
        assert!(cleanup().output.contains("an agent is running"));

        let second = bed.spawn_proxy(&bed.a, &sluice());
        second.wait_for_line(&[STANDING_BY]);
        let finished = first.terminate();
        assert!(
            finished.output.contains("another agent is standing by"),
            "{finished:?}"
        );
        second.wait_for_line(&[IN_STEP]);

        second.terminate();
        assert!(cleanup().status.success());
        assert_eq!(bed.a.netns.nft("list tables"), "");
    }
}

fn a_stranger_who_connects_is_no_successor_and_no_writer() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice().flag("--hand-over=1s"));
    let crowd = crowd(&bed.a);
    assert_eq!(crowd.len(), 200);
    // None of them keeps a place in the backlog.
    for mut client in &crowd {
        eventually("the agent to hang up", || {
            matches!(client.read(&mut [0]), Ok(0))
        });
    }
    let finished = agent.terminate();
    assert!(
        finished.output.contains("nobody has taken over"),
        "{finished:?}"
    );
}

/// The release's writer listens, and never accepts until it is told to stop.
/// This stand-in has a backlog that is short enough to fill. `upgrades` runs the real one.
fn an_agent_of_the_release_is_waited_for_even_behind_a_full_backlog() {
    let bed = Bed::without_proxies();
    let release = listen(ROOT, &bed.a);
    let _crowd = crowd(&bed.a);
    let agent = bed.spawn_proxy(&bed.a, &sluice());
    agent.wait_for_line(&[STANDING_BY]);

    let is_open = |mut peer: &Socket| {
        peer.set_nonblocking(true).expect("a socket");
        let read = peer.read(&mut [0]);
        read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    let is_root = |peer: &Socket| {
        let credentials = nix::sys::socket::sockopt::PeerCredentials;
        nix::sys::socket::getsockopt(peer, credentials).is_ok_and(|peer| peer.uid() == ROOT)
    };
    eventually("the standby to show itself", || {
        release
            .accept()
            .is_ok_and(|(peer, _)| is_root(&peer) && is_open(&peer))
    });
    assert_eq!(bed.a.netns.nft("list tables"), "");

    drop(release);
    agent.wait_for_line(&[IN_STEP]);
}
