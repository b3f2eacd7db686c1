//! The command line and `--help`.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use http::Uri;
use itertools::Itertools;
use serde_json::Value;
use sluice_engine::routing::Failover;

use super::duration::GoDuration;
use super::flags::{self, Flag, Kind};
use super::server;

const ABOUT: &str = "\
Sluice routes Kubernetes Services on this node with nftables. It replaces kube-proxy,
and takes the same flags and the same configuration file.

Examples:
  sluice --config=/var/lib/kube-proxy/config.conf --hostname-override=node-1
  sluice --kubeconfig=/etc/kubernetes/proxy.conf --cluster-cidr=10.244.0.0/16
  sluice --config=/var/lib/kube-proxy/config.conf --check
  sluice --cleanup";

/// The chain that writes affinity pins runs at -101, and must see a packet first.
const MASQUERADE_PRIORITIES: std::ops::RangeFrom<i64> = -100..;

const ADMIN: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), sluice_proto::admin::PORT);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Run,
    Cleanup,
    Check,
    DryRun(Format),
    InitOnly,
    WriteConfig(PathBuf),
    /// Asks the agent that listens on this socket.
    Probe(Probe, PathBuf),
    Answer(u16),
    Connect(Vec<SocketAddr>),
    ListKubeProxy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Probe {
    Live,
    Ready,
}

#[derive(Debug)]
pub struct Arguments {
    pub action: Action,
    pub config: Option<PathBuf>,
    pub master: Option<Uri>,
    pub masquerade_priority: i32,
    pub failover: Failover,
    pub admin_address: Option<SocketAddr>,
    pub service_metrics: u16,
    pub probe_socket: Option<PathBuf>,
    pub hand_over: Duration,
    pub settings: Vec<Setting>,
}

/// One of kube-proxy's flags, as given.
#[derive(Debug)]
pub struct Setting {
    pub flag: &'static Flag,
    pub value: Value,
}

