//! A cluster full of Services, and the proxies that are measured on it.

use std::rc::Rc;
use std::time::Duration;
use std::{fmt, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sluice_integration::bed::{ControlPlane, Lease, User};
use sluice_integration::{Bed, Launch, Process, Program, Proxy, Resource, wait_within};

use crate::client::Client;
use crate::objects::{self, Object};
use crate::station::Station;
use crate::usage;
use crate::workload::{Change, Shape, Workload};

const LULL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Sluice,
    /// kube-proxy in nftables mode, with `minSyncPeriod` at 1 ms.
    Nftables,
    /// The same in iptables mode.
    Iptables,
    /// kube-proxy in nftables mode, with its rate limit of one sync a second.
    Defaults,
    /// The same with streaming lists, which 1.34 does not ask for by default.
    Streaming,
}

impl Contender {
    pub const UNLIMITED: [Self; 2] = [Self::Nftables, Self::Iptables];

    pub fn launch(self) -> Launch {
        let kube_proxy = |patch| Launch::of(Program::KubeProxy).config(patch);
        match self {
            Self::Sluice => Launch::of(Program::Sluice),
            Self::Nftables => kube_proxy(json!({"nftables": {"minSyncPeriod": "1ms"}})),
            Self::Iptables => {
                kube_proxy(json!({"mode": "iptables", "iptables": {"minSyncPeriod": "1ms"}}))
            }
            Self::Defaults => kube_proxy(json!({"nftables": null})),
            Self::Streaming => {
                kube_proxy(json!({"nftables": null, "featureGates": {"WatchListClient": true}}))
            }
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sluice => "Sluice",
            Self::Nftables => "kube-proxy (nftables)",
            Self::Iptables => "kube-proxy (iptables)",
            Self::Defaults => "kube-proxy (nftables, default rate limit)",
            Self::Streaming => "kube-proxy (streaming lists)",
        })
    }
}

pub struct Rig {
    pub shape: Shape,
    pub workload: Workload,
    /// On node `a`. With its rules, it can outlive the cluster.
    pub station: Rc<Station>,
    pub writer: Client,
    pub bed: Bed,
    touches: u32,
}

impl Rig {
    /// Fills etcd while no API server runs, which takes seconds where the API would take minutes.
    pub fn build(shape: Shape) -> Self {
        eprintln!("         filling a cluster of {shape}");
        let (mut control, workload) = (Lease::private(&[]), Workload::new(shape));
        control.api_server.kill();
        let services = (0..shape.services)
            .flat_map(|number| [objects::service(shape, number), objects::ip_address(number)]);
        store(
            &control,
            services.chain(workload.slices.iter().map(objects::slice)),
        );
        control.restart_api_server();
        wait_until_idle(&control.api_server);
        let bed = Bed::around(control);
        Self {
            shape,
            workload,
            station: Rc::new(Station::on(&bed.a)),
            writer: Client::new(&bed.control, &bed.lan.gateway, User::Admin),
            bed,
            touches: 0,
        }
    }

    pub fn restart_api_server(&mut self) {
        self.bed.control.restart_api_server();
        // A server's first write of each kind costs more than later ones.
        self.bed.sync_proxies(&[]);
        wait_until_idle(&self.bed.control.api_server);
    }

    /// A client with a proxy's place and permissions.
    pub fn reader(&self) -> Client {
        Client::new(&self.bed.control, &self.station.node, User::Proxy)
    }

    pub fn clear(&self) {
        self.station.node.netns.nft("flush ruleset");
        // The kernel frees the old table in the background, at the next proxy's expense.
        thread::sleep(LULL);
    }

    /// The proxy is killed when it is dropped, and its rules stay.
    pub fn spawn(&self, launch: &Launch) -> Proxy {
        Proxy::spawn(&self.bed.control, &self.station.node, launch)
    }

    /// Starts a proxy on a node without rules, and waits until it follows changes.
    pub fn start(&mut self, launch: &Launch) -> Proxy {
        self.clear();
        self.start_beside_rules(launch)
    }

    pub fn start_beside_rules(&mut self, launch: &Launch) -> Proxy {
        let proxy = self.spawn(launch);
        self.wait_for_all_services(&self.station, &proxy);
        // The first may have come with the list.
        self.catch_up();
        self.catch_up();
        proxy
    }

    pub fn wait_for_all_services(&self, station: &Station, proxy: &Proxy) {
        for service in 0..self.shape.services {
            station.wait_for_service(service, || proxy.assert_running());
        }
    }

    /// Waits for one more change to take effect, and so for all before it.
    pub fn catch_up(&mut self) {
        let change = self.workload.change();
        self.writer.write(&change);
        self.station.wait_for_change(&change, self.shape.endpoints);
    }

    /// Causes an event that changes no route.
    pub fn touch(&mut self) {
        self.touches += 1;
        let path = Resource::Slices.named(&objects::slice(&self.workload.slices[0]).name);
        let annotations = json!({"touches": self.touches.to_string()});
        self.bed
            .api
            .patch(&path, &json!({"metadata": {"annotations": annotations}}));
    }

    /// Writes changes as fast as the API server takes them, and waits until they are applied.
    pub fn storm(&mut self, changes: u32) {
        const WRITERS: usize = 4;
        // One Service's changes stay with one writer, and so in order.
        let mut shares: [Vec<Change>; WRITERS] = Default::default();
        for change in (1..changes).map(|_| self.workload.change()) {
            shares[change.slice.service as usize % WRITERS].push(change);
        }
        thread::scope(|scope| {
            for share in &shares {
                let writer = Client::new(&self.bed.control, &self.bed.lan.gateway, User::Admin);
                scope.spawn(move || share.iter().for_each(|change| _ = writer.write(change)));
            }
        });
        self.catch_up();
    }
}

/// A ready API server still fills its caches, and checks every Service's address.
fn wait_until_idle(server: &Process) {
    wait_within(
        Duration::from_secs(300),
        "the API server to be idle",
        || {
            let before = usage::cpu(server);
            thread::sleep(LULL);
            let load = (usage::cpu(server) - before) / LULL.as_secs_f64();
            (load < 0.1).then_some(()).ok_or(load)
        },
    );
}

fn store(control: &ControlPlane, objects: impl Iterator<Item = Object>) {
    // etcd takes 128 operations and 1.5 MiB at a time.
    const AT_ONCE: usize = 64;
    let agent = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
    let mut puts = objects.map(|Object { key, bytes, .. }| {
        let (key, value) = (BASE64_STANDARD.encode(key), BASE64_STANDARD.encode(bytes));
        json!({"request_put": {"key": key, "value": value}})
    });
    control.netns.enter(|| {
        while let some @ [_, ..] = &puts.by_ref().take(AT_ONCE).collect::<Vec<Value>>()[..] {
            let request = agent.post("http://127.0.0.1:2379/v3/kv/txn");
            let response = request.send(json!({"success": some}).to_string());
            let read = response.and_then(|response| response.into_body().read_to_vec());
            read.expect("write to etcd");
        }
    });
}
