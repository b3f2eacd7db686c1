//! The flags that every command takes, and the values that several do.

mod connection;

use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::time::Duration;

use clap::builder::TypedValueParser;
use clap::error::{ContextKind, ContextValue};
use jiff::SignedDuration;

pub use self::connection::Connection;

const YEAR: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The namespace of the Service or pod
    #[arg(short, long, global = true, value_name = "NAME", value_parser = name)]
    pub namespace: Option<String>,
    /// The format of the output
    #[arg(short, long, global = true, value_enum, default_value_t)]
    pub output: Format,
    /// Only this node; may be repeated
    #[arg(long, global = true, value_name = "NAME", value_parser = name)]
    pub node: Vec<String>,
    /// Only the nodes with these labels
    #[arg(short = 'l', long, global = true, value_name = "SELECTOR")]
    pub node_selector: Option<String>,
    /// Stop after this long, and report what is known
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// How long the API server or an agent may take to answer one request; 0 means no limit
    #[arg(long, global = true, value_name = "DURATION", value_parser = connection::request_timeout, default_value = "10s")]
    pub request_timeout: Duration,
    /// How many nodes to ask at a time
    #[arg(long, global = true, value_name = "COUNT", default_value = "32")]
    pub concurrency: NonZeroUsize,
    /// Look for agents in this namespace, instead of in all
    #[arg(long, global = true, value_name = "NAME", value_parser = name)]
    pub agent_namespace: Option<String>,
    /// The port of the agents' admin API
    #[arg(long, global = true, value_name = "PORT", default_value_t = sluice_proto::admin::PORT)]
    pub admin_port: u16,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// Parses a value that may hold a secret. clap would quote one that is refused.
#[derive(Clone)]
pub struct Unquoted<P>(pub P);

impl<P: TypedValueParser> TypedValueParser for Unquoted<P> {
    type Value = P::Value;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Self::Value, clap::Error> {
        self.0.parse_ref(command, arg, value).map_err(|mut error| {
            let hidden = ContextValue::String("...".to_owned());
            error.insert(ContextKind::InvalidValue, hidden);
            error
        })
    }
}

/// A duration such as `500ms` or `1m30s`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let signed = match text {
        "0" => Some(SignedDuration::ZERO),
        _ => text.parse().ok(),
    };
    let duration = signed.and_then(|signed| Duration::try_from(signed).ok());
    let duration = duration.filter(|duration| *duration <= YEAR);
    duration.ok_or_else(|| "give a duration of up to a year, such as 500ms or 1m30s".to_owned())
}

/// A duration above zero.
pub fn period(text: &str) -> Result<Duration, String> {
    let period = Some(duration(text)?).filter(|period| !period.is_zero());
    period.ok_or_else(|| "it must be above zero".to_owned())
}

/// An object's name. It goes into URLs and selectors as it is.
pub fn name(text: &str) -> Result<String, String> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let valid = text.starts_with(plain) && text.chars().all(|c| plain(c) || c == '-' || c == '.');
    let name = valid.then(|| text.to_owned());
    name.ok_or_else(|| "a name has lower-case letters, digits, dashes and dots".to_owned())
}

/// `KIND/NAME` with any of kubectl's spellings of the kind, or the name alone.
pub fn object(kinds: &[&str], text: &str) -> Result<String, String> {
    match text.split_once('/') {
        None => name(text),
        Some((kind, rest)) if kinds.contains(&&*kind.to_lowercase()) => name(rest),
        Some(_) => Err(format!("give {}/NAME", kinds[0])),
    }
}

pub fn service(text: &str) -> Result<String, String> {
    object(&["svc", "service", "services"], text)
}

pub fn deployment(text: &str) -> Result<String, String> {
    let kinds = [
        "deploy",
        "deployment",
        "deployments",
        "deployment.apps",
        "deployments.apps",
    ];
    object(&kinds, text).map_err(|error| match text.split_once('/') {
        Some((kind, _)) if !kinds.contains(&&*kind.to_lowercase()) => {
            "that kind of workload is not supported: a drill rolls only a Deployment, given as deploy/NAME".to_owned()
        }
        _ => error,
    })
}

pub fn pod(text: &str) -> Result<String, String> {
    object(&["pod", "pods", "po"], text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_kubectl_reads_them() {
        for (text, millis) in [
            ("0", Some(0)),
            ("1.5s", Some(1500)),
            ("1m30s", Some(90_000)),
            ("250ms", Some(250)),
            ("-1s", None),
            ("5", None),
            ("", None),
            ("9000h", None),
        ] {
            assert_eq!(duration(text).ok().map(|d| d.as_millis()), millis, "{text}");
        }
        for (text, name) in [
            ("web", Some("web")),
            ("svc/web", Some("web")),
            ("Service/web", Some("web")),
            ("pod/web", None),
            ("svc/", None),
            ("svc/..", None),
            ("svc/a?b", None),
        ] {
            assert_eq!(service(text).ok().as_deref(), name, "{text}");
        }
    }
}
