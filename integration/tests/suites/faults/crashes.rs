//! A thread that fails takes the process with it, and leaves the rules.

use sluice_integration::{Ips, Proxy};

use super::injection;
use super::scene::{Scene, sluice};

tests![a_panic_or_a_failure_of_one_thread_ends_the_process];

fn a_panic_or_a_failure_of_one_thread_ends_the_process() {
    // Tokio panics when it cannot poll.
    const POLL: &str = "?epoll_wait,epoll_pwait";
    let mut scene = Scene::start();
    for (thread, calls, last_words) in [
        ("report", POLL, "the thread report panicked"),
        ("sluice", POLL, "the thread main panicked"),
        ("monitor", "recvfrom", "cannot hear of changes"),
    ] {
        let (agent, node, before) = (scene.agent(), &scene.bed.a, scene.listing());
        let _tracer = injection::attach(&agent, thread, calls, "error=EBADF");
        // Each of these wakes one of the threads. The agent may be gone before it answers.
        let _ = node.get((Ips::LOOPBACK.v4, Proxy::HEALTH_PORT).into(), "/livez");
        node.netns.nft("add table ip other; delete table ip other");
        node.netns
            .ip("address add 127.0.0.9/32 dev lo\naddress delete 127.0.0.9/32 dev lo");

        let finished = agent.wait();
        assert!(
            finished.status.code().is_some_and(|code| code != 0),
            "{finished:?}"
        );
        assert!(finished.output.contains(last_words), "{finished:?}");
        scene.wait_for_listing(&before);
        scene.pass(30);
        scene.bed.start_proxy(node, &sluice());
    }
    scene.stop_traffic();
}
