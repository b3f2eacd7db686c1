//! The servers behind each Service's `healthCheckNodePort`: one for each port and family.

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

#[derive(Default)]
struct Checks {
    checks: HashMap<(ObjectName, Family), HealthCheck>,
    addresses: Vec<Addresses>,
    /// The check that each listener answers with.
    listeners: HashMap<SocketAddr, (ObjectName, Family)>,
}

pub async fn serve(
    servers: Servers,
    health: Arc<Health>,
    mut updates: mpsc::UnboundedReceiver<Vec<CheckUpdate>>,
) {
    let checks = Arc::new(Mutex::new(Checks::default()));
    let mut listeners = HashMap::<SocketAddr, JoinHandle<BindError>>::new();
    let mut batch = Vec::new();
    while updates.recv_many(&mut batch, usize::MAX).await > 0 {
        let Some(wanted) = checks.lock().unwrap().update(batch.drain(..).flatten()) else {
            continue;
        };
        // A port must be free before a wildcard can take it over, or the reverse.
        let unwanted = listeners.extract_if(|address, _| !wanted.contains_key(address));
        for (_, listener) in unwanted.collect::<Vec<_>>() {
            listener.abort();
            drop(listener.await);
        }
        for (address, (service, _)) in wanted {
            listeners.entry(address).or_insert_with(|| {
                let site = site(address, &service);
                tokio::spawn(listen(
                    servers.clone(),
                    site,
                    checks.clone(),
                    health.clone(),
                ))
            });
        }
    }
}

async fn listen(
    servers: Servers,
    site: Site,
    checks: Arc<Mutex<Checks>>,
    health: Arc<Health>,
) -> BindError {
    let address = site.address;
    let answers_on = |ip| checks.lock().unwrap().answers_on(ip);
    let checks = checks.clone();
    let handler = move |_: &str| answer(checks.lock().unwrap().at(address), &health);
    servers.serve_check(site, answers_on, handler).await
}

impl Checks {
    /// Returns the listeners that are wanted, unless only numbers of endpoints have changed.
    fn update(
        &mut self,
        updates: impl Iterator<Item = CheckUpdate>,
    ) -> Option<HashMap<SocketAddr, (ObjectName, Family)>> {
        let mut has_moved = false;
        for update in updates {
            match update {
                CheckUpdate::Service(name, family, check) => {
                    let old = match check {
                        Some(check) => self.checks.insert((name, family), check),
                        None => self.checks.remove(&(name, family)),
                    };
                    has_moved |= old.map(|old| old.port) != check.map(|new| new.port);
                }
                CheckUpdate::Addresses(addresses) => {
                    has_moved |= addresses != self.addresses;
                    self.addresses = addresses;
                }
            }
        }
        if !has_moved {
            return None;
        }
        self.plan();
        Some(self.listeners.clone())
    }

    fn plan(&mut self) {
        let is_everywhere = self.addresses.iter().all(|family| family.all_selected);
        self.listeners.clear();
        for addresses in &self.addresses {
            let Some(ip) = address_to_bind(addresses) else {
                continue;
            };
            for (key @ (service, family), check) in &self.checks {
                // kube-proxy's wildcard takes both families, and a load balancer may probe by either.
                let stands_in = is_everywhere
                    && !self
                        .checks
                        .contains_key(&(service.clone(), addresses.family));
                if *family == addresses.family || stands_in {
                    self.listeners.insert((ip, check.port).into(), key.clone());
                }
            }
        }
    }

    fn answers_on(&self, ip: IpAddr) -> bool {
        let mut families = self.addresses.iter();
        let of_family = families.find(|addresses| addresses.family == Family::of(ip));
        of_family.is_some_and(|it| it.all_selected || it.node_ports.contains(&ip))
    }

    /// The Service that a listener answers for, and its number of local endpoints.
    fn at(&self, listener: SocketAddr) -> Option<(&ObjectName, usize)> {
        let key @ (service, _) = self.listeners.get(&listener)?;
        Some((service, self.checks.get(key)?.local_endpoints))
    }
}

/// Several addresses share the wildcard, because a listener for each would multiply the descriptors.
fn address_to_bind(addresses: &Addresses) -> Option<IpAddr> {
    match (addresses.all_selected, &*addresses.node_ports) {
        (false, []) => None,
        (false, &[only]) => Some(only),
        _ => Some(match addresses.family {
            Family::Ip => Ipv4Addr::UNSPECIFIED.into(),
            Family::Ip6 => Ipv6Addr::UNSPECIFIED.into(),
        }),
    }
}

fn site(address: SocketAddr, service: &ObjectName) -> Site {
    let reason = "FailedToStartServiceHealthcheck";
    Site::of_service(address, service, "health check", reason)
}

fn answer(check: Option<(&ObjectName, usize)>, health: &Health) -> Response {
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
