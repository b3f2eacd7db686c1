//! What one set of credentials makes of a request, and how it connects.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use kube::client::ConfigExt;
use sluice_client::api;
use sluice_client::connect::{Connector, Settings, SettingsError};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, ServiceExt};

use super::connections::Request;

/// A relay that hangs still accepts connections.
const CONNECT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Transport {
    pub server: Uri,
    pub connector: Arc<Connector>,
    complete: BoxCloneSyncService<Request, Request, Infallible>,
}

impl Transport {
    /// The settings must name no file and no plugin. The error quotes none of them.
    pub fn new(mut settings: kube::Config) -> Result<Self, SettingsError> {
        let connector = Connector::new(Settings::new(&settings)?, tcp(), CONNECT_PATIENCE)?;
        let headers = api::headers(&mut settings)?;
        let complete = ServiceBuilder::new()
            .layer(settings.base_uri_layer())
            .layer(headers)
            .service_fn(|request| ready(Ok(request)));
        Ok(Self {
            server: settings.cluster_url,
            connector: Arc::new(connector),
            complete: BoxCloneSyncService::new(complete),
        })
    }

    /// Gives a request for a path its whole URL, and the credentials.
    pub async fn complete(&self, request: Request) -> Request {
        let Ok(request) = self.complete.clone().oneshot(request).await;
        request
    }
}

/// Keepalives find one dead connection among those of HTTP/1.1. On HTTP/2, the pings come first.
fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.set_connect_timeout(Some(Duration::from_secs(5)));
    tcp.set_keepalive(Some(Duration::from_secs(7)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(2)));
    tcp.set_keepalive_retries(Some(2));
    tcp.set_tcp_user_timeout(Some(Duration::from_secs(11)));
    tcp
}
