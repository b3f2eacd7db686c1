//! kube-proxy's flags, and the field that each one sets.

use serde_json::{Value, json};

use super::duration::GoDuration;
use super::number;

#[derive(Debug)]
pub struct Flag {
    pub name: &'static str,
    /// A dotted path into the document. Empty when the value goes nowhere.
    pub field: &'static str,
    pub kind: Kind,
    /// What the flag does or, in [`INERT`], why it does nothing.
    pub help: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Switch,
    Number,
    Duration,
    /// Holds the value's name for `--help`.
    Text(&'static str),
    List,
    Gates,
}

use Kind::{Duration, Gates, List, Number, Switch, Text};

const fn flag(name: &'static str, field: &'static str, kind: Kind, help: &'static str) -> Flag {
    Flag {
        name,
        field,
        kind,
        help,
    }
}

#[rustfmt::skip]
pub const CLUSTER: &[Flag] = &[
    flag("hostname-override", "hostnameOverride", Text("NODE"),
        "Name of this machine's Node [default: the host name]"),
    flag("kubeconfig", "clientConnection.kubeconfig", Text("FILE"),
        "Address and credentials of the API server [default: the pod's service account]"),
    flag("cluster-cidr", "clusterCIDR", Text("CIDR[,CIDR]"),
        "Pod addresses, one range per family; other clients of a cluster IP are masqueraded"),
    flag("config-sync-period", "configSyncPeriod", Duration,
        "How often to compare the watched objects with a list; longer in a large cluster [default: 15m]"),
];

#[rustfmt::skip]
pub const TRAFFIC: &[Flag] = &[
    flag("nodeport-addresses", "nodePortAddresses", List,
        "Where NodePorts answer: primary, localhost, all, and CIDRs [default: all; primary in nftables mode]"),
    flag("iptables-localhost-nodeports", "iptables.localhostNodePorts", Switch,
        "With false, no NodePort answers on localhost, in any mode [default: true]"),
    flag("masquerade-all", "iptables.masqueradeAll", Switch,
        "Masquerade every connection to a cluster IP"),
    flag("iptables-masquerade-bit", "iptables.masqueradeBit", Number,
        "The bit of the packet mark by which a firewall accepts Service traffic, 0 to 31 [default: 14]"),
    flag("detect-local-mode", "detectLocalMode", Text("MODE"),
        "How to recognise pods: ClusterCIDR (default), NodeCIDR, BridgeInterface, InterfaceNamePrefix"),
    flag("pod-bridge-interface", "detectLocal.bridgeInterface", Text("NAME"),
        "The pods' bridge, for BridgeInterface"),
    flag("pod-interface-name-prefix", "detectLocal.interfaceNamePrefix", Text("PREFIX"),
        "How the pods' interface names start, for InterfaceNamePrefix"),
    flag("bind-address", "bindAddress", Text("IP"),
        "Use this as the node's primary IP, whatever the Node says"),
    flag("proxy-mode", "mode", Text("MODE"),
        "Whose defaults to follow: iptables (default), ipvs or nftables. Sluice always uses nftables"),
    flag("ipvs-scheduler", "ipvs.scheduler", Text("NAME"),
        "With --proxy-mode=ipvs, sh hashes the client's address, and mh its port too. Any other is random"),
    flag("feature-gates", "featureGates", Gates,
        "PreferSameTrafficDistribution and AllowServiceExternalIPs count; both are on by default"),
];

#[rustfmt::skip]
pub const REPORTING: &[Flag] = &[
    flag("v", "logging.verbosity", Number,
        "Verbosity; 4 adds debug lines [default: 0]"),
    flag("logging-format", "logging.format", Text("FORMAT"),
        "text (default) or json"),
    flag("healthz-bind-address", "healthzBindAddress", Text("IP[:PORT]"),
        "Serves /healthz and /livez; empty for off [default: 0.0.0.0:10256]"),
    flag("metrics-bind-address", "metricsBindAddress", Text("IP[:PORT]"),
        "Serves /metrics and /configz; empty for off [default: 127.0.0.1:10249]"),
    flag("healthz-port", "", Number,
        "The port for a --healthz-bind-address that has none; 0 for off"),
    flag("metrics-port", "", Number,
        "The port for a --metrics-bind-address that has none; 0 for off"),
    flag("bind-address-hard-fail", "bindAddressHardFail", Switch,
        "Exit when either port is taken, instead of trying again"),
    flag("iptables-sync-period", "iptables.syncPeriod", Duration,
        "A change that waits twice this long fails the health checks [default: 30s]"),
    flag("ipvs-sync-period", "ipvs.syncPeriod", Duration,
        "The same, with --proxy-mode=ipvs"),
];

#[rustfmt::skip]
pub const KERNEL: &[Flag] = &[
    flag("conntrack-max-per-core", "conntrack.maxPerCore", Number,
        "Conntrack entries per CPU, up to 1048576 in all [default: 32768]"),
    flag("conntrack-min", "conntrack.min", Number,
        "Floor of the resulting limit [default: 131072]"),
    flag("conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout", Duration,
        "Life of an idle TCP connection's entry [default: 24h]"),
    flag("conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout", Duration,
        "Life of a half-closed TCP connection's entry [default: 1h]"),
    flag("conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal", Switch,
        "Keep tracking TCP segments that lie outside the window"),
    flag("conntrack-udp-timeout", "conntrack.udpTimeout", Duration,
        "Life of an unanswered UDP flow's entry [default: 0]"),
    flag("conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout", Duration,
        "Life of a two-way UDP flow's entry [default: 0]"),
    flag("oom-score-adj", "oomScoreAdj", Number,
        "The agent's OOM score adjustment, -1000 to 1000; 0 is written too [default: -999]"),
];

pub const NO_DELAY: &str = "Sluice applies each change at once";
pub const NO_MARK: &str = "in nftables mode Sluice uses no packet mark";
pub const NO_PORT_RANGE: &str = "Sluice picks no port for a Service";
pub const PROTOBUF: &str = "Sluice always asks for protobuf";
const NO_IPVS: &str = "Sluice does not use IPVS";
const FEW_REQUESTS: &str = "Sluice makes few requests and backs off by itself";
const ONE_STREAM: &str = "each log line goes to stderr at once";
const ONE_FORMAT: &str = "only --logging-format shapes a log line";
const NO_IDS: &str = "Sluice reads no machine identifiers";

/// Accepted so that kube-proxy's command lines keep working.
#[rustfmt::skip]
pub const INERT: &[Flag] = &[
    flag("iptables-min-sync-period", "iptables.minSyncPeriod", Duration, NO_DELAY),
    flag("ipvs-exclude-cidrs", "ipvs.excludeCIDRs", List, NO_IPVS),
    flag("ipvs-min-sync-period", "ipvs.minSyncPeriod", Duration, NO_DELAY),
    flag("ipvs-strict-arp", "ipvs.strictARP", Switch, "Sluice puts no Service IP on an interface"),
    flag("ipvs-tcp-timeout", "ipvs.tcpTimeout", Duration, NO_IPVS),
    flag("ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout", Duration, NO_IPVS),
    flag("ipvs-udp-timeout", "ipvs.udpTimeout", Duration, NO_IPVS),
    flag("kube-api-burst", "clientConnection.burst", Number, FEW_REQUESTS),
    flag("kube-api-qps", "clientConnection.qps", Number, FEW_REQUESTS),
    flag("kube-api-content-type", "clientConnection.contentType", Text("TYPE"), PROTOBUF),
    flag("log-flush-frequency", "logging.flushFrequency", Duration, ONE_STREAM),
    flag("log-json-info-buffer-size", "logging.options.json.infoBufferSize", Text("SIZE"), ONE_STREAM),
    flag("log-json-split-stream", "logging.options.json.splitStream", Switch, ONE_STREAM),
    flag("log-text-info-buffer-size", "logging.options.text.infoBufferSize", Text("SIZE"), ONE_STREAM),
    flag("log-text-split-stream", "logging.options.text.splitStream", Switch, ONE_STREAM),
    flag("vmodule", "", Text("LEVELS"), ONE_VERBOSITY),
    flag("profiling", "enableProfiling", Switch, "Sluice has no Go profiler"),
    flag("show-hidden-metrics-for-version", "showHiddenMetricsForVersion", Text("VERSION"), "Sluice hides no metric"),
    flag("boot-id-file", "", Text("FILES"), NO_IDS),
    flag("machine-id-file", "", Text("FILES"), NO_IDS),
    // Earlier releases of kube-proxy had these.
    flag("proxy-port-range", "portRange", Text("RANGE"), NO_PORT_RANGE),
    flag("udp-timeout", "", Duration, "it was for the userspace mode"),
    flag("cleanup-ipvs", "", Switch, NO_IPVS),
    flag("add-dir-header", "", Switch, ONE_FORMAT),
    flag("alsologtostderr", "", Switch, ONE_STREAM),
    flag("log-backtrace-at", "", Text("PLACE"), ONE_FORMAT),
    flag("log-dir", "", Text("FOLDER"), ONE_STREAM),
    flag("log-file", "", Text("FILE"), ONE_STREAM),
    flag("log-file-max-size", "", Number, ONE_STREAM),
    flag("logtostderr", "", Switch, ONE_STREAM),
    flag("one-output", "", Switch, ONE_STREAM),
    flag("skip-headers", "", Switch, ONE_FORMAT),
    flag("skip-log-headers", "", Switch, ONE_FORMAT),
    flag("stderrthreshold", "", Text("SEVERITY"), ONE_STREAM),
];
pub const ONE_VERBOSITY: &str = "one verbosity covers all of Sluice";

pub fn all() -> impl Iterator<Item = &'static Flag> {
    [CLUSTER, TRAFFIC, REPORTING, KERNEL, INERT]
        .into_iter()
        .flatten()
}

