//! From a pod or an address to the Services that it belongs to.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde::Serialize;

use crate::cluster::pod::Pod;
use crate::cluster::service::Service;
use crate::cluster::slice::Slice;
use crate::cluster::{Cluster, Selection};
use crate::error::{Error, Result};
use crate::options;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Service(String),
    Pod(String),
    Namespace(String),
    Address(IpAddr, Option<u16>),
}

impl Subject {
    /// An address is taken as logs write it.
    pub fn parse(text: &str) -> Result<Self, String> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            let ip = address.ip().to_canonical();
            return Ok(Self::Address(ip, Some(address.port())));
        }
        if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self::Address(ip.to_canonical(), None));
        }
        let namespace = || options::object(&["ns", "namespace", "namespaces"], text);
        options::service(text)
            .map(Self::Service)
            .or_else(|_| options::pod(text).map(Self::Pod))
            .or_else(|_| namespace().map(Self::Namespace))
            .map_err(|_| "give svc/NAME, pod/NAME, ns/NAME, IP or IP:PORT".to_owned())
    }
}

#[derive(Debug, Serialize)]
pub struct Leads {
    pub subject: String,
    pub leads: Vec<Lead>,
    /// What is wrong with the subject itself.
    pub problem: Option<String>,
}

/// A Service, and what the subject is to it.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Lead {
    pub namespace: String,
    pub name: String,
    role: String,
}

impl Lead {
    fn new(service: &Service, role: impl Into<String>) -> Self {
        Self {
            namespace: service.namespace.clone(),
            name: service.name.clone(),
            role: role.into(),
        }
    }
}

impl fmt::Display for Lead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} the Service {}/{}",
            self.role, self.namespace, self.name
        )
    }
}

pub async fn of_pod(cluster: &Cluster, name: &str) -> Result<Leads> {
    let pod = Pod::from(cluster.get::<core::Pod>(name).await?);
    let (services, slices) = read(cluster, &cluster.here()).await?;
    Ok(find_pod(&pod, &services, &slices))
}

pub async fn of_address(cluster: &Cluster, ip: IpAddr, port: Option<u16>) -> Result<Leads> {
    let (services, slices) = read(cluster, &Selection::default()).await?;
    find_address(ip, port, &services, &slices).map_err(Error::Unanswerable)
}

async fn read(cluster: &Cluster, selection: &Selection) -> Result<(Vec<Service>, Vec<Slice>)> {
    let (mut services, slices) = tokio::try_join!(
        cluster.read::<core::Service, Service>(selection),
        cluster.read::<EndpointSlice, _>(selection),
    )?;
    services.retain(|service| service.unserved.is_none());
    Ok((services, slices))
}

fn find_pod(pod: &Pod, services: &[Service], slices: &[Slice]) -> Leads {
    let lists_it = |slice: &&Slice| {
        // A slice that is written by hand may give only the address.
        let mut by_hand = slice.endpoints.iter().filter(|it| it.pod.is_none());
        slice.endpoints.iter().any(|it| it.is_pod(&pod.id.uid))
            || !pod.host_network && by_hand.any(|it| pod.id.addresses.contains(&it.ip))
    };
    let listing = slices.iter().filter(lists_it).collect_vec();
    let lead = |service: &Service| match listing.iter().any(|it| it.service == service.name) {
        true => Some(Lead::new(service, "an endpoint of")),
        false => service
            .selects(pod)
            .then(|| Lead::new(service, "selected, and not listed, by")),
    };
    let leads = services.iter().filter_map(lead).collect_vec();
    let subject = format!("pod/{}", pod.id.name);
    let problem = format!("No Service that Sluice routes selects or lists {subject}.");
    Leads {
        problem: leads.is_empty().then_some(problem),
        subject,
        leads,
    }
}

fn find_address(
    ip: IpAddr,
    port: Option<u16>,
    services: &[Service],
    slices: &[Slice],
) -> Result<Leads, String> {
    let subject = port.map_or(ip.to_string(), |port| SocketAddr::new(ip, port).to_string());
    let fits = |number: u16| port.is_none_or(|port| port == number);
    let owners = services
        .iter()
        .filter_map(|it| Some((it, frontend_role(it, ip)?)));
    let (fitting, others): (Vec<_>, Vec<_>) =
        owners.partition(|(service, _)| service.ports.iter().any(|port| fits(port.number)));
    let lead = |(service, role)| Lead::new(service, role);

    let mut leads = fitting.into_iter().map(lead).collect_vec();
    if leads.is_empty() {
        leads = as_endpoint(|at| at.ip() == ip && fits(at.port()), services, slices);
    }
    if leads.is_empty() && others.is_empty() {
        let has_it = |it: &&Service| port.is_some() && it.ports.iter().any(|p| p.node_port == port);
        let role = "on a node's address, a NodePort of";
        leads.extend(services.iter().filter(has_it).map(|it| Lead::new(it, role)));
    }
    let mut problem = None;
    if leads.is_empty() {
        let ports = others.iter().flat_map(|(service, _)| &service.ports);
        let ports = ports
            .map(|it| format!("{}/{}", it.number, it.protocol))
            .join(", ");
        problem = port.map(|port| format!("That address has no port {port}, only {ports}."));
        leads.extend(others.into_iter().map(lead));
    }
    if leads.is_empty() {
        return Err(format!(
            "{subject} is no frontend or endpoint of a Service that Sluice routes; if it was, the client has an old address"
        ));
    }
    Ok(Leads {
        subject,
        leads,
        problem,
    })
}

