//! Decoded objects under their JSON names. Patterns name every field, so none can be forgotten.

use bytes::Bytes;
use serde_json::{Value, json};
use sluice_proto::kubernetes::*;

fn text(bytes: Bytes) -> String {
    String::from_utf8(bytes.into()).expect("UTF-8")
}

fn each<T>(items: Vec<T>, render: impl Fn(T) -> Value) -> Value {
    items.into_iter().map(render).collect()
}

fn metadata(metadata: ObjectMeta) -> Value {
    let ObjectMeta {
        name,
        namespace,
        uid,
        resource_version,
        creation_timestamp,
        deletion_timestamp,
        labels,
        annotations,
    } = metadata;
    let time = |Time { seconds }| {
        jiff::Timestamp::from_second(seconds)
            .expect("a time")
            .to_string()
    };
    // Null when empty, so that entries which the decoder lost do not go unnoticed.
    let map = |entries: Vec<Entry>| match entries.is_empty() {
        true => Value::Null,
        false => entries
            .into_iter()
            .map(|Entry { key, value }| (text(key), text(value)))
            .collect(),
    };
    json!({
        "name": name,
        "namespace": namespace,
        "uid": uid,
        "resourceVersion": resource_version,
        "creationTimestamp": time(creation_timestamp),
        "deletionTimestamp": deletion_timestamp.map(time),
        "labels": map(labels),
        "annotations": map(annotations),
    })
}

pub fn service(service: Service) -> Value {
    let ServiceSpec {
        ports,
        cluster_ip,
        r#type,
        external_ips,
        session_affinity,
        load_balancer_source_ranges,
        external_traffic_policy,
        health_check_node_port,
        session_affinity_config,
        cluster_ips,
        internal_traffic_policy,
    } = service.spec;
    let port = |ServicePort {
                    name,
                    protocol,
                    port,
                    node_port,
                }| json!({"name": name, "protocol": protocol, "port": port, "nodePort": node_port});
    let ingress = |LoadBalancerIngress { ip, ip_mode }| json!({"ip": ip, "ipMode": ip_mode});
    let timeout = session_affinity_config.client_ip.timeout_seconds;
    json!({
        "metadata": metadata(service.metadata),
        "spec": {
            "ports": each(ports, port),
            "clusterIP": cluster_ip,
            "clusterIPs": cluster_ips,
            "type": r#type,
            "externalIPs": external_ips,
            "sessionAffinity": session_affinity,
            "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": timeout}},
            "loadBalancerSourceRanges": load_balancer_source_ranges,
            "externalTrafficPolicy": external_traffic_policy,
            "internalTrafficPolicy": internal_traffic_policy,
            "healthCheckNodePort": health_check_node_port,
        },
        "status": {"loadBalancer": {"ingress": each(service.status.load_balancer.ingress, ingress)}},
    })
}

pub fn service_cidr(range: ServiceCidr) -> Value {
    let ServiceCidrSpec { cidrs } = range.spec;
    json!({"metadata": metadata(range.metadata), "spec": {"cidrs": cidrs}})
}

pub fn slice(slice: EndpointSlice) -> Value {
    let port = |EndpointPort {
                    name,
                    protocol,
                    port,
                }| json!({"name": name, "protocol": protocol, "port": port});
    json!({
        "metadata": metadata(slice.metadata),
        "addressType": slice.address_type,
        "ports": each(slice.ports, port),
        "endpoints": each(slice.endpoints, endpoint),
    })
}

fn endpoint(endpoint: Endpoint) -> Value {
    let Endpoint {
        addresses,
        conditions,
        node_name,
        hints,
    } = endpoint;
    let EndpointConditions {
        ready,
        serving,
        terminating,
    } = conditions;
    let EndpointHints {
        for_zones,
        for_nodes,
    } = hints;
    let hint = |Hint { name }| json!({"name": text(name)});
    json!({
        "addresses": each(addresses, |address| text(address).into()),
        "conditions": {"ready": ready, "serving": serving, "terminating": terminating},
        "nodeName": text(node_name),
        "hints": {"forZones": each(for_zones, hint), "forNodes": each(for_nodes, hint)},
    })
}

pub fn node(node: Node) -> Value {
    let (NodeSpec { taints, pod_cidrs }, NodeStatus { addresses }) = (node.spec, node.status);
    let address = |NodeAddress { r#type, address }| json!({"type": r#type, "address": address});
    json!({
        "metadata": metadata(node.metadata),
        "spec": {"taints": each(taints, |Taint { key }| json!({"key": key})), "podCIDRs": pod_cidrs},
        "status": {"addresses": each(addresses, address)},
    })
}
