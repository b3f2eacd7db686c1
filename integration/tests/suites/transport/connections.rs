//! One HTTP/2 connection with pings, and HTTP/1.1 where there is nothing else.

use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use sluice_integration::bed::Lease;
use sluice_integration::{Bed, Ips, Launch, Program, eventually, eventually_eq};

use super::middlebox::{Middlebox, Role};

tests![
    a_relay_that_hangs_is_left_within_15_seconds,
    a_relay_that_hangs_is_left_within_15_seconds_over_http1,
    an_agent_that_was_stopped_still_reads_the_answer_to_its_ping,
    no_request_fails_for_a_goaway,
];

const ERRORS: &str = "sluice_api_errors_total";

fn relay(bed: &Bed) -> (Middlebox, Launch) {
    let relay = Middlebox::start(&bed.a, (Ips::LOOPBACK.v4, 0).into(), Role::Relay);
    let launch = Launch::of(Program::Sluice).server(relay.address);
    (relay, launch)
}

#[track_caller]
fn assert_hang_is_short(bed: &Bed, relay: &Middlebox) {
    relay.hang();
    let began = Instant::now();
    bed.sync();
    let took = began.elapsed();
    assert!(took < Duration::from_secs(15), "it took {took:?}");
    assert!(bed.proxy(&bed.a).metric(ERRORS) > 0.0, "nothing hung");
}

fn a_relay_that_hangs_is_left_within_15_seconds() {
    let bed = Bed::without_proxies();
    let (relay, launch) = relay(&bed);
    bed.start_proxy(&bed.a, &launch);
    eventually("the Event", || !bed.api.events_of_proxies().is_empty());
    assert_eq!(relay.accepted(), 1, "for the lists, watches and Events");
    assert_hang_is_short(&bed, &relay);
    let agent = bed.proxy(&bed.a);
    for resource in ["services", "endpointslices", "nodes", "servicecidrs"] {
        agent.wait_for_line(&[&format!("watching {resource} again")]);
    }
    assert_eq!(relay.accepted(), 2);
}

fn a_relay_that_hangs_is_left_within_15_seconds_over_http1() {
    let bed = Bed::around(Lease::private(&["--disable-http2-serving"]));
    let (relay, launch) = relay(&bed);
    bed.start_proxy(&bed.a, &launch);
    eventually("four watches and the pings", || relay.open() >= 5);
    assert_hang_is_short(&bed, &relay);
}

fn an_agent_that_was_stopped_still_reads_the_answer_to_its_ping() {
    const PAST_THE_TIMEOUT: Duration = Duration::from_secs(7);
    let bed = Bed::without_proxies();
    let (relay, launch) = relay(&bed);
    let agent = bed.start_proxy(&bed.a, &launch);
    eventually_eq("the Event", 1, || bed.api.events_of_proxies().len());
    relay.hang();
    eventually("a ping", || relay.holds_bytes());
    agent.signal(Signal::SIGSTOP);
    relay.resume();
    thread::sleep(PAST_THE_TIMEOUT);
    agent.signal(Signal::SIGCONT);
    bed.sync();
    assert_eq!(agent.metric(ERRORS), 0.0);
    assert_eq!(relay.accepted(), 1);
}

fn no_request_fails_for_a_goaway() {
    let bed = Bed::around(Lease::private(&["--goaway-chance=0.02"]));
    let (relay, launch) = relay(&bed);
    let check = launch.flag("--check");
    // A check makes over ten requests, and needs a second connection only after a GOAWAY.
    for checks in 1..200 {
        let checked = bed.run_proxy(&bed.a, &check);
        assert!(checked.status.success(), "{checked:?}");
        if relay.accepted() >= checks + 3 {
            assert!(checks > 1, "each request had a connection of its own");
            return;
        }
    }
    panic!("the server sent no GOAWAY");
}
