//! What to tell the user about settings that will not do what they did in kube-proxy.

use serde_json::{Value, json};

use super::check::{EXTERNAL_IPS_GATE, NODE_HINTS_GATE};
use super::document::{self, Document, Mode, field};
use super::flags::{self, Flag};
use super::scheduler::unknown_scheduler;
use super::sources::Sources;

#[derive(Debug, PartialEq, Eq)]
pub enum Note {
    /// Nothing is lost.
    Info(String),
    /// Probably a mistake, or a change in behaviour.
    Warning(String),
}

const WINDOWS: &str = "it is for Windows";

/// Fields without effect that [`flags::INERT`] does not cover.
const INERT_FIELDS: &[(&str, &str)] = &[
    ("clientConnection.acceptContentTypes", flags::PROTOBUF),
    ("logging.vmodule", flags::ONE_VERBOSITY),
    ("nftables.masqueradeBit", flags::NO_MARK),
    ("nftables.minSyncPeriod", flags::NO_DELAY),
    ("windowsRunAsService", WINDOWS),
    ("winkernel", WINDOWS),
];

pub fn unknown(path: &str, sources: &Sources) -> Note {
    let (section, key) = path.rsplit_once('.').unwrap_or(("", path));
    let defaults = document::defaults();
    let known = match section {
        "" => defaults.as_object(),
        _ => field(&defaults, section).as_object(),
    };
    let mut names = known.into_iter().flat_map(|fields| fields.keys());
    let hint = match names.find(|name| name.eq_ignore_ascii_case(key)) {
        Some(name) => format!("; did you mean {name}?"),
        None => String::new(),
    };
    Note::Warning(format!(
        "unknown field {} is ignored{hint}",
        sources.name(path)
    ))
}

pub fn replaced(flag: &Flag) -> Note {
    if flag.is_inert() {
        return inert_flag(flag);
    }
    Note::Warning(format!(
        "--{} has no effect beside --config: set it in the file",
        flag.name
    ))
}

pub fn inert_flag(flag: &Flag) -> Note {
    Note::Info(format!("--{} has no effect: {}", flag.name, flag.help))
}

pub fn idle_port(flag: &Flag, address: &str) -> Note {
    Note::Warning(format!(
        "--{} has no effect, as in kube-proxy: the bind address {address} has a port already",
        flag.name
    ))
}

/// Takes the mode as written, since one that was left out deserves no line.
pub fn other_mode(mode: &Value) -> Option<Note> {
    let mode = mode
        .as_str()
        .filter(|mode| ["iptables", "ipvs"].contains(mode))?;
    Some(Note::Info(format!(
        "mode {mode} only selects settings and defaults: Sluice always uses nftables"
    )))
}

/// One note for each field that was moved off its default in vain.
pub fn without_effect(document: &Document, sources: &Sources) -> Vec<Note> {
    let (tree, defaults) = (json!(document), document::defaults());
    let inert = flags::INERT.iter().map(|flag| (flag.field, flag.help));
    let fields = inert
        .chain(INERT_FIELDS.iter().copied())
        .chain(unread(document));
    let mut notes: Vec<_> = fields
        .filter(|(path, _)| field(&tree, path) != field(&defaults, path))
        // These flags have had their line.
        .filter(|(path, _)| !sources.flag(path).is_some_and(Flag::is_inert))
        .map(|(path, reason)| Note::Info(format!("{} has no effect: {reason}", sources.name(path))))
        .collect();
    if let Some(remark) = document.scheduler().and_then(unknown_scheduler) {
        notes.push(Note::Info(remark));
    }
    for gate in document.feature_gates.keys() {
        if ![NODE_HINTS_GATE, EXTERNAL_IPS_GATE].contains(&gate.as_str()) {
            notes.push(Note::Info(format!(
                "feature gate {gate} has no effect: Sluice has no such gate"
            )));
        }
    }
    notes
}

/// Fields that count only under another `mode` or `detectLocalMode`.
fn unread(document: &Document) -> impl Iterator<Item = (&'static str, &'static str)> {
    const MODE: &str = "it belongs to another mode";
    const DETECTOR: &str = "it belongs to another detectLocalMode";
    let (mode, detector) = (document.mode, document.detect_local_mode.as_str());
    [
        ("iptables.masqueradeAll", mode != Mode::Nftables, MODE),
        ("iptables.masqueradeBit", mode != Mode::Nftables, MODE),
        ("iptables.syncPeriod", mode == Mode::Iptables, MODE),
        ("ipvs.scheduler", mode == Mode::Ipvs, MODE),
        ("ipvs.syncPeriod", mode == Mode::Ipvs, MODE),
        ("nftables.masqueradeAll", mode == Mode::Nftables, MODE),
        ("nftables.syncPeriod", mode == Mode::Nftables, MODE),
        ("clusterCIDR", detector == "ClusterCIDR", DETECTOR),
        (
            "detectLocal.bridgeInterface",
            detector == "BridgeInterface",
            DETECTOR,
        ),
        (
            "detectLocal.interfaceNamePrefix",
            detector == "InterfaceNamePrefix",
            DETECTOR,
        ),
    ]
    .into_iter()
    .filter(|(_, read, _)| !read)
    .map(|(path, _, reason)| (path, reason))
}
