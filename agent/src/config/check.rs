//! Turns a document into settings that cannot be invalid.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use sluice_engine::routing::{self, DetectLocal, NodePortAddresses};

use super::command::Arguments;
use super::document::{self, Conntrack, Document, Mode};
use super::duration::GoDuration;
use super::error::Invalid;
use super::flags;
use super::settings::Config;
use crate::address::{parse_cidr, parse_ip};
use crate::observe::logging::{LogFormat, Logging};

pub const NODE_HINTS_GATE: &str = "PreferSameTrafficDistribution";
pub const EXTERNAL_IPS_GATE: &str = "AllowServiceExternalIPs";

pub fn check(
    document: &Document,
    arguments: &Arguments,
    hostname: &str,
) -> Result<Config, Invalid> {
    let gate = |name| document.feature_gates.get(name).copied().unwrap_or(true);
    Ok(Config {
        node_name: node_name(&document.hostname_override, hostname)?,
        mode: match document.mode {
            Mode::Iptables => routing::Mode::Iptables,
            Mode::Ipvs => routing::Mode::Ipvs,
            Mode::Nftables => routing::Mode::Nftables,
        },
        kubeconfig: kubeconfig(&document.client_connection.kubeconfig)?,
        master: arguments.master.clone(),
        config_sync_period: period("configSyncPeriod", document.config_sync_period)?,
        bind_address: bind_address(&document.bind_address)?,
        bind_address_hard_fail: document.bind_address_hard_fail,
        healthz_address: listener("healthzBindAddress", &document.healthz_bind_address, 10256)?,
        metrics_address: listener("metricsBindAddress", &document.metrics_bind_address, 10249)?,
        detect_local: detect_local(document)?,
        node_port_addresses: node_port_addresses(&document.node_port_addresses)?,
        localhost_node_ports: document.iptables.localhost_node_ports != Some(false),
        masquerade_all: match document.mode {
            Mode::Nftables => document.nftables.masquerade_all,
            // The ipvs section has no such field, and borrows this one.
            Mode::Iptables | Mode::Ipvs => document.iptables.masquerade_all,
        },
        masquerade_priority: arguments.masquerade_priority,
        masquerade_mark: masquerade_mark(document)?,
        admin_address: arguments.admin_address,
        service_metrics: arguments.service_metrics,
        probe_socket: arguments.probe_socket.clone(),
        hand_over: arguments.hand_over,
        sync_period: sync_period(document)?,
        node_hints: gate(NODE_HINTS_GATE),
        external_ips: gate(EXTERNAL_IPS_GATE),
        failover: arguments.failover,
        scheduler: document.scheduler().map(str::to_owned),
        conntrack: conntrack(&document.conntrack)?,
        oom_score_adj: match document.oom_score_adj {
            score @ -1000..=1000 => score,
            score => {
                let fix = "give a number from -1000 to 1000";
                return Err(invalid("oomScoreAdj", score, fix));
            }
        },
        logging: logging(&document.logging)?,
    })
}

fn invalid(field: &str, value: impl Debug, fix: &str) -> Invalid {
    Invalid {
        field: field.to_owned(),
        problem: format!("cannot use {value:?}; {fix}"),
    }
}

fn masquerade_mark(document: &Document) -> Result<u32, Invalid> {
    match document.iptables.masquerade_bit {
        bit @ 0..=31 => Ok(1 << bit),
        // That mode sets no mark.
        _ if document.mode == Mode::Nftables => Ok(0),
        bit => Err(invalid(
            "iptables.masqueradeBit",
            bit,
            "give a number from 0 to 31",
        )),
    }
}

fn node_name(given: &str, hostname: &str) -> Result<String, Invalid> {
    let name = if given.is_empty() { hostname } else { given }
        .trim()
        .to_lowercase();
    // Catches a `$(NODE_NAME)` that nothing expanded. The name also goes into a field selector.
    let plain = name
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if plain && (1..=253).contains(&name.len()) {
        return Ok(name);
    }
    let fix = "give this node's name as `kubectl get nodes` shows it";
    Err(invalid("hostnameOverride", name, fix))
}

/// The path is shown in the log and in `/configz`, so it must not be the file's content or a URL.
fn kubeconfig(text: &str) -> Result<Option<PathBuf>, Invalid> {
    const NAME_MAX: usize = 255;
    let is_content = text.starts_with('{') || text.contains('\n') || text.contains("://");
    if is_content || text.split('/').any(|name| name.len() > NAME_MAX) {
        return Err(Invalid {
            field: "clientConnection.kubeconfig".to_owned(),
            problem: "give the path of a kubeconfig, and not its content or a URL".to_owned(),
        });
    }
    Ok((!text.is_empty()).then(|| text.into()))
}

fn bind_address(text: &str) -> Result<Option<IpAddr>, Invalid> {
    let ip = parse_ip(text.trim()).ok_or_else(|| {
        let fix = "give an IP address without a port, such as 0.0.0.0";
        invalid("bindAddress", text, fix)
    })?;
    Ok((!ip.is_unspecified()).then_some(ip))
}

