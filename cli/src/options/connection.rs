//! kubectl's flags that say which cluster to ask, and as whom.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::ArgAction;
use clap::builder::BoolishValueParser;
use sluice_client::kubeconfig::{Cluster, Overrides, Paths, Text, User};

use super::YEAR;

/// An empty value is the same as none, which scripts rely on.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Connection options, as in kubectl")]
pub struct Connection {
    /// The kubeconfig to use, in place of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// The API server's address
    #[arg(short, long, global = true, value_name = "URL")]
    server: Option<String>,
    /// The name that the API server's certificate must have
    #[arg(long, global = true, value_name = "NAME")]
    tls_server_name: Option<String>,
    /// The authorities to trust, in PEM
    #[arg(long, global = true, value_name = "FILE")]
    certificate_authority: Option<String>,
    /// Take any certificate from the API server
    #[arg(long, global = true, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
        require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    insecure_skip_tls_verify: Option<bool>,
    /// The client certificate, in PEM
    #[arg(long, global = true, value_name = "FILE")]
    client_certificate: Option<String>,
    /// The client certificate's key, in PEM
    #[arg(long, global = true, value_name = "FILE")]
    client_key: Option<String>,
    /// A bearer token
    #[arg(long, global = true, allow_hyphen_values = true)]
    token: Option<String>,
    /// The name for basic authentication
    #[arg(long, global = true, value_name = "NAME")]
    username: Option<String>,
    /// The password for basic authentication
    #[arg(long, global = true, allow_hyphen_values = true)]
    password: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    as_user: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long, global = true, value_name = "GROUP")]
    as_group: Vec<String>,
    /// The UID to impersonate
    #[arg(long, global = true, value_name = "UID")]
    as_uid: Option<String>,
    /// An extra of the user to impersonate; may be repeated
    #[arg(long, global = true, value_name = "KEY=VALUE", value_parser = extra)]
    as_user_extra: Vec<(String, String)>,
    /// Has no effect, because no answer is compressed
    #[arg(long, global = true, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
        require_equals = true, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    disable_compression: Option<bool>,
    /// Has no effect, because nothing is cached
    #[arg(long, global = true, value_name = "FOLDER")]
    cache_dir: Option<OsString>,
}

impl Connection {
    pub fn paths(&self) -> Paths {
        if let Some(path) = self.kubeconfig.as_ref().filter(|path| !path.is_empty()) {
            return Paths::Explicit(path.into());
        }
        match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => Paths::Precedence(env::split_paths(&list).collect()),
            None => Paths::Precedence(Vec::from_iter(home_kubeconfig())),
        }
    }

    pub fn overrides(&self) -> Overrides {
        let text = |flag: &Option<String>| Text::from(flag.clone());
        let cluster = Cluster {
            server: text(&self.server),
            tls_server_name: text(&self.tls_server_name),
            certificate_authority: text(&self.certificate_authority).into(),
            insecure_skip_tls_verify: self.insecure_skip_tls_verify == Some(true),
            disable_compression: self.disable_compression == Some(true),
            ..Cluster::default()
        };
        let mut user = User {
            client_certificate: text(&self.client_certificate).into(),
            client_key: text(&self.client_key).into(),
            token: text(&self.token),
            username: text(&self.username),
            password: text(&self.password),
            as_user: text(&self.as_user),
            as_uid: text(&self.as_uid),
            as_groups: self.as_group.clone(),
            ..User::default()
        };
        for (key, value) in &self.as_user_extra {
            let values = user.as_user_extra.entry(key.clone()).or_default();
            values.get_or_insert_default().push(Text::from(&**value));
        }
        Overrides {
            context_name: text(&self.context),
            cluster_name: text(&self.cluster),
            user_name: text(&self.user),
            cluster,
            user,
        }
    }
}

/// On Windows, kubectl too looks in HOME before it looks in the user's profile.
fn home_kubeconfig() -> Option<PathBuf> {
    let home = env::var_os("HOME").filter(|home| !home.is_empty());
    let homes = home.map(PathBuf::from).into_iter().chain(env::home_dir());
    let mut paths = homes.map(|home| home.join(".kube").join("config"));
    paths.find(|path| path.try_exists().unwrap_or(true))
}

fn extra(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// Whole seconds, or a duration. Zero or less means no limit, for which a year stands.
pub fn request_timeout(text: &str) -> Result<Duration, String> {
    let in_go = text.parse::<kube::core::Duration>().ok();
    // The library reads an empty string as zero, and Go does not.
    let in_go = in_go.filter(|_| text.contains(|c: char| c.is_ascii_digit()));
    let limit = match (text.parse(), in_go) {
        (Ok(seconds), _) => Duration::from_secs(seconds),
        (_, Some(duration)) if duration.is_negative() => Duration::ZERO,
        (_, Some(duration)) => duration.into(),
        (_, None) => super::duration(text)?,
    };
    match limit.is_zero() {
        true => Ok(YEAR),
        false => Ok(limit.min(YEAR)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_timeout_is_read_as_kubectl_reads_it() {
        let seconds = |count| Some(Duration::from_secs_f64(count));
        for (text, expected) in [
            ("0", Some(YEAR)),
            ("0s", Some(YEAR)),
            ("-1s", Some(YEAR)),
            ("99999h", Some(YEAR)),
            ("5", seconds(5.0)),
            (".5s", seconds(0.5)),
            ("1.5m30s", seconds(120.0)),
            ("1m 30s", seconds(90.0)),
            ("1.5", None),
            ("soon", None),
            ("", None),
        ] {
            assert_eq!(request_timeout(text).ok(), expected, "{text}");
        }
    }
}
