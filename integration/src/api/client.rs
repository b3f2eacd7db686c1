//! A blocking client of an API server. Objects are plain JSON.

use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;
use ureq::config::ConfigBuilder;
use ureq::http::{Method, Request};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body};

use super::resource::Resource;
use crate::network::Netns;

const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Api {
    agent: Agent,
    /// The scheme, the address and the port.
    server: String,
    token: Option<String>,
    /// Where it connects from, if not from the caller's namespace.
    netns: Option<Netns>,
}

impl Api {
    /// For a request with its whole response. Only a failing test waits this long.
    pub const TIMEOUT: Duration = Duration::from_secs(120);

    /// Connects from `netns`, and trusts only the given certificate.
    pub fn over_tls(
        netns: &Netns,
        server: SocketAddr,
        certificate: &[u8],
        token: String,
        timeout: Option<Duration>,
    ) -> Self {
        let certificate = Certificate::from_pem(certificate).expect("a certificate");
        let roots = RootCerts::new_with_certs(&[certificate]);
        #[expect(deprecated, reason = "ring is the provider of the whole workspace")]
        let tls = TlsConfig::builder()
            .root_certs(roots)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        Self {
            agent: config(timeout).tls_config(tls.build()).build().into(),
            server: format!("https://{server}"),
            token: Some(token),
            netns: Some(netns.clone()),
        }
    }

    /// For a server that asks for no credentials, such as `kubectl proxy`.
    pub fn over_http(netns: Option<&Netns>, server: SocketAddr) -> Self {
        Self {
            agent: config(Some(Self::TIMEOUT)).build().into(),
            server: format!("http://{server}"),
            token: None,
            netns: netns.cloned(),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.json(Method::GET, path, JSON, None)
    }

    /// The objects of all namespaces.
    #[track_caller]
    pub fn list(&self, resource: Resource) -> Vec<Value> {
        self.list_at(&resource.path(None))
    }

    /// The API server records Events too, whenever its repair of cluster IPs meets a new Service.
    #[track_caller]
    pub fn events_of_proxies(&self) -> Vec<Value> {
        let mut events = self.list(Resource::Events);
        events.retain(|event| {
            let controller = event["reportingController"].as_str();
            matches!(controller, Some("sluice" | "kube-proxy"))
        });
        events
    }

    /// The objects of the collection at `path`.
    #[track_caller]
    pub fn list_at(&self, path: &str) -> Vec<Value> {
        let items = self.get(path)["items"].take();
        serde_json::from_value(items).expect("a list")
    }

    #[track_caller]
    pub fn create(&self, resource: Resource, object: &Value) -> Value {
        let path = resource.path(object["metadata"]["namespace"].as_str());
        self.create_at(&path, object)
    }

    /// Adds an object to the collection at `path`.
    #[track_caller]
    pub fn create_at(&self, path: &str, object: &Value) -> Value {
        self.json(Method::POST, path, JSON, Some(object))
    }

    /// Creates or updates, by server-side apply.
    #[track_caller]
    pub fn apply(&self, path: &str, object: &Value) -> Value {
        let path = format!("{path}?fieldManager=tests&force=true");
        let format = "application/apply-patch+yaml";
        self.json(Method::PATCH, &path, format, Some(object))
    }

    /// Sends a JSON merge patch.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        let format = "application/merge-patch+json";
        self.json(Method::PATCH, path, format, Some(patch))
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.json(Method::DELETE, path, JSON, None);
    }

    /// The body of a response in the given media type, as it arrives.
    #[track_caller]
    pub fn stream(&self, path: &str, media_type: &str) -> impl Read + Send + use<> {
        let body = self.send(&Method::GET, path, &[("Accept", media_type)], &[]);
        body.unwrap_or_else(|error| panic!("GET {path}: {error}"))
            .into_reader()
    }

    #[track_caller]
    fn json(&self, method: Method, path: &str, format: &str, body: Option<&Value>) -> Value {
        let body = body.map(Value::to_string).unwrap_or_default();
        match self.send(&method, path, &[("Content-Type", format)], body.as_bytes()) {
            Ok(body) => {
                let mut bytes = Vec::new();
                body.into_reader()
                    .read_to_end(&mut bytes)
                    .expect("a whole response");
                serde_json::from_slice(&bytes).expect("a response in JSON")
            }
            Err(error) => panic!("{method} {path}: {error}"),
        }
    }

    /// Any status but a success is an error.
    pub fn send(
        &self,
        method: &Method,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Body, String> {
        let uri = format!("{}{path}", self.server);
        let mut request = Request::builder().method(method).uri(uri);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        let request = request.body(body).expect("a valid request");
        let response = match &self.netns {
            Some(netns) => netns.enter(|| self.agent.run(request)),
            None => self.agent.run(request),
        };
        let (head, mut body) = response.map_err(|error| error.to_string())?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let reason = body.read_to_string().unwrap_or_default();
        Err(format!("{}: {reason}", head.status))
    }
}

fn config(timeout: Option<Duration>) -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_global(timeout)
        .max_idle_connections_per_host(10)
}
