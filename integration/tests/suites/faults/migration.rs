//! From kube-proxy to Sluice and back, by the steps of `docs/migration.md`.

use nix::sys::signal::Signal;
use serde_json::json;
use sluice_integration::traffic::Server;
use sluice_integration::{
    Bed, Frontend, Launch, Pod, Program, Protocol, Proxy, Served, Service, Slice, Steady,
    eventually_eq, plan,
};

use super::scene::sluice;

tests![from_nftables_mode_and_back, from_iptables_mode_and_back,];

fn from_nftables_mode_and_back() {
    there_and_back("nftables", "table ip kube-proxy");
}

fn from_iptables_mode_and_back() {
    there_and_back("iptables", "KUBE-SERVICES");
}

/// A Service whose old endpoints really stop answering, so that frozen rules cost connections.
struct Rollout<'a> {
    bed: &'a Bed,
    traffic: Vec<Steady>,
    client: Pod,
    backends: [Pod; 2],
    web: Served,
    current: Option<(Slice, Server)>,
    generation: u16,
}

impl<'a> Rollout<'a> {
    fn start(bed: &'a Bed) -> Self {
        let backends = [bed.a.pod("near"), bed.b.pod("far")];
        let fixed = bed.serve(
            &Service::new("fixed"),
            backends.each_ref().map(Pod::endpoint),
        );
        let mut rollout = Self {
            traffic: Vec::new(),
            client: bed.a.pod("client"),
            web: bed.set_service(&Service::new("web").exposed()),
            current: None,
            generation: 0,
            backends,
            bed,
        };
        rollout.advance();
        // UDP goes to fixed endpoints: either proxy may cut a flow to one that it has yet to hear of.
        let connections = |all: Frontend| {
            all.protocol(Protocol::Tcp)
                .and(&all.protocol(Protocol::Sctp))
        };
        let inside = connections(rollout.web.cluster_ip()).and(&fixed.cluster_ip());
        let outside = connections(rollout.web.external(&bed.a));
        rollout.traffic = vec![
            Steady::start(&rollout.client, &inside),
            Steady::start(&bed.outside, &outside),
        ];
        rollout
    }

    /// Replaces the endpoint, and asserts that no connection has failed since the last time.
    #[track_caller]
    fn advance(&mut self) {
        self.generation += 1;
        let pod = &self.backends[usize::from(self.generation % 2)];
        let port = plan::TARGET_PORT + self.generation;
        let server = pod.listen(port);
        let slice = Slice::new("web", [pod.endpoint().port(port)]).named(&format!("web-{port}"));
        self.bed.set_slice(&slice);
        if let Some((old, _server)) = self.current.replace((slice, server)) {
            self.bed.api.delete_slice(&old);
            self.bed.sync();
            self.traffic
                .iter()
                .for_each(|steady| steady.wait_for_more(2));
        }
        for steady in &self.traffic {
            steady.wait_for_more(50);
            steady.take().assert_no_failures();
        }
        let tcp = self.web.cluster_ip().protocol(Protocol::Tcp);
        self.client.assert_reaches(&tcp, &[pod]);
    }
}

/// `mark` is what shows kube-proxy's rules in the node's ruleset.
fn there_and_back(mode: &str, mark: &str) {
    let config = json!({
        "mode": mode,
        "iptables": {"minSyncPeriod": "1ms", "localhostNodePorts": false},
    });
    let kube_proxy = Launch::of(Program::KubeProxy).config(config.clone());
    let bed = Bed::without_proxies();
    bed.start_proxy(&bed.a, &kube_proxy);
    let mut migration = Migration {
        rollout: Rollout::start(&bed),
        bed: &bed,
        sluice: sluice().config(config),
        kube_proxy,
        mark,
    };
    migration.rollout.advance();
    migration.go_to_sluice("--hand-over=0s");
    migration.go_back_by_hand();
    migration.go_to_sluice("--hand-over=60s");
    migration.go_back_by_hand_over();
}

struct Migration<'a> {
    rollout: Rollout<'a>,
    bed: &'a Bed,
    sluice: Launch,
    kube_proxy: Launch,
    mark: &'a str,
}

impl Migration<'_> {
    fn go_to_sluice(&mut self, flag: &str) {
        let (bed, old) = (self.bed, self.bed.proxy(&self.bed.a));
        self.succeed(&self.sluice, "--check");
        let agent = bed.spawn_proxy(&bed.a, &self.sluice.clone().flag(flag));
        agent.wait_for_line(&["in step with the cluster"]);
        self.rollout.advance();
        old.terminate();
        self.rollout.advance();
        assert!(self.has_rules(self.mark));
        self.succeed(&self.kube_proxy, "--cleanup");
        assert!(!self.has_rules(self.mark));
        self.rollout.advance();
        assert_healthy(&agent);
        assert_eq!(agent.metric("sluice_repairs_total"), 0.0);
    }

    fn go_back_by_hand(&mut self) {
        let (bed, agent) = (self.bed, self.bed.proxy(&self.bed.a));
        let new = bed.spawn_proxy(&bed.a, &self.kube_proxy.clone().flag("-v=2"));
        for family in ["IPv4", "IPv6"] {
            new.wait_for_line(&["SyncProxyRules complete", family]);
        }
        self.rollout.advance();
        // Sluice's table hides kube-proxy's, so the barrier has not waited for kube-proxy.
        wait_until_forgotten(bed, plan::TARGET_PORT + self.rollout.generation - 1);
        agent.terminate();
        self.succeed(&self.sluice, "--cleanup");
        self.assert_back(&new);
    }

    fn go_back_by_hand_over(&mut self) {
        let (bed, agent) = (self.bed, self.bed.proxy(&self.bed.a));
        agent.signal(Signal::SIGTERM);
        agent.wait_for_line(&["to take over"]);
        self.rollout.advance();
        let new = bed.spawn_proxy(&bed.a, &self.kube_proxy);
        // kube-proxy tries the health port only every five seconds.
        let finished = agent.wait();
        assert!(finished.status.success(), "{finished:?}");
        self.assert_back(&new);
    }

    #[track_caller]
    fn assert_back(&mut self, kube_proxy: &Proxy) {
        assert!(!self.has_rules("sluice"));
        self.rollout.advance();
        assert_healthy(kube_proxy);
    }

    #[track_caller]
    fn succeed(&self, launch: &Launch, flag: &str) {
        let finished = self.bed.run_proxy(&self.bed.a, &launch.clone().flag(flag));
        assert!(finished.status.success(), "{flag}: {finished:?}");
    }

    fn has_rules(&self, mark: &str) -> bool {
        self.bed.a.netns.nft("list ruleset").contains(mark)
    }
}

/// Waits until no rule of either proxy leads to a port.
fn wait_until_forgotten(bed: &Bed, port: u16) {
    let netns = &bed.a.netns;
    eventually_eq("the rules for an old endpoint", 0, || {
        let saved = ["iptables-save", "ip6tables-save"].map(|save| netns.run(save, &[], ""));
        let rules = saved.concat() + &netns.nft("list ruleset");
        rules.matches(&format!(":{port}")).count()
    });
}

/// The port is free once the other proxy has gone, and both keep trying to bind it.
#[track_caller]
fn assert_healthy(proxy: &Proxy) {
    eventually_eq("/healthz", 200, || proxy.health("/healthz").status);
}
