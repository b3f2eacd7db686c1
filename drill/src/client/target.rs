//! Where requests go, and what they look like.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::header::{CONNECTION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use http_body_util::Empty;
use jiff::Timestamp;
use sluice_proto::drill::{Connection, Plan, Traffic};
use tokio::net::{TcpSocket, lookup_host};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::exchange::{Fault, Link};

/// Above those of the usual sidecars.
const PORTS: Range<u16> = 20_000..65_000;

pub struct Target {
    connections: AtomicUsize,
    pub address: SocketAddr,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    headers: HeaderMap,
    path: Uri,
    slow_path: Uri,
    pub pod_header: Option<HeaderName>,
}

impl Target {
    pub async fn resolve(plan: &Plan) -> Result<Self> {
        let host = &*plan.host;
        let addresses = lookup_host((host, plan.port)).await;
        let mut addresses = addresses.with_context(|| format!("cannot look up {host}"))?;
        let mut headers = HeaderMap::new();
        for (name, value) in &plan.headers {
            headers.append(HeaderName::try_from(name)?, value.parse()?);
        }
        let agent = concat!("sluice-drill/", env!("CARGO_PKG_VERSION"));
        let agent = HeaderValue::from_static(agent);
        headers.entry(USER_AGENT).or_insert(agent);
        headers.insert("x-sluice-drill", plan.drill.parse()?);
        Ok(Self {
            // An earlier client may have had this address, and left entries behind.
            connections: fastrand::usize(..PORTS.len()).into(),
            address: addresses
                .next()
                .with_context(|| format!("{host} has no address"))?,
            tls: plan.tls.then(|| tls(plan)).transpose()?,
            headers,
            path: plan.path.parse()?,
            slow_path: plan.slow_path.as_ref().unwrap_or(&plan.path).parse()?,
            pod_header: plan.pod_header.as_deref().map(str::parse).transpose()?,
        })
    }

    /// A GET, as every request is.
    pub fn request(&self, traffic: Traffic, id: u64) -> Request<Empty<Bytes>> {
        let mut request = Request::new(Empty::new());
        *request.uri_mut() = match traffic {
            Traffic::Slow => self.slow_path.clone(),
            _ => self.path.clone(),
        };
        let headers = request.headers_mut();
        headers.clone_from(&self.headers);
        headers.insert("x-sluice-operation", id.into());
        if matches!(traffic, Traffic::Short | Traffic::Direct) {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        }
        request
    }

    /// Fills in the source port first: a connection that fails would not tell it afterwards.
    pub async fn connect(
        &self,
        connection: &mut Connection,
        traffic: Traffic,
    ) -> Result<Link, Fault> {
        let socket = self.bind(connection.destination.ip())?;
        connection.source_port = socket.local_addr()?.port();
        connection.opened = Timestamp::now();
        let stream = socket.connect(connection.destination).await?;
        stream.set_nodelay(true)?;
        // TLS belongs to the ingress, which a direct request goes around.
        match self.tls.as_ref().filter(|_| traffic != Traffic::Direct) {
            Some((tls, name)) => Link::over(tls.connect(name.clone(), stream).await?).await,
            None => Link::over(stream).await,
        }
    }

    /// Takes the ports in turn. One that came again soon would be mistaken for its last
    /// connection, by the plugin and by a conntrack entry that still leads to a dead pod.
    fn bind(&self, peer: IpAddr) -> io::Result<TcpSocket> {
        let (socket, any): (_, IpAddr) = match peer {
            IpAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
            IpAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
        };
        for _ in PORTS {
            let turn = self.connections.fetch_add(1, Ordering::Relaxed) % PORTS.len();
            let port = PORTS.clone().nth(turn).expect("a turn within the range");
            match socket.bind((any, port).into()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                outcome => return outcome.map(|()| socket),
            }
        }
        Err(io::ErrorKind::AddrInUse.into())
    }
}

fn tls(plan: &Plan) -> Result<(TlsConnector, ServerName<'static>)> {
    let mut roots = RootCertStore::empty();
    match &plan.authorities {
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
        Some(pem) => {
            for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
                let certificate = certificate.context("--cacert is not in PEM")?;
                roots
                    .add(certificate)
                    .context("--cacert has a bad certificate")?;
            }
        }
    }
    ensure!(!roots.is_empty(), "--cacert holds no certificate in PEM");
    #[expect(deprecated, reason = "ring is the provider of all Sluice's programs")]
    let config = ClientConfig::builder_with_provider(ring::default_provider().into());
    let config = config
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let config = Arc::new(config.with_no_client_auth());
    Ok((config.into(), plan.host.clone().try_into()?))
}
