//! `proxy-url`, and `HTTPS_PROXY`. The node cannot look up the server's name, so only a proxy helps.

use std::fs;

use serde_json::json;
use sluice_integration::bed::ControlPlane;
use sluice_integration::{Bed, Ips, Service, plan};

use super::clients::{Kubeconfig, data};
use super::middlebox::{Middlebox, Role};
use super::pki::{Draft, Key};

tests![
    each_kind_of_proxy_is_used_with_its_password,
    the_environments_proxy_is_only_for_the_plugin,
    the_proxys_address_is_left_out_of_the_table,
];

const LOGIN: &str = "me:hush%3A%40%2F";

fn by_name() -> String {
    format!("https://{}:{}", ControlPlane::NAME, ControlPlane::PORT)
}

fn on_the_node(bed: &Bed, role: Role) -> Middlebox {
    Middlebox::start(&bed.a, (Ips::LOOPBACK.v4, 0).into(), role)
}

fn each_kind_of_proxy_is_used_with_its_password() {
    let bed = Bed::without_proxies();
    let draft = || Draft::new("proxy", Key::P256).with("subjectAltName", "IP:127.0.0.1");
    let own = draft().self_signed();
    let authority = fs::read_to_string(bed.control.certificate()).expect("a certificate");
    let trusted = data(&(authority + &own.pem()));
    let through = |url: String| {
        let cluster =
            json!({"server": by_name(), "proxy-url": url, "certificate-authority-data": trusted});
        Kubeconfig::new(&bed, &cluster, None)
    };
    for (scheme, role) in [
        ("http", Role::Http),
        ("https", Role::Https(own.clone())),
        ("socks5", Role::Socks5),
    ] {
        let proxy = on_the_node(&bed, role);
        let address = proxy.address;
        through(format!("{scheme}://{LOGIN}@{address}")).assert_taken(&bed, scheme);
        let words = format!("cannot get through the proxy at {address}");
        through(format!("{scheme}://me:hush@{address}")).assert_refused(&bed, scheme, &words);
    }
    let stranger = on_the_node(&bed, Role::Https(draft().self_signed()));
    let kubeconfig = through(format!("https://{LOGIN}@{}", stranger.address));
    kubeconfig.assert_refused(&bed, "a stranger", "unknown authority");
}

fn the_environments_proxy_is_only_for_the_plugin() {
    let bed = Bed::without_proxies();
    let proxy = on_the_node(&bed, Role::Http);
    let url = format!("http://{LOGIN}@{}", proxy.address);
    let direct = Kubeconfig::new(&bed, &json!({}), None).variable("HTTPS_PROXY", &url);
    let checked = direct.agent(&bed);
    assert!(checked.status.success(), "{checked:?}");
    assert_eq!(proxy.accepted(), 0);

    let named = Kubeconfig::new(&bed, &json!({"server": by_name()}), None);
    let named = named.variable("HTTPS_PROXY", &url);
    named.assert_plugin_gets_through(&bed, "HTTPS_PROXY");
}

fn the_proxys_address_is_left_out_of_the_table() {
    let bed = Bed::without_proxies();
    let address = (bed.b.ips.v4, plan::SERVICE_PORT).into();
    let proxy = Middlebox::start(&bed.b, address, Role::Socks5);
    let backend = bed.a.pod("backend");
    bed.serve(
        &Service::new("web").external_ips(bed.b.ips),
        [backend.endpoint()],
    );
    let cluster = json!({"server": by_name(), "proxy-url": format!("socks5://{LOGIN}@{address}")});
    let kubeconfig = Kubeconfig::new(&bed, &cluster, None);

    let checked = kubeconfig.agent(&bed);
    let warning = format!("default/web does not get {address}");
    assert!(checked.output.contains(&warning), "{checked:?}");
    let agent = bed.start_proxy(&bed.a, &kubeconfig.launch());
    agent.wait_for_line(&["default/web", &address.to_string(), "API server"]);
    let before = proxy.accepted();
    kubeconfig.assert_plugin_gets_through(&bed, "through the table");
    assert!(proxy.accepted() > before);
}
