//! One proxy with a bed around it. Only node `a` runs the proxy; `b` holds the remote backends.

use std::sync::Mutex;

use serde_json::Value;
use sluice_integration::{Bed, Family, Host, Launch, Pod, Program, Resource, Subnet, plan};

use crate::exceptions;
use crate::model::{Backend, Client, Cluster, IN_SERVICE_CIDR, SECONDARY, Workload};
use crate::probe::Prober;

pub struct Twin {
    pub prober: Prober,
    program: Program,
    /// What the API server holds, once a proxy has been started.
    written: Mutex<Option<Vec<Workload>>>,
    _pods: [Pod; 6],
    bed: Bed,
}

impl Twin {
    pub fn create(program: Program) -> Self {
        let bed = Bed::without_proxies();
        let (a, b) = (&bed.a, &bed.b);
        let pods = [
            a.pod("routed-client"),
            a.pod("routed"),
            a.bridged_pod("bridged-client"),
            a.bridged_pod("bridged"),
            b.pod("remote-1"),
            b.pod("remote-2"),
        ];
        let hosts = pods.iter().map(|pod| -> &Host { pod });
        let hosts: Vec<&Host> = hosts.chain([a, b, &bed.outside] as [&Host; _]).collect();
        let host = |ips| {
            let host = hosts.iter().find(|host| host.ips == ips);
            *host.expect("the model to know the bed's addresses")
        };
        // Answers must come back through the node that translated the request.
        b.route(bed.outside.ips.alone(), a.ips);
        a.add_addresses("eth0", SECONDARY);
        a.add_addresses("lo", IN_SERVICE_CIDR);
        let gateway = &bed.lan.gateway;
        gateway.route(bed.outside.ips.alone(), a.ips);
        make_local(gateway, plan::SERVICES);
        make_local(gateway, plan::PUBLIC);
        for client in Client::ALL {
            settle_crowd(&bed, client, host(client.ips()));
        }
        Self {
            prober: Prober::new(
                Client::ALL.map(|client| host(client.ips())),
                Backend::ALL.map(|backend| host(backend.ips())),
                gateway,
            ),
            program,
            written: Mutex::default(),
            _pods: pods,
            bed,
        }
    }

    pub fn node(&self) -> &sluice_integration::Node {
        &self.bed.a
    }

    /// Starts afresh, so that a seed means the same whatever ran before it.
    pub fn start(&self, cluster: &Cluster, patch: &Value) {
        let mut written = self.written.lock().expect("a sound twin");
        if let Some(services) = written.take() {
            self.bed.proxy(self.node()).kill();
            for service in &services {
                self.write(service, &Workload::empty(service.index));
            }
        }
        for service in &cluster.services {
            self.write(&Workload::empty(service.index), service);
        }
        *written = Some(cluster.services.clone());
        cluster.setup.prepare(self.node());
        let launch = Launch::of(self.program).config(cluster.config.clone());
        self.bed
            .start_proxy(self.node(), &launch.config(patch.clone()));
        self.forget_flows();
    }

    /// Writes what has changed, and waits until it is in the kernel.
    pub fn update(&self, cluster: &Cluster) {
        let mut written = self.written.lock().expect("a sound twin");
        let old = written.replace(cluster.services.clone());
        for (old, new) in old.iter().flatten().zip(&cluster.services) {
            self.write(old, new);
        }
        self.bed.sync();
        self.forget_flows();
    }

    fn write(&self, old: &Workload, new: &Workload) {
        let api = &self.bed.api;
        let [old, new] = &[old, new].map(|service| match self.program {
            Program::Sluice | Program::Released => service.clone(),
            Program::KubeProxy => exceptions::for_kube_proxy(service),
        });
        // A Service cannot change its first family.
        let families = |service: &Workload| service.spec.as_ref().map(|spec| spec.only_family);
        if old.spec.is_some() && families(old) != families(new) {
            api.delete(&Resource::Services.named(&old.name()));
        }
        if let Some(service) = new.service().filter(|_| old.spec != new.spec) {
            api.put_service(&service);
        }
        for number in 0..new.slices.len() {
            match (old.slice(number), new.slice(number)) {
                (Some(old), Some(new)) if old.object(Family::V4) == new.object(Family::V4) => {}
                (_, Some(new)) => api.put_slice(&new),
                (Some(old), None) => api.delete_slice(&old),
                (None, None) => {}
            }
        }
    }

    /// Source ports come round again, and an old entry would answer in place of the rules.
    fn forget_flows(&self) {
        for family in ["ipv4", "ipv6"] {
            let flush = ["--flush", "--family", family];
            self.node().netns.run("conntrack", &flush, "");
        }
    }
}

/// Makes a whole subnet local to the client, and routes it there.
fn settle_crowd(bed: &Bed, client: Client, host: &Host) {
    let crowd = client.crowd();
    make_local(host, crowd);
    bed.lan.gateway.route(crowd, bed.a.ips);
    bed.b.route(crowd, bed.a.ips);
    if client != Client::Node {
        bed.a.route(crowd, host.ips);
    }
}

fn make_local(host: &Host, subnet: Subnet) {
    let routes = subnet.cidrs();
    let routes = routes.map(|cidr| format!("route add local {cidr} dev lo"));
    host.netns.ip(&routes.join("\n"));
    host.netns.set_sysctl("ipv6/ip_nonlocal_bind", "1");
}
