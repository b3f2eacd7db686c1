//! An object that makes no sense is reported and skipped, and holds up no other.

use std::io::Read;

use serde_json::json;
use sluice_integration::bed::Lease;
use sluice_integration::{Bed, Family, Ips, Launch, Protocol, Resource, Service, Slice, plan};
use sluice_proto::kubernetes::MEDIA_TYPE;

tests![
    an_impossible_port_spoils_only_itself,
    leading_zeros_are_read_as_decimal,
    objects_that_escaped_validation_hold_up_no_other,
];

fn an_impossible_port_spoils_only_itself() {
    let bed = Bed::start();
    let [client, good, bad] = bed.a.pods(["client", "good", "bad"]);
    let web = bed.serve(&Service::new("web"), [good.endpoint()]);
    // The API server does not check this number. Cut to 16 bits, it would be the pod's port.
    let ports = json!({"ports": [{"name": "tcp", "port": 65_536 + u32::from(plan::TARGET_PORT)}]});
    let slice = Slice::new("web", [bad.endpoint()]).named("odd").with(ports);
    bed.set_slice(&slice);
    client.assert_reaches(&web.cluster_ip(), &[&good]);
    let agent = bed.proxy(&bed.a);
    agent.wait_for_line(&["odd-ipv4", "73616"]);
    agent.wait_for_metric(r#"sluice_problems{kind="value"}"#, 2.0);

    bed.api.delete_slice(&slice);
    agent.wait_for_metric(r#"sluice_problems{kind="value"}"#, 0.0);
}

fn leading_zeros_are_read_as_decimal() {
    let bed = Bed::start();
    let backend = bed.a.pod("backend");
    let padded = |ips: Ips| ips.v4.octets().map(|octet| format!("{octet:03}")).join(".");
    let external = plan::PUBLIC.nth(10);
    bed.set_service(&Service::new("web").spec(json!({"externalIPs": [padded(external)]})));
    let endpoint = backend
        .endpoint()
        .with(json!({"addresses": [padded(backend.ips)]}));
    bed.api
        .put_slice_of(Family::V4, &Slice::new("web", [endpoint]));
    bed.sync();
    bed.outside
        .assert_reaches(&external.port(80).family(Family::V4), &[&backend]);
}

fn objects_that_escaped_validation_hold_up_no_other() {
    let bed = Bed::around(Lease::private(&[]));
    let [client, backend] = bed.a.pods(["client", "backend"]);
    let watching = bed.start_proxy(&bed.a, &Launch::default());
    let external = plan::PUBLIC.nth(111);
    let partly = bed.serve(
        &Service::new("partly").external_ips(external),
        [backend.endpoint()],
    );
    bed.set_service(&Service::new("unreadable").external_ips(plan::PUBLIC.nth(222)));
    corrupt(&bed, "partly", b"203.0.113.111", b"not-an-addres");
    corrupt(
        &bed,
        "unreadable",
        b"203.0.113.222",
        b"203.0.113.\xff\xfe\xff",
    );

    // One agent meets them in its watch, and the other in its first list.
    let listing = bed.start_proxy(&bed.b, &Launch::default());
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    for (agent, from) in [(&watching, &*client), (&listing, &*bed.b)] {
        from.assert_reaches(&web.cluster_ip().and(&partly.cluster_ip()), &[&backend]);
        from.assert_reaches(&external.port(80).family(Family::V6), &[&backend]);
        from.assert_dropped(&external.port(80).family(Family::V4).protocol(Protocol::Tcp));
        agent.wait_for_line(&["default/partly", "not-an-addres"]);
        agent.wait_for_line(&["default/unreadable"]);
        agent.wait_for_metric(r#"sluice_problems{kind="value"}"#, 1.0);
        agent.wait_for_metric(r#"sluice_problems{kind="unreadable"}"#, 1.0);
    }
}

/// Overwrites some bytes of a Service in etcd.
fn corrupt<const N: usize>(bed: &Bed, name: &str, from: &[u8; N], to: &[u8; N]) {
    let mut object = Vec::new();
    let mut body = bed.api.stream(&Resource::Services.named(name), MEDIA_TYPE);
    body.read_to_end(&mut object).expect("a Service");
    let at = object
        .windows(N)
        .position(|bytes| bytes == from)
        .expect("the bytes to replace");
    object[at..at + N].copy_from_slice(to);
    bed.control
        .store(&format!("/registry/services/specs/default/{name}"), &object);
}
