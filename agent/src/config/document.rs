//! The shape of a `KubeProxyConfiguration`, and its defaults.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::duration::GoDuration;

pub const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub const KIND: &str = "KubeProxyConfiguration";

/// Values have the right types here, but may still make no sense.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    api_version: String,
    kind: String,
    pub bind_address: String,
    pub bind_address_hard_fail: bool,
    pub client_connection: ClientConnection,
    #[serde(rename = "clusterCIDR")]
    pub cluster_cidr: String,
    pub config_sync_period: GoDuration,
    pub conntrack: Conntrack,
    pub detect_local: DetectLocal,
    pub detect_local_mode: String,
    enable_profiling: bool,
    pub feature_gates: BTreeMap<String, bool>,
    pub healthz_bind_address: String,
    pub hostname_override: String,
    pub iptables: Netfilter,
    pub ipvs: Ipvs,
    pub logging: Logging,
    pub metrics_bind_address: String,
    pub mode: Mode,
    pub nftables: Netfilter,
    pub node_port_addresses: Vec<String>,
    pub oom_score_adj: i32,
    port_range: String,
    show_hidden_metrics_for_version: String,
    windows_run_as_service: bool,
    winkernel: Winkernel,
}

impl Document {
    /// `None` unless one is named, in the mode that reads it.
    pub fn scheduler(&self) -> Option<&str> {
        let name = self.ipvs.scheduler.trim();
        (self.mode == Mode::Ipvs && !name.is_empty()).then_some(name)
    }
}

/// Selects the section that is read, and the default of `nodePortAddresses`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Iptables,
    Ipvs,
    Nftables,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ClientConnection {
    accept_content_types: String,
    burst: u32,
    content_type: String,
    pub kubeconfig: String,
    qps: f64,
}

/// Conntrack sysctls. A zero leaves the kernel's value alone.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_be_liberal: bool,
    pub tcp_close_wait_timeout: GoDuration,
    pub tcp_established_timeout: GoDuration,
    pub udp_stream_timeout: GoDuration,
    pub udp_timeout: GoDuration,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DetectLocal {
    pub bridge_interface: String,
    pub interface_name_prefix: String,
}

/// The `iptables` section or the `nftables` section.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Netfilter {
    /// Only `iptables` has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub localhost_node_ports: Option<bool>,
    pub masquerade_all: bool,
    pub masquerade_bit: i32,
    min_sync_period: GoDuration,
    pub sync_period: GoDuration,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Ipvs {
    #[serde(rename = "excludeCIDRs")]
    exclude_cidrs: Vec<String>,
    min_sync_period: GoDuration,
    scheduler: String,
    #[serde(rename = "strictARP")]
    strict_arp: bool,
    pub sync_period: GoDuration,
    tcp_fin_timeout: GoDuration,
    tcp_timeout: GoDuration,
    udp_timeout: GoDuration,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Logging {
    #[serde(deserialize_with = "GoDuration::or_nanoseconds")]
    flush_frequency: GoDuration,
    pub format: String,
    options: FormatOptions,
    pub verbosity: u32,
    vmodule: Vec<Value>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct FormatOptions {
    json: Streams,
    text: Streams,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Streams {
    /// A quantity, which is a string or a number.
    info_buffer_size: Value,
    split_stream: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Winkernel {
    #[serde(rename = "enableDSR")]
    enable_dsr: bool,
    forward_health_check_vip: bool,
    network_name: String,
    root_hns_endpoint_name: String,
    source_vip: String,
}

/// Fields in which a file's zero stands for the default. Under `conntrack` it does not.
pub const ZERO_IS_DEFAULT: &[&str] = &[
    "burst",
    "configSyncPeriod",
    "flushFrequency",
    "infoBufferSize",
    "minSyncPeriod",
    "qps",
    "syncPeriod",
];

/// Every field with its default, but for the two that [`super::merge`] derives from `bindAddress`.
pub fn defaults() -> Value {
    let streams = json!({ "infoBufferSize": "0", "splitStream": false });
    let mut defaults = json!({
        "clientConnection": {
            "acceptContentTypes": "", "burst": 10, "kubeconfig": "", "qps": 5.0,
            "contentType": "application/vnd.kubernetes.protobuf",
        },
        "conntrack": {
            "maxPerCore": 32768, "min": 131_072, "tcpBeLiberal": false,
            "tcpCloseWaitTimeout": "1h0m0s", "tcpEstablishedTimeout": "24h0m0s",
            "udpStreamTimeout": "0s", "udpTimeout": "0s",
        },
        "detectLocal": { "bridgeInterface": "", "interfaceNamePrefix": "" },
        "iptables": {
            "localhostNodePorts": true, "masqueradeAll": false, "masqueradeBit": 14,
            "minSyncPeriod": "1s", "syncPeriod": "30s",
        },
        "ipvs": {
            "excludeCIDRs": [], "minSyncPeriod": "1s", "scheduler": "", "strictARP": false,
            "syncPeriod": "30s", "tcpFinTimeout": "0s", "tcpTimeout": "0s", "udpTimeout": "0s",
        },
        "logging": {
            "flushFrequency": "5s", "format": "text", "verbosity": 0, "vmodule": [],
            "options": { "json": streams, "text": streams },
        },
        "nftables": {
            "masqueradeAll": false, "masqueradeBit": 14, "minSyncPeriod": "1s", "syncPeriod": "30s",
        },
        "winkernel": {
            "enableDSR": false, "forwardHealthCheckVip": false, "networkName": "",
            "rootHnsEndpointName": "", "sourceVip": "",
        },
    });
    for (field, value) in [
        ("apiVersion", json!(API_VERSION)),
        ("kind", json!(KIND)),
        ("bindAddress", json!("0.0.0.0")),
        ("bindAddressHardFail", json!(false)),
        ("clusterCIDR", json!("")),
        ("configSyncPeriod", json!("15m0s")),
        ("detectLocalMode", json!("ClusterCIDR")),
        ("enableProfiling", json!(false)),
        ("featureGates", json!({})),
        ("healthzBindAddress", Value::Null),
        ("hostnameOverride", json!("")),
        ("metricsBindAddress", Value::Null),
        ("mode", json!("iptables")),
        ("nodePortAddresses", json!([])),
        ("oomScoreAdj", json!(-999)),
        ("portRange", json!("")),
        ("showHiddenMetricsForVersion", json!("")),
        ("windowsRunAsService", json!(false)),
    ] {
        defaults[field] = value;
    }
    defaults
}

pub fn remove_defaults(tree: &mut Value, defaults: &Value) {
    if let Value::Object(fields) = tree {
        fields.retain(|name, value| {
            remove_defaults(value, &defaults[name]);
            *value != defaults[name] && *value != json!({})
        });
    }
}

/// The value at a dotted path, or null.
pub fn field<'a>(tree: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(tree, |tree, key| &tree[key])
}
