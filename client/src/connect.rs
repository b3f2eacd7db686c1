//! Opens a connection to the API server: TCP, then the proxy if there is one, then TLS.

mod proxy;

use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::{BoxError, ServiceExt};

use self::proxy::Proxy;
use crate::tls::{self, HandshakeError, Identity, Offer, ServerName, Tls};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub type Stream = Box<dyn Duplex>;

/// No message quotes a secret.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error(transparent)]
    Tls(#[from] tls::SettingsError),
    #[error("`server` must be a URL such as https://192.168.0.1:6443")]
    Server,
    #[error("`proxy-url`, or else HTTPS_PROXY, must begin with http://, https:// or socks5://")]
    ProxyScheme,
    #[error("`proxy-url`, or else HTTPS_PROXY, must be a URL such as http://192.168.0.1:3128")]
    ProxyAddress,
    #[error("the token, or a name to impersonate, cannot be sent in a header")]
    Header,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tcp(BoxError),
    #[error(transparent)]
    Tls(#[from] HandshakeError),
    #[error("cannot get through the proxy at {proxy}")]
    Proxy { proxy: Address, source: BoxError },
    #[error("no connection was made within {} s", .0.as_secs())]
    Silent(Duration),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// An IPv6 address has its brackets.
    host: String,
    pub port: u16,
}

impl Address {
    fn of(url: &Uri, default_port: u16) -> Option<Self> {
        let host = url.host().filter(|host| !host.is_empty())?;
        let after_user = url.authority()?.as_str().rsplit('@').next()?;
        let port = match after_user.strip_prefix(host)? {
            "" | ":" => default_port,
            _ => url.port_u16()?,
        };
        let host = host.to_owned();
        Some(Self { host, port })
    }

    /// A name or an IP address, without brackets.
    pub fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// A server or a proxy.
#[derive(Clone, PartialEq)]
struct Peer {
    address: Address,
    /// `None` without TLS.
    name: Option<ServerName>,
}

impl Peer {
    /// As in client-go, `tls-server-name` and the authority count for a proxy too.
    fn new(address: Address, url: &Uri, config: &kube::Config) -> Result<Self, SettingsError> {
        if url.scheme_str() != Some("https") {
            return Ok(Self {
                address,
                name: None,
            });
        }
        let given = config.tls_server_name.as_deref();
        let name = given.filter(|name| !name.is_empty());
        let name = Some(ServerName::parse(name.unwrap_or(address.host()))?);
        Ok(Self { address, name })
    }
}

/// All that decides where a connection leads, and as whom. A token is no part of it.
#[derive(Clone, PartialEq)]
pub struct Settings {
    server: Peer,
    proxy: Option<Proxy>,
    tls: tls::Settings,
}

impl Settings {
    pub fn new(config: &kube::Config) -> Result<Self, SettingsError> {
        let url = &config.cluster_url;
        let proxy = config.proxy_url.as_ref();
        Ok(Self {
            server: Peer::new(server_address(url)?, url, config)?,
            proxy: proxy.map(|url| Proxy::new(url, config)).transpose()?,
            tls: tls::Settings {
                authorities: config.root_cert.clone(),
                identity: Identity::of(&config.auth_info)?,
                skips_verification: config.accept_invalid_certs,
            },
        })
    }

    pub fn server(&self) -> &Address {
        &self.server.address
    }

    pub fn proxy(&self) -> Option<&Address> {
        self.proxy.as_ref().map(|proxy| &proxy.peer.address)
    }
}

pub fn server_address(url: &Uri) -> Result<Address, SettingsError> {
    let default_port = match url.scheme_str() {
        Some("http") => 80,
        Some("https") => 443,
        _ => return Err(SettingsError::Server),
    };
    Address::of(url, default_port).ok_or(SettingsError::Server)
}

pub struct Connection {
    pub stream: Stream,
    pub is_http2: bool,
}

pub struct Connector {
    settings: Settings,
    tcp: HttpConnector,
    tls: Tls,
    patience: Duration,
}

impl Connector {
    /// `tcp` has the sockets' options. `patience` is for all steps of one connection together.
    pub fn new(
        settings: Settings,
        mut tcp: HttpConnector,
        patience: Duration,
    ) -> Result<Self, SettingsError> {
        tcp.set_nodelay(true);
        Ok(Self {
            tls: Tls::new(&settings.tls)?,
            settings,
            tcp,
            patience,
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub async fn connect(&self, offer: Offer) -> Result<Connection, Error> {
        let connecting = self.secure(&self.settings.server, || self.reach_server(), offer);
        let outcome = tokio::time::timeout(self.patience, connecting).await;
        outcome.map_err(|_| Error::Silent(self.patience))?
    }

    async fn reach_server(&self) -> Result<Stream, Error> {
        let server = self.settings.server();
        let Some(proxy) = &self.settings.proxy else {
            return self.dial(server).await;
        };
        let address = &proxy.peer.address;
        let tunnel = async {
            let connection = self.secure(&proxy.peer, || self.dial(address), Offer::Http1);
            proxy.tunnel(connection.await?.stream, server).await
        };
        tunnel.await.map_err(|source| Error::Proxy {
            proxy: address.clone(),
            source,
        })
    }

    async fn secure<F: Future<Output = Result<Stream, Error>>>(
        &self,
        peer: &Peer,
        dial: impl Fn() -> F,
        offer: Offer,
    ) -> Result<Connection, Error> {
        let Some(name) = &peer.name else {
            return Ok(Connection {
                stream: dial().await?,
                is_http2: false,
            });
        };
        let stream = self.tls.connect(dial, name, offer).await?;
        Ok(Connection {
            is_http2: stream.ssl().selected_alpn_protocol() == Some(b"h2"),
            stream: Box::new(stream),
        })
    }

    async fn dial(&self, address: &Address) -> Result<Stream, Error> {
        let url = Uri::try_from(format!("http://{address}"));
        let url = url.map_err(|error| Error::Tcp(error.into()))?;
        let stream = self.tcp.clone().oneshot(url).await;
        let stream = stream.map_err(|error| Error::Tcp(error.into()))?;
        Ok(Box::new(stream.into_inner()))
    }
}
