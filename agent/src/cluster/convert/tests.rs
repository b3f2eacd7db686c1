//! Values that today's API server would refuse, but that etcd may still hold.

use expect_test::expect;
use sluice_engine::routing::fixtures::{ip, name};
use sluice_engine::routing::{Service, Slice};
use sluice_proto::kubernetes as wire;

use super::*;

fn reading<T: Resource>(object: &T::Wire) -> Reading<T> {
    read(object.encode_to_vec().into(), &Config::for_node("node")).unwrap()
}

fn metadata() -> ObjectMeta {
    ObjectMeta {
        name: "web".into(),
        namespace: "default".into(),
        ..ObjectMeta::default()
    }
}

fn service(edit: impl FnOnce(&mut wire::Service)) -> Reading<Service> {
    let mut service = wire::Service {
        metadata: metadata(),
        ..wire::Service::default()
    };
    service.spec.cluster_ip = "10.96.0.1".into();
    edit(&mut service);
    reading(&service)
}

fn slice(edit: impl FnOnce(&mut wire::EndpointSlice)) -> Reading<Slice> {
    let mut slice = wire::EndpointSlice {
        metadata: metadata(),
        address_type: "IPv4".into(),
        ..Default::default()
    };
    slice.metadata.labels = vec![wire::Entry {
        key: "kubernetes.io/service-name".into(),
        value: "web".into(),
    }];
    edit(&mut slice);
    reading(&slice)
}

