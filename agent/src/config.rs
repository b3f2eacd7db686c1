//! kube-proxy's flags and configuration file, turned into checked settings.
//!
//! Flags and the file meet in one [`Document`], so each value is checked in one place.

pub mod bounded;
mod check;
mod command;
mod document;
mod duration;
mod file;
mod flags;
mod merge;
mod notes;
pub mod server;
#[cfg(test)]
mod tests;
pub mod yaml;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use http::Uri;
use serde_json::{Value, json};
use sluice_engine::routing::{DetectLocal, NodePortAddresses, Settings};
use sluice_proto::netlink::Family;

use self::command::Arguments;
use self::document::Document;
pub use self::file::ConfigFile;
use self::notes::Note;

/// What the agent was asked to do, and with which settings.
#[derive(Debug)]
pub struct Invocation {
    pub action: Action,
    pub config: Config,
    pub file: Option<ConfigFile>,
    notes: Vec<Note>,
    document: Document,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Run,
    Cleanup,
    Check,
    InitOnly,
    WriteConfig(PathBuf),
    /// Asks the agent that listens on this socket.
    Probe(Probe, PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Probe {
    Live,
    Ready,
}

/// The settings in force. Every value has been checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub node_name: String,
    pub kubeconfig: Option<PathBuf>,
    /// A URL with a scheme and a host, and without a password.
    pub master: Option<Uri>,
    /// How often a small cluster's objects are compared with a list.
    pub config_sync_period: Duration,
    /// Replaces the Node's IP of its family. `None` stands for the wildcard.
    pub bind_address: Option<IpAddr>,
    pub bind_address_hard_fail: bool,
    /// `None` switches the server off.
    pub healthz_address: Option<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub detect_local: DetectLocal,
    pub node_port_addresses: NodePortAddresses,
    pub masquerade_all: bool,
    /// Priority of the postrouting chain that masquerades.
    pub masquerade_priority: i32,
    /// A change that has waited twice this long makes the agent unhealthy.
    pub sync_period: Duration,
    /// The feature gate `PreferSameTrafficDistribution`.
    pub node_hints: bool,
    /// The feature gate `AllowServiceExternalIPs`.
    pub external_ips: bool,
    pub conntrack: Conntrack,
    pub oom_score_adj: i32,
    pub logging: Logging,
    /// `None` switches the admin API off.
    pub admin_address: Option<SocketAddr>,
    pub probe_socket: Option<PathBuf>,
    /// How long to wait for another proxy after SIGTERM. Zero is not at all.
    pub hand_over: Duration,
}

impl Config {
    /// `families` are those that the kernel has.
    pub fn routing(&self, families: Vec<Family>) -> Settings {
        let listeners = [
            self.healthz_address,
            self.metrics_address,
            self.admin_address,
        ];
        Settings {
            families,
            bind_address: self.bind_address,
            detect_local: self.detect_local.clone(),
            node_port_addresses: self.node_port_addresses.clone(),
            masquerade_all: self.masquerade_all,
            masquerade_priority: self.masquerade_priority,
            listeners: listeners.into_iter().flatten().collect(),
        }
    }
}

/// Conntrack sysctls. A zero leaves the kernel's value alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conntrack {
    pub max_per_core: u32,
    pub min: u32,
    pub tcp_established_timeout: Duration,
    pub tcp_close_wait_timeout: Duration,
    pub tcp_be_liberal: bool,
    pub udp_timeout: Duration,
    pub udp_stream_timeout: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Logging {
    pub format: LogFormat,
    pub verbosity: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the configuration file {path:?}")]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot write the configuration to {path:?}")]
    Write { path: PathBuf, source: io::Error },
    #[error("cannot use {path:?}: {problem}")]
    File { path: PathBuf, problem: String },
    /// `setting` is the flag or the field, whichever the user wrote.
    #[error("{setting}: {problem}")]
    Setting { setting: String, problem: String },
}

/// A bad value, before it is known whether a flag or the file supplied it.
#[derive(Debug)]
struct Invalid {
    field: String,
    problem: String,
}

/// Reads the command line and the file it names.
///
/// Exits after `--help`, `--version` or a usage error.
pub fn load() -> Result<Invocation, Error> {
    let arguments = Arguments::parse(std::env::args_os()).unwrap_or_else(|error| error.exit());
    let file = arguments
        .config
        .as_deref()
        .map(ConfigFile::read)
        .transpose()?;
    let system = rustix::system::uname();
    Invocation::new(arguments, file, &system.nodename().to_string_lossy())
}

impl Invocation {
    fn new(arguments: Arguments, file: Option<ConfigFile>, hostname: &str) -> Result<Self, Error> {
        let merged = merge::merge(&arguments.settings, file.as_ref())?;
        let config = check::check(&merged.document, &arguments, hostname)
            .map_err(|invalid| merged.sources.blame(invalid))?;
        Ok(Self {
            action: arguments.action,
            config,
            file,
            notes: merged.notes,
            document: merged.document,
        })
    }

    /// Logs one line for each thing that was asked for and will not happen.
    pub fn log_notes(&self) {
        for note in &self.notes {
            match note {
                Note::Info(text) => tracing::info!("{text}"),
                Note::Warning(text) => tracing::warn!("{text}"),
            }
        }
    }

    /// Writes the settings as a file that both Sluice and kube-proxy read.
    pub fn write_config(&self, path: &Path) -> Result<(), Error> {
        serde_saphyr::to_string(&self.document)
            .map_err(io::Error::other)
            .and_then(|yaml| fs::write(path, yaml))
            .map_err(|source| Error::Write {
                path: path.to_owned(),
                source,
            })
    }

    /// The body of `/configz`.
    pub fn configz(&self) -> Value {
        json!({ "kubeproxy.config.k8s.io": self.document })
    }
}

#[cfg(test)]
impl Config {
    /// The defaults.
    pub fn for_node(name: &str) -> Self {
        let arguments = Arguments::parse(["sluice"]).unwrap();
        Invocation::new(arguments, None, name).unwrap().config
    }
}
