use bytes::Bytes;
use proptest::prelude::*;
use prost::Message;
use sluice_proto::kubernetes::*;

use crate::{damaged, exercise, peak};

/// A length-delimited field.
fn field(number: u8, value: &[u8]) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(value.len(), &mut bytes).unwrap();
    [&bytes, value].concat()
}

fn slice(endpoints: usize, addresses: usize, hints: usize) -> EndpointSlice {
    let hints = vec![Hint { name: "a".into() }; hints];
    let endpoint = Endpoint {
        addresses: vec!["10.1.0.1".into(); addresses],
        conditions: EndpointConditions {
            ready: Some(true),
            serving: Some(true),
            terminating: Some(false),
        },
        node_name: "node".into(),
        hints: EndpointHints {
            for_zones: hints.clone(),
            for_nodes: hints,
        },
    };
    EndpointSlice {
        endpoints: vec![endpoint; endpoints],
        ports: vec![EndpointPort::default()],
        ..EndpointSlice::default()
    }
}

fn objects() -> Vec<Vec<u8>> {
    let mut service = Service::default();
    service.metadata.labels.push(Entry::default());
    service.spec.ports.push(ServicePort::default());
    service.spec.cluster_ips.push("10.96.0.1".to_owned());
    let ingress = &mut service.status.load_balancer.ingress;
    ingress.push(LoadBalancerIngress::default());
    let mut node = Node::default();
    node.spec.taints.push(Taint::default());
    node.status.addresses.push(NodeAddress::default());
    let slice = slice(2, 1, 1).encode_to_vec();
    vec![service.encode_to_vec(), node.encode_to_vec(), slice]
}

/// A list and a watch.
fn bodies() -> Vec<Vec<u8>> {
    let envelope = |raw: &[u8]| [b"k8s\0", &field(1, b"")[..], &field(2, raw)].concat();
    let (mut list, mut watch) = (field(1, &field(2, b"7")), Vec::new());
    for (object, kind) in objects().iter().zip(["ADDED", "BOOKMARK", "DELETED"]) {
        list.extend(field(2, object));
        let object = field(2, &field(1, &envelope(object)));
        let frame = [field(1, kind.as_bytes()), object].concat();
        watch.extend(u32::try_from(frame.len()).unwrap().to_be_bytes());
        watch.extend(frame);
    }
    vec![envelope(&list), watch]
}

#[test]
fn the_largest_slice_that_validation_allows_is_decoded() {
    let largest = slice(1000, 100, 8);
    let decoded: EndpointSlice = decode(largest.encode_to_vec().into()).unwrap();
    assert!(decoded == largest);
}

#[test]
fn a_flood_of_empty_fields_is_refused_within_64_mib() {
    fn check<M: Message + Default>(name: &str, object: Vec<u8>) {
        let object = Bytes::from(object);
        let peak = peak(|| assert!(matches!(decode::<M>(object), Err(Error::TooManyFields))));
        println!("{name}: {} MiB", peak >> 20);
        assert!(peak <= 64 << 20, "{name} took {peak} bytes");
    }
    let flood = |unit: Vec<u8>| unit.repeat((MAX_OBJECT_BYTES - 16) / unit.len());
    let hints = field(8, &[field(1, b""), field(2, b"")].concat());
    check::<EndpointSlice>("endpoints", flood(field(2, b"")));
    check::<EndpointSlice>("addresses", flood(field(2, &field(1, b""))));
    check::<EndpointSlice>("hints", flood(field(2, &hints)));
    check::<Service>("ports", field(2, &flood(field(1, b""))));
    check::<Object>("labels", field(1, &flood(field(11, b""))));
    // prost notices that a field has overrun its parent only after decoding it.
    let overrun = [&[2 << 3 | 2, 1], &field(8, &flood(field(1, b"")))[..]].concat();
    check::<EndpointSlice>("overrun", overrun);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4096))]

    #[test]
    fn a_damaged_object_causes_no_panic_and_takes_little_memory(object in damaged(objects())) {
        exercise::object(&object);
    }

    #[test]
    fn a_damaged_body_causes_no_panic_and_takes_little_memory(body in damaged(bodies())) {
        exercise::framing(&body);
    }
}
