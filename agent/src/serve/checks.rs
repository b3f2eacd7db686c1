//! The servers behind each Service's `healthCheckNodePort`.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sluice_engine::routing::{Addresses, HealthCheck, ObjectName};
use sluice_engine::sync::CheckUpdate;
use sluice_proto::netlink::Family;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::http::{BindError, Response, Servers, Site, verdict};
use crate::observe::Health;

/// The Service that each address answers for, and its number of local endpoints.
type Answers = HashMap<SocketAddr, (ObjectName, usize)>;

pub async fn serve(
    servers: Servers,
    health: Arc<Health>,
    mut updates: mpsc::UnboundedReceiver<Vec<CheckUpdate>>,
) {
    let (mut checks, mut addresses) = (HashMap::new(), Vec::new());
    let answers = Arc::new(Mutex::new(Answers::new()));
    let mut listeners = HashMap::<SocketAddr, JoinHandle<BindError>>::new();
    let mut batch = Vec::new();
    while updates.recv_many(&mut batch, usize::MAX).await > 0 {
        for update in batch.drain(..).flatten() {
            match update {
                CheckUpdate::Service(name, family, Some(check)) => {
                    checks.insert((name, family), check);
                }
                CheckUpdate::Service(name, family, None) => drop(checks.remove(&(name, family))),
                CheckUpdate::Addresses(new) => addresses = new,
            }
        }
        let wanted = plan(&checks, &addresses);
        // A port must be free before a wildcard can take it over, or the reverse.
        let unwanted = listeners.extract_if(|address, _| !wanted.contains_key(address));
        for (_, listener) in unwanted.collect::<Vec<_>>() {
            listener.abort();
            drop(listener.await);
        }
        for (&address, (service, _)) in &wanted {
            listeners.entry(address).or_insert_with(|| {
                let (answers, health) = (answers.clone(), health.clone());
                let handler = move |_: &str| answer(answers.lock().unwrap().get(&address), &health);
                tokio::spawn(servers.clone().serve_check(site(address, service), handler))
            });
        }
        *answers.lock().unwrap() = wanted;
    }
}

fn plan(checks: &HashMap<(ObjectName, Family), HealthCheck>, addresses: &[Addresses]) -> Answers {
    let is_wildcard = addresses.iter().all(|family| family.all_selected);
    let mut answers = Answers::new();
    for addresses in addresses {
        let ips: Vec<IpAddr> = match (addresses.all_selected, addresses.family) {
            (true, Family::Ip) => vec![Ipv4Addr::UNSPECIFIED.into()],
            (true, Family::Ip6) => vec![Ipv6Addr::UNSPECIFIED.into()],
            (false, _) => addresses.node_ports.clone(),
        };
        for ((service, family), check) in checks {
            // kube-proxy's wildcard takes both families, and a load balancer may probe by either.
            let stands_in =
                is_wildcard && !checks.contains_key(&(service.clone(), addresses.family));
            if *family != addresses.family && !stands_in {
                continue;
            }
            let answer = (service.clone(), check.local_endpoints);
            answers.extend(
                ips.iter()
                    .map(|&ip| ((ip, check.port).into(), answer.clone())),
            );
        }
    }
    answers
}

fn site(address: SocketAddr, service: &ObjectName) -> Site {
    let reason = "FailedToStartServiceHealthcheck";
    Site::of_service(address, service, "health check", reason)
}

fn answer(check: Option<&(ObjectName, usize)>, health: &Health) -> Response {
    let live = health.is_live();
    let ((namespace, name), count) = check.map_or_else(Default::default, |c| (c.0.parts(), c.1));
    let body = json!({
        "service": { "namespace": namespace, "name": name },
        "localEndpoints": count,
        "serviceProxyHealthy": live,
    });
    let mut response = verdict(live && count > 0, &body);
    response
        .headers_mut()
        .insert("x-load-balancing-endpoint-weight", count.into());
    response
}
