//! A bare client of the API server: TLS and protobuf over the LAN, as a proxy has them.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;
use std::{fs, thread};

use serde_json::Value;
use sluice_integration::cluster::{ControlPlane, User};
use sluice_integration::network::Netns;
use sluice_integration::{Host, Resource};
use sluice_proto::kubernetes::{ListDecoder, MEDIA_TYPE, WatchDecoder, WatchEvent};
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::objects;
use crate::workload::Change;

pub struct Client {
    agent: Agent,
    netns: Netns,
    authorization: String,
}

impl Client {
    pub fn new(control: &ControlPlane, host: &Host, user: User) -> Self {
        let kubeconfig = fs::read(control.kubeconfig(user, ControlPlane::address()));
        let kubeconfig: Value =
            serde_json::from_slice(&kubeconfig.expect("a kubeconfig")).expect("JSON");
        let path = kubeconfig["clusters"][0]["cluster"]["certificate-authority"].as_str();
        let pem = fs::read(path.expect("an authority")).expect("read the certificate");
        let roots = [Certificate::from_pem(&pem).expect("a certificate")];
        #[expect(deprecated, reason = "ring is the provider of the whole workspace")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder().proxy(None).tls_config(tls.build());
        Self {
            agent: config.build().into(),
            netns: host.netns.clone(),
            authorization: format!("Bearer {}", user.token()),
        }
    }

    /// Replaces the slice. Returns when the request began.
    pub fn write(&self, change: &Change) -> Instant {
        let object = objects::slice(&change.slice);
        let request = self.agent.put(url(&Resource::Slices.named(&object.name)));
        let request = request
            .header("Authorization", &self.authorization)
            .header("Accept", MEDIA_TYPE)
            .content_type(MEDIA_TYPE);
        let (began, response) = self
            .netns
            .enter(|| (Instant::now(), request.send(&object.bytes)));
        let response = response.unwrap_or_else(|error| panic!("PUT {}: {error}", object.name));
        discard(response.into_body().into_reader());
        began
    }

    /// Fetches all objects in one response and throws them away. Returns the number of bytes.
    pub fn download(&self, resource: Resource, query: &str) -> u64 {
        discard(self.get(resource, query))
    }

    /// Says when each later change to a slice has arrived. It ends with the receiver.
    pub fn watch(&self) -> Receiver<Instant> {
        let version = self.version();
        let query = format!("watch=true&resourceVersion={version}");
        let (mut body, (arrivals, receiver)) =
            (self.get(Resource::Slices, &query), mpsc::channel());
        thread::spawn(move || {
            let (mut decoder, mut buffer) = (WatchDecoder::default(), vec![0; 64 << 10]);
            while let Ok(length @ 1..) = body.read(&mut buffer) {
                let now = Instant::now();
                decoder.push(&buffer[..length]);
                while let Some(event) = decoder.next_event().expect("a watch in protobuf") {
                    assert!(!matches!(event, WatchEvent::Error(_)), "{event:?}");
                    if arrivals.send(now).is_err() {
                        return;
                    }
                }
            }
        });
        receiver
    }

    fn version(&self) -> String {
        let (mut page, mut decoder) = (Vec::new(), ListDecoder::default());
        let read = self.get(Resource::Slices, "limit=1").read_to_end(&mut page);
        read.expect("a whole response");
        decoder.push(&page);
        while decoder.next_item().expect("a list in protobuf").is_some() {}
        decoder.finish().expect("a whole list").resource_version
    }

    fn get(&self, resource: Resource, query: &str) -> impl Read + Send + use<> {
        let path = format!("{}?{query}", resource.path(None));
        let request = self.agent.get(url(&path)).header("Accept", MEDIA_TYPE);
        let request = request.header("Authorization", &self.authorization);
        let response = self.netns.enter(|| request.call());
        let response = response.unwrap_or_else(|error| panic!("GET {path}: {error}"));
        response.into_body().into_reader()
    }
}

fn url(path: &str) -> String {
    format!("https://{}{path}", ControlPlane::address())
}

fn discard(body: impl Read) -> u64 {
    let mut body = io::BufReader::with_capacity(64 << 10, body);
    io::copy(&mut body, &mut io::sink()).expect("a whole response")
}
