//! No connection to localhost is refused while the node changes hands.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use sluice_integration::{Bed, Family, Ips, Program, Protocol, eventually};

use super::{PORT, iptables_mode, ipv4, local_client, start, wait_until_open, web};

tests![
    a_standby_takes_over_without_a_refusal,
    kube_proxy_leaves_without_a_refusal,
];

/// Unlike a probe, it sends its SYN again, which a listener that is closing relies on.
fn ask() -> io::Result<()> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, PORT))?;
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    stream.write_all(b"?")?;
    let mut answer = [0; 7];
    stream.read_exact(&mut answer)?;
    assert_eq!(&answer, b"backend");
    Ok(())
}

/// Ends the traffic, also in a panic.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Asserts that every new connection is answered, from before `work` until after it.
fn under_traffic(bed: &Bed, work: impl FnOnce()) {
    wait_until_open(&local_client(&bed.a), &ipv4(Ips::LOOPBACK), true);
    let (stop, answers) = (AtomicBool::new(false), AtomicUsize::new(0));
    let netns = &bed.a.netns;
    thread::scope(|scope| {
        let _stop = Stop(&stop);
        let traffic = scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                netns.enter(ask).expect("an answer");
                answers.fetch_add(1, Ordering::Relaxed);
                // Leaves the processor to the programs under test.
                thread::sleep(Duration::from_millis(1));
            }
        });
        let wait_for_more = || {
            let goal = answers.load(Ordering::Relaxed) + 20;
            eventually("more answers", || {
                traffic.is_finished() || answers.load(Ordering::Relaxed) >= goal
            });
        };
        wait_for_more();
        work();
        wait_for_more();
    });
}

fn a_standby_takes_over_without_a_refusal() {
    let launch = iptables_mode(Program::Sluice).flag("--hand-over=60s");
    let bed = start(&launch);
    let backend = bed.a.pod("backend");
    let served = bed.serve(&web(), [backend.endpoint()]);
    let (client, localhost) = (local_client(&bed.a), ipv4(Ips::LOOPBACK));
    under_traffic(&bed, || {
        let old = bed.proxy(&bed.a);
        let mut open = client.flow(localhost.target(Family::V4, Protocol::Tcp));
        assert_eq!(open.ask().backend(), Some("backend"));
        old.signal(Signal::SIGTERM);
        let new = bed.spawn_proxy(&bed.a, &launch);
        old.wait_for_line(&["another agent is standing by"]);
        assert_eq!(open.ask().backend(), Some("backend"));
        // It stays open, and holds the old agent up only for a while.
        assert!(old.wait().status.success());
        assert!(open.ask().is_refusal());
        new.wait_for_line(&["in step with the cluster"]);
        assert!(!new.log().contains("NodePort of Service"), "{}", new.log());
    });
    bed.set_endpoints(&served, []);
    wait_until_open(&client, &localhost, false);
}

fn kube_proxy_leaves_without_a_refusal() {
    let kube_proxy = iptables_mode(Program::KubeProxy);
    let bed = start(&kube_proxy);
    let backend = bed.a.pod("backend");
    bed.serve(&web(), [backend.endpoint()]);
    under_traffic(&bed, || {
        let old = bed.proxy(&bed.a);
        let agent = bed.spawn_proxy(&bed.a, &iptables_mode(Program::Sluice));
        agent.wait_for_line(&["in step with the cluster"]);
        eventually("the relay to listen", || {
            super::shown(&agent)[0]["listening"] == true
        });
        old.terminate();
        let cleaned = bed.run_proxy(&bed.a, &kube_proxy.clone().flag("--cleanup"));
        assert!(cleaned.status.success(), "{cleaned:?}");
        assert!(
            !bed.a
                .netns
                .run("iptables-save", &[], "")
                .contains("-j DNAT")
        );
    });
}
