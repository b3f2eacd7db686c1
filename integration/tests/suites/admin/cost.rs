//! What clients can cost the agent.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;

use serde_json::{Value, json};
use sluice_integration::{Bed, Endpoint, Family, Proxy, Service, Slice, plan, wait_for};
use sluice_proto::admin::{self as api, PORT};

use super::client::{connect, get, sluice};

tests![
    clients_that_do_not_read_take_bounded_memory_and_lose_it,
    clients_that_hang_up_cost_neither_the_loop_nor_the_probes,
    an_answer_that_is_too_large_is_refused,
];

const PORTS: u16 = 200;
const ENDPOINTS: u32 = 100;
const PATH: &str = "/v1/services/default/wide";

fn ports() -> Value {
    let port = |n: u16| json!({"name": format!("p{n}"), "protocol": "TCP", "port": 1000 + n});
    (0..PORTS).map(port).collect()
}

fn wide_service() -> Service {
    let service = Service::new("wide").single_stack(Family::V4);
    service.spec(json!({"ports": ports()}))
}

/// The endpoints are not ready, which keeps the kernel's part small and the tests quick.
fn start(service: &Service) -> (Bed, Arc<Proxy>) {
    let bed = Bed::without_proxies();
    // Or the kernel could take whole answers off the agent's hands.
    bed.a
        .netns
        .set_sysctl("ipv4/tcp_wmem", "4096 262144 262144");
    let endpoints = (1..=ENDPOINTS).map(|n| Endpoint::at(plan::SPARE.nth(n)).unready());
    let slice = Slice::new("wide", endpoints).with(json!({"ports": ports()}));
    bed.api.put_service(service);
    bed.api.put_slice_of(Family::V4, &slice);
    let agent = bed.start_proxy(&bed.a, &sluice());
    (bed, agent)
}

fn ask(bed: &Bed, path: &str) -> TcpStream {
    let mut stream = connect(&bed.a);
    let request = format!("GET {path} HTTP/1.0\r\n\r\n");
    stream.write_all(request.as_bytes()).expect("room to write");
    stream
}

fn read_status(mut stream: &TcpStream) -> u16 {
    let mut start = [0; 12];
    stream.read_exact(&mut start).expect("an answer");
    let status = String::from_utf8_lossy(&start[9..]);
    status.parse().expect("a status")
}

/// The clock ticks for which the threads with these names have run.
fn ticks(agent: &Proxy, names: &[&str]) -> u64 {
    let mut threads = agent.threads();
    threads.retain(|thread| names.contains(&thread.comm.as_str()));
    for name in names {
        let exists = threads.iter().any(|thread| thread.comm == *name);
        assert!(exists, "the agent has no thread named {name}");
    }
    threads
        .iter()
        .map(|thread| thread.utime + thread.stime)
        .sum()
}

fn assert_whole(agent: &Proxy) {
    let routing: api::ServiceRouting = get(agent, PATH);
    let endpoints = routing.ports.iter().map(|port| port.endpoints.len());
    assert_eq!(Vec::from_iter(endpoints), [ENDPOINTS as usize; PORTS as _]);
}

fn clients_that_do_not_read_take_bounded_memory_and_lose_it() {
    let (bed, agent) = start(&wide_service());
    assert_whole(&agent);
    let before = agent.memory_kib(|status| status.vmrss) >> 10;

    let crowd = Vec::from_iter((0..120).map(|_| ask(&bed, PATH)));
    bed.sync();
    assert_eq!(agent.health("/livez").status, 200);
    assert!(get::<api::Status>(&agent, "/v1/status").live);
    let statuses = Vec::from_iter(crowd.iter().map(read_status));
    let grown = (agent.memory_kib(|status| status.vmhwm) >> 10) - before;
    assert!(grown <= 32, "it grew by {grown} MiB");
    let count = |status| statuses.iter().filter(|&&seen| seen == status).count();
    assert!(count(200) >= 32 && count(429) > 0, "{statuses:?}");
    assert_eq!(count(200) + count(429), crowd.len());

    // The crowd fills the room, and has to give way.
    assert_whole(&agent);
    wait_for("the memory to be given back", || {
        let kept = (agent.memory_kib(|status| status.vmrss) >> 10).saturating_sub(before);
        if kept <= 4 { Ok(()) } else { Err(kept) }
    });
}

fn clients_that_hang_up_cost_neither_the_loop_nor_the_probes() {
    const VITAL: [&str; 3] = ["sluice", "apply", "report"];
    let (bed, agent) = start(&wide_service());
    let vital_before = ticks(&agent, &VITAL);
    let others_before = ticks(&agent, &["admin", "answers"]);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..100).for_each(|_| drop(ask(&bed, PATH))));
        }
        // As the plugin does when it asks about several Services.
        for _ in 0..8 {
            scope.spawn(|| {
                // The others may have every place for a moment.
                let answer = wait_for("a turn", || {
                    let mut answer = String::new();
                    let read = ask(&bed, PATH).read_to_string(&mut answer);
                    read.expect("an answer");
                    let is_busy = answer.starts_with("HTTP/1.0 429");
                    (!is_busy).then_some(answer).ok_or("busy")
                });
                assert!(answer.starts_with("HTTP/1.0 200"), "{answer:.200}");
                assert!(answer.ends_with("}]}\n"));
            });
        }
    });
    assert_whole(&agent);
    let vital = ticks(&agent, &VITAL) - vital_before;
    let others = ticks(&agent, &["admin", "answers"]) - others_before;
    assert!(vital <= 3 + others / 4, "{vital} ticks beside {others}");
}

fn an_answer_that_is_too_large_is_refused() {
    let ips = Vec::from_iter((1..=12).map(|n| plan::PUBLIC.nth(n).v4));
    let (_bed, agent) = start(&wide_service().spec(json!({"externalIPs": ips})));
    let response = agent.get(PORT, PATH);
    assert_eq!(response.status, 422);
    assert!(response.body.contains("250000 addresses"), "{response:?}");

    let path = format!("/v1/endpoints/{}", plan::SPARE.nth(1).v4);
    let routing: api::EndpointRouting = get(&agent, &path);
    assert_eq!(routing.listings.len(), usize::from(PORTS));
}
