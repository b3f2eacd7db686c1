//! Kubeconfigs and connection flags. kubectl shows what client-go makes of each.

use std::fs;

use serde_json::json;
use sluice_integration::bed::{ControlPlane, User};
use sluice_integration::{Bed, Service};

use super::clients::{Kubeconfig, got_through};

tests![
    what_client_go_takes_is_taken,
    what_client_go_refuses_is_refused_in_plain_words,
    the_master_flag_completes_a_cluster_without_a_server,
    the_plugin_reads_flags_and_lists_of_files_as_kubectl_does,
];

const CONTEXT: &str = "current-context: c\ncontexts: [{name: c, context: {cluster: c, user: c}}]";

/// Fills in `$SERVER` and `$TOKEN`, and puts the files `ca.crt` and `token` beside it.
fn kubeconfig(bed: &Bed, text: &str) -> Kubeconfig {
    let token = User::Admin.token();
    let text = text
        .replace("$SERVER", &ControlPlane::address().to_string())
        .replace("$TOKEN", &token);
    let authority = fs::read_to_string(bed.control.certificate()).expect("a certificate");
    Kubeconfig::of(&text)
        .beside("ca.crt", &authority)
        .beside("token", &format!("{token}\r\n"))
}

fn text(context: &str, cluster: &str, user: &str) -> String {
    format!(
        "{context}\nclusters: [{{name: c, cluster: {{{cluster}}}}}]\nusers: [{{name: c, user: {{{user}}}}}]\n"
    )
}

const CLUSTER: &str = "server: 'https://$SERVER', certificate-authority: ca.crt";

fn what_client_go_takes_is_taken() {
    let bed = Bed::without_proxies();
    let with_user = |user| text(CONTEXT, CLUSTER, user);
    let usual = with_user("token: $TOKEN");
    for case in [
        text(
            "contexts: [{context: {cluster: c, user: c}}]",
            CLUSTER,
            "token: $TOKEN",
        ),
        with_user("tokenFile: token"),
        with_user("token: stale, tokenFile: token"),
        with_user(r#"token: $TOKEN, username: "", password: """#),
        with_user(r#"token: $TOKEN, client-certificate: "", client-key-data: "", exec: null"#),
        with_user("token: $TOKEN, as: admin, as-groups: ['system:masters']"),
        text(
            CONTEXT,
            &format!("{CLUSTER}, proxy-url: '', extensions: null"),
            "token: $TOKEN",
        ),
        text(
            CONTEXT,
            &CLUSTER.replace("$SERVER", "$SERVER/"),
            "token: $TOKEN",
        ),
        format!("{usual}preferences: null\nunknown: [1]\n"),
        format!("\u{feff}{}", usual.replace('\n', "\r\n")),
        format!("---\n{usual}---\nsomething: else\n"),
    ] {
        kubeconfig(&bed, &case).assert_taken(&bed, &case);
    }

    // client-go would speak plain HTTP, which no API server does.
    let bare = kubeconfig(&bed, &usual.replace("https://", ""));
    let checked = bare.agent(&bed);
    assert!(checked.status.success(), "{checked:?}");
    bare.assert_plugin_gets_through(&bed, "a bare address");
}

fn what_client_go_refuses_is_refused_in_plain_words() {
    let bed = Bed::without_proxies();
    let with_user = |user| text(CONTEXT, CLUSTER, user);
    let other_context = CONTEXT.replace("current-context: c", "current-context: d");
    for (case, words) in [
        (with_user("tokenFile: missing"), "`tokenFile`"),
        (with_user("token: hush, username: me"), "both a token and"),
        (with_user("client-certificate: ca.crt"), "no `client-key`"),
        (with_user("token: $TOKEN, as-groups: [a]"), "name a user"),
        (text(&other_context, CLUSTER, ""), "`current-context`"),
        (text(CONTEXT, "server: 'https://[$SERVER'", ""), "`server`"),
        (
            text(CONTEXT, &format!("{CLUSTER}, proxy-url: 'ftp://a'"), ""),
            "`proxy-url`",
        ),
    ] {
        kubeconfig(&bed, &case).assert_refused(&bed, &case, words);
    }
}

/// As GCE writes it.
fn the_master_flag_completes_a_cluster_without_a_server() {
    let bed = Bed::without_proxies();
    let case = text(CONTEXT, "certificate-authority: ca.crt", "tokenFile: token");
    let kubeconfig = kubeconfig(&bed, &case);
    let master = format!("--master=https://{}", ControlPlane::address());
    bed.start_proxy(&bed.a, &kubeconfig.launch().flag(&master));
    let backend = bed.a.pod("backend");
    let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
    let client = bed.a.pod("client");
    client.assert_reaches(&web.cluster_ip(), &[&backend]);
}

fn the_plugin_reads_flags_and_lists_of_files_as_kubectl_does() {
    let bed = Bed::without_proxies();
    let server = format!("--server=https://{}", ControlPlane::address());
    let token = format!("--token={}", User::Admin.token());
    let users = json!({"users": [
        {"name": "c", "user": {"token": "hidden by the first file"}},
        {"name": "admin", "user": {"tokenFile": "token"}},
    ]});
    let nobody = format!("token: {}", User::Nobody.token());
    let files = kubeconfig(&bed, &text(CONTEXT, CLUSTER, &nobody))
        .beside("more", &users.to_string())
        .beside("empty", "")
        .variable("KUBECONFIG", "missing::kubeconfig:empty:more");
    let alone = "--kubeconfig=empty";
    for (flags, is_allowed) in [
        (&[][..], false),
        (&["--user=admin"], true),
        (&[&token, "--request-timeout=0"], true),
        (&[&token, "--request-timeout=5", "--cache-dir=cache"], true),
        (
            &[
                &token,
                "--context=c",
                "--cluster=c",
                "--disable-compression",
            ],
            true,
        ),
        (&[&token, "--as=nobody"], false),
        (
            &[&token, "--as=me", "--as-uid=1", "--as-group=system:masters"],
            true,
        ),
        (&[&token, "--tls-server-name", ControlPlane::NAME], true),
        (&[&token, "--tls-server-name=other.test"], false),
        (&[&token, "--cluster=other"], false),
        (&[&token, "--kubeconfig=missing"], false),
        (&[alone, &server, &token], false),
        (
            &[alone, &server, &token, "--certificate-authority=ca.crt"],
            true,
        ),
        (
            &[alone, &server, &token, "--insecure-skip-tls-verify"],
            true,
        ),
    ] {
        for client in [
            files.kubectl_with(&bed, flags),
            files.plugin_with(&bed, flags),
        ] {
            assert_eq!(got_through(&client), is_allowed, "{flags:?}: {client:?}");
        }
    }
}
