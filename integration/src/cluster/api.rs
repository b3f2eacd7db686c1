//! A blocking client with every permission. Objects are plain JSON.

use std::io::Read;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{Method, Request};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::{ControlPlane, NAMESPACE, User};
use crate::network::Netns;

const JSON: &str = "application/json";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Services,
    Slices,
    Events,
    Nodes,
    ServiceCidrs,
}

impl Resource {
    pub const ALL: [Self; 5] = [
        Self::Services,
        Self::Slices,
        Self::Events,
        Self::Nodes,
        Self::ServiceCidrs,
    ];

    /// The collection's path, in one namespace or in all.
    pub fn path(self, namespace: Option<&str>) -> String {
        let (group, plural, namespaced) = match self {
            Self::Services => ("api/v1", "services", true),
            Self::Slices => ("apis/discovery.k8s.io/v1", "endpointslices", true),
            Self::Events => ("apis/events.k8s.io/v1", "events", true),
            Self::Nodes => ("api/v1", "nodes", false),
            Self::ServiceCidrs => ("apis/networking.k8s.io/v1", "servicecidrs", false),
        };
        match namespace.filter(|_| namespaced) {
            Some(namespace) => format!("/{group}/namespaces/{namespace}/{plural}"),
            None => format!("/{group}/{plural}"),
        }
    }

    /// The path of an object in the usual namespace.
    pub fn named(self, name: &str) -> String {
        format!("{}/{name}", self.path(Some(NAMESPACE)))
    }

    pub fn path_of(self, object: &Value) -> String {
        let metadata = &object["metadata"];
        let name = metadata["name"].as_str().expect("an object with a name");
        format!("{}/{name}", self.path(metadata["namespace"].as_str()))
    }
}

#[derive(Clone)]
pub struct Api {
    netns: Netns,
    pub(super) agent: Agent,
}

impl Api {
    pub(super) fn new(netns: Netns, certificate: &str) -> Self {
        let certificate = Certificate::from_pem(certificate.as_bytes()).expect("a certificate");
        let roots = RootCerts::new_with_certs(&[certificate]);
        #[expect(deprecated, reason = "ring is the provider of the whole workspace")]
        let tls = TlsConfig::builder()
            .root_certs(roots)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections_per_host(10)
            .timeout_global(Some(Duration::from_secs(120)))
            .tls_config(tls.build());
        Self {
            netns,
            agent: config.build().into(),
        }
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.json(Method::GET, path, JSON, None)
    }

    /// The objects of all namespaces.
    #[track_caller]
    pub fn list(&self, resource: Resource) -> Vec<Value> {
        let items = self.get(&resource.path(None))["items"].take();
        serde_json::from_value(items).expect("a list")
    }

    #[track_caller]
    pub fn create(&self, resource: Resource, object: &Value) -> Value {
        let path = resource.path(object["metadata"]["namespace"].as_str());
        self.json(Method::POST, &path, JSON, Some(object))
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
        let body = self.send(&Method::GET, path, ("Accept", media_type), String::new());
        body.unwrap_or_else(|error| panic!("GET {path}: {error}"))
            .into_reader()
    }

    #[track_caller]
    fn json(&self, method: Method, path: &str, format: &str, body: Option<&Value>) -> Value {
        let body = body.map(Value::to_string).unwrap_or_default();
        match self.send(&method, path, ("Content-Type", format), body) {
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

    pub(super) fn send(
        &self,
        method: &Method,
        path: &str,
        header: (&str, &str),
        body: String,
    ) -> Result<Body, String> {
        let request = Request::builder()
            .method(method)
            .uri(format!("https://127.0.0.1:{}{path}", ControlPlane::PORT))
            .header("Authorization", format!("Bearer {}", User::Admin.token()))
            .header(header.0, header.1)
            .body(body)
            .expect("a valid request");
        let response = self.netns.enter(|| self.agent.run(request));
        let (head, mut body) = response.map_err(|error| error.to_string())?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        let reason = body.read_to_string().unwrap_or_default();
        Err(format!("{}: {reason}", head.status))
    }
}
