//! kube-proxy's flags and configuration file, turned into checked settings.
//!
//! Flags and the file meet in one [`Document`], so each value is checked in one place.

mod bounded;
mod check;
mod command;
mod document;
pub mod duration;
mod error;
mod file;
mod flags;
mod merge;
mod notes;
mod number;
mod scheduler;
mod settings;
mod sources;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value, json};
use sluice_client::kubeconfig::server;
use sluice_client::yaml;

use self::command::Arguments;
pub use self::command::{Action, Format, Probe};
pub use self::document::Conntrack;
use self::document::Document;
pub use self::duration::GoDuration;
pub use self::error::Error;
pub use self::file::ConfigFile;
use self::notes::Note;
pub use self::scheduler::unknown_scheduler;
pub use self::settings::Config;

/// What the agent was asked to do, and with which settings.
#[derive(Debug)]
pub struct Invocation {
    pub action: Action,
    pub config: Config,
    pub file: Option<ConfigFile>,
    notes: Vec<Note>,
    document: Document,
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

    /// The shortest file that gives these settings on another node, in another pod.
    pub fn without_defaults(&self) -> Map<String, Value> {
        let mut settings = json!(self.document);
        document::remove_defaults(&mut settings, &merge::derived_defaults(&self.document));
        let mut fields = settings.as_object().cloned().unwrap_or_default();
        fields.remove("clientConnection");
        fields.remove("hostnameOverride");
        fields.insert("kind".to_owned(), document::KIND.into());
        fields
    }

    /// For a bug report. Nothing in it is secret: it names the kubeconfig only by its path.
    pub fn settings(&self) -> Value {
        let config = &self.config;
        json!({
            "kernel": rustix::system::uname().release().to_string_lossy(),
            "architecture": std::env::consts::ARCH,
            "flags": {
                "failover": config.failover.name(),
                "masquerade-priority": config.masquerade_priority,
                "admin-bind-address": config.admin_address,
                "service-metrics": config.service_metrics,
                "hand-over": format!("{:?}", config.hand_over),
            },
            "config": self.document,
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
