//! Command lines and files in; settings, notes and messages out.

use std::time::Duration;

use ipnet::IpNet;
use sluice_engine::routing::{DetectLocal, Mode, NodePortAddresses};

use super::duration::GoDuration;
use super::*;
use crate::observe::logging::{LogFormat, Logging};

const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";
const KUBEADM: &str = include_str!("kubeadm.yaml");

fn invoke_with(line: &str, content: Option<Vec<u8>>) -> Result<Invocation, String> {
    let words = ["sluice"].into_iter().chain(line.split_whitespace());
    let arguments = Arguments::parse(words).map_err(|error| error.to_string())?;
    let file = content.map(|content| ConfigFile {
        path: "f".into(),
        content,
    });
    Invocation::new(arguments, file, "Host-1").map_err(|error| error.to_string())
}

/// Empty `fields` stand for no file at all.
fn invoke(line: &str, fields: &str) -> Result<Invocation, String> {
    invoke_with(
        line,
        (!fields.is_empty()).then(|| format!("{HEADER}{fields}").into()),
    )
}

fn cidrs(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

/// In nftables mode.
fn defaults() -> Config {
    Config {
        mode: Mode::Nftables,
        node_name: "host-1".into(),
        kubeconfig: None,
        master: None,
        config_sync_period: Duration::from_mins(15),
        bind_address: None,
        bind_address_hard_fail: false,
        healthz_address: "0.0.0.0:10256".parse().ok(),
        metrics_address: "127.0.0.1:10249".parse().ok(),
        detect_local: DetectLocal::ClusterCidr(Vec::new()),
        node_port_addresses: NodePortAddresses::PRIMARY,
        localhost_node_ports: true,
        masquerade_all: false,
        masquerade_priority: 99,
        masquerade_mark: 0x4000,
        admin_address: Some("127.0.0.1:19249".parse().unwrap()),
        probe_socket: None,
        hand_over: Duration::ZERO,
        sync_period: Duration::from_secs(30),
        node_hints: true,
        external_ips: true,
        failover: Default::default(),
        service_metrics: 0,
        scheduler: None,
        conntrack: Conntrack {
            max_per_core: 32768,
            min: 131_072,
            tcp_established_timeout: GoDuration(Duration::from_hours(24)),
            tcp_close_wait_timeout: GoDuration(Duration::from_hours(1)),
            ..Conntrack::default()
        },
        oom_score_adj: -999,
        logging: Logging::default(),
    }
}

type Change = fn(&mut Config);

fn changed(change: Change) -> Config {
    let mut config = defaults();
    change(&mut config);
    config
}

/// A flag, the field that says the same, and what both mean.
#[rustfmt::skip]
const TWINS: &[(&str, &str, Change)] = &[
    ("--hostname-override Node-2", "hostnameOverride: ' Node-2 '", |c| c.node_name = "node-2".into()),
    ("--kubeconfig=/k", "clientConnection: {kubeconfig: /k}", |c| c.kubeconfig = Some("/k".into())),
    ("--config-sync-period=1h", "configSyncPeriod: 1h", |c| c.config_sync_period = Duration::from_hours(1)),
    ("--config-sync-period=0", "configSyncPeriod: 0s", |_| {}),
    ("--bind-address=10.0.0.1", "bindAddress: 010.0.0.1", |c| c.bind_address = "10.0.0.1".parse().ok()),
    ("--bind-address=::", "bindAddress: '::'", |c| {
        c.healthz_address = "[::]:10256".parse().ok();
        c.metrics_address = "[::1]:10249".parse().ok();
    }),
    ("--bind-address-hard-fail", "bindAddressHardFail: true", |c| c.bind_address_hard_fail = true),
    ("--healthz-bind-address=[::1]:9", "healthzBindAddress: '[::1]:9'", |c| c.healthz_address = "[::1]:9".parse().ok()),
    ("--metrics-bind-address=0.0.0.0", "metricsBindAddress: 0.0.0.0", |c| c.metrics_address = "0.0.0.0:10249".parse().ok()),
    ("--cluster_cidr=fd00::/48,10.1.2.3/16", "clusterCIDR: fd00::/48, 10.1.0.0/16",
        |c| c.detect_local = DetectLocal::ClusterCidr(cidrs(&["fd00::/48", "10.1.0.0/16"]))),
    ("--detect-local-mode=NodeCIDR", "detectLocalMode: NodeCIDR", |c| c.detect_local = DetectLocal::NodeCidr),
    ("--detect-local-mode=BridgeInterface --pod-bridge-interface=br_0",
        "detectLocalMode: BridgeInterface\ndetectLocal: {bridgeInterface: br_0}",
        |c| c.detect_local = DetectLocal::BridgeInterface("br_0".into())),
    ("--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cali",
        "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: cali}",
        |c| c.detect_local = DetectLocal::InterfaceNamePrefix("cali".into())),
    ("--nodeport-addresses=10.0.0.0/8 --nodeport-addresses=fd00::/8", "nodePortAddresses: [10.0.0.0/8, 'fd00::/8']",
        |c| c.node_port_addresses = NodePortAddresses::of(cidrs(&["10.0.0.0/8", "fd00::/8"]))),
    ("--nodeport-addresses=all", "nodePortAddresses: [all]", |c| c.node_port_addresses = NodePortAddresses::of(cidrs(&["0.0.0.0/0", "::/0"]))),
    ("--nodeport-addresses=\"primary,localhost,10.0.0.0/8\"", "nodePortAddresses: [primary, localhost, 10.0.0.0/8]",
        |c| c.node_port_addresses.cidrs = cidrs(&["127.0.0.0/8", "::1/128", "10.0.0.0/8"])),
    ("--iptables-localhost-nodeports=false", "iptables: {localhostNodePorts: false}", |c| c.localhost_node_ports = false),
    ("--healthz-bind-address=::1 --healthz-port=9 --metrics-port=10249", "healthzBindAddress: '[::1]:9'", |c| c.healthz_address = "[::1]:9".parse().ok()),
    ("--metrics-port=9 --metrics-bind-address=0.0.0.0", "metricsBindAddress: 0.0.0.0:9", |c| c.metrics_address = "0.0.0.0:9".parse().ok()),
    ("--conntrack-min=0x10_0000 --oom-score-adj=-010", "conntrack: {min: 1.048576e+06}\noomScoreAdj: -010",
        |c| (c.conntrack.min, c.oom_score_adj) = (1 << 20, -8)),
    ("--feature-gates=AllowServiceExternalIPs=false", "featureGates: {AllowServiceExternalIPs: null}", |c| c.external_ips = false),
    ("--masquerade-all=false --masquerade-all", "nftables: {masqueradeAll: true}", |c| c.masquerade_all = true),
    ("--masquerade-all --masquerade-all=0", "nftables: {masqueradeAll: null, syncPeriod: 0s}", |_| {}),
    ("--iptables-sync-period=1m30s", "nftables: {syncPeriod: 90s}", |c| c.sync_period = Duration::from_secs(90)),
    ("--feature-gates=PreferSameTrafficDistribution=false --feature-gates=AllowServiceExternalIPs=false",
        "featureGates: {PreferSameTrafficDistribution: false, AllowServiceExternalIPs: false}",
        |c| (c.node_hints, c.external_ips) = (false, false)),
    ("--conntrack-max-per-core=0 --conntrack-min=5", "conntrack: {maxPerCore: 0, min: 5}",
        |c| (c.conntrack.max_per_core, c.conntrack.min) = (0, 5)),
    ("--conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=2s --conntrack-tcp-be-liberal",
        "conntrack: {tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 2s, tcpBeLiberal: true}", |c| {
        c.conntrack.tcp_established_timeout.0 = Duration::ZERO;
        c.conntrack.tcp_close_wait_timeout.0 = Duration::from_secs(2);
        c.conntrack.tcp_be_liberal = true;
    }),
    ("--conntrack-udp-timeout=3s --conntrack-udp-timeout-stream=4s", "conntrack: {udpTimeout: 3s, udpStreamTimeout: 4s}", |c| {
        c.conntrack.udp_timeout.0 = Duration::from_secs(3);
        c.conntrack.udp_stream_timeout.0 = Duration::from_secs(4);
    }),
    ("--oom-score-adj -5", "oomScoreAdj: -5", |c| c.oom_score_adj = -5),
    ("--oom-score-adj=0", "oomScoreAdj: 0", |c| c.oom_score_adj = 0),
    ("--v=1 -v 2 -v=3 -v4", "logging: {verbosity: 4}", |c| c.logging.verbosity = 4),
    ("--logging-format=json", "logging: {format: json}", |c| c.logging.format = LogFormat::Json),
];

#[test]
fn a_flag_and_its_field_mean_the_same() {
    for (line, fields, change) in TWINS {
        let line = format!("--proxy-mode=nftables {line}");
        let fields = format!("mode: nftables\n{fields}");
        for invocation in [invoke(&line, "").unwrap(), invoke("", &fields).unwrap()] {
            assert_eq!(invocation.config, changed(*change), "{line}");
            assert_eq!(invocation.notes, [], "{line}");
        }
    }
}

#[test]
fn a_written_file_gives_the_same_settings() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (line, _, change) in TWINS {
        let invocation = invoke(&format!("--proxy-mode=nftables {line}"), "").unwrap();
        invocation.write_config(file.path()).unwrap();
        let again = invoke_with("", fs::read(file.path()).ok()).unwrap();
        assert_eq!(again.config, changed(*change), "{line}");
        assert_eq!(again.notes, [], "{line}");
    }
}

