//! TLS by OpenSSL, set up to take the certificates that Go takes.
//!
//! rustls will not do: it refuses a version 1 certificate, and an authority's own as the server's.

mod authorities;
mod identity;
mod refusal;

use std::net::IpAddr;
use std::pin::Pin;

use openssl::error::ErrorStack;
use openssl::ssl::{Ssl, SslContext, SslMethod, SslMode, SslOptions, SslVerifyMode, SslVersion};
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use openssl::x509::{X509, X509ExtendedKeyUsage, X509StoreContextRef, X509VerifyResult};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_openssl::SslStream;

use self::authorities::Authorities;
pub use self::identity::Identity;
pub use self::refusal::Refusal;

/// Those that Go offers with TLS 1.2.
const CIPHERS: &str = "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES+SHA1";

/// As in Go, SHA-1 signatures and RSA keys under 1,024 bits are refused. Distributions ask for more.
const SECURITY_LEVEL: u32 = 1;

/// No message quotes a certificate or a key.
#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("the certificate authority holds no certificate that can be read")]
    NoAuthority,
    #[error("the client certificate or its key is not valid PEM")]
    Unreadable,
    #[error("the client key is encrypted: give it without a passphrase")]
    EncryptedKey,
    #[error("the client key does not belong to the client certificate")]
    WrongKey,
    #[error("cannot use the client certificate: {}", reason(.0))]
    Unusable(ErrorStack),
    #[error("`tls-server-name`, or else the server's name, is no host name or IP address")]
    ServerName,
    #[error("cannot set up TLS: {}", reason(.0))]
    Library(ErrorStack),
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Refused(Refusal),
    #[error("the TLS handshake failed: {0}")]
    Failed(String),
}

impl From<ErrorStack> for HandshakeError {
    fn from(errors: ErrorStack) -> Self {
        Self::Failed(reason(&errors).to_owned())
    }
}

/// OpenSSL's full messages are mostly codes and the names of its source files.
fn reason(errors: &ErrorStack) -> &'static str {
    let reason = errors.errors().iter().find_map(|error| error.reason());
    reason.unwrap_or("OpenSSL gives no reason")
}

/// The name that a server's certificate must have.
#[derive(Clone, Debug, PartialEq)]
pub enum ServerName {
    Ip(IpAddr),
    Dns(String),
}

impl ServerName {
    pub fn parse(host: &str) -> Result<Self, SettingsError> {
        if let Ok(ip) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            return Ok(Self::Ip(ip.to_canonical()));
        }
        let name = host.trim_end_matches('.');
        // To OpenSSL an empty name matches any certificate, and a leading dot any subdomain.
        let is_pattern = name.is_empty() || name.starts_with('.');
        if is_pattern || !name.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(SettingsError::ServerName);
        }
        Ok(Self::Dns(name.to_owned()))
    }
}

impl std::fmt::Display for ServerName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Dns(name) => name.fmt(f),
        }
    }
}

/// What a client offers to speak.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offer {
    Http1,
    Http2OrHttp1,
}

/// Equal settings make connections that can stand in for each other.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// In DER. `None` stands for the system's.
    pub authorities: Option<Vec<Vec<u8>>>,
    pub identity: Option<Identity>,
    pub skips_verification: bool,
}

pub struct Tls {
    context: SslContext,
    /// `None` if the server is not verified.
    authorities: Option<Authorities>,
}

impl Tls {
    pub fn new(settings: &Settings) -> Result<Self, SettingsError> {
        let mut context = context().map_err(SettingsError::Library)?;
        if let Some(identity) = &settings.identity {
            identity.install(&mut context)?;
        }
        let authorities = match &settings.authorities {
            _ if settings.skips_verification => None,
            Some(given) => Some(Authorities::given(given)?),
            None => Some(Authorities::of_system()),
        };
        if authorities.is_some() {
            context.set_verify_callback(SslVerifyMode::PEER, |is_valid, store| {
                is_valid || is_usage_that_go_takes(store)
            });
        }
        Ok(Self {
            context: context.build(),
            authorities,
        })
    }

