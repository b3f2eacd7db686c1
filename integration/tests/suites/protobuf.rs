//! The protobuf decoders against the real API server, with its JSON as the reference.

use std::io::Read;

use bytes::Bytes;
use prost::Message;
use serde_json::{Value, json};
use sluice_integration::api::Api;
use sluice_integration::bed::Lease;
use sluice_integration::{Bed, Endpoint, Family, Resource, Service, Slice, plan};
use sluice_proto::kubernetes::{self as wire, ListDecoder, MEDIA_TYPE, WatchDecoder, WatchEvent};

mod render;

tests![
    lists_decode_to_what_json_says,
    watches_decode_to_what_json_says,
    bookmarks_carry_a_version,
    errors_decode_to_what_json_says,
];

const WATCHED: [Resource; 4] = [
    Resource::Services,
    Resource::Slices,
    Resource::Nodes,
    Resource::ServiceCidrs,
];

/// Small and odd, so that frames and fields are cut in all kinds of places.
const CHUNK: usize = 7;

/// Writes objects that between them set every field that the decoders know.
fn populate(bed: &Bed) {
    let metadata =
        json!({"metadata": {"annotations": {"note": "größer"}, "labels": {"app": "web"}}});
    let ingress = json!([
        {"ip": "203.0.113.2", "ipMode": "VIP"},
        {"ip": "2001:db8::2", "ipMode": "Proxy"},
        {"hostname": "a.example"},
    ]);
    let rich = Service::new("rich")
        .exposed()
        .ingress(ingress)
        .with(metadata.clone());
    let rich = rich.external_local().internal_local().affinity(77);
    bed.api.put_service(&rich.source_ranges(plan::LAN.cidrs()));
    bed.api
        .put_service(&Service::new("plain").single_stack(Family::V6));

    let at = |n| Endpoint::at(plan::SPARE.nth(n));
    let endpoints = [
        at(1).node("node-a").for_zone("zone-a").for_node("node-b"),
        at(2).draining(),
        at(3).conditions(json!({})),
        at(4).conditions(json!({"serving": false})),
    ];
    bed.api
        .put_slice(&Slice::new("rich", endpoints).with(metadata));
    let no_number = json!({"ports": [{"protocol": "UDP"}]});
    bed.api
        .put_slice(&Slice::new("plain", (1..=300).map(at)).with(no_number));

    let node = Resource::Nodes.named(&bed.a.name);
    let taints = json!([{"key": "tainted", "effect": "NoSchedule"}]);
    let patch = json!({"metadata": {"finalizers": ["a.example/hold"]}, "spec": {"taints": taints}});
    bed.api.patch(&node, &patch);
    bed.api.delete(&node);

    let range = json!({"metadata": {"name": "more"}, "spec": {"cidrs": plan::SPARE.cidrs()}});
    bed.api.create(Resource::ServiceCidrs, &range);
}

/// Requires the decoded object to have the values of the JSON one, wherever it has a field.
#[track_caller]
fn assert_same(resource: Resource, encoded: Bytes, reference: &Value) {
    let decoded = match resource {
        Resource::Services => Message::decode(encoded).map(render::service),
        Resource::Slices => Message::decode(encoded).map(render::slice),
        Resource::Nodes => Message::decode(encoded).map(render::node),
        Resource::ServiceCidrs => Message::decode(encoded).map(render::service_cidr),
        Resource::Events => unreachable!("the agent reads no Events"),
    };
    assert_fields(
        &decoded.expect("a decodable object"),
        reference,
        &resource.path_of(reference),
    );
}

#[track_caller]
fn assert_fields(decoded: &Value, reference: &Value, path: &str) {
    match (decoded, reference) {
        (Value::Object(fields), _) => {
            for (name, field) in fields {
                assert_fields(field, &reference[name], &format!("{path}.{name}"));
            }
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
            for (n, (item, other)) in items.iter().zip(others).enumerate() {
                assert_fields(item, other, &format!("{path}[{n}]"));
            }
        }
        // JSON leaves out what is empty.
        (_, Value::Null) if [json!(""), json!(0), json!([])].contains(decoded) => {}
        _ => assert_eq!(decoded, reference, "{path}"),
    }
}

fn lists_decode_to_what_json_says() {
    let bed = Bed::without_proxies();
    populate(&bed);
    for resource in WATCHED {
        let (mut items, mut token, mut pages) = (Vec::new(), String::new(), 0);
        while pages == 0 || !token.is_empty() {
            let path = format!("{}?limit=1&continue={token}", resource.path(None));
            let metadata = read_page(&bed.api, &path, &mut items);
            assert!(
                metadata.resource_version.parse::<u64>().is_ok(),
                "{metadata:?}"
            );
            (token, pages) = (metadata.continue_token, pages + 1);
        }
        let reference = bed.api.list(resource);
        assert!(
            pages > 1 && items.len() == reference.len(),
            "{} in {pages} pages",
            items.len()
        );
        for (item, reference) in items.into_iter().zip(&reference) {
            assert_same(resource, item, reference);
        }
    }
}