#[test]
fn a_file_replaces_most_flags() {
    let line = "--masquerade-all --kubeconfig=/k --hostname-override=flag -v 4 \
                --master=10.0.0.1:6443 --masquerade-priority=101";
    let fields = "mode: nftables\nhostnameOverride: file\nlogging: {format: json, verbosity: 1}";
    let expected = changed(|c| {
        c.node_name = "flag".into();
        c.logging = Logging {
            format: LogFormat::Json,
            verbosity: 4,
        };
        c.master = "https://10.0.0.1:6443".parse().ok();
        c.masquerade_priority = 101;
    });
    assert_eq!(invoke(line, fields).unwrap().config, expected);
}

#[test]
fn only_a_flag_switches_a_server_off() {
    let address = |line, fields| invoke(line, fields).unwrap().config.metrics_address;
    assert_eq!(address("--metrics-bind-address=", ""), None);
    assert_eq!(address("--metrics-port=0", ""), None);
    assert_eq!(
        address("--metrics-port=0", "mode: ''"),
        defaults().metrics_address
    );
    assert_eq!(
        address("", "metricsBindAddress: ''"),
        defaults().metrics_address
    );
}

#[test]
fn the_mode_selects_a_section_and_the_node_port_default() {
    let sections = "iptables: {masqueradeAll: true, syncPeriod: 1s}\n\
                    ipvs: {syncPeriod: 2s}\nnftables: {syncPeriod: 3s}";
    let everywhere = || NodePortAddresses::default();
    for (mode, expected) in [
        ("''", (true, 1, everywhere())),
        ("iptables", (true, 1, everywhere())),
        ("ipvs", (true, 2, everywhere())),
        ("nftables", (false, 3, NodePortAddresses::PRIMARY)),
    ] {
        let config = invoke("", &format!("mode: {mode}\n{sections}"))
            .unwrap()
            .config;
        let found = (
            config.masquerade_all,
            config.sync_period.as_secs(),
            config.node_port_addresses,
        );
        assert_eq!(found, expected, "{mode}");
    }
}

