//! HTTP and TLS for one set of credentials.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use kube::client::{ConfigExt, RustlsTlsError};
use secrecy::ExposeSecret;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder};

use super::kubeconfig;

pub type Service = BoxCloneSyncService<Request<Full<Bytes>>, Response<Incoming>, BoxError>;

pub struct Transport {
    pub server: Uri,
    /// Keeps a connection for the next request. A connection is driven by the thread that opened
    /// it, so only one thread may use this, or its watches would wait for another's work.
    pub pooled: Service,
    pub unpooled: Service,
}

impl Transport {
    /// The settings must name no file and no plugin. The error quotes none of them.
    pub fn new(mut settings: kube::Config) -> Result<Self, String> {
        if let Some(token) = &mut settings.auth_info.token {
            let trimmed = token.expose_secret().trim();
            // `kube` would panic.
            if HeaderValue::from_str(trimmed).is_err() {
                return Err("the token has a line break or a control character".to_owned());
            }
            *token = trimmed.to_owned().into();
        }
        Self::build(settings).map_err(|error| match error {
            kube::Error::RustlsTls(RustlsTlsError::InvalidIdentityPem(_)) => {
                "the client certificate or its key is not valid PEM".to_owned()
            }
            kube::Error::RustlsTls(error) => error.to_string(),
            other => {
                let cause = std::error::Error::source(&other).and_then(|e| e.downcast_ref());
                cause.map_or_else(|| other.to_string(), kubeconfig::describe)
            }
        })
    }

    fn build(settings: kube::Config) -> Result<Self, kube::Error> {
        let https = settings.rustls_https_connector_with_connector(tcp())?;
        let service = |idle_connections| {
            let http = Client::builder(TokioExecutor::new())
                // A list would grow the buffer to 400 KiB, which the watch after it would keep.
                .http1_max_buf_size(32 << 10)
                .pool_max_idle_per_host(idle_connections)
                .build(https.clone());
            let service = ServiceBuilder::new()
                .layer(settings.base_uri_layer())
                .option_layer(settings.auth_layer()?)
                .layer(settings.extra_headers_layer()?)
                .map_err(BoxError::from)
                .service(http);
            Ok::<_, kube::Error>(Service::new(service))
        };
        Ok(Self {
            pooled: service(1)?,
            unpooled: service(0)?,
            server: settings.cluster_url,
        })
    }
}

/// `kube`'s own connector has no keepalive, and would wait minutes on a dead peer.
fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    tcp.set_keepalive(Some(Duration::from_secs(5)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(2)));
    tcp.set_keepalive_retries(Some(3));
    tcp.set_tcp_user_timeout(Some(Duration::from_secs(11)));
    tcp
}
