//! What a server cannot show. The `transport` suite compares the rest with kubectl.

use std::fs;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use proptest::prelude::*;
use serde_json::{Map, Value, json};

use super::*;
use crate::credentials::{Cache, digest};
use crate::{api, connect};

fn load(content: &[u8], overrides: Overrides) -> Result<Settings, Error> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config");
    fs::write(&path, content).unwrap();
    let mut loader = Loader::new(Caller::Agent, Paths::Explicit(path), overrides);
    let selected = loader.select()?;
    loader.settings(&selected)
}

fn text(cluster: &str, user: &str) -> String {
    format!("clusters: [{{cluster: {{{cluster}}}}}]\nusers: [{{user: {{{user}}}}}]")
}

fn config(cluster: &str, user: &str) -> kube::Config {
    let settings = load(text(cluster, user).as_bytes(), Overrides::default());
    settings.unwrap().config
}

#[test]
fn what_the_connection_needs_arrives() {
    let pem = "junk\n-----BEGIN CERTIFICATE-----\n?\n-----END CERTIFICATE-----\n\
               -----BEGIN CERTIFICATE-----\r\nAQID\r\n-----END CERTIFICATE-----";
    let authority = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, pem);
    let cluster = format!(
        "server: 'https://api/k8s/c-1?a', proxy-url: 'socks5://me:p%40ss@proxy:1080', \
         tls-server-name: inner, disable-compression: yes, certificate-authority-data: {authority}"
    );
    let config = config(&cluster, "");
    assert_eq!(config.cluster_url, "https://api/k8s/c-1");
    assert_eq!(config.proxy_url.unwrap(), "socks5://me:p%40ss@proxy:1080/");
    assert_eq!(config.tls_server_name.as_deref(), Some("inner"));
    assert_eq!(config.root_cert, Some(vec![vec![1, 2, 3]]));
    assert!(config.disable_compression);
    assert!(!config.accept_invalid_certs);
}

#[test]
fn a_bare_address_is_https_if_anything_beside_it_needs_tls() {
    let secure = "server: 'https://api', insecure-skip-tls-verify: true";
    for (cluster, user, flag, expected) in [
        ("server: 'api:1'", "", "", "http://api:1/"),
        ("server: 'api:1'", "token: a", "", "https://api:1/"),
        (
            "server: api, insecure-skip-tls-verify: true",
            "",
            "",
            "https://api/",
        ),
        (secure, "token: a", "api:8001", "http://api:8001/"),
    ] {
        let mut overrides = Overrides::default();
        overrides.cluster.server = flag.into();
        let settings = load(text(cluster, user).as_bytes(), overrides).unwrap();
        assert_eq!(settings.config.cluster_url, expected, "{cluster} {user}");
    }
}

#[test]
fn no_credentials_go_over_plain_http() {
    for user in ["token: a", "username: a, password: b", "exec: {command: a}"] {
        let text = text("server: 'http://api'", &format!("as: dave, {user}"));
        let settings = load(text.as_bytes(), Overrides::default()).unwrap();
        assert!(!settings.needs_issuer(), "{user}");
        let auth = settings.config.auth_info;
        assert!(auth.token.is_none() && auth.password.is_none(), "{user}");
        assert_eq!(auth.impersonate.as_deref(), Some("dave"));
    }
}

#[test]
fn the_digest_changes_only_with_the_settings() {
    let user = "as: a, as-user-extra: {a: [a], b: [b], c: [c], d: [d], e: [e]}";
    let of = |more: &str| digest(&config(&format!("server: 'https://api', {more}"), user));
    assert_eq!(of(""), of("unknown: 1"));
    assert_ne!(of(""), of("proxy-url: 'http://proxy'"));
}

#[test]
fn many_contexts_may_share_an_anchor() {
    let mut text = text("server: 'https://api'", "");
    text += "\ncontexts:\n- {name: first, context: &shared {namespace: shop}}\n";
    for number in 0..500 {
        text += &format!("- {{name: c{number}, context: *shared}}\n");
    }
    text += "current-context: c499";
    let settings = load(text.as_bytes(), Overrides::default()).unwrap();
    assert_eq!(settings.config.default_namespace, "shop");
}

