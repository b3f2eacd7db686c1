//! What looks like a dead endpoint and is none, and what failover must leave as it was.

use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use sluice_integration::{
    Family, Frontend, Host, Load, Outcome, Pod, Protocol, Service, Target, eventually, plan,
    sandbox,
};
use socket2::{Domain, Socket, Type};

use super::scene::{PROBES, SUSPENSIONS, Scene, clear_filters, filter_from};

tests![
    a_policy_against_one_client_moves_nobody_else,
    a_policy_against_a_client_and_the_probes_moves_nobody_else,
    a_policy_against_the_node_and_its_masqueraded_clients_moves_no_pod,
    full_accept_queues_empty_no_pool,
    endpoints_that_all_refuse_still_refuse_at_once,
    a_slow_endpoint_is_still_reached,
    a_late_syn_ack_resets_nothing,
    without_an_agent_the_rules_give_one_more_try,
    a_flood_of_resets_is_mostly_not_heard_and_holds_up_no_change,
];

/// To the node, the first is what a forged reset is.
const POLICIES: [&str; 3] = ["reject with tcp reset", "reject", "drop"];

/// The backends apply the policy. A packet that its own node stops has no conntrack entry, and is not logged.
fn barred_client(scene: &Scene, policy: &str) -> Pod {
    let client = scene.bed.a.pod("barred");
    for pod in scene.pods() {
        filter_from(pod, "input", &client, policy);
    }
    client
}

/// Sends for clients that cannot get through, until the agent has probed each backend again and again.
fn knock(scene: &Scene, paths: &[(&Host, Frontend)]) {
    let enough = scene.agent.metric(PROBES) + 80.0;
    let _load = Load::start(paths);
    eventually("more probes", || scene.agent.metric(PROBES) >= enough);
}

fn a_policy_against_one_client_moves_nobody_else() {
    let scene = Scene::start();
    let web = scene.serve(Service::new("web")).cluster_ip();
    for policy in POLICIES {
        let barred = barred_client(&scene, policy);
        knock(&scene, &[(&barred, web.clone())]);
        if policy != "drop" {
            for target in &web.protocol(Protocol::Tcp) {
                assert!(barred.attempt(target).outcome.is_refusal(), "{policy}");
            }
        }
        scene.client.assert_reaches(&web, &scene.backends());
        assert_eq!(scene.agent.metric(SUSPENSIONS), 0.0, "{policy}");
    }
}

/// A node always reaches its own pods, and a policy keeps it from all others.
fn a_policy_against_a_client_and_the_probes_moves_nobody_else() {
    let scene = Scene::start();
    let Scene { bed, .. } = &scene;
    let web = scene.serve(Service::new("web")).cluster_ip();
    for policy in POLICIES {
        let barred = bed.a.pod("barred");
        for pod in &scene.near {
            filter_from(pod, "input", &barred, policy);
        }
        filter_from(&bed.b, "forward", &barred, policy);
        filter_from(&bed.b, "forward", &bed.a, policy);
        knock(&scene, &[(&barred, web.clone())]);
        scene.client.assert_reaches(&web, &scene.backends());
        assert_eq!(scene.agent.metric(SUSPENSIONS), 0.0, "{policy}");
        clear_filters(&bed.b);
    }
}

/// The near backends do serve those clients, since a node always reaches its own pods.
fn a_policy_against_the_node_and_its_masqueraded_clients_moves_no_pod() {
    let scene = Scene::start();
    let Scene { bed, .. } = &scene;
    // As on a real node, which sends few ICMP errors.
    bed.b.netns.set_sysctl("ipv4/icmp_ratemask", "6168");
    for (port, policy) in (80..).zip(POLICIES) {
        filter_from(&bed.b, "forward", &bed.a, policy);
        let web = Service::new(&format!("web-{port}")).port(port).node_port();
        // It waits for no new probe: the last round's can still be under way to the same endpoints.
        let web = bed.serve(&web.failover("enabled"), scene.pods().map(Pod::endpoint));
        let node_port = web.node_port(&bed.a);
        knock(
            &scene,
            &[(&bed.a, node_port.clone()), (&bed.outside, node_port)],
        );
        scene
            .client
            .assert_reaches(&web.cluster_ip(), &scene.backends());
        assert_eq!(scene.agent.metric(SUSPENSIONS), 0.0, "{policy}");
        bed.api.delete(&web.path());
        bed.sync();
        clear_filters(&bed.b);
    }
}