#[test]
fn no_mode_means_iptables() {
    let expected = changed(|c| {
        c.mode = Mode::Iptables;
        c.node_port_addresses = NodePortAddresses::default();
        c.masquerade_all = true;
    });
    for (line, fields) in [
        ("--masquerade-all", ""),
        ("--masquerade-all --proxy-mode=", ""),
        ("", "iptables: {masqueradeAll: true}"),
        ("", "mode: ''\niptables: {masqueradeAll: true}"),
    ] {
        let invocation = invoke(line, fields).unwrap();
        assert_eq!(invocation.config, expected, "{line}{fields}");
        assert_eq!(invocation.notes, [], "{line}{fields}");
    }
}

#[test]
fn kubeadms_file_works_silently_however_it_was_saved() {
    let expected = changed(|c| {
        c.mode = Mode::Iptables;
        c.kubeconfig = Some("/var/lib/kube-proxy/kubeconfig.conf".into());
        c.node_port_addresses = NodePortAddresses::default();
    });
    let tree: Value = serde_saphyr::from_str(KUBEADM).unwrap();
    let utf16 = format!("\u{feff}{KUBEADM}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for (form, content) in [
        ("as it is", Vec::from(KUBEADM)),
        ("CRLF", KUBEADM.replace('\n', "\r\n").into()),
        ("byte order mark", format!("\u{feff}{KUBEADM}").into()),
        ("UTF-16", utf16),
        ("separators", format!("---\n{KUBEADM}---\n").into()),
        (
            "among others",
            format!("kind: InitConfiguration\n---\n{KUBEADM}").into(),
        ),
        ("JSON", tree.to_string().into()),
        (
            "JSON with tabs",
            format!("{tree:#}").replace("  ", "\t").into(),
        ),
    ] {
        let invocation = invoke_with("", Some(content)).unwrap();
        assert_eq!(invocation.config, expected, "{form}");
        assert_eq!(invocation.notes, [], "{form}");
    }
}