#[test]
fn objects_that_are_no_proxys_business_are_passed_over() {
    assert!(service(|_| {}).object.unwrap().is_some());
    assert_eq!(
        service(|s| s.spec.cluster_ip = "None".into()).object,
        Ok(None)
    );
    assert_eq!(service(|s| s.spec.cluster_ip.clear()).object, Ok(None));
    assert_eq!(
        service(|s| s.spec.r#type = "ExternalName".into()).object,
        Ok(None)
    );
    assert!(slice(|_| {}).object.unwrap().is_some());
    assert_eq!(slice(|s| s.address_type = "FQDN".into()).object, Ok(None));
    assert_eq!(slice(|s| s.metadata.labels.clear()).object, Ok(None));
    assert_eq!(
        slice(|s| s.metadata.labels[0].value.clear()).object,
        Ok(None)
    );
}

#[test]
fn a_service_that_makes_no_sense_is_an_error() {
    let errors = [
        service(|s| s.spec.cluster_ips = vec!["10.96.0.1".into(), "nonsense".into()]),
        service(|s| s.metadata.name = "a b".into()),
        service(|s| s.metadata.namespace = "n".repeat(64)),
    ];
    expect![[r#"
        [
            "the cluster IP \"nonsense\" is not an IP address",
            "its name or namespace is not a DNS label",
            "its name or namespace is not a DNS label",
        ]
    "#]]
    .assert_debug_eq(&errors.map(|reading| reading.object.unwrap_err()));
}

#[test]
fn an_object_that_cannot_be_decoded_is_still_named() {
    let mut bytes = wire::Object {
        metadata: metadata(),
    }
    .encode_to_vec();
    // Its spec holds a field that is cut short.
    bytes.extend([0x12, 2, 0x1a, 9]);
    let reading = read::<Service>(bytes.into(), &Config::for_node("node")).unwrap();
    assert_eq!(reading.name, name("web"));
    assert!(reading.object.is_err());
}

#[test]
fn a_services_bad_values_are_left_out_and_the_rest_is_served() {
    let port = |name: &str, protocol: &str, port| wire::ServicePort {
        name: name.into(),
        protocol: protocol.into(),
        port,
        node_port: 0,
    };
    let reading = service(|s| {
        s.spec.external_ips = vec!["203.0.113.001".into(), "pending".into()];
        s.spec.load_balancer_source_ranges = vec![" fd00::1/8 ".into()];
        s.spec.ports = vec![
            port("a", "QUIC", 1),
            port("b", "TCP", 70_000),
            port("c/", "UDP", 1),
            port("d", "", 80),
        ];
        s.status.load_balancer.ingress = ["VIP", "Proxy"]
            .map(|mode| wire::LoadBalancerIngress {
                ip: "203.0.113.9".into(),
                ip_mode: mode.into(),
            })
            .into();
    });
    let service = reading.object.unwrap().unwrap();
    assert_eq!(service.external_ips, [ip("203.0.113.1")]);
    assert_eq!(service.load_balancer_ips, [ip("203.0.113.9")]);
    assert_eq!(
        service.source_ranges.unwrap(),
        ["fd00::/8".parse().unwrap()]
    );
    assert_eq!(
        service.ports.iter().map(|p| p.port).collect::<Vec<_>>(),
        [80]
    );
    expect![[r#"
        the external IP "pending" is ignored: it is not an IP address
        the protocol "QUIC" is ignored: it is not TCP, UDP or SCTP
        the port 70000 is ignored: it is not between 1 and 65535
        the port "c/" is ignored: it is not a DNS label
        the load balancer IP 203.0.113.9 admits nobody, because loadBalancerSourceRanges has no range of its family: add an IPv4 range, or 0.0.0.0/0 to admit all"#]].assert_eq(&reading.remarks.join("\n"));
}

#[test]
fn source_ranges_that_are_all_invalid_admit_nobody() {
    let admitted = |ranges: Vec<String>| {
        let reading = service(|s| s.spec.load_balancer_source_ranges = ranges);
        reading.object.unwrap().unwrap().source_ranges
    };
    assert_eq!(admitted(vec!["office".into()]), Some(Vec::new()));
    assert_eq!(admitted(Vec::new()), None);
}

#[test]
fn a_slice_keeps_each_endpoints_first_address_and_the_ports_with_a_name_and_a_number() {
    let endpoint = |addresses: &[&'static str]| wire::Endpoint {
        addresses: addresses.iter().map(|&a| a.into()).collect(),
        ..Default::default()
    };
    let port = |name: Option<&str>, port| wire::EndpointPort {
        name: name.map(Into::into),
        protocol: "TCP".into(),
        port,
    };
    let reading = slice(|s| {
        s.endpoints = [
            &["10.1.0.2", "10.1.0.3"][..],
            &[],
            &["fd00::1"],
            &["010.1.0.1"],
        ]
        .map(endpoint)
        .into();
        s.ports = vec![port(None, 1), port(Some("all"), 0), port(Some(""), 3)];
    });
    let slice = reading.object.unwrap().unwrap();
    let ips: Vec<_> = slice.endpoints.iter().map(|endpoint| endpoint.ip).collect();
    assert_eq!(ips, [ip("10.1.0.1"), ip("10.1.0.2")]);
    assert_eq!(slice.ports.iter().map(|p| p.1).collect::<Vec<_>>(), [3]);
    expect![[r#"the address "fd00::1" is ignored: it is not of the slice's addressType"#]]
        .assert_eq(&reading.remarks.join("\n"));
}

#[test]
fn remarks_are_few_and_short() {
    let reading = service(|s| s.spec.external_ips = vec!["x".repeat(100_000); 100]);
    assert_eq!(reading.remarks.len(), 5);
    assert!(
        reading.remarks[0].len() < 200,
        "{}",
        reading.remarks[0].len()
    );
}

fn annotations(text: &'static str) -> Vec<wire::Entry> {
    let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
    let entry = |(key, value): (&'static str, &'static str)| wire::Entry {
        key: key.into(),
        value: value.into(),
    };
    pairs.map(entry).collect()
}

#[test]
fn sluices_own_annotation_wins_and_a_bad_one_counts_as_absent() {
    use sluice_engine::routing::Hash::{Client, Flow};
    #[rustfmt::skip]
    let cases = [
        ("", None, false),
        ("sluice/balance= hash-client\n", Some(Client), false),
        ("sluice/balance=hash-flow;kube-router.io/service.scheduler=lc", Some(Flow), false),
        ("sluice/balance=random;service.cilium.io/lb-algorithm=maglev", None, false),
        ("sluice/balance=sh", None, true),
        ("sluice/balance=;service.cilium.io/lb-algorithm=maglev", Some(Flow), true),
        ("service.cilium.io/lb-algorithm=random;kube-router.io/service.scheduler=sh", None, false),
        ("kube-router.io/service.scheduler=sh", Some(Client), false),
        ("kube-router.io/service.scheduler=mh", Some(Client), false),
        ("kube-router.io/service.scheduler=mh;kube-router.io/service.schedflags=flag-1, flag-2", Some(Flow), false),
        ("kube-router.io/service.scheduler=rr", None, false),
        ("kube-router.io/service.scheduler=dh", None, true),
        ("sluice/slow-start=30", None, true),
        ("sluice/slow-start=-1s", None, true),
        ("sluice/buckets=1000", None, true),
    ];
    for (text, hash, warns) in cases {
        let reading = service(|s| s.metadata.annotations = annotations(text));
        assert_eq!(reading.warning.is_some(), warns, "{text}");
        let balance = reading.object.unwrap().unwrap().balance;
        assert_eq!(balance.hash, hash, "{text}");
        assert_eq!((balance.buckets, balance.slow_start.as_secs()), (1024, 0));
    }
    let both = "sluice/slow-start=1m30s;sluice/buckets=4096";
    let reading = service(|s| s.metadata.annotations = annotations(both));
    let balance = reading.object.unwrap().unwrap().balance;
    assert_eq!((balance.buckets, balance.slow_start.as_secs()), (4096, 90));
}

#[test]
fn a_slices_weight_is_that_of_each_endpoint() {
    for (text, weight, warns) in [
        ("", 100, false),
        ("sluice/weight=0", 0, false),
        ("sluice/weight= 65535 ", 65_535, false),
        ("sluice/weight=5;service.cilium.io/weight=7", 5, false),
        ("service.cilium.io/weight=7", 7, false),
        ("sluice/weight=65536;service.cilium.io/weight=7", 7, true),
        ("sluice/weight=-1", 100, true),
        ("sluice/weight=0.5", 100, true),
        ("sluice/weight=", 100, true),
    ] {
        let reading = slice(|s| {
            s.metadata.annotations = annotations(text);
            s.endpoints = vec![wire::Endpoint {
                addresses: vec!["10.1.0.1".into()],
                ..Default::default()
            }];
        });
        assert_eq!(reading.warning.is_some(), warns, "{text}");
        let slice = reading.object.unwrap().unwrap();
        assert_eq!(slice.endpoints[0].weight, weight, "{text}");
    }
}

#[test]
fn one_event_names_every_bad_annotation_within_the_apis_limit() {
    let note = |value: String| {
        let keys = ["sluice/failover", "sluice/balance", "sluice/slow-start"];
        let entries = keys.map(|key| wire::Entry {
            key: key.into(),
            value: value.clone().into(),
        });
        let reading = service(|s| s.metadata.annotations = entries.into());
        reading.warning.unwrap().note
    };
    assert_eq!(note("x".into()).matches("is ignored").count(), 3);
    assert_eq!(note("\u{1b}".repeat(500)).len(), 1024);
}