/// A listener that has accepted nothing, and the connections that fill its queue.
fn full_queue(pod: &Pod, family: Family) -> (Socket, Vec<TcpStream>) {
    let address = SocketAddr::new(pod.ips.get(family), plan::TARGET_PORT);
    pod.netns.enter(|| {
        let listener =
            Socket::new(Domain::for_address(address), Type::STREAM, None).expect("a socket");
        listener.bind(&address.into()).expect("a free port");
        listener.listen(1).expect("listen");
        let queued = [(); 2].map(|()| TcpStream::connect(address).expect("room in the queue"));
        (listener, queued.into())
    })
}

fn full_accept_queues_empty_no_pool() {
    let scene = Scene::start();
    let mut queues = Vec::new();
    for pod in scene.pods() {
        pod.stop_listening();
        queues.extend(Family::BOTH.map(|family| full_queue(pod, family)));
    }
    let web = scene
        .serve(Service::new("web"))
        .cluster_ip()
        .protocol(Protocol::Tcp);
    knock(&scene, &[(&scene.client, web.clone())]);
    assert_eq!(scene.agent.metric(SUSPENSIONS), 0.0);

    drop(queues);
    scene.pods().for_each(Pod::recover);
    scene.client.assert_reaches(&web, &scene.backends());
}

fn endpoints_that_all_refuse_still_refuse_at_once() {
    let scene = Scene::start();
    let web = scene.serve(Service::new("web").node_port());
    scene.pods().for_each(Pod::stop_listening);
    let frontends = web.cluster_ip().and(&web.node_port(&scene.bed.a));
    for client in [&*scene.client, &scene.bed.a, &scene.bed.outside] {
        for target in &frontends.protocol(Protocol::Tcp) {
            assert_refused_at_once(client, target);
        }
    }
    assert_eq!(scene.agent.metric(SUSPENSIONS), 0.0);
}

/// A probe gives up before TCP would repeat its SYN. In a user namespace, a retry takes that long.
#[track_caller]
fn assert_refused_at_once(client: &Host, target: Target) {
    let outcome = match sandbox::is_rootless() {
        true => client.attempt(target).outcome,
        false => client.probe(target),
    };
    assert_eq!(
        outcome,
        Outcome::Reset,
        "from {} to {target:?}",
        client.name
    );
}

/// Each backend answers only a connection's third SYN, and so never a probe.
fn a_slow_endpoint_is_still_reached() {
    let scene = Scene::start();
    for pod in scene.pods() {
        pod.netns.nft(
            "table inet slow {
                set once { type inet_service; flags dynamic; }
                set twice { type inet_service; flags dynamic; }
                chain input {
                    type filter hook input priority 0;
                    tcp sport @twice accept
                    tcp sport @once add @twice { tcp sport } drop
                    add @once { tcp sport } drop
                }
            }",
        );
    }
    let web = scene
        .serve(Service::new("web"))
        .cluster_ip()
        .protocol(Protocol::Tcp);
    thread::scope(|scope| {
        for target in &web {
            let mut flow = scene.client.flow(target);
            scope.spawn(move || {
                assert_eq!(flow.connect_within(Duration::from_secs(300)), Ok(()));
                assert!(flow.ask().backend().is_some());
            });
        }
    });
    assert_eq!(scene.agent.metric(SUSPENSIONS), 0.0);
}