/// Flags, fields, and the start of the one line that they cause.
#[rustfmt::skip]
const NOTES: &[(&str, &str, &str)] = &[
    ("--kube-api-qps=2.5", "", "info --kube-api-qps has no effect"),
    ("--iptables-min-sync-period=0", "", "info --iptables-min-sync-period has no effect"),
    ("--log-flush-frequency=1s", "mode: ''", "info --log-flush-frequency has no effect"),
    ("--vmodule=proxier=4", "", "info --vmodule has no effect"),
    ("--ipvs-sync-period=1s", "", "info --ipvs-sync-period has no effect: it belongs to another mode"),
    ("--pod-bridge-interface=br0", "", "info --pod-bridge-interface has no effect"),
    ("--feature-gates=WatchList=true", "", "info feature gate WatchList has no effect"),
    ("--proxy-mode=ipvs", "", "info mode ipvs only selects"),
    ("--healthz-port=9", "", "warning --healthz-port has no effect, as in kube-proxy"),
    ("--healthz-port=0", "mode: ''", "warning --healthz-port has no effect beside --config"),
    ("--logtostderr=true", "mode: ''", "info --logtostderr has no effect"),
    ("--log_file=/var/log/kube-proxy.log", "", "info --log-file has no effect"),
    ("--proxy-port-range=0-0", "", "info --proxy-port-range has no effect"),
    ("", "mode: nftables\niptables: {masqueradeBit: 15.0}", "info iptables.masqueradeBit in \"f\" has no effect"),
    ("", "detectLocalMode: NodeCIDR\nclusterCIDR: none", "info clusterCIDR in \"f\" has no effect"),
    ("--cluster-cidr=10.0.0.0/8", "mode: ''", "warning --cluster-cidr has no effect beside --config"),
    ("", "nftables: {minSyncPeriod: 5s}", "info nftables.minSyncPeriod in \"f\" has no effect"),
    ("", "winkernel: {enableDSR: true}", "info winkernel in \"f\" has no effect"),
    ("", "mode: nftables\niptables: {masqueradeAll: true}", "info iptables.masqueradeAll in \"f\" has no effect"),
    ("", "conntrack: {max: 0}", "warning unknown field conntrack.max in \"f\" is ignored"),
    ("", "clusterCidr: 10.0.0.0/8", "warning unknown field clusterCidr in \"f\" is ignored; did you mean clusterCIDR?"),
    ("", "oomScoreAdj: 1\noomScoreAdj: 2", "warning \"f\": duplicate"),
];

#[test]
fn each_setting_without_effect_gets_one_line() {
    for (line, fields, expected) in NOTES {
        let text = match &invoke(line, fields).unwrap().notes[..] {
            [Note::Info(text)] => format!("info {text}"),
            [Note::Warning(text)] => format!("warning {text}"),
            notes => panic!("{line}{fields}: {notes:?}"),
        };
        assert!(text.starts_with(expected), "{text}");
    }
}

/// Flags, fields, and the name and the fix that the message must hold.
#[rustfmt::skip]
const MISTAKES: &[(&str, &str, &str, &str)] = &[
    ("--cluster-cidr=10.0.0.0", "", "--cluster-cidr", "one CIDR"),
    ("", "clusterCIDR: 10.0.0.0/8,11.0.0.0/8", "clusterCIDR in \"f\"", "one of each family"),
    ("", "clusterCIDR: [10.0.0.0/8]", "clusterCIDR", "one piece of text"),
    ("--hostname-override=$(NODE_NAME)", "mode: ''", "--hostname-override", "kubectl get nodes"),
    ("--bind-address=10.0.0.1:80", "", "--bind-address", "without a port"),
    ("", "metricsBindAddress: localhost:10249", "metricsBindAddress", "0.0.0.0:10249"),
    ("", "healthzBindAddress: 0.0.0.0:65536", "healthzBindAddress", "0.0.0.0:10256"),
    ("--detect-local-mode=BridgeInterface", "", "--pod-bridge-interface", "1 to 15"),
    ("", "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: cali*}", "detectLocal.interfaceNamePrefix", "wildcards"),
    ("", "detectLocalMode: nodecidr", "detectLocalMode", "NodeCIDR"),
    ("", "nodePortAddresses: [primary, 10.0.0.1]", "nodePortAddresses", "CIDRs such as"),
    ("--metrics-bind-address=::1 --metrics-port=65536", "", "--metrics-port", "1 to 65535"),
    ("", "iptables: {masqueradeBit: 14.5}", "iptables.masqueradeBit", "whole number"),
    ("", "conntrack: {min: 1e10}", "conntrack.min", "from 0"),
    ("", "nodePortAddresses: primary", "nodePortAddresses", "a list"),
    ("", "mode: userspace", "mode", "`nftables`"),
    ("", "mode: 3", "mode", "`nftables`"),
    ("", "nftables: {masqueradeAll: 'true'}", "nftables.masqueradeAll", "true or false"),
    ("", "nftables: {syncPeriod: 30}", "nftables.syncPeriod", "30s"),
    ("--iptables-sync-period=0", "", "--iptables-sync-period", "above zero"),
    ("", "conntrack: {udpTimeout: 500ms}", "conntrack.udpTimeout", "at least 1s"),
    ("--conntrack-min=-1", "", "--conntrack-min", "from 0"),
    ("", "conntrack: 5", "conntrack", "indented"),
    ("", "oomScoreAdj: -1001", "oomScoreAdj", "-1000 to 1000"),
    ("--logging-format=xml", "", "--logging-format", "text or json"),
    ("--masquerade-all=maybe", "", "--masquerade-all", "true or false"),
    ("--masquerade-priority=-101", "", "--masquerade-priority", "-100"),
    ("--feature-gates=WatchList", "", "--feature-gates", "Name=true"),
    ("--master=ftp://host", "", "--master", "https://"),
    ("--check --cleanup", "", "--cleanup", "only one"),
    ("", "mode: [", "\"f\"", "line"),
];