    /// Makes a connection with `dial`, and returns it once the server has proved its name.
    pub(crate) async fn connect<S, E, F>(
        &self,
        dial: impl Fn() -> F,
        name: &ServerName,
        offer: Offer,
    ) -> Result<SslStream<S>, E>
    where
        S: AsyncRead + AsyncWrite + Unpin,
        E: From<HandshakeError>,
        F: Future<Output = Result<S, E>>,
    {
        let all = self.authorities.as_ref().map_or(&[][..], Authorities::all);
        let mut outcome = self.handshake(dial().await?, all, name, offer).await;
        if let (Err(HandshakeError::Refused(refusal)), Some(authorities)) =
            (&outcome, &self.authorities)
            && refusal.is_stranger()
            && let Some(own) = authorities.vouch_for(refusal.chain())
        {
            // OpenSSL still checks the name, and that the server has the certificate's key.
            outcome = self.handshake(dial().await?, &[own], name, offer).await;
        }
        Ok(outcome?)
    }

    async fn handshake<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: S,
        authorities: &[X509],
        name: &ServerName,
        offer: Offer,
    ) -> Result<SslStream<S>, HandshakeError> {
        let mut ssl = Ssl::new(&self.context)?;
        ssl.set_verify_cert_store(authorities::store(authorities)?)?;
        ssl.set_alpn_protos(match offer {
            Offer::Http1 => b"\x08http/1.1",
            Offer::Http2OrHttp1 => b"\x02h2\x08http/1.1",
        })?;
        expect_name(&mut ssl, name)?;
        let mut stream = SslStream::new(ssl, stream)?;
        let Err(error) = Pin::new(&mut stream).connect().await else {
            return Ok(stream);
        };
        let ssl = stream.ssl();
        if self.authorities.is_some() && ssl.verify_result() != X509VerifyResult::OK {
            return Err(HandshakeError::Refused(Refusal::new(ssl, name)));
        }
        Err(HandshakeError::Failed(
            match (error.ssl_error().map(reason), error.io_error()) {
                (Some("wrong version number"), _) => "the server does not speak TLS".to_owned(),
                (Some(reason), _) => reason.to_owned(),
                (None, Some(error)) => error.to_string(),
                (None, None) => "the server closed the connection".to_owned(),
            },
        ))
    }
}

/// Not by `SslConnector`, which reads the system's authorities even if others are given.
fn context() -> Result<openssl::ssl::SslContextBuilder, ErrorStack> {
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    context.set_security_level(SECURITY_LEVEL);
    context.set_cipher_list(CIPHERS)?;
    // HTTP's own framing shows whether a body was cut short.
    context.set_options(SslOptions::NO_RENEGOTIATION | SslOptions::IGNORE_UNEXPECTED_EOF);
    // A write that had to wait may come again from another buffer.
    context.set_mode(SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE);
    // One system call for a record, instead of two.
    context.set_read_ahead(true);
    Ok(context)
}

fn expect_name(ssl: &mut Ssl, name: &ServerName) -> Result<(), ErrorStack> {
    if let ServerName::Dns(name) = name {
        ssl.set_hostname(name)?;
    }
    let checks = ssl.param_mut();
    // Any certificate that is given counts as an authority: also an intermediate, or the server's own.
    checks.set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    checks
        .set_hostflags(X509CheckFlags::NEVER_CHECK_SUBJECT | X509CheckFlags::NO_PARTIAL_WILDCARDS);
    match name {
        ServerName::Ip(ip) => checks.set_ip(*ip),
        ServerName::Dns(name) => checks.set_host(name),
    }
}

/// Go judges what a certificate is for by its extended key usage alone, where "any" counts too.
/// OpenSSL goes on with its other checks, such as whether each issuer is an authority.
fn is_usage_that_go_takes(store: &mut X509StoreContextRef) -> bool {
    let for_servers = X509ExtendedKeyUsage::SSL_SERVER | X509ExtendedKeyUsage::ANYEKU;
    let is_for_servers = store.current_cert().is_some_and(|certificate| {
        let usage = certificate.extended_key_usage();
        usage.is_none_or(|usage| usage.intersects(for_servers))
    });
    if store.error().as_raw() != openssl_sys::X509_V_ERR_INVALID_PURPOSE || !is_for_servers {
        return false;
    }
    store.set_error(X509VerifyResult::OK);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_name_is_never_a_pattern() {
        for (host, expected) in [
            ("api.example.", Some("api.example")),
            ("[2001:db8::1]", Some("2001:db8::1")),
            ("::ffff:192.0.2.1", Some("192.0.2.1")),
            ("", None),
            (".", None),
            (".example", None),
            ("api\0.example", None),
        ] {
            let name = ServerName::parse(host).ok().map(|name| name.to_string());
            assert_eq!(name.as_deref(), expected, "{host:?}");
        }
    }
}