fn a_late_syn_ack_resets_nothing() {
    let scene = Scene::start();
    let Scene {
        bed, client, far, ..
    } = &scene;
    let [late, prompt] = far;
    filter_from(&bed.b, "forward", late, "drop");
    let service = Service::new("web").failover("enabled");
    let web = bed.serve(&service, [late.endpoint()]);
    let mut flows = Vec::new();
    for target in &web.cluster_ip().protocol(Protocol::Tcp) {
        // The second is masqueraded.
        flows.extend([&**client, &bed.outside].map(|from| from.flow(target)));
    }
    let half_open = || {
        const SYN_RECV: &str = "03";
        let sockets = late
            .netns
            .run("cat", &["/proc/net/tcp", "/proc/net/tcp6"], "");
        sockets
            .lines()
            .filter(|line| line.split_whitespace().nth(3) == Some(SYN_RECV))
            .count()
    };
    let count = flows.len();
    thread::scope(|scope| {
        for flow in &mut flows {
            scope.spawn(|| assert_eq!(flow.connect_within(Duration::from_secs(20)), Ok(())));
        }
        eventually("the first SYNs", || half_open() >= count);
        bed.set_endpoints(&web, [late.endpoint(), prompt.endpoint()]);
    });

    // The first endpoint repeats its SYN-ACKs, until each has drawn a reset.
    assert!(half_open() >= count);
    clear_filters(&bed.b);
    eventually("the late SYN-ACKs", || half_open() == 0);
    for flow in &mut flows {
        assert_eq!(flow.ask().backend(), Some(&*prompt.name));
    }
}

fn without_an_agent_the_rules_give_one_more_try() {
    let scene = Scene::start();
    let Scene { client, near, .. } = &scene;
    let web = scene.serve(Service::new("web")).cluster_ip();
    scene.agent.kill();
    client.assert_reaches(&web, &scene.backends());

    // A quarter would fail, and now a sixteenth does. Each is five deviations from this bound.
    near[0].stop_listening();
    let load = Load::start(&[(client, web.protocol(Protocol::Tcp))]);
    load.wait_for_more(400);
    let attempts = load.stop();
    let failed = attempts.iter().filter(|it| it.has_failed()).count();
    assert!(
        failed * 100 < attempts.len() * 14,
        "{failed} of {}",
        attempts.len()
    );

    scene.pods().for_each(Pod::stop_listening);
    for target in &web.protocol(Protocol::Tcp) {
        assert_refused_at_once(client, target);
    }
}

fn a_flood_of_resets_is_mostly_not_heard_and_holds_up_no_change() {
    let scene = Scene::start();
    let Scene {
        bed, client, near, ..
    } = &scene;
    let web = scene.serve(Service::new("web"));
    let target = web.cluster_ip().target(Family::V4, Protocol::Tcp);
    let flooder = barred_client(&scene, POLICIES[0]);

    let began = Instant::now();
    let is_over = AtomicBool::new(false);
    let resets = thread::scope(|scope| {
        let flood = scope.spawn(|| {
            let mut resets = 0_u32;
            while resets < 20_000 || !is_over.load(Ordering::Relaxed) {
                let socket = flooder
                    .netns
                    .enter(|| Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None));
                let _ = socket.expect("a socket").connect(&target.address.into());
                resets += 1;
            }
            resets
        });
        let ends = Ends(&is_over);
        eventually("a first probe", || scene.agent.metric(PROBES) > 4.0);
        bed.set_endpoints(&web, [near[0].endpoint(), near[1].endpoint()]);
        client.assert_reaches(&web.cluster_ip(), &[&near[0], &near[1]]);
        drop(ends);
        flood.join().expect("the flood to end")
    });

    // The rules log 200 a second, after as many at once. Each costs one probe, and controls are shared.
    let most = 300.0 * (began.elapsed().as_secs_f64() + 1.0);
    let probes = scene.agent.metric(PROBES);
    assert!(
        probes <= most,
        "{probes} probes for {resets} resets in {:?}",
        began.elapsed()
    );
    assert_eq!(scene.agent.metric(SUSPENSIONS), 0.0);
}

/// Sets its flag also in a panic, so that a scope can end.
struct Ends<'a>(&'a AtomicBool);

impl Drop for Ends<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