impl Arguments {
    pub fn parse(line: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Self, clap::Error> {
        let mut command = command();
        let words = line.into_iter().map(|word| hyphenate(word.into()));
        let words = without_empty(words, &command);
        let matches = command
            .try_get_matches_from_mut(words)
            .map_err(hide_secrets)?;
        if matches
            .get_one::<String>("version")
            .is_some_and(|form| form != "false")
        {
            // Asked this way, clap prints to stdout and exits with success.
            let version = Command::new("sluice").version(env!("CARGO_PKG_VERSION"));
            version.try_get_matches_from(["sluice", "--version"])?;
        }
        let action = action(&matches).ok_or_else(|| {
            command.error(
                ErrorKind::ArgumentConflict,
                "give only one of --check, --cleanup, --dry-run, --init-only, --probe and --write-config-to",
            )
        })?;
        let master = matches.get_one::<Option<Uri>>("master");
        Ok(Self {
            action,
            config: path(&matches, "config"),
            master: master.cloned().flatten(),
            masquerade_priority: *matches.get_one("masquerade-priority").unwrap_or(&99),
            failover: matches.get_one("failover").copied().unwrap_or_default(),
            admin_address: *matches
                .get_one("admin-bind-address")
                .unwrap_or(&Some(ADMIN)),
            service_metrics: *matches.get_one("service-metrics").unwrap_or(&0),
            probe_socket: path(&matches, "probe-socket"),
            hand_over: matches.get_one("hand-over").copied().unwrap_or_default(),
            settings: flags::all()
                .filter_map(|flag| setting(&matches, flag))
                .collect(),
        })
    }
}

/// Kubernetes' programs read `--cluster_cidr` as `--cluster-cidr`.
fn hyphenate(word: OsString) -> OsString {
    match word.to_str() {
        Some(text) if text.starts_with("--") => {
            let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
            (name.replace('_', "-") + value).into()
        }
        _ => word,
    }
}

/// A template may leave an empty argument, which kube-proxy ignores unless it is a flag's value.
fn without_empty(line: impl Iterator<Item = OsString>, command: &Command) -> Vec<OsString> {
    let awaits_value = |word: &OsString| {
        let name = word.to_str().and_then(|word| word.strip_prefix("--"));
        let mut flags = command.get_arguments();
        flags.any(|flag| flag.get_long() == name && !flag.is_require_equals_set())
    };
    let mut words = Vec::new();
    for word in line {
        if !word.is_empty() || words.last().is_none_or(awaits_value) {
            words.push(word);
        }
    }
    words
}

fn action(matches: &ArgMatches) -> Option<Action> {
    let switches = [
        ("check", Action::Check),
        ("cleanup", Action::Cleanup),
        ("init-only", Action::InitOnly),
        ("list-kube-proxy", Action::ListKubeProxy),
    ];
    let socket = path(matches, "probe-socket").unwrap_or_default();
    let probe = matches.get_one::<Probe>("probe");
    let addresses = matches.get_many::<SocketAddr>("connect");
    let mut asked = switches
        .into_iter()
        .filter(|(name, _)| matches.get_one(name) == Some(&Value::Bool(true)))
        .map(|(_, action)| action)
        .chain(probe.map(|probe| Action::Probe(*probe, socket)))
        .chain(matches.get_one("dry-run").copied().map(Action::DryRun))
        .chain(matches.get_one("answer").copied().map(Action::Answer))
        .chain(addresses.map(|all| Action::Connect(all.copied().collect())))
        .chain(path(matches, "write-config-to").map(Action::WriteConfig));
    let first = asked.next().unwrap_or(Action::Run);
    asked.next().is_none().then_some(first)
}

/// Templates write `--config=` for "none".
fn path(matches: &ArgMatches, name: &str) -> Option<PathBuf> {
    let path = matches.get_one::<OsString>(name)?;
    (!path.is_empty()).then(|| path.into())
}

/// As in kube-proxy, repeated lists and gates add up, and otherwise the last value wins.
fn setting(matches: &ArgMatches, flag: &'static Flag) -> Option<Setting> {
    let values = matches.get_many::<Value>(flag.name)?.cloned();
    let value = values.reduce(|earlier, later| match (earlier, later) {
        (Value::Array(earlier), Value::Array(later)) => [earlier, later].concat().into(),
        (Value::Object(earlier), Value::Object(later)) => {
            earlier.into_iter().chain(later).collect()
        }
        (_, later) => later,
    })?;
    Some(Setting { flag, value })
}

fn command() -> Command {
    let file = |name, help| {
        option(name, help)
            .value_name("FILE")
            .value_parser(value_parser!(OsString))
    };
    let table = |flags: &'static [Flag]| {
        flags
            .iter()
            .map(|flag| typed(flag.name, flag.kind, flag.help))
    };
    Command::new("sluice")
        .about(ABOUT)
        .args_override_self(true)
        .disable_help_flag(true)
        .next_line_help(true)
        .next_help_heading("Cluster")
        .arg(file("config", "A KubeProxyConfiguration in YAML or JSON. It replaces kube-proxy's flags, \
            except\n--hostname-override, --master and those for logging. Sluice restarts when it changes"))
        .args(table(flags::CLUSTER))
        .arg(option("master", "Address of the API server, in place of the kubeconfig's").value_name("URL").value_parser(optional_server))
        .next_help_heading("Instead of running")
        .arg(typed("check", Kind::Switch, "Report what would break on this node, and change nothing"))
        .arg(
            optional_value(option("dry-run", "As --check, and also rehearse this cluster's table and compare it \
                with kube-proxy's rules"))
                .default_missing_value("text")
                .value_name("FORMAT")
                .value_parser(value_parser!(Format)),
        )
        .args(for_migrate().map(|arg| arg.hide(true)))
        .arg(typed("cleanup", Kind::Switch, "Remove Sluice's nftables tables"))
        .arg(typed("init-only", Kind::Switch, "Only set the sysctls, which needs full root"))
        .arg(file("write-config-to", "Write the settings in force as a KubeProxyConfiguration"))
        .arg(optional_value(option("version", "Print the version")).value_name("BOOL"))
        .arg(option("help", "Print this help").short('h').action(ArgAction::Help))
        .next_help_heading("Traffic")
        .args(table(flags::TRAFFIC))
        .arg(
            option("masquerade-priority", "Priority of the chain that masquerades, from -100 up; \
                above 100 the CNI goes first.\nApplies beside --config too [default: 99]")
                .value_name("N")
                .allow_negative_numbers(true)
                .value_parser(value_parser!(i32).range(MASQUERADE_PRIORITIES)),
        )
        .arg(
            option("failover", "enabled, observe or disabled, for Services without the annotation sluice/failover.\n\
                Applies beside --config too [default: disabled]")
                .value_name("MODE")
                .value_parser(|text: &str| Failover::named(text).ok_or("give enabled, observe or disabled")),
        )
        .next_help_heading("Logs, health and metrics")
        .args(table(flags::REPORTING))
        .mut_arg("v", |arg| arg.short('v'))
        .arg(
            option("service-metrics", "Give up to this many Services series of their own, for connections and refusals.\n\
                Applies beside --config too [default: 0]")
                .value_name("COUNT")
                .value_parser(value_parser!(u16).range(..=5000)),
        )
        .arg(
            option("admin-bind-address", "Where the read-only admin API listens, or nothing for nowhere.\n\
                Applies beside --config too [default: 127.0.0.1:19249]")
                .value_name("IP:PORT")
                .value_parser(optional_address),
        )
        .next_help_heading("In a DaemonSet (these apply beside --config too)")
        .arg(file("probe-socket", "Answer probes on this Unix socket, which no other proxy can hold"))
        .arg(
            option("probe", "Instead of running, ask the agent on --probe-socket")
                .value_name("KIND")
                .requires("probe-socket")
                .value_parser(value_parser!(Probe)),
        )
        .arg(
            option("hand-over", "After SIGTERM, keep working this long or until another agent or \
                proxy takes over.\nFor another proxy, remove the tables [default: 0s]")
                .value_name("DURATION")
                .value_parser(duration),
        )
        .next_help_heading("Kernel (0 leaves a conntrack value alone)")
        .args(table(flags::KERNEL))
        .args(table(flags::INERT).map(|arg| arg.hide(true)))
        .after_help(inert_help())
        .help_template("{about}\n\n{usage-heading} sluice [FLAGS]\n\n{all-args}{after-help}")
}

