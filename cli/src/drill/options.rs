//! The drill's flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, value_parser};
use http::uri::PathAndQuery;
use http::{HeaderName, HeaderValue, Uri};

use crate::options;

#[derive(Clone, Debug, clap::Args)]
#[command(group(ArgGroup::new("task").required(true).multiple(true)))]
pub struct Options {
    /// The Deployment to roll
    #[arg(value_name = "deploy/NAME", value_parser = options::deployment, group = "task")]
    pub deployment: Option<String>,
    /// Roll a sample application in a throwaway namespace, which reacts to SIGTERM in this way
    #[arg(long, value_enum, value_name = "REACTION", num_args = 0..=1, require_equals = true,
        default_missing_value = "exit", group = "task",
        conflicts_with_all = ["deployment", "service", "port", "url", "cleanup"])]
    pub sample: Option<Reaction>,
    /// Give the sample a preStop delay of this many seconds
    #[arg(long, value_name = "SECONDS", requires = "sample", conflicts_with = "deployment",
        value_parser = value_parser!(u16).range(..=600))]
    pub sample_delay: Option<u16>,
    /// Put back what a drill has left: of this Deployment, or else of all in the namespace
    #[arg(long, group = "task")]
    pub cleanup: bool,
    /// Print a stored receipt, and with --receipt write its page again
    #[arg(long, value_name = "FILE.json", group = "task",
        conflicts_with_all = ["deployment", "sample", "cleanup", "dry_run"])]
    pub show: Option<PathBuf>,
    /// Write the receipt to PREFIX.json and PREFIX.html [default: the drill's name]
    #[arg(long, value_name = "PREFIX")]
    pub receipt: Option<PathBuf>,

    /// The Service to send through, if several select the pods
    #[arg(long, value_name = "NAME", value_parser = options::service, help_heading = "Traffic")]
    pub service: Option<String>,
    /// The Service's port, by name or number, if it has several
    #[arg(long, help_heading = "Traffic")]
    pub port: Option<String>,
    /// What short requests and persistent connections ask for
    #[arg(long, value_parser = path, default_value = "/", help_heading = "Traffic")]
    pub path: String,
    /// A path that takes seconds to answer. One such request is kept in each old pod's hands
    #[arg(long, value_name = "PATH", value_parser = path, help_heading = "Traffic")]
    slow_path: Option<String>,
    /// Short requests a second
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=200),
        help_heading = "Traffic")]
    pub rate: u32,
    /// Persistent connections, each with 5 requests a second
    #[arg(long, value_name = "COUNT", default_value_t = 4,
        value_parser = value_parser!(u32).range(..=50), help_heading = "Traffic")]
    pub connections: u32,
    /// How long a request may take
    #[arg(long, value_name = "DURATION", value_parser = options::period, default_value = "5s",
        help_heading = "Traffic")]
    pub patience: Duration,
    /// How long a slow request may take
    #[arg(long, value_name = "DURATION", value_parser = options::period, default_value = "2m",
        help_heading = "Traffic")]
    pub slow_patience: Duration,
    /// A header for each request, which no receipt shows; may be repeated
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = options::Unquoted(header),
        help_heading = "Traffic")]
    pub header: Vec<(String, String)>,
    /// Send through this ingress or load balancer, instead of the Service
    #[arg(long, value_parser = options::Unquoted(url),
        conflicts_with_all = ["path", "slow_routing"], help_heading = "Traffic")]
    pub url: Option<Uri>,
    /// The response header that gives the pod's name or address. With --url, a drill needs it to pass
    #[arg(long, value_name = "NAME", help_heading = "Traffic")]
    pub pod_header: Option<HeaderName>,
    /// The authorities, in PEM, to trust for --url in place of the public ones
    #[arg(long, value_name = "FILE", requires = "url", help_heading = "Traffic")]
    pub cacert: Option<PathBuf>,
    /// Also ask the pods at their own addresses: a lower-layer check, outside the verdict
    #[arg(long, help_heading = "Traffic")]
    pub direct: bool,

    /// Roll with no surge
    #[arg(long, help_heading = "Harder conditions")]
    pub reduced_capacity: bool,
    /// Send through a temporary twin of the Service, whose slices follow this much later
    #[arg(long, value_name = "DURATION", value_parser = lag, help_heading = "Harder conditions")]
    pub slow_routing: Option<Duration>,

    /// Begin without asking
    #[arg(short, long, help_heading = "Safety")]
    pub yes: bool,
    /// Say what would be done, and change nothing
    #[arg(long, help_heading = "Safety")]
    pub dry_run: bool,
    /// Pause the rollout when more requests than this have failed
    #[arg(
        long,
        value_name = "COUNT",
        default_value_t = 25,
        help_heading = "Safety"
    )]
    pub max_errors: usize,

    /// The image of the client and the sample [default: the agent's, with -drill before the tag]
    #[arg(long, help_heading = "Client pod")]
    pub image: Option<String>,
    /// A label for the client pod, such as a NetworkPolicy asks for; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = label, help_heading = "Client pod")]
    pub client_label: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Reaction {
    /// Exit at once
    Exit,
    /// Finish the requests in hand, and exit
    Drain,
    /// Go on until it is killed
    Ignore,
}

