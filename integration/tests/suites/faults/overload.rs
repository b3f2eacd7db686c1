//! Bursts of changes, and a very large Service.

use std::collections::BTreeSet;
use std::ops::Range;
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::api::NAMESPACE;
use sluice_integration::bed::ControlPlane;
use sluice_integration::{Family, Protocol, Served, Service, Slice, plan, wait_within};

use super::scene::Scene;

tests![
    ten_thousand_changes_in_a_burst,
    ten_thousand_endpoints_that_move_between_slices,
    an_endpoint_that_moves_between_slices_keeps_serving,
];

fn small_service(scene: &Scene, name: &str) -> Served {
    let ports = json!({"ports": [{"name": "tcp", "port": plan::SERVICE_PORT}]});
    let service = Service::new(name).single_stack(Family::V4).spec(ports);
    scene.bed.api.put_service(&service)
}

/// Writes straight to etcd, which is quicker. The API server sends its events as ever.
fn store_slice(control: &ControlPlane, service: &Served, number: u32, endpoints: Range<u32>) {
    let endpoints =
        endpoints.map(|n| json!({"addresses": [plan::SPARE.nth(1 + n).v4], "nodeName": "node-b"}));
    let name = format!("{}-{number}", service.name());
    let slice = Slice::new(service.name(), []).with(json!({
        "metadata": {"name": name, "uid": name},
        "endpoints": Vec::from_iter(endpoints),
    }));
    let (key, object) = (
        format!("/registry/endpointslices/{NAMESPACE}/{name}"),
        slice.object(Family::V4),
    );
    control.store(&key, object.to_string().as_bytes());
}

/// Waits until the slots of each Service hold these endpoints, each once and without a gap.
#[track_caller]
fn wait_for_slots(scene: &Scene, services: &[(&Served, Range<u32>)]) {
    scene.bed.sync();
    wait_within(Duration::from_secs(30), "the slots to be right", || {
        let slots = scene
            .listing()
            .elements
            .remove("ip slots")
            .unwrap_or_default();
        for (service, endpoints) in services {
            let target = service.cluster_ip().target(Family::V4, Protocol::Tcp);
            let frontend = format!("{} . tcp . 80 ", target.address.ip());
            let slot = |n| format!("{frontend}: {} . 8080", plan::SPARE.nth(1 + n).v4);
            let expected: BTreeSet<_> = endpoints.clone().map(slot).collect();
            let found = slots.iter().filter(|slot| slot.starts_with(&frontend));
            let found: BTreeSet<_> = found.cloned().collect();
            if let Some(difference) = found.symmetric_difference(&expected).next() {
                return Err(difference.clone());
            }
        }
        Ok(())
    });
}

fn ten_thousand_changes_in_a_burst() {
    const SERVICES: u32 = 10;
    const ROUNDS: u32 = 1000;
    let mut scene = Scene::start();
    let agent = scene.agent();
    let services = (0..SERVICES).map(|n| small_service(&scene, &format!("burst-{n}")));
    let services: Vec<_> = services.collect();
    // No endpoint comes back, so whatever the agent keeps of old ones adds up.
    let endpoints = |service: u32, round: u32| {
        let first = 5 * (service * 2 * ROUNDS + round);
        first..first + 8
    };
    let control = &scene.bed.control;
    let write = |rounds: Range<u32>| {
        thread::scope(|scope| {
            for (n, service) in (0..).zip(&services) {
                let changes = rounds.clone().map(move |round| endpoints(n, round));
                scope.spawn(move || changes.for_each(|new| store_slice(control, service, 0, new)));
            }
        });
    };
    write(0..10);
    scene.bed.sync();
    let before = agent.memory_kib(|status| status.rssanon);

    write(10..10 + ROUNDS / 2);
    // The rest piles up, and arrives faster than any server could make it.
    agent.signal(Signal::SIGSTOP);
    write(10 + ROUNDS / 2..10 + ROUNDS);
    agent.signal(Signal::SIGCONT);
    let last = (0..)
        .zip(&services)
        .map(|(n, service)| (service, endpoints(n, 9 + ROUNDS)));
    wait_for_slots(&scene, &Vec::from_iter(last));

    let growth = agent
        .memory_kib(|status| status.vmhwm)
        .saturating_sub(agent.memory_kib(|status| status.rssfile) + before);
    assert!(growth < 8 << 10, "memory grew by {growth} KiB at its peak");
    assert_eq!(agent.metric("sluice_commit_errors_total"), 0.0);
    scene.stop_traffic();
}

fn ten_thousand_endpoints_that_move_between_slices() {
    let mut scene = Scene::start();
    let (agent, large) = (scene.agent(), small_service(&scene, "large"));
    let before = agent.memory_kib(|status| status.vmhwm);
    let write = |slice: u32, shift: u32| {
        let first = 100 * slice + shift;
        store_slice(&scene.bed.control, &large, slice, first..first + 100);
    };
    (0..100).for_each(|slice| write(slice, 0));
    wait_for_slots(&scene, &[(&large, 0..10_000)]);

    // Half of each slice moves to its neighbour: first listed twice for a moment, and then not at all.
    (0..100).for_each(|slice| write(slice, 50));
    wait_for_slots(&scene, &[(&large, 50..10_050)]);
    (0..100).rev().for_each(|slice| write(slice, 100));
    wait_for_slots(&scene, &[(&large, 100..10_100)]);

    let growth = agent.memory_kib(|status| status.vmhwm) - before;
    assert!(growth < 32 << 10, "memory grew by {growth} KiB at its peak");
    assert_eq!(agent.metric("sluice_commit_errors_total"), 0.0);
    scene.stop_traffic();
}

fn an_endpoint_that_moves_between_slices_keeps_serving() {
    let mut scene = Scene::start();
    let api = &scene.bed.api;
    let both = [scene.near.endpoint(), scene.far.endpoint()];
    let slice = |n: u32| Slice::new("web", both.clone()).named(&format!("web-{n}"));
    api.put_slice(&slice(0));
    api.delete_slice(&Slice::new("web", []));
    for n in 0..20 {
        api.put_slice(&slice(n + 1));
        api.delete_slice(&slice(n));
    }
    scene.bed.sync();
    scene
        .client
        .assert_reaches(&scene.web.cluster_ip(), &[&scene.near, &scene.far]);
    scene.stop_traffic();
}
