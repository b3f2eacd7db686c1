//! Makes a client of the kubeconfig, and keeps its credentials current while a command runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use http::{Request, Response, StatusCode};
use kube::Client;
use kube::client::Body;
use sluice_client::Caller;
use sluice_client::credentials::{Cache, digest};
use sluice_client::kubeconfig::{self, Loader, Selected};
use tokio::sync::Mutex;
use tower::BoxError;

use crate::error::describe;
use crate::options::Connection;
use crate::terminal::{self, Tone};

/// Blocks. No error quotes what was read.
pub fn connect(options: &Connection) -> Result<Client, String> {
    let mut loader = Loader::new(Caller::Kubectl, options.paths(), options.overrides());
    let selected = loader.select().map_err(|error| match error {
        kubeconfig::Error::NoCluster(reason) => {
            format!("{reason}; name a cluster with --kubeconfig, KUBECONFIG, --context or --server")
        }
        other => other.to_string(),
    })?;
    let mut source = Source {
        loader,
        selected,
        cache: Cache::new(Caller::Kubectl),
    };
    let config = source.load(false)?;
    let namespace = config.default_namespace.clone();
    let state = Arc::new(Mutex::new(State {
        access: Access::new(config)?,
        reload_at: Instant::now() + source.cache.time_to_reload(),
        source,
    }));
    let service = tower::service_fn(move |request| send(state.clone(), request));
    Ok(Client::new(service, namespace))
}

async fn send(
    state: Arc<Mutex<State>>,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    let mut state = state.lock_owned().await;
    let access = match state.is_due() {
        // This runs to its end even if the request is given up, so no renewed token is lost.
        true => tokio::task::spawn_blocking(move || state.reload()).await??,
        false => {
            let access = state.access.clone();
            drop(state);
            access
        }
    };
    let response = access.client.send(request).await?;
    if response.status() == StatusCode::UNAUTHORIZED {
        access.is_refused.store(true, Ordering::Relaxed);
    }
    Ok(response)
}

struct Source {
    loader: Loader,
    /// Chosen once: `kubectl config use-context` must not move a running drill to another cluster.
    selected: Selected,
    cache: Cache,
}

impl Source {
    fn load(&mut self, is_refused: bool) -> Result<kube::Config, String> {
        let settings = self.loader.settings(&self.selected);
        let settings = settings.map_err(|error| error.to_string())?;
        let completed = self.cache.complete(settings, is_refused);
        let completed = completed.map_err(|error| error.to_string())?;
        if let Some(warning) = completed.warning {
            terminal::note(Tone::Warning.on(format!("warning: {warning}")));
        }
        Ok(completed.config)
    }
}

/// A client with one set of credentials.
#[derive(Clone)]
struct Access {
    client: Client,
    digest: u64,
    is_refused: Arc<AtomicBool>,
}

impl Access {
    fn new(config: kube::Config) -> Result<Self, String> {
        Ok(Self {
            digest: digest(&config),
            client: sluice_client::api::client(config).map_err(|error| describe(&error))?,
            is_refused: Arc::default(),
        })
    }
}

struct State {
    source: Source,
    access: Access,
    reload_at: Instant,
}

impl State {
    fn is_due(&self) -> bool {
        self.reload_at <= Instant::now() || self.access.is_refused.load(Ordering::Relaxed)
    }

    /// Blocks. Credentials that cannot be renewed are used until the API server refuses them.
    fn reload(&mut self) -> Result<Access, String> {
        let is_refused = self.access.is_refused.load(Ordering::Relaxed);
        let outcome = self.replace_access(is_refused);
        self.reload_at = Instant::now() + self.source.cache.time_to_reload();
        match outcome {
            Err(problem) if is_refused => Err(problem),
            _ => Ok(self.access.clone()),
        }
    }

    fn replace_access(&mut self, is_refused: bool) -> Result<(), String> {
        let config = self.source.load(is_refused)?;
        if is_refused || digest(&config) != self.access.digest {
            self.access = Access::new(config)?;
        }
        Ok(())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::path::Path;

    use clap::{Args, FromArgMatches};

    use crate::cluster::Cluster;
    use crate::options::Global;

    async fn complaint(kubeconfig: &Path) -> String {
        let command = Global::augment_args(clap::Command::new("test"));
        let line = [Path::new("test"), Path::new("--kubeconfig"), kubeconfig];
        let options = Global::from_arg_matches(&command.get_matches_from(line)).unwrap();
        let outcome = Cluster::connect(&options).await;
        outcome.err().expect("a refusal").to_string()
    }

    #[tokio::test]
    async fn a_mistake_is_named_and_no_secret_is_quoted() {
        const SERVER: &str = "server: 'https://api.invalid'";
        let plugin = |script| {
            format!("exec: {{command: sh, args: [-c, '{script}'], interactiveMode: Never}}")
        };
        for (cluster, user, cause) in [
            (SERVER, "username: a\n\ttoken: hush", "tab at line 9"),
            (SERVER, "as-groups: hush", "line 9"),
            (SERVER, r#"token: "hush\nhush""#, "line break"),
            (SERVER, "tokenFile: hush", "`tokenFile`"),
            (SERVER, "tokenFile: /dev/zero", "limit of 16 MiB"),
            (SERVER, "client-certificate: hush", "`client-certificate`"),
            (SERVER, &plugin("echo hush; exit 7"), "exit status: 7"),
            (SERVER, &plugin("echo status: hush"), "no ExecCredential"),
            ("server: 'https://me:1/hush@api.invalid'", "{}", "`server`"),
            ("server: 'me:hush'", "{}", "`server`"),
            (
                &format!("{SERVER}, proxy-url: 'ftp://me:hush@proxy.invalid'"),
                "{}",
                "proxy",
            ),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let text = format!(
                "current-context: a\ncontexts:\n- {{name: a, context: {{cluster: a, user: a}}}}\n\
                 clusters:\n- {{name: a, cluster: {{{cluster}}}}}\nusers:\n- name: a\n  user:\n    {user}\n"
            );
            fs::write(&file, text).unwrap();
            let message = complaint(file.path()).await;
            assert!(message.contains(cause), "{cluster} {user}: {message}");
            assert!(!message.contains("hush"), "{cluster} {user}: {message}");
        }
    }

    #[tokio::test]
    async fn a_kubeconfig_that_never_ends_is_refused() {
        let message = complaint(Path::new("/dev/zero")).await;
        assert!(message.contains("/dev/zero: it is larger"), "{message}");
    }
}
