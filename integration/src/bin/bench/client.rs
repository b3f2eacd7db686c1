//! A bare client of the API server: TLS and protobuf over the LAN, as a proxy has them.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver};
use std::time::Instant;
use std::{fs, thread};

use sluice_integration::api::Api;
use sluice_integration::bed::{ControlPlane, User};
use sluice_integration::{Host, Resource};
use sluice_proto::kubernetes::{ListDecoder, MEDIA_TYPE, WatchDecoder, WatchEvent};
use ureq::http::Method;

use crate::objects;
use crate::workload::Change;

pub struct Client(Api);

impl Client {
    pub fn new(control: &ControlPlane, host: &Host, user: User) -> Self {
        let certificate = fs::read(control.certificate()).expect("read the certificate");
        let server = ControlPlane::address();
        // No timeout: a watch lasts as long as its scenario.
        Self(Api::over_tls(
            &host.netns,
            server,
            &certificate,
            user.token(),
            None,
        ))
    }

    /// Replaces the slice. Returns when the request began.
    pub fn write(&self, change: &Change) -> Instant {
        let object = objects::slice(&change.slice);
        let path = Resource::Slices.named(&object.name);
        let headers = [("Accept", MEDIA_TYPE), ("Content-Type", MEDIA_TYPE)];
        let began = Instant::now();
        let body = self.0.send(&Method::PUT, &path, &headers, &object.bytes);
        let body = body.unwrap_or_else(|error| panic!("PUT {path}: {error}"));
        discard(body.into_reader());
        began
    }

    /// Fetches all objects in one response and throws them away. Returns the number of bytes.
    pub fn download(&self, resource: Resource, query: &str) -> u64 {
        discard(self.get(resource, query))
    }

    /// The same by a streaming list.
    pub fn stream(&self, resource: Resource) -> u64 {
        let query = "watch=true&allowWatchBookmarks=true&sendInitialEvents=true\
                     &resourceVersionMatch=NotOlderThan";
        let mut body = self.get(resource, query);
        let (mut decoder, mut buffer) = (WatchDecoder::default(), vec![0; 64 << 10]);
        let mut bytes = 0;
        loop {
            let length = body.read(&mut buffer).expect("a whole list");
            assert!(length > 0, "the watch has ended before the list");
            bytes += length as u64;
            decoder.push(&buffer[..length]);
            while let Some(event) = decoder.next_event().expect("a watch in protobuf") {
                match event {
                    WatchEvent::Added(_) => {}
                    WatchEvent::Bookmark(_) => return bytes,
                    other => panic!("{other:?} in a streaming list"),
                }
            }
        }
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
        self.0.stream(&path, MEDIA_TYPE)
    }
}

fn discard(body: impl Read) -> u64 {
    let mut body = io::BufReader::with_capacity(64 << 10, body);
    io::copy(&mut body, &mut io::sink()).expect("a whole response")
}