fn listener(field: &str, text: &str, default_port: u16) -> Result<Option<SocketAddr>, Invalid> {
    if text.is_empty() {
        return Ok(None);
    }
    let parse = |text: &str| {
        if let Some(ip) = bare_ip(text) {
            return Some(SocketAddr::new(ip, default_port));
        }
        let (host, port) = text.rsplit_once(':')?;
        let ip = bracketed(host).or_else(|| parse_ip(host).filter(IpAddr::is_ipv4))?;
        Some(SocketAddr::new(
            ip,
            port.parse().ok().filter(|port| *port != 0)?,
        ))
    };
    parse(text.trim()).map(Some).ok_or_else(|| {
        let fix = format!(
            "give an IP address and a port, such as 0.0.0.0:{default_port} or [::]:{default_port}"
        );
        invalid(field, text, &fix)
    })
}

/// An address without a port.
pub fn bare_ip(text: &str) -> Option<IpAddr> {
    parse_ip(text).or_else(|| bracketed(text))
}

fn bracketed(host: &str) -> Option<IpAddr> {
    parse_ip(host.strip_prefix('[')?.strip_suffix(']')?)
}

fn detect_local(document: &Document) -> Result<DetectLocal, Invalid> {
    let names = &document.detect_local;
    match document.detect_local_mode.as_str() {
        "ClusterCIDR" => cluster_cidrs(&document.cluster_cidr).map(DetectLocal::ClusterCidr),
        "NodeCIDR" => Ok(DetectLocal::NodeCidr),
        "BridgeInterface" => interface("detectLocal.bridgeInterface", &names.bridge_interface)
            .map(DetectLocal::BridgeInterface),
        "InterfaceNamePrefix" => interface(
            "detectLocal.interfaceNamePrefix",
            &names.interface_name_prefix,
        )
        .map(DetectLocal::InterfaceNamePrefix),
        other => Err(invalid(
            "detectLocalMode",
            other,
            "give ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix",
        )),
    }
}

fn cluster_cidrs(text: &str) -> Result<Vec<IpNet>, Invalid> {
    let cidrs: Option<Vec<_>> = flags::items(text).map(parse_cidr).collect();
    match cidrs.as_deref() {
        Some(cidrs @ ([] | [_] | [IpNet::V4(_), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(_)])) => {
            Ok(cidrs.to_vec())
        }
        _ => Err(invalid(
            "clusterCIDR",
            text,
            "give one CIDR, or one of each family, such as 10.244.0.0/16,fd00:10:244::/56",
        )),
    }
}

/// The kernel holds a name in 16 bytes, the terminator included.
fn interface(field: &str, name: &str) -> Result<String, Invalid> {
    let plain = name
        .chars()
        .all(|c| c.is_ascii_graphic() && !"/:*\"".contains(c));
    if plain && (1..16).contains(&name.len()) {
        return Ok(name.to_owned());
    }
    let fix = "this way of detecting pods needs 1 to 15 characters of an interface name, without wildcards";
    Err(invalid(field, name, fix))
}

fn node_port_addresses(entries: &[String]) -> Result<NodePortAddresses, Invalid> {
    let mut addresses = NodePortAddresses::default();
    for entry in entries {
        match entry.trim() {
            "primary" => addresses.primary = true,
            "localhost" => addresses.cidrs.extend(NodePortAddresses::LOCALHOST),
            "all" => addresses.cidrs.extend(NodePortAddresses::ALL),
            text => {
                let fix = "give `primary`, `localhost`, `all`, or CIDRs such as 192.168.0.0/24";
                let cidr =
                    parse_cidr(text).ok_or_else(|| invalid("nodePortAddresses", text, fix))?;
                addresses.cidrs.push(cidr);
            }
        }
    }
    Ok(addresses)
}

fn sync_period(document: &Document) -> Result<Duration, Invalid> {
    let (field, written) = match document.mode {
        Mode::Iptables => ("iptables.syncPeriod", document.iptables.sync_period),
        Mode::Ipvs => ("ipvs.syncPeriod", document.ipvs.sync_period),
        Mode::Nftables => ("nftables.syncPeriod", document.nftables.sync_period),
    };
    period(field, written)
}

fn period(field: &str, period: GoDuration) -> Result<Duration, Invalid> {
    if period.0.is_zero() {
        let fix = "give a period above zero, such as 30s";
        return Err(invalid(field, period.to_string(), fix));
    }
    Ok(period.0)
}

fn conntrack(written: &Conntrack) -> Result<Conntrack, Invalid> {
    for (key, timeout) in [
        ("tcpEstablishedTimeout", written.tcp_established_timeout),
        ("tcpCloseWaitTimeout", written.tcp_close_wait_timeout),
        ("udpTimeout", written.udp_timeout),
        ("udpStreamTimeout", written.udp_stream_timeout),
    ] {
        // The kernel counts whole seconds, and a timeout rounded down to zero would end every flow.
        if !timeout.0.is_zero() && timeout.0.as_secs() == 0 {
            let field = format!("conntrack.{key}");
            let fix = "give at least 1s, or 0s to keep the kernel's value";
            return Err(invalid(&field, timeout.to_string(), fix));
        }
    }
    Ok(written.clone())
}

fn logging(written: &document::Logging) -> Result<Logging, Invalid> {
    let format = match written.format.as_str() {
        "text" => LogFormat::Text,
        "json" => LogFormat::Json,
        other => return Err(invalid("logging.format", other, "give text or json")),
    };
    Ok(Logging {
        format,
        verbosity: written.verbosity,
    })
}
