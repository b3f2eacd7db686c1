//! A tunnel through an HTTP or SOCKS5 proxy. Either kind looks up the server's name itself.

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{Request, StatusCode, Uri};
use http_body_util::Empty;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio_socks::tcp::Socks5Stream;
use tower::BoxError;

use super::{Address, Peer, SettingsError, Stream};
use crate::credentials::secrets;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Http,
    Socks5,
}

#[derive(Clone, PartialEq)]
struct Login {
    user: String,
    password: String,
}

#[derive(Clone, PartialEq)]
pub struct Proxy {
    pub(super) peer: Peer,
    protocol: Protocol,
    login: Option<Login>,
}

impl Proxy {
    pub fn new(url: &Uri, config: &kube::Config) -> Result<Self, SettingsError> {
        let (protocol, default_port) = match url.scheme_str() {
            Some("http") => (Protocol::Http, 80),
            Some("https") => (Protocol::Http, 443),
            Some("socks5" | "socks5h") => (Protocol::Socks5, 1080),
            _ => return Err(SettingsError::ProxyScheme),
        };
        // A password with a slash would pass for a port and a path, and show in messages.
        let rest = url.path_and_query().map_or("", |rest| rest.as_str());
        let address = Address::of(url, default_port).filter(|_| !rest.contains('@'));
        Ok(Self {
            peer: Peer::new(address.ok_or(SettingsError::ProxyAddress)?, url, config)?,
            protocol,
            login: login(url),
        })
    }

    /// Takes a connection to the proxy, and returns one to the server.
    pub async fn tunnel(&self, stream: Stream, server: &Address) -> Result<Stream, BoxError> {
        match self.protocol {
            Protocol::Http => self.http_tunnel(stream, server).await,
            Protocol::Socks5 => self.socks_tunnel(stream, server).await,
        }
    }

    async fn http_tunnel(&self, stream: Stream, server: &Address) -> Result<Stream, BoxError> {
        let target = server.to_string();
        let mut request = Request::connect(&target).header(HOST, &target);
        if let Some(Login { user, password }) = &self.login {
            request = request.header(PROXY_AUTHORIZATION, secrets::basic(user, password));
        }
        let request = request.body(Empty::<Bytes>::new())?;
        let (mut sender, connection) = hyper::client::conn::http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await?;
        match response.status() {
            StatusCode::OK => Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?))),
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                Err("it answered 407: give the right user and password in its URL".into())
            }
            other => Err(format!("it answered {other}").into()),
        }
    }

    async fn socks_tunnel(&self, stream: Stream, server: &Address) -> Result<Stream, BoxError> {
        let target = (server.host(), server.port);
        let tunnel = match &self.login {
            Some(Login { user, password }) => {
                Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await
            }
            None => Socks5Stream::connect_with_socket(stream, target).await,
        };
        Ok(tunnel?.into_inner())
    }
}

fn login(url: &Uri) -> Option<Login> {
    let (login, _) = url.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some(Login {
        user: decode(user),
        password: decode(password),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_an_address_without_its_secrets_or_is_refused() {
        let config = kube::Config::new(Uri::from_static("https://api"));
        for (url, expected) in [
            ("http://proxy", Some("proxy:80")),
            ("https://me:hush@proxy/", Some("proxy:443")),
            ("socks5://[2001:db8::1]", Some("[2001:db8::1]:1080")),
            ("socks5h://me@proxy:9", Some("proxy:9")),
            ("http://me:12/hush@proxy", None),
            ("http://proxy:99999", None),
            ("ftp://proxy", None),
            ("proxy:3128", None),
        ] {
            let proxy = Proxy::new(&Uri::from_static(url), &config).ok();
            let address = proxy.map(|proxy| proxy.peer.address.to_string());
            assert_eq!(address.as_deref(), expected, "{url}");
        }
    }
}
