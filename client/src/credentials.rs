//! Credentials that expire: those of a credential plugin, and those of an OIDC provider.

pub(crate) mod exec;
pub(crate) mod oidc;
pub(crate) mod secrets;
mod store;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::config::AuthInfo;
use serde::Deserialize;
use serde_json::json;

use crate::Caller;
use crate::kubeconfig::Text;

/// How often the files are read again. A service account's token is replaced minutes before it expires.
const RELOAD_PERIOD: Duration = Duration::from_secs(60);

/// The least time between two requests to an issuer.
const PAUSE: Duration = Duration::from_secs(1);

/// How long before their expiry credentials are renewed, at most.
const HEAD_START: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the credential plugin {program:?} {problem}")]
    Exec { program: String, problem: String },
    #[error("cannot renew the OIDC token: {0}")]
    Oidc(String),
    #[error("cannot use the new credentials: {0}")]
    Unusable(String),
}

/// All that the files say. [`Cache::complete`] adds what an issuer has to be asked for.
pub struct Settings {
    pub config: kube::Config,
    pub(crate) issuer: Option<Issuer>,
}

impl Settings {
    pub fn needs_issuer(&self) -> bool {
        self.issuer.is_some()
    }
}

#[derive(PartialEq)]
pub(crate) enum Issuer {
    Exec(exec::Plugin),
    Oidc(oidc::Provider),
}

/// A token, a certificate with its key in PEM, or both. It is the `status` of an ExecCredential.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Issued {
    token: Text,
    client_certificate_data: Text,
    client_key_data: Text,
    expiration_timestamp: Option<Timestamp>,
    /// OIDC's, for the next renewal.
    #[serde(skip)]
    refresh_token: Text,
    #[serde(skip)]
    warning: Option<String>,
}

impl Issued {
    fn fill_in(&self, auth: &mut AuthInfo) -> Result<(), String> {
        if let Some(token) = self.token.get() {
            secrets::set_token(auth, token)?;
        }
        if let Some(certificate) = self.client_certificate_data.get() {
            let key = self.client_key_data.as_bytes();
            secrets::set_certificate(auth, certificate.as_bytes(), key)?;
        }
        Ok(())
    }
}

pub struct Completed {
    /// Names no file, no program and no provider.
    pub config: kube::Config,
    /// Whether the issuer has just been asked.
    pub is_new: bool,
    pub warning: Option<String>,
}

struct Entry {
    issuer: Issuer,
    issued: Issued,
    renewal: Option<Instant>,
}

/// Keeps what an issuer last gave, for as long as it is good.
pub struct Cache {
    caller: Caller,
    entry: Option<Entry>,
    last_asked: Option<Instant>,
}

impl Cache {
    pub fn new(caller: Caller) -> Self {
        Self {
            caller,
            entry: None,
            last_asked: None,
        }
    }

    /// Blocks. `is_refused` says that the API server has answered the last credentials with 401.
    pub fn complete(&mut self, settings: Settings, is_refused: bool) -> Result<Completed, Error> {
        let mut completed = Completed {
            config: settings.config,
            is_new: false,
            warning: None,
        };
        let Some(issuer) = settings.issuer else {
            self.entry = None;
            return Ok(completed);
        };
        let auth = &mut completed.config.auth_info;
        if let Some(entry) = &self.entry {
            let is_due = entry.renewal.is_some_and(|at| at <= Instant::now());
            if entry.issuer == issuer && !is_due && !is_refused {
                entry.issued.fill_in(auth).map_err(Error::Unusable)?;
                return Ok(completed);
            }
        }
        let mut issued = self.ask(&issuer)?;
        issued.fill_in(auth).map_err(Error::Unusable)?;
        completed.is_new = true;
        completed.warning = issued.warning.take();
        self.keep(issuer, issued);
        Ok(completed)
    }

    /// When to read and complete the settings again. A renewal that lies in the past has failed,
    /// and waits for the next period.
    pub fn time_to_reload(&self) -> Duration {
        let renewal = self.entry.as_ref().and_then(|entry| entry.renewal);
        let left = renewal.and_then(|renewal| renewal.checked_duration_since(Instant::now()));
        left.map_or(RELOAD_PERIOD, |left| left.min(RELOAD_PERIOD))
    }

    fn ask(&mut self, issuer: &Issuer) -> Result<Issued, Error> {
        let entry = self.entry.as_ref().filter(|entry| entry.issuer == *issuer);
        if let Some(last_asked) = self.last_asked {
            thread::sleep(PAUSE.saturating_sub(last_asked.elapsed()));
        }
        let outcome = match issuer {
            Issuer::Exec(plugin) => plugin.run(self.caller, self.caller.exec_limits()),
            Issuer::Oidc(provider) => {
                let previous = entry.map(|entry| &entry.issued);
                provider.issue(previous, self.caller).map_err(Error::Oidc)
            }
        };
        self.last_asked = Some(Instant::now());
        outcome
    }

    fn keep(&mut self, issuer: Issuer, issued: Issued) {
        let previous = self.entry.take().filter(|entry| entry.issuer == issuer);
        let previous = previous.and_then(|entry| entry.issued.expiration_timestamp);
        let expiry = issued.expiration_timestamp;
        let delay = expiry.and_then(|expiry| renewal_delay(Timestamp::now(), expiry, previous));
        self.entry = Some(Entry {
            issuer,
            issued,
            renewal: delay.and_then(|delay| Instant::now().checked_add(delay)),
        });
    }
}

/// Differs between settings that need different connections.
pub fn digest(config: &kube::Config) -> u64 {
    let mut hasher = DefaultHasher::new();
    config.cluster_url.hash(&mut hasher);
    config.proxy_url.hash(&mut hasher);
    config.root_cert.hash(&mut hasher);
    config.accept_invalid_certs.hash(&mut hasher);
    config.tls_server_name.hash(&mut hasher);
    let mut auth = json!(config.auth_info);
    auth.sort_all_objects();
    auth.to_string().hash(&mut hasher);
    hasher.finish()
}

/// Credentials are renewed a little before they expire, so that no request waits for the issuer.
///
/// `None` if they have expired by this machine's clock, which may be wrong: a 401 will tell.
fn renewal_delay(
    now: Timestamp,
    expiry: Timestamp,
    previous_expiry: Option<Timestamp>,
) -> Option<Duration> {
    let life = Duration::try_from(expiry.duration_since(now)).ok()?;
    // A plugin with a cache has nothing new until then.
    if previous_expiry == Some(expiry) {
        return Some(life);
    }
    Some(life - HEAD_START.min(life / 5))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_renewed_shortly_before_they_expire() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (expiry, previous, delay) in [
            (1000, None, Some(870)),
            (110, Some(102), Some(8)),
            (110, Some(110), Some(10)),
            (90, None, None),
        ] {
            let found = renewal_delay(at(100), at(expiry), previous.map(at));
            assert_eq!(found, delay.map(Duration::from_secs), "{expiry}");
        }
    }
}
