//! A bare control plane, two nodes and a client outside, on one LAN.
//!
//! No kubelet or controller runs: pods are network namespaces, and tests write the slices.

mod barrier;
mod control_plane;
mod lease;
mod node;
mod proxy;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use self::barrier::Barrier;
pub use self::control_plane::{ControlPlane, User};
pub use self::lease::Lease;
pub use self::node::{Node, Pod};
pub use self::proxy::{Launch, Program, Proxy};
use crate::api::{Api, Endpoint, Resource, Served, Service, Slice};
use crate::network::{Host, Lan, Netns, plan};
use crate::process::Finished;

pub struct Bed {
    /// Oldest first. They come before the rest so that they are killed first.
    proxies: Mutex<Vec<Arc<Proxy>>>,
    pub a: Node,
    pub b: Node,
    /// A client outside the cluster, whose packets for Services arrive at node `a`.
    pub outside: Host,
    pub lan: Lan,
    pub api: Api,
    pub control: Lease,
    barrier: Barrier,
    clients: AtomicU32,
    has_large_updates: bool,
}

impl Bed {
    /// A bed with the proxy under test on both nodes.
    pub fn start() -> Self {
        Self::start_with(&Launch::default())
    }

    pub fn start_with(launch: &Launch) -> Self {
        let bed = Self::without_proxies();
        bed.spawn_proxy(&bed.a, launch);
        bed.spawn_proxy(&bed.b, launch);
        bed.sync();
        bed
    }

    pub fn without_proxies() -> Self {
        Self::around(Lease::pooled())
    }

    /// A bed without proxies around the given control plane.
    pub fn around(control: Lease) -> Self {
        let lan = Lan::create();
        lan.plug(
            "control-plane",
            control.netns.clone(),
            plan::API_SERVER,
            plan::GATEWAY,
        );
        let (a, b) = (Node::create(&lan, "a", 1), Node::create(&lan, "b", 2));
        for (node, other) in [(&a, &b), (&b, &a)] {
            other.route(node.pod_cidr, node.ips);
            lan.gateway.route(node.pod_cidr, node.ips);
            control.api.create(Resource::Nodes, &node.object());
        }
        Self {
            proxies: Mutex::default(),
            outside: lan.plug("outside", Netns::create(), plan::LAN.nth(100), a.ips),
            a,
            b,
            lan,
            api: control.api.clone(),
            control,
            barrier: Barrier::default(),
            clients: AtomicU32::new(1),
            has_large_updates: false,
        }
    }

    /// Sluice writes a large update in steps, which a later change overtakes. With this,
    /// [`Self::sync`] also waits until each agent says that it has applied everything.
    pub fn with_large_updates(mut self) -> Self {
        self.has_large_updates = true;
        self
    }

    /// One more node, numbered from 0. No other has a route to its pods.
    pub fn add_node(&self, number: u32) -> Node {
        let node = Node::create(&self.lan, &number.to_string(), 3 + number);
        self.api.create(Resource::Nodes, &node.object());
        node
    }

    /// Another client outside the cluster, whose packets for Services arrive at `node`.
    pub fn client_of(&self, node: &Node) -> Host {
        let number = self.clients.fetch_add(1, Ordering::Relaxed);
        let (name, ips) = (format!("outside-{number}"), plan::LAN.nth(100 + number));
        self.lan.plug(&name, Netns::create(), ips, node.ips)
    }

    /// Starts a proxy, and waits until it has programmed the node.
    #[track_caller]
    pub fn start_proxy(&self, node: &Node, launch: &Launch) -> Arc<Proxy> {
        let proxy = self.spawn_proxy(node, launch);
        // The first marker may be part of the first load, which can take several batches.
        for _ in 0..2 {
            self.barrier.pass(&self.api, &self.lan.gateway, &[&proxy]);
        }
        proxy
    }

    /// Starts a proxy, and waits for nothing.
    pub fn spawn_proxy(&self, node: &Node, launch: &Launch) -> Arc<Proxy> {
        let proxy = Arc::new(Proxy::spawn(&self.control, node, launch));
        self.proxies
            .lock()
            .expect("a sound list")
            .push(proxy.clone());
        proxy
    }

    /// Runs a launch that ends by itself, such as one with `--check` or `--cleanup`.
    #[track_caller]
    pub fn run_proxy(&self, node: &Node, launch: &Launch) -> Finished {
        Proxy::spawn(&self.control, node, launch).wait()
    }

    /// The proxy that was started last on `node`.
    #[track_caller]
    pub fn proxy(&self, node: &Node) -> Arc<Proxy> {
        self.newest_proxy(node).expect("a proxy on the node")
    }

    fn newest_proxy(&self, node: &Node) -> Option<Arc<Proxy>> {
        let proxies = self.proxies.lock().expect("a sound list");
        proxies
            .iter()
            .rfind(|proxy| proxy.node.name == node.name)
            .cloned()
    }

    /// Waits until every change to Services and slices so far is in the kernel of each node,
    /// but for nodes whose proxy the test has stopped.
    ///
    /// What a proxy does after a commit, such as clearing flows, may still be under way.
    #[track_caller]
    pub fn sync(&self) {
        let proxies = [&self.a, &self.b].map(|node| self.newest_proxy(node));
        let proxies = proxies.iter().flatten().filter(|proxy| !proxy.was_ended());
        let proxies: Vec<&Proxy> = proxies.map(Arc::as_ref).collect();
        self.barrier.pass(&self.api, &self.lan.gateway, &proxies);
        if self.has_large_updates {
            proxies.into_iter().for_each(barrier::wait_for_last_step);
        }
    }

    /// The same for proxies that the caller has spawned. A first load may still be under way.
    #[track_caller]
    pub fn sync_proxies(&self, proxies: &[Proxy]) {
        let proxies = Vec::from_iter(proxies);
        self.barrier.pass(&self.api, &self.lan.gateway, &proxies);
    }

    /// Writes a Service and its one slice, and waits until they are applied.
    #[track_caller]
    pub fn serve(
        &self,
        service: &Service,
        endpoints: impl IntoIterator<Item = Endpoint>,
    ) -> Served {
        let served = self.api.put_service(service);
        self.set_endpoints(&served, endpoints);
        served
    }

    /// Creates or changes a Service alone, and waits until that is applied.
    #[track_caller]
    pub fn set_service(&self, service: &Service) -> Served {
        let served = self.api.put_service(service);
        self.sync();
        served
    }

    /// Replaces the endpoints in a Service's first slice, and waits until that is applied.
    #[track_caller]
    pub fn set_endpoints(&self, service: &Served, endpoints: impl IntoIterator<Item = Endpoint>) {
        self.set_slice(&Slice::new(service.name(), endpoints));
    }

    #[track_caller]
    pub fn set_slice(&self, slice: &Slice) {
        self.api.put_slice(slice);
        self.sync();
    }

    /// Patches a Node and its status, and waits until that is applied. It must stay eligible.
    #[track_caller]
    pub fn patch_node(&self, node: &Node, patch: &Value) {
        let path = Resource::Nodes.named(&node.name);
        self.api.patch(&path, patch);
        self.api.patch(&format!("{path}/status"), patch);
        barrier::pass_node(&self.api, &self.proxy(node));
        self.sync();
    }
}