impl Flag {
    /// As in kube-proxy, a file replaces every other flag.
    pub fn overrides_file(&self) -> bool {
        self.field == "hostnameOverride" || self.field.starts_with("logging.")
    }

    pub fn is_inert(&self) -> bool {
        INERT.iter().any(|flag| flag.name == self.name)
    }
}

impl Kind {
    /// Turns a flag's text into what a file would hold.
    pub fn parse(self, text: &str) -> Result<Value, &'static str> {
        match self {
            Switch => boolean(text).map(Value::from).ok_or("use true or false"),
            Number => number::parse(text).ok_or("give a number"),
            Duration => GoDuration::parse(text)
                .map(|duration| json!(duration))
                .ok_or(
                    "give a duration of zero or more with its unit, such as 500ms, 30s or 1h30m",
                ),
            Text(_) => Ok(text.into()),
            // Go reads a list as CSV, so quotes that no shell has removed do no harm.
            List => Ok(items(&text.replace('"', "")).collect()),
            Gates => items(text)
                .map(|item| {
                    let (gate, state) = item.split_once('=')?;
                    Some((gate.trim(), boolean(state.trim())?))
                })
                .collect::<Option<_>>()
                .ok_or("write each gate as Name=true or Name=false"),
        }
    }

    pub fn value_name(self) -> &'static str {
        match self {
            Switch => "BOOL",
            Number => "N",
            Duration => "DURATION",
            Text(name) => name,
            List => "LIST",
            Gates => "GATE=BOOL,...",
        }
    }
}

/// The items of a list with commas.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    let items = text.split(',').map(str::trim);
    items.filter(|item| !item.is_empty())
}

/// The spellings that Go's flag parser takes.
fn boolean(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}
