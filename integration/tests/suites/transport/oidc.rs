//! The `auth-provider` named `oidc`, with an issuer on the node's loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use sluice_integration::bed::User;
use sluice_integration::{Bed, Ips};

use super::clients::Kubeconfig;

tests![an_expired_token_is_renewed_and_stored];

/// Takes the refresh token `hush-1`, and gives the admin's token for it. It ends with the suite.
fn start_issuer(bed: &Bed) -> SocketAddr {
    let bind = || TcpListener::bind((Ips::LOOPBACK.v4, 0));
    let listener = bed.a.netns.enter(bind).expect("listen");
    let address = listener.local_addr().expect("an address");
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let (status, body) = answer(&read_request(&client), address);
            let answer = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}");
            client.write_all(answer.as_bytes()).expect("answer");
        }
    });
    address
}

fn answer(request: &str, issuer: SocketAddr) -> (&'static str, Value) {
    if request.starts_with("GET /realm/.well-known/openid-configuration ") {
        let endpoint = format!("http://{issuer}/token");
        return ("200 OK", json!({"token_endpoint": endpoint}));
    }
    if request.starts_with("POST /token ") && request.contains("refresh_token=hush-1") {
        let tokens = json!({"id_token": User::Admin.token(), "refresh_token": "hush-2"});
        return ("200 OK", tokens);
    }
    let refusal = json!({"error": "invalid_grant", "error_description": "hush"});
    ("400 Bad Request", refusal)
}

fn read_request(client: &TcpStream) -> String {
    let mut reader = BufReader::new(client);
    let mut request = String::new();
    while reader.read_line(&mut request).expect("read") > "\r\n".len() {}
    let mut lines = request.lines();
    let length = lines.find_map(|line| line.strip_prefix("content-length: "));
    let length = length.map_or(0, |length| length.parse().expect("a length"));
    let mut body = reader.take(length);
    body.read_to_string(&mut request).expect("read");
    request
}

fn an_expired_token_is_renewed_and_stored() {
    let bed = Bed::without_proxies();
    let issuer = start_issuer(&bed);
    let expired = |refresh_token: &str| {
        let config = json!({
            "client-id": "kubernetes",
            "idp-issuer-url": format!("http://{issuer}/realm"),
            "id-token": format!("e30.{}.a", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1}"#)),
            "refresh-token": refresh_token,
        });
        let user = json!({"auth-provider": {"name": "oidc", "config": config}});
        Kubeconfig::new(&bed, &json!({}), Some(&user))
    };

    let kubeconfig = expired("hush-1");
    kubeconfig.assert_plugin_gets_through(&bed, "a renewal");
    let stored = fs::read_to_string(kubeconfig.path()).expect("read the kubeconfig");
    assert!(stored.contains("refresh-token: hush-2"), "{stored}");
    // The issuer would refuse another renewal.
    kubeconfig.assert_plugin_gets_through(&bed, "the stored token");

    let checked = expired("hush-1").agent(&bed);
    assert!(checked.status.success(), "{checked:?}");
    expired("hush-0").assert_refused(&bed, "a spent token", "(invalid_grant): log in again");
}
