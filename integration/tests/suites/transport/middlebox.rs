//! Passes connections on to the API server: as a relay that can hang, or as a proxy.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use openssl::ssl::{Ssl, SslAcceptor, SslMethod};
use sluice_client::connect::Stream;
use sluice_integration::Host;
use sluice_integration::bed::ControlPlane;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio_openssl::SslStream;

use super::pki::Issued;

/// A proxy takes this user and password, and knows only [`ControlPlane::NAME`].
pub const LOGIN: (&str, &str) = ("me", "hush:@/");

#[derive(Clone)]
pub enum Role {
    Relay,
    Http,
    Https(Issued),
    Socks5,
}

#[derive(Default)]
struct Shared {
    accepted: AtomicUsize,
    open: AtomicUsize,
    /// Reads that wait for the end of a hang.
    held: AtomicUsize,
    /// Connections with a lower number hang.
    first_flowing: watch::Sender<usize>,
}

pub struct Middlebox {
    pub address: SocketAddr,
    shared: Arc<Shared>,
    _running: oneshot::Sender<()>,
}

impl Middlebox {
    /// Listens on `address`, which is one of `host`'s.
    pub fn start(host: &Host, address: SocketAddr, role: Role) -> Self {
        let listener = host.netns.enter(|| std::net::TcpListener::bind(address));
        let listener = listener.expect("a free port");
        listener.set_nonblocking(true).expect("a socket");
        let (running, dropped) = oneshot::channel();
        let middlebox = Self {
            address: listener.local_addr().expect("an address"),
            shared: Arc::default(),
            _running: running,
        };
        let shared = middlebox.shared.clone();
        let serve = move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_all().build().expect("a runtime");
            runtime.spawn(accept(listener, role, shared));
            let _ = runtime.block_on(dropped);
        };
        host.netns.enter(|| thread::spawn(serve));
        middlebox
    }

    pub fn accepted(&self) -> usize {
        self.shared.accepted.load(SeqCst)
    }

    pub fn open(&self) -> usize {
        self.shared.open.load(SeqCst)
    }

    /// The open connections pass nothing on, while the kernel still acknowledges. New ones work.
    pub fn hang(&self) {
        self.shared.first_flowing.send_replace(self.accepted());
    }

    pub fn holds_bytes(&self) -> bool {
        self.shared.held.load(SeqCst) > 0
    }

    pub fn resume(&self) {
        self.shared.first_flowing.send_replace(0);
    }
}

async fn accept(listener: std::net::TcpListener, role: Role, shared: Arc<Shared>) {
    let listener = TcpListener::from_std(listener).expect("a listener");
    while let Ok((client, _)) = listener.accept().await {
        let number = shared.accepted.fetch_add(1, SeqCst);
        let role = role.clone();
        let shared = shared.clone();
        tokio::spawn(async move {
            shared.open.fetch_add(1, SeqCst);
            // An error only means that one side has hung up, or was turned away.
            let _ = serve(client, role, number, &shared).await;
            shared.open.fetch_sub(1, SeqCst);
        });
    }
}

async fn serve(client: TcpStream, role: Role, number: usize, shared: &Shared) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut client: Stream = match &role {
        Role::Https(own) => Box::new(accept_tls(client, own).await?),
        _ => Box::new(client),
    };
    match role {
        Role::Relay => {}
        Role::Http | Role::Https(_) => admit_by_http(&mut client).await?,
        Role::Socks5 => admit_by_socks(&mut client).await?,
    }
    let server = TcpStream::connect(ControlPlane::address()).await?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = tokio::io::split(client);
    let (from_server, to_server) = server.into_split();
    tokio::select! {
        ended = copy(from_client, to_server, number, shared) => ended,
        ended = copy(from_server, to_client, number, shared) => ended,
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    number: usize,
    shared: &Shared,
) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 14];
    let mut first_flowing = shared.first_flowing.subscribe();
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        if number < *first_flowing.borrow() {
            shared.held.fetch_add(1, SeqCst);
            let _ = first_flowing.wait_for(|first| number >= *first).await;
            shared.held.fetch_sub(1, SeqCst);
        }
        to.write_all(&buffer[..length]).await?;
    }
}

async fn accept_tls(client: TcpStream, own: &Issued) -> io::Result<SslStream<TcpStream>> {
    let mut acceptor = SslAcceptor::mozilla_intermediate(SslMethod::tls())?;
    acceptor.set_certificate(&own.certificate)?;
    acceptor.set_private_key(&own.key)?;
    let mut stream = SslStream::new(Ssl::new(acceptor.build().context())?, client)?;
    let accepted = Pin::new(&mut stream).accept().await;
    accepted.map_err(io::Error::other)?;
    Ok(stream)
}

async fn turn_away(client: &mut Stream, answer: &[u8]) -> io::Result<()> {
    client.write_all(answer).await?;
    Err(io::ErrorKind::PermissionDenied.into())
}

async fn admit_by_http(client: &mut Stream) -> io::Result<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(client.read_u8().await?.into());
    }
    let login = BASE64_STANDARD.encode(format!("{}:{}", LOGIN.0, LOGIN.1));
    if !head.contains(&format!("\r\nProxy-Authorization: Basic {login}\r\n")) {
        return turn_away(client, b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n").await;
    }
    if !head.starts_with(&format!(
        "CONNECT {}:{} ",
        ControlPlane::NAME,
        ControlPlane::PORT
    )) {
        return turn_away(client, b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n").await;
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await
}

async fn admit_by_socks(client: &mut Stream) -> io::Result<()> {
    const BY_PASSWORD: u8 = 2;
    const CONNECT_TO_NAME: [u8; 4] = [5, 1, 0, 3];
    let _version = client.read_u8().await?;
    if !read_counted(client).await?.contains(&BY_PASSWORD) {
        return turn_away(client, &[5, 0xff]).await;
    }
    client.write_all(&[5, BY_PASSWORD]).await?;
    let _version = client.read_u8().await?;
    let user = read_counted(client).await?;
    let password = read_counted(client).await?;
    if user != LOGIN.0.as_bytes() || password != LOGIN.1.as_bytes() {
        return turn_away(client, &[1, 1]).await;
    }
    client.write_all(&[1, 0]).await?;
    let is_known = client.read_u32().await?.to_be_bytes() == CONNECT_TO_NAME
        && read_counted(client).await? == ControlPlane::NAME.as_bytes()
        && client.read_u16().await? == ControlPlane::PORT;
    if !is_known {
        return turn_away(client, &[5, 2, 0, 1, 0, 0, 0, 0, 0, 0]).await;
    }
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await
}

/// A length of one byte, and that many bytes.
async fn read_counted(client: &mut Stream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
