use std::convert::Infallible;
use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;

use super::*;

const BODY_BYTES: usize = 2 * STREAM_WINDOW as usize;

/// Connects to a server that answers each request with more than a window holds.
async fn connect() -> Sender {
    let (near, far) = tokio::io::duplex(1 << 16);
    let answer = service_fn(|_| async {
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(vec![0; BODY_BYTES]))))
    });
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::spawn(server.serve_connection(TokioIo::new(far), answer));
    start(Box::new(near)).await.unwrap()
}

async fn get(sender: &mut Sender) -> Incoming {
    let request = Request::get("https://api/").body(Full::default()).unwrap();
    sender.send_request(request).await.unwrap().into_body()
}

async fn length(body: Incoming) -> usize {
    let whole = tokio::time::timeout(Duration::from_secs(60), body.collect());
    whole.await.expect("it starved").unwrap().to_bytes().len()
}

#[tokio::test]
async fn bodies_that_nobody_reads_starve_no_other() {
    let mut sender = connect().await;
    let mut held = Vec::new();
    // Each of the four watches, and a list beside each.
    for _ in 0..8 {
        held.push(get(&mut sender).await);
    }
    for _ in 0..8 {
        assert_eq!(length(get(&mut sender).await).await, BODY_BYTES);
    }
    for body in held {
        assert_eq!(length(body).await, BODY_BYTES);
    }
}