fn frontend_role(service: &Service, ip: IpAddr) -> Option<&'static str> {
    let kinds = [
        (&service.cluster_ips, "the cluster IP of"),
        (&service.load_balancer_ips, "a load balancer IP of"),
        (&service.external_ips, "an external IP of"),
    ];
    let (_, role) = kinds.into_iter().find(|(ips, _)| ips.contains(&ip))?;
    Some(role)
}

fn as_endpoint(
    is_meant: impl Fn(SocketAddr) -> bool,
    services: &[Service],
    slices: &[Slice],
) -> Vec<Lead> {
    let lead = |slice: &Slice| {
        let (.., endpoint) = slice.targets().find(|&(_, address, _)| is_meant(address))?;
        let owns_it =
            |it: &&Service| (&it.namespace, &it.name) == (&slice.namespace, &slice.service);
        let role = match &endpoint.pod {
            Some(pod) => format!("the pod {}, an endpoint of", pod.name),
            None => "an endpoint of".to_owned(),
        };
        Some(Lead::new(services.iter().find(owns_it)?, role))
    };
    let leads = slices.iter().filter_map(lead);
    leads
        .unique_by(|lead| (lead.namespace.clone(), lead.name.clone()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::fixtures::{pods, service, slice};

    fn told(leads: Leads) -> String {
        let leads_text = leads.leads.iter().map(ToString::to_string);
        leads_text.chain(leads.problem).join("; ")
    }

    #[test]
    fn an_address_leads_to_its_service() {
        let mut web = service();
        web.ports[0].node_port = Some(30_080);
        web.external_ips = vec!["2001:db8::1".parse().unwrap()];
        let cluster_ip = "the cluster IP of the Service shop/web";
        let endpoint = "the pod web-2, an endpoint of the Service shop/web";
        let external = "an external IP of the Service shop/web";
        for (text, expected) in [
            ("10.96.0.1", Some(cluster_ip)),
            ("10.96.0.1:80", Some(cluster_ip)),
            ("[::ffff:10.96.0.1]:80", Some(cluster_ip)),
            (
                "10.96.0.1:30080",
                Some(
                    "the cluster IP of the Service shop/web; That address has no port 30080, only 80/TCP.",
                ),
            ),
            ("2001:db8::1", Some(external)),
            ("[2001:db8::1]", Some(external)),
            ("10.1.0.2", Some(endpoint)),
            ("10.1.0.2:8080", Some(endpoint)),
            (
                "192.168.0.1:30080",
                Some("on a node's address, a NodePort of the Service shop/web"),
            ),
            ("192.168.0.1", None),
            ("10.96.0.2:80", None),
        ] {
            let Ok(Subject::Address(ip, port)) = Subject::parse(text) else {
                panic!("{text} is no address");
            };
            let leads = find_address(ip, port, &[web.clone()], &[slice("1, 2")]);
            assert_eq!(leads.ok().map(told).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn a_pod_leads_to_the_services_that_list_or_select_it() {
        let told = |services: &[Service], listed| {
            told(find_pod(&pods("1")[0], services, &[slice(listed)]))
        };
        assert_eq!(
            told(&[service()], "1"),
            "an endpoint of the Service shop/web"
        );
        let unlisted = "selected, and not listed, by the Service shop/web";
        assert_eq!(told(&[service()], "2"), unlisted);
        let none = "No Service that Sluice routes selects or lists pod/web-1.";
        assert_eq!(told(&[], "1"), none);
    }

    #[test]
    fn names_are_read_as_kubectl_reads_them() {
        for (text, expected) in [
            ("web", Some(Subject::Service("web".into()))),
            ("po/web", Some(Subject::Pod("web".into()))),
            ("namespace/shop", Some(Subject::Namespace("shop".into()))),
            ("deploy/web", None),
            ("10.96.0.1:http", None),
        ] {
            assert_eq!(Subject::parse(text).ok(), expected, "{text}");
        }
    }
}
