//! A `kube::Client` on this crate's connections. It speaks HTTP/1.1, which port-forwards need.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::HeaderValue;
use http::header::AUTHORIZATION;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::ConfigExt;
use kube::client::middleware::ExtraHeadersLayer;
use kube::config::AuthInfo;
use secrecy::ExposeSecret;
use tower::{BoxError, ServiceBuilder, service_fn};

use crate::connect::{self, Connector, Settings, SettingsError, Stream};
use crate::credentials::secrets;
use crate::tls::Offer;

const CONNECT_PATIENCE: Duration = Duration::from_secs(30);

/// The settings must name no file and no plugin. Needs a Tokio runtime. The client retries nothing.
pub fn client(mut config: kube::Config) -> Result<kube::Client, SettingsError> {
    let settings = Settings::new(&config)?;
    let patience = config.connect_timeout.unwrap_or(CONNECT_PATIENCE);
    let connector = Arc::new(Connector::new(settings, HttpConnector::new(), patience)?);
    let connect = service_fn(move |_| {
        let connector = connector.clone();
        Box::pin(async move {
            let connection = connector.connect(Offer::Http1).await?;
            Ok::<_, connect::Error>(Pooled(TokioIo::new(connection.stream)))
        })
    });
    let http = Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(connect);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .layer(headers(&mut config)?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, config.default_namespace))
}

/// Adds the token or the password to each request, and whom to impersonate.
///
/// `kube`'s layer for the token would bring its own way to run plugins into the program.
pub fn headers(config: &mut kube::Config) -> Result<ExtraHeadersLayer, SettingsError> {
    if let Some(text) = authorization(&config.auth_info) {
        let mut value = HeaderValue::try_from(text).map_err(|_| SettingsError::Header)?;
        value.set_sensitive(true);
        config.headers.push((AUTHORIZATION, value));
    }
    let layer = config.extra_headers_layer();
    layer.map_err(|_| SettingsError::Header)
}

fn authorization(user: &AuthInfo) -> Option<String> {
    if let Some(token) = &user.token {
        return Some(format!("Bearer {}", token.expose_secret()));
    }
    let name = user.username.as_ref()?;
    let password = user.password.as_ref().map_or("", |p| p.expose_secret());
    Some(secrets::basic(name, password))
}

/// A stream with the trait that hyper's pool asks for.
struct Pooled(TokioIo<Stream>);

impl Connection for Pooled {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Pooled {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl Write for Pooled {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