impl Options {
    pub fn slow_path(&self) -> Option<&str> {
        self.slow_path.as_deref().or(self.sample.map(|_| "/slow"))
    }
}

fn path(text: &str) -> Result<String, String> {
    let valid = text.starts_with('/') && text.parse::<PathAndQuery>().is_ok();
    let path = valid.then(|| text.to_owned());
    path.ok_or_else(|| "give a path that begins with /, with spaces as %20".to_owned())
}

fn url(text: &str) -> Result<Uri, String> {
    let url: Uri = text.parse().map_err(|error| format!("{error}"))?;
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let host = url.host().unwrap_or_default();
    if !matches!(url.scheme_str(), Some("http" | "https")) || host.is_empty() {
        return Err("give http://HOST/PATH or https://HOST/PATH".to_owned());
    }
    if authority.contains('@') {
        return Err("the receipt shows the URL: give credentials with -H instead".to_owned());
    }
    if authority != host && url.port_u16().is_none_or(|port| port == 0) {
        return Err("its port must be between 1 and 65535".to_owned());
    }
    Ok(url)
}

fn header(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once(':').ok_or("give NAME: VALUE")?;
    let name: HeaderName = name.trim().parse().map_err(|error| format!("{error}"))?;
    HeaderValue::try_from(value.trim()).map_err(|error| error.to_string())?;
    Ok((name.to_string(), value.trim().to_owned()))
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

fn lag(text: &str) -> Result<Duration, String> {
    let lag = Some(options::period(text)?).filter(|lag| *lag <= Duration::from_secs(60));
    lag.ok_or_else(|| "it must be a minute or less".to_owned())
}

#[cfg(test)]
impl Options {
    /// The line is split at spaces.
    pub fn parse(line: &str) -> Result<Self, clap::Error> {
        use clap::{Args, FromArgMatches};
        let command = Self::augment_args(clap::Command::new("drill").no_binary_name(true));
        Self::from_arg_matches(&command.try_get_matches_from(line.split_whitespace())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_cannot_work_are_refused() {
        for (line, complaint) in [
            (
                "deployment.apps/web -H a:b --url https://[::1]:8443/a?b",
                "",
            ),
            ("--sample --sample-delay 3", ""),
            ("web --cleanup --dry-run", ""),
            ("--yes", "required"),
            ("sts/web", "kind of workload is not supported"),
            ("web --sample", "cannot be used with"),
            ("web --sample-delay 3", "cannot be used with"),
            ("web --rate 201", "not in 1..=200"),
            ("web --path slow", "begins with /"),
            ("web --url shop.example", "give http://"),
            ("web --url http://a:hush@shop.example", "credentials"),
            ("web --url http://shop.example:65536", "between 1 and 65535"),
            (
                "web --url http://a --slow-routing 2s",
                "cannot be used with",
            ),
            ("web --slow-routing 2m", "a minute or less"),
            ("web -H hush", "NAME: VALUE"),
        ] {
            let error = Options::parse(line).err().map(|error| error.to_string());
            assert_eq!(error.is_none(), complaint.is_empty(), "{line}: {error:?}");
            let error = error.unwrap_or_default();
            assert!(error.contains(complaint), "{line}");
            assert!(!error.contains("hush"), "{error}");
        }
    }
}