#[test]
fn a_bad_value_is_named_with_its_fix() {
    for (line, fields, name, fix) in MISTAKES {
        let message = invoke(line, fields).unwrap_err();
        assert!(
            message.contains(name) && message.contains(fix),
            "{line}{fields}: {message}"
        );
    }
}

#[test]
fn a_misplaced_secret_is_not_quoted() {
    for (line, fields, place) in [
        ("--master=ftp://me:hush@api", "", "--master"),
        ("--master=me:hush", "", "--master"),
        ("--master= https://me:hush@api", "", "unexpected argument"),
        ("--kubeconfig={token:hush}", "", "--kubeconfig"),
        ("", "clientConnection: 'token: hush'", "clientConnection"),
        ("", "clientConnection: {qps: hush}", "clientConnection.qps"),
        (
            "",
            "clientConnection: {kubeconfig: \"a: b\\ntoken: hush\"}",
            "the path",
        ),
        ("", "user:\n\ttoken: hush", "line 4"),
        ("", "token: *hush", "line 3"),
    ] {
        let message = invoke(line, fields).unwrap_err();
        assert!(message.contains(place), "{line}{fields}: {message}");
        assert!(!message.contains("hush"), "{line}{fields}: {message}");
    }
}

#[test]
fn the_wrong_kind_of_file_is_refused() {
    for (content, expected) in [
        ("", "no kind"),
        ("just words", "no kind"),
        ("kind: Config", "--kubeconfig"),
        ("kind: ConfigMap", "`data`"),
        ("kind: KubeProxyConfiguration", "no apiVersion"),
        ("kind: KubeProxyConfiguration\napiVersion: v2", "v1alpha1"),
        (&format!("{HEADER}---\n{HEADER}"), "keep one"),
    ] {
        let message = invoke_with("", Some(content.into())).unwrap_err();
        assert!(message.contains(expected), "{content}: {message}");
    }
}

#[test]
fn flags_choose_the_action() {
    for (line, expected) in [
        ("", Action::Run),
        ("--cleanup=false --config= --write-config-to=", Action::Run),
        ("--cleanup", Action::Cleanup),
        ("--check=true", Action::Check),
        ("--init-only", Action::InitOnly),
        ("--write-config-to out", Action::WriteConfig("out".into())),
    ] {
        assert_eq!(invoke(line, "").unwrap().action, expected, "{line}");
    }
}

#[test]
fn an_empty_argument_is_ignored_unless_it_is_a_value() {
    let line = ["sluice", "", "--check", "", "--config", "", "--v=1", ""];
    let arguments = Arguments::parse(line).unwrap();
    assert_eq!(arguments.action, Action::Check);
    assert_eq!(arguments.config, None);
    assert_eq!(arguments.settings[0].value, 1);
}

#[test]
fn configz_shows_the_settings_in_force() {
    let body = invoke("--hostname-override=a", "clusterCIDR: 10.0.0.0/8")
        .unwrap()
        .configz();
    let shown = &body["kubeproxy.config.k8s.io"];
    assert_eq!(shown["hostnameOverride"], "a");
    assert_eq!(shown["clusterCIDR"], "10.0.0.0/8");
    assert_eq!(shown["conntrack"]["tcpEstablishedTimeout"], "24h0m0s");
}
