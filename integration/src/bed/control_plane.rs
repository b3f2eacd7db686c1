//! etcd and an API server, in a network namespace of their own.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;
use ureq::http::Method;

use crate::api::{Api, Resource};
use crate::metrics::Metrics;
use crate::network::{Ips, Netns, plan};
use crate::process::Process;
use crate::sandbox;
use crate::wait::wait_within;

const ETCD: SocketAddr = SocketAddr::new(IpAddr::V4(Ips::LOOPBACK.v4), 2379);

#[derive(Clone, Copy, Debug)]
pub enum User {
    Admin,
    /// Has the role `system:node-proxier`, by the binding that every cluster comes with.
    Proxy,
    /// Is known to the API server, and has no role.
    Nobody,
}

impl User {
    pub fn token(self) -> String {
        format!("token-of-{self:?}")
    }

    fn line_of_token_file(self) -> String {
        let (name, group) = match self {
            Self::Admin => ("admin", "system:masters"),
            Self::Proxy => ("system:kube-proxy", "proxies"),
            Self::Nobody => ("nobody", "nobodies"),
        };
        format!("{},{name},{name},{group}\n", self.token())
    }
}

pub struct ControlPlane {
    pub netns: Netns,
    /// Has every permission.
    pub api: Api,
    pub api_server: Process,
    pub etcd: Process,
    /// The JSON gateway of etcd.
    store: Api,
    flags: Vec<String>,
    directory: TempDir,
}

impl ControlPlane {
    pub const PORT: u16 = 6443;

    /// A name that its certificate has.
    pub const NAME: &str = "control-plane.test";

    /// Starts a dual-stack control plane with RBAC. `flags` are added to the API server's.
    pub fn start(flags: &[&str]) -> Self {
        let (netns, directory) = (Netns::create(), sandbox::directory());
        let certificate = write_credentials(&directory);
        let flags: Vec<_> = flags.iter().map(|&flag| flag.to_owned()).collect();
        let loopback = (Ips::LOOPBACK.v4, Self::PORT).into();
        let token = User::Admin.token();
        let plane = Self {
            etcd: start_etcd(&netns, &directory),
            api_server: start_api_server(&netns, &directory, &flags),
            api: Api::over_tls(
                &netns,
                loopback,
                certificate.as_bytes(),
                token,
                Some(Api::TIMEOUT),
            ),
            store: Api::over_http(Some(&netns), ETCD),
            netns,
            flags,
            directory,
        };
        plane.wait_until_ready();
        plane
    }

    /// Kills the API server if it still runs, and starts another on the same etcd.
    pub fn restart_api_server(&mut self) {
        self.api_server.kill();
        self.api_server = start_api_server(&self.netns, &self.directory, &self.flags);
        self.wait_until_ready();
    }

    fn wait_until_ready(&self) {
        // The API server creates its own Service last, once it can allocate addresses.
        for path in ["/readyz".to_owned(), Resource::Services.named("kubernetes")] {
            wait_within(Duration::from_secs(180), "the API server", || {
                self.etcd.assert_running();
                self.api_server.assert_running();
                self.api.send(&Method::GET, &path, &[], &[])
            });
        }
    }

    /// The API server's.
    pub fn metrics(&self) -> Metrics {
        let text = io::read_to_string(self.api.stream("/metrics", "text/plain"));
        Metrics::parse(&text.expect("a whole response"))
    }

    /// Where the nodes reach the API server.
    pub fn address() -> SocketAddr {
        (plan::API_SERVER.v4, Self::PORT).into()
    }

    /// The file with the certificate that clients must trust.
    pub fn certificate(&self) -> PathBuf {
        self.directory.path().join("tls.crt")
    }

    /// Writes a kubeconfig. A relay can be the `server` if it is on loopback or on the gateway.
    pub fn kubeconfig(&self, user: User, server: SocketAddr) -> PathBuf {
        let authority = self.certificate();
        let cluster =
            json!({"server": format!("https://{server}"), "certificate-authority": authority});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "bed",
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "bed"}}],
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": "bed", "user": {"token": user.token()}}],
        });
        // A new file each time, because a program may be reading an earlier one.
        let file = tempfile::Builder::new()
            .prefix("kubeconfig-")
            .tempfile_in(&self.directory);
        let (_, path) = file
            .and_then(|file| Ok(file.keep()?))
            .expect("create a kubeconfig");
        fs::write(&path, config.to_string()).expect("write a kubeconfig");
        path
    }

    /// Puts an object into etcd without validation, as an older API server might have left it.
    pub fn store(&self, key: &str, object: &[u8]) {
        let (key, value) = (BASE64_STANDARD.encode(key), BASE64_STANDARD.encode(object));
        let body = json!({"key": key, "value": value});
        self.store.create_at("/v3/kv/put", &body);
    }
}

/// Returns the server's certificate, which is its own authority.
fn write_credentials(directory: &TempDir) -> String {
    let service = plan::SERVICES.nth(1);
    let names = [plan::API_SERVER, plan::GATEWAY, Ips::LOOPBACK, service];
    let names = names
        .iter()
        .flat_map(|ips| ips.both())
        .map(|ip| ip.to_string())
        .chain([ControlPlane::NAME, "kubernetes"].map(str::to_owned));
    let identity = rcgen::generate_simple_self_signed(names.collect::<Vec<_>>());
    let identity = identity.expect("make a certificate");
    let tokens = [User::Admin, User::Proxy, User::Nobody].map(User::line_of_token_file);
    for (name, content) in [
        ("tls.crt", identity.cert.pem()),
        ("tls.key", identity.signing_key.serialize_pem()),
        ("tokens.csv", tokens.concat()),
    ] {
        fs::write(directory.path().join(name), content).expect("write credentials");
    }
    identity.cert.pem()
}

fn start_etcd(netns: &Netns, directory: &TempDir) -> Process {
    let mut command = sandbox::command(&sandbox::program("etcd"));
    command.current_dir(directory).args([
        "--data-dir=etcd",
        &format!("--listen-client-urls=http://{ETCD}"),
        &format!("--advertise-client-urls=http://{ETCD}"),
        "--listen-peer-urls=http://127.0.0.1:2380",
    ]);
    Process::spawn("etcd", netns, &mut command)
}

fn start_api_server(netns: &Netns, directory: &TempDir, flags: &[String]) -> Process {
    let mut command = sandbox::command(&sandbox::program("kube-apiserver"));
    command.current_dir(directory).args([
        &format!("--etcd-servers=http://{ETCD}"),
        &format!("--advertise-address={}", plan::API_SERVER.v4),
        &format!("--secure-port={}", ControlPlane::PORT),
        &format!("--service-cluster-ip-range={}", plan::SERVICES),
        "--tls-cert-file=tls.crt",
        "--tls-private-key-file=tls.key",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=tls.crt",
        "--service-account-signing-key-file=tls.key",
        // Only tests write EndpointSlices.
        "--endpoint-reconciler-type=none",
    ]);
    // No controller would finish deleting a namespace, so tests use them without creating them.
    // This flag adds up when repeated, so it is left out for a caller who gives it.
    let disable = "--disable-admission-plugins=";
    if !flags.iter().any(|flag| flag.starts_with(disable)) {
        command.arg(format!("{disable}NamespaceLifecycle"));
    }
    Process::spawn("kube-apiserver", netns, command.args(flags))
}
