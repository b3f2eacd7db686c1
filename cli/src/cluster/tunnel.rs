//! A port-forward to one port of a pod.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use kube::api::Portforwarder;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{Cluster, access};
use crate::error::Result;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub struct Tunnel {
    pub stream: Box<dyn Duplex>,
    /// Why the node could not connect to the port. The stream itself just ends.
    pub refusal: BoxFuture<'static, Option<String>>,
    pub guard: Guard,
}

/// Ends the port-forward when it is dropped.
pub struct Guard(Portforwarder);

impl Cluster {
    pub async fn tunnel(&self, pod: &str, port: u16) -> Result<Tunnel> {
        let mut access = access::<Pod>("get", Some(&self.namespace));
        access.resource += "/portforward";
        let pods = self.pods();
        let mut forwarder = self.attempt(access, pods.portforward(pod, &[port])).await?;
        let ends = forwarder.take_stream(port).zip(forwarder.take_error(port));
        let (stream, refusal) = ends.expect("the port that was asked for");
        Ok(Tunnel {
            stream: Box::new(stream),
            refusal: refusal.boxed(),
            guard: Guard(forwarder),
        })
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.abort();
    }
}
