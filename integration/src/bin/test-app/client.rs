//! Carries out a test's orders.

use std::error::Error;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use std::{env, fs, thread};

use sluice_integration::cluster::orders::{Failure, Order, Tally};
use socket2::SockRef;
use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// TCP repeats a SYN after a second. Giving up earlier keeps that from hiding a lost packet.
const HANDSHAKE: Duration = Duration::from_millis(900);

/// The server may have to wait for a busy machine.
const PATIENCE: Duration = Duration::from_secs(20);

const STREAM_PAUSE: Duration = Duration::from_millis(10);
const LOAD_PAUSE: Duration = Duration::from_millis(25);

/// A query for the address of `test.`, with the ID 1.
const DNS_QUERY: &[u8] = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x04test\0\0\x01\0\x01";

type Attempt = fn(SocketAddr) -> Result<String, Failure>;

pub fn obey() -> io::Result<()> {
    let streamed = Arc::new(Mutex::new(Tally::default()));
    let mut lasting = None;
    let lines = io::stdin().lines().map_while(Result::ok);
    for line in lines.take_while(|line| !line.is_empty()) {
        let mut tally = Tally::default();
        match serde_json::from_str(&line)? {
            Order::Get {
                address,
                path,
                count,
            } => {
                while tally.total() < count && tally.failed.is_empty() {
                    tally.record(get(address, &path));
                }
            }
            Order::Reuse(address) => tally.record(
                match lasting.get_or_insert_with(|| connect(address, HANDSHAKE)) {
                    Ok(stream) => ask(stream, "/"),
                    Err(failure) => Err(failure.clone()),
                },
            ),
            Order::Abandon { address, count } => {
                (0..count).for_each(|_| tally.record(abandon(address)));
            }
            Order::Stream(address) => {
                let streamed = streamed.clone();
                thread::spawn(move || stream(address, &streamed));
            }
            Order::Load(address) => start_load(address, get_patiently, &streamed),
            Order::Lookups(address) => start_load(address, look_up, &streamed),
            Order::Report => tally = streamed.lock().expect("a sound tally").clone(),
            Order::Api(path) => tally.record(api(&path).map_err(|e| Failure::Other(e.to_string()))),
        }
        println!("{}", serde_json::to_string(&tally)?);
    }
    Ok(())
}

fn stream(address: SocketAddr, tally: &Mutex<Tally>) {
    loop {
        let outcome = get(address, "/");
        tally.lock().expect("a sound tally").record(outcome);
        thread::sleep(STREAM_PAUSE);
    }
}

fn get(address: SocketAddr, path: &str) -> Result<String, Failure> {
    ask(&connect(address, HANDSHAKE)?, path)
}

fn abandon(address: SocketAddr) -> Result<String, Failure> {
    let mut stream = connect(address, PATIENCE)?;
    // With a FIN, as an ordinary client closes.
    let sent = SockRef::from(&stream).set_linger(None);
    let sent = sent.and_then(|()| stream.write_all(b"GET / HTTP/1.1\r\n\r\n"));
    sent.map(|()| String::new())
        .map_err(|error| Failure::Other(format!("asking: {error}")))
}

fn start_load(address: SocketAddr, attempt: Attempt, tally: &Arc<Mutex<Tally>>) {
    let tally = tally.clone();
    let once = move || {
        let began = Some(SystemTime::now());
        let outcome = attempt(address);
        let mut tally = tally.lock().expect("a sound tally");
        tally.latest = tally.latest.max(began);
        if outcome.is_err() {
            tally.latest_failure = tally.latest_failure.max(began);
        }
        tally.record(outcome);
    };
    thread::spawn(move || {
        loop {
            thread::spawn(once.clone());
            thread::sleep(LOAD_PAUSE);
        }
    });
}

/// Only a failure to connect counts. Failover does nothing for a request in flight.
fn get_patiently(address: SocketAddr) -> Result<String, Failure> {
    let stream = connect(address, Duration::from_secs(8))?;
    Ok(ask(&stream, "/").unwrap_or_default())
}

fn look_up(address: SocketAddr) -> Result<String, Failure> {
    let exchange = || {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.set_read_timeout(Some(Duration::from_secs(1)))?;
        socket.connect(address)?;
        socket.send(DNS_QUERY)?;
        socket.recv(&mut [0; 512])
    };
    match exchange() {
        Ok(_) => Ok("an answer".to_owned()),
        Err(error) => Err(Failure::Other(format!("looking up: {error}"))),
    }
}

fn connect(address: SocketAddr, patience: Duration) -> Result<TcpStream, Failure> {
    let stream = TcpStream::connect_timeout(&address, patience).and_then(|stream| {
        // Closing with a reset leaves no TIME_WAIT for a later connection to run into.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    });
    stream.map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => Failure::Refused,
        _ => Failure::Other(format!("connecting: {error}")),
    })
}

/// Returns the first line of the response's body.
fn ask(mut stream: &TcpStream, path: &str) -> Result<String, Failure> {
    let request = format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n");
    let body = stream.write_all(request.as_bytes()).and_then(|()| {
        let lines = BufReader::new(stream).lines();
        let mut rest = lines.skip_while(|line| line.as_ref().is_ok_and(|line| !line.is_empty()));
        rest.next().transpose()?;
        rest.next().ok_or(ErrorKind::UnexpectedEof)?
    });
    body.map_err(|error| Failure::Other(format!("asking: {error}")))
}

fn api(path: &str) -> Result<String, Box<dyn Error>> {
    let secret = |name| {
        fs::read_to_string(format!(
            "/var/run/secrets/kubernetes.io/serviceaccount/{name}"
        ))
    };
    let authority = Certificate::from_pem(secret("ca.crt")?.as_bytes())?;
    #[expect(deprecated, reason = "ring is the provider of the whole workspace")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&[authority]))
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    let config = Agent::config_builder().tls_config(tls.build());
    let agent = Agent::from(config.timeout_global(Some(PATIENCE)).build());
    let host = env::var("KUBERNETES_SERVICE_HOST")?;
    let request = agent.get(format!("https://{host}{path}"));
    let request = request.header("Authorization", format!("Bearer {}", secret("token")?));
    Ok(request.call()?.body_mut().read_to_string()?)
}
