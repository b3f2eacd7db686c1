//! Asking an agent's admin API.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use sluice_integration::{Ips, Launch, Node, Program, Proxy, wait_for};
use sluice_proto::admin::PORT;

pub fn sluice() -> Launch {
    Launch::of(Program::Sluice)
}

#[track_caller]
pub fn get<T: DeserializeOwned>(agent: &Proxy, path: &str) -> T {
    let response = agent.get(PORT, path);
    assert_eq!(response.status, 200, "{response:?}");
    assert_eq!(response.headers["content-type"], "application/json");
    serde_json::from_value(response.json()).expect("the documented fields")
}

pub fn connect(node: &Node) -> TcpStream {
    let connect = || TcpStream::connect((Ips::LOOPBACK.v4, PORT));
    let stream = wait_for("the admin port", || node.netns.enter(connect));
    let patience = Some(Duration::from_secs(20));
    stream.set_read_timeout(patience).expect("a timeout");
    stream
}

/// Nothing is read until the iterator is asked. HTTP/1.0 keeps the body free of chunks.
pub fn follow_lines<T: DeserializeOwned>(
    node: &Node,
    path: &str,
) -> impl Iterator<Item = T> + use<T> {
    let mut stream = connect(node);
    let request = format!("GET {path} HTTP/1.0\r\n\r\n");
    stream.write_all(request.as_bytes()).expect("room to write");
    let lines = BufReader::new(stream).lines();
    let lines = lines.map(|line| line.expect("a line in time"));
    let body = lines.skip_while(|line| !line.is_empty()).skip(1);
    body.map(|line| serde_json::from_str(&line).unwrap_or_else(|e| panic!("{e} in {line:?}")))
}
