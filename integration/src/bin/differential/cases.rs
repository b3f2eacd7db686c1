//! Who tries what.

use sluice_integration::{Family, Frontend, Ips, Node, Protocol, Target};

use crate::model::{Backend, Client, Cluster, Workload};
use crate::model::{
    HOST_PORT, IN_SERVICE_CIDR, SECONDARY, SERVICE_PORTS, TARGET_PORTS, UNALLOCATED,
};

#[derive(Clone, Copy)]
pub struct Case<'a> {
    /// `None` for traffic that is no Service's.
    pub service: Option<&'a Workload>,
    pub place: Place,
    pub client: Client,
    pub target: Target,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    ClusterIp,
    ExternalIp,
    LoadBalancer,
    NodePort,
    HealthCheck,
    /// A NodePort on 127.0.0.1.
    Localhost,
    NoService,
}

impl Place {
    /// Whether a proxy may listen there, which it begins to do after its commit.
    pub fn is_socket(self) -> bool {
        matches!(self, Self::HealthCheck | Self::Localhost)
    }
}

/// Every address that a Service has or could have, and some that none has, from every client.
pub fn all<'a>(cluster: &'a Cluster, node: &Node) -> Vec<Case<'a>> {
    let mut node_ips = vec![node.ips, node.pod_gateway(), SECONDARY];
    // In nftables mode, Sluice takes such an address for a Service's.
    if cluster.setup.is_iptables() {
        node_ips.push(IN_SERVICE_CIDR);
    }
    let mut cases = Vec::new();
    for service in &cluster.services {
        let mut add = |place, frontend: Frontend, clients: &[Client]| {
            cases.extend(from(clients, Some(service), place, &frontend));
        };
        // A Service has one of these ports at a time.
        for port in SERVICE_PORTS {
            add(
                Place::ClusterIp,
                service.cluster_ips().port(port),
                &Client::ALL,
            );
        }
        let port = service.port();
        add(
            Place::ExternalIp,
            service.external_ips().port(port),
            &Client::ALL,
        );
        add(
            Place::LoadBalancer,
            service.balancer_ips().port(port),
            &Client::ALL,
        );
        for ips in &node_ips {
            add(Place::NodePort, ips.port(service.node_port()), &Client::ALL);
            let check = ips.port(service.health_check_port());
            add(
                Place::HealthCheck,
                check.protocol(Protocol::Tcp),
                &Client::ALL,
            );
        }
        if cluster.setup.is_iptables() {
            let localhost = Ips::LOOPBACK.port(service.node_port()).family(Family::V4);
            add(
                Place::Localhost,
                localhost.protocol(Protocol::Tcp),
                &[Client::Node],
            );
        }
    }

    let mut others = UNALLOCATED
        .port(SERVICE_PORTS[0])
        .and(&node.ips.port(HOST_PORT));
    for backend in [
        Backend::Routed,
        Backend::Bridged,
        Backend::HostNetwork,
        Backend::Remote1,
    ] {
        others = others.and(&backend.ips().port(TARGET_PORTS[0]));
    }
    cases.extend(from(&Client::ALL, None, Place::NoService, &others));
    cases
}

fn from<'a>(
    clients: &[Client],
    service: Option<&'a Workload>,
    place: Place,
    frontend: &Frontend,
) -> Vec<Case<'a>> {
    let mut cases = Vec::new();
    for target in frontend
        .into_iter()
        .filter(|target| target.protocol != Protocol::Sctp)
    {
        cases.extend(clients.iter().map(|&client| Case {
            service,
            place,
            client,
            target,
        }));
    }
    cases
}