fn read_page(api: &Api, path: &str, items: &mut Vec<Bytes>) -> wire::ListMeta {
    let (mut body, mut decoder) = (Vec::new(), ListDecoder::default());
    api.stream(path, MEDIA_TYPE)
        .read_to_end(&mut body)
        .expect("a page");
    for chunk in body.chunks(CHUNK) {
        decoder.push(chunk);
        items.extend(std::iter::from_fn(|| {
            decoder.next_item().expect("a sound list")
        }));
    }
    decoder.finish().expect("a whole list")
}

/// Reads a watch to its end in both encodings, and pairs the events.
fn watch_both(api: &Api, path: &str) -> Vec<(WatchEvent, Value)> {
    let (mut protobuf, json) = (
        api.stream(path, MEDIA_TYPE),
        api.stream(path, "application/json"),
    );
    let (mut body, mut decoder, mut events) = (Vec::new(), WatchDecoder::default(), Vec::new());
    protobuf.read_to_end(&mut body).expect("a watch");
    for chunk in body.chunks(CHUNK) {
        decoder.push(chunk);
        events.extend(std::iter::from_fn(|| {
            decoder.next_event().expect("a sound watch")
        }));
    }
    decoder.finish().expect("a whole watch");
    let reference = serde_json::Deserializer::from_reader(json).into_iter();
    let reference: Vec<Value> = reference.collect::<Result<_, _>>().expect("JSON events");
    assert_eq!(events.len(), reference.len(), "events of {path}");
    events.into_iter().zip(reference).collect()
}

fn watches_decode_to_what_json_says() {
    let bed = Bed::without_proxies();
    let version = |resource: Resource| {
        bed.api.get(&resource.path(None))["metadata"]["resourceVersion"].take()
    };
    let versions = WATCHED.map(version);
    populate(&bed);
    bed.api.delete(&Resource::Services.named("plain"));
    let mut kinds = std::collections::BTreeSet::new();
    for (resource, version) in WATCHED.into_iter().zip(versions) {
        let version = version.as_str().expect("a version");
        let path = format!(
            "{}?watch=1&timeoutSeconds=1&resourceVersion={version}",
            resource.path(None)
        );
        for (event, reference) in watch_both(&bed.api, &path) {
            let (kind, object) = match event {
                WatchEvent::Added(object) => ("ADDED", object),
                WatchEvent::Modified(object) => ("MODIFIED", object),
                WatchEvent::Deleted(object) => ("DELETED", object),
                other => panic!("{other:?} in {path}"),
            };
            assert_eq!(reference["type"], kind);
            assert_same(resource, object, &reference["object"]);
            kinds.insert(kind);
        }
    }
    assert_eq!(Vec::from_iter(kinds), ["ADDED", "DELETED", "MODIFIED"]);
}

fn bookmarks_carry_a_version() {
    let bed = Bed::without_proxies();
    let path = Resource::Services.path(None);
    // Without a version, the first bookmark would be the one that ends the initial events.
    let listed = bed.api.get(&path)["metadata"]["resourceVersion"].take();
    let from = listed.as_str().expect("a version");
    // The server sends one shortly before the end of a watch, if anything has happened.
    let mut body = bed.api.stream(
        &format!("{path}?watch=1&allowWatchBookmarks=1&timeoutSeconds=5&resourceVersion={from}"),
        MEDIA_TYPE,
    );
    let written = bed.api.put_service(&Service::new("web")).0["metadata"]["resourceVersion"].take();
    let (mut decoder, mut byte) = (WatchDecoder::default(), [0]);
    let bookmark = loop {
        if let Some(WatchEvent::Bookmark(object)) = decoder.next_event().expect("a sound watch") {
            break wire::Object::decode(object).expect("a decodable bookmark");
        }
        body.read_exact(&mut byte)
            .expect("a bookmark before the end");
        decoder.push(&byte);
    };
    let number = |version: &str| version.parse::<u64>().expect("a version");
    assert!(
        number(&bookmark.metadata.resource_version) >= number(written.as_str().expect("a version"))
    );
}

fn errors_decode_to_what_json_says() {
    // A server knows no versions from before its start.
    let mut bed = Bed::around(Lease::private(&[]));
    bed.control.restart_api_server();
    let path = format!(
        "{}?watch=1&timeoutSeconds=10&resourceVersion=1",
        Resource::Services.path(None)
    );
    let events = watch_both(&bed.api, &path);
    let [(WatchEvent::Error(status), reference)] = &events[..] else {
        panic!("a watch from a forgotten version gave {events:?}");
    };
    assert_eq!(status.code, 410);
    let decoded = json!({"code": status.code, "reason": status.reason, "message": status.message});
    assert_fields(&decoded, &reference["object"], "status");
}