const CLUSTER_FIELDS: &[&str] = &[
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority",
    "certificate-authority-data",
    "proxy-url",
    "extensions",
];

const USER_FIELDS: &[&str] = &[
    "token",
    "tokenFile",
    "username",
    "password",
    "client-certificate",
    "client-certificate-data",
    "client-key",
    "client-key-data",
    "as",
    "as-uid",
    "as-groups",
    "as-user-extra",
    "auth-provider",
    "exec",
];

/// No string begins with a slash or has two dots, so none names a file outside the test's folder.
fn value() -> impl Strategy<Value = Value> {
    let string = || "((https?|socks5)://|me:)?[a@:#?%\\[\\]\n\t\0 é=1]{0,4}(hush|/a)?[@:\n1]{0,2}";
    let string = move || string().prop_filter("a relative name", |text| !text.starts_with('/'));
    prop_oneof![
        8 => string().prop_map(Value::from),
        1 => Just(Value::Null),
        1 => any::<bool>().prop_map(Value::from),
        1 => string().prop_map(|text| json!([text, null])),
        1 => string().prop_map(|text| json!({&text: [&text]})),
        1 => string().prop_map(|text| json!({"name": "oidc", "config": {"id-token": text}})),
    ]
}

fn fields(names: &'static [&str]) -> impl Strategy<Value = Map<String, Value>> {
    let name = prop::sample::select(names).prop_map(str::to_owned);
    prop::collection::vec((name, value()), 0..3).prop_map(Map::from_iter)
}

fn kubeconfig() -> impl Strategy<Value = Value> {
    (fields(CLUSTER_FIELDS), fields(USER_FIELDS)).prop_map(|(mut cluster, user)| {
        cluster.entry("server").or_insert(json!("https://api"));
        json!({"clusters": [{"cluster": cluster}], "users": [{"user": user}]})
    })
}

/// Goes as far as the headers of a request. No plugin runs, and no issuer is asked: the values
/// above have neither a `command` nor a `refresh-token`.
fn check(content: &[u8]) {
    let mut cache = Cache::new(Caller::Agent);
    let settings = load(content, Overrides::default()).map_err(|error| error.to_string());
    let complete = |settings| cache.complete(settings, false).map_err(|e| e.to_string());
    let prepare = |mut config: kube::Config| {
        api::headers(&mut config)?;
        let settings = connect::Settings::new(&config)?;
        connect::Connector::new(settings, HttpConnector::new(), Duration::MAX)
    };
    let config = settings.and_then(complete).map(|it| it.config);
    if let Err(message) = config.and_then(|it| prepare(it).map_err(|e| e.to_string())) {
        assert!(!message.contains("hush"), "{message}");
    }
}

#[test]
fn an_authority_is_never_ignored() {
    let cluster = json!({
        "server": "https://api",
        "certificate-authority-data": "AAAA",
        "insecure-skip-tls-verify": true,
    });
    let content = json!({"clusters": [{"cluster": cluster}]}).to_string();
    let error = load(content.as_bytes(), Overrides::default()).err();
    assert!(error.unwrap().to_string().contains("both an authority"));
}

#[test]
fn a_file_that_has_become_empty_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut files = Files::new(Caller::Agent.file_limits());
    for (content, is_taken) in [("", true), ("a", true), ("", false), ("b", true)] {
        fs::write(&file, content).unwrap();
        assert_eq!(files.read(file.path()).is_ok(), is_taken, "{content:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1000))]

    #[test]
    fn no_value_causes_a_panic_or_is_quoted(kubeconfig in kubeconfig()) {
        check(kubeconfig.to_string().as_bytes());
    }

    #[test]
    fn no_damage_causes_a_panic_or_is_quoted(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..6),
    ) {
        let mut content = b"users:\n- user: &u\n    token: hush\n    as: \"hush\"\n\
            clusters:\n- cluster: {server: 'https://api:1', <<: *u}\n".to_vec();
        for (place, byte) in damage {
            *place.get_mut(&mut content) = byte;
        }
        check(&content);
    }
}