/// What `kubectl sluice migrate` runs in its pods, so that it needs no image of its own.
fn for_migrate() -> [Arg; 3] {
    let connect = option("connect", "Try these addresses").value_delimiter(',');
    [
        option("answer", "Greet on this port").value_parser(value_parser!(u16)),
        connect.value_parser(value_parser!(SocketAddr)),
        typed(
            "list-kube-proxy",
            Kind::Switch,
            "List kube-proxy's frontends",
        ),
    ]
}

fn optional_address(text: &str) -> Result<Option<SocketAddr>, &'static str> {
    let address = (!text.is_empty()).then(|| text.parse()).transpose();
    address.map_err(|_| "give an address such as 127.0.0.1:19249, or nothing")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = GoDuration::parse(text).map(|duration| duration.0);
    parsed.ok_or("give a duration such as 45s")
}

fn optional_server(text: &str) -> Result<Option<Uri>, &'static str> {
    (!text.is_empty()).then(|| server::parse(text)).transpose()
}

/// clap quotes the word that it refuses, and a URL may have a password.
fn hide_secrets(mut error: clap::Error) -> clap::Error {
    let text = |error: &clap::Error, kind| error.get(kind).map(ToString::to_string);
    let is_master =
        text(&error, ContextKind::InvalidArg).is_some_and(|arg| arg == "--master <URL>");
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidValue] {
        let Some(word) = text(&error, kind) else {
            continue;
        };
        let is_url = word.contains('@') || word.contains("://");
        if is_url || is_master && kind == ContextKind::InvalidValue {
            error.insert(kind, ContextValue::String("...".to_owned()));
        }
    }
    error
}

fn inert_help() -> String {
    let name = |flag: &Flag| format!("--{}", flag.name);
    let row = |flags: &[Flag]| flags.iter().map(name).join(" ");
    let rows = flags::INERT.chunks(3).map(row).join("\n  ");
    format!("Accepted without effect, each with a log line that says why:\n  {rows}")
}

fn option(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).help(help)
}

fn typed(name: &'static str, kind: Kind, help: &'static str) -> Arg {
    let arg = option(name, help)
        .value_name(kind.value_name())
        .value_parser(move |text: &str| kind.parse(text));
    match kind {
        Kind::Switch => optional_value(arg),
        Kind::List | Kind::Gates => arg.action(ArgAction::Append),
        Kind::Number => arg.allow_negative_numbers(true),
        Kind::Duration | Kind::Text(_) => arg,
    }
}

/// Go's switches take a value, but only after `=`.
fn optional_value(arg: Arg) -> Arg {
    arg.num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
}
