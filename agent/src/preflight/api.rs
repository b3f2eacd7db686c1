//! Whether the API server can be reached, and allows what the agent needs.

use prost::Message;
use serde_json::{Value, json};
use sluice_engine::routing::{self, Node, ServiceCidr, Slice};
use sluice_proto::kubernetes::{ListDecoder, Service};

use super::Finding;
use crate::address::parse_ip;
use crate::cluster::{Client, Error, Resource, read_whole};
use crate::config::Config;

const BIND_ROLE: &str = "bind the agent's user to the ClusterRole system:node-proxier";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Everything,
    /// Only the faults that would otherwise go unnoticed.
    Silent,
}

pub async fn check(config: &Config, client: &Client, depth: Depth) -> Result<Vec<Finding>, Error> {
    let mut findings = Vec::new();
    if !is_allowed(client, "create", "events.k8s.io", "events").await? {
        let problem = "the agent may not create events";
        findings.push(Finding::warning(problem, BIND_ROLE));
    }
    let mut allowed = true;
    if depth == Depth::Everything {
        allowed &= may_follow::<routing::Service>(client, &mut findings).await?;
        allowed &= may_follow::<Slice>(client, &mut findings).await?;
        allowed &= may_follow::<Node>(client, &mut findings).await?;
        may_follow::<ServiceCidr>(client, &mut findings).await?;
        let name = &config.node_name;
        if allowed && named(client, "/api/v1/nodes", name).await?.is_none() {
            let problem = format!("there is no Node named {name:?}");
            let fix = "give this node's name with --hostname-override";
            findings.push(Finding::error(problem, fix));
        }
    }
    if allowed && is_reached_through_service(client).await? {
        findings.push(Finding::error(
            format!(
                "{} is the cluster IP of the kubernetes Service, so after a reboot the agent \
                 could not reach the API server",
                client.server()
            ),
            "give the server's own address with --master, or in the kubeconfig",
        ));
    }
    Ok(findings)
}

async fn may_follow<T: Resource>(
    client: &Client,
    findings: &mut Vec<Finding>,
) -> Result<bool, Error> {
    let group = T::API
        .strip_prefix("/apis/")
        .and_then(|rest| rest.split('/').next());
    let mut missing = Vec::new();
    for verb in ["list", "watch"] {
        if !is_allowed(client, verb, group.unwrap_or(""), T::PLURAL).await? {
            missing.push(verb);
        }
    }
    if !missing.is_empty() {
        let problem = format!("the agent may not {} {}", missing.join(" or "), T::PLURAL);
        findings.push(match T::OPTIONAL {
            true => Finding::warning(problem + ", which clusters before 1.33 lack", BIND_ROLE),
            false => Finding::error(problem, BIND_ROLE),
        });
    }
    Ok(missing.is_empty())
}

/// Every user may ask this about itself, and the server stores nothing.
async fn is_allowed(
    client: &Client,
    verb: &str,
    group: &str,
    resource: &str,
) -> Result<bool, Error> {
    let review = json!({
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectAccessReview",
        "spec": { "resourceAttributes": { "verb": verb, "group": group, "resource": resource } },
    });
    let path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
    let answer = client.post(path, &review).await?;
    let answer: Value = serde_json::from_slice(&answer).map_err(|e| Error::Broken(e.into()))?;
    Ok(answer["status"]["allowed"] == true)
}

async fn is_reached_through_service(client: &Client) -> Result<bool, Error> {
    let host = client.server().host().unwrap_or_default();
    let Some(host) = parse_ip(host.trim_matches(['[', ']'])) else {
        return Ok(host.starts_with("kubernetes.default.svc") || host == "kubernetes.default");
    };
    let service = named(client, "/api/v1/namespaces/default/services", "kubernetes").await?;
    let service = service.and_then(|service| Service::decode(service).ok());
    let ips = service.unwrap_or_default().spec.cluster_ips;
    Ok(ips.iter().any(|ip| parse_ip(ip) == Some(host)))
}

/// By a list, because the role does not allow `get` for Services.
async fn named(
    client: &Client,
    collection: &str,
    name: &str,
) -> Result<Option<bytes::Bytes>, Error> {
    let mut query = form_urlencoded::Serializer::new(String::new());
    let query = query
        .append_pair("fieldSelector", &format!("metadata.name={name}"))
        .finish();
    let mut list = ListDecoder::default();
    list.push(&read_whole(client.get(&format!("{collection}?{query}")).await?).await?);
    Ok(list.next_item()?)
}
