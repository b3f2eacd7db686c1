//! What a pod's container says: its log, and the output of a command.

use k8s_openapi::api::core::v1 as core;
use kube::api::{Api, AttachParams, LogParams};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::pod::Pod;
use super::{Cluster, access};
use crate::error::Result;

pub struct Output {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Cluster {
    /// That of its first container.
    pub async fn log(&self, pod: &Pod) -> Result<String> {
        self.log_with(pod, LogParams::default()).await
    }

    pub async fn log_with(&self, pod: &Pod, parameters: LogParams) -> Result<String> {
        let mut access = access::<core::Pod>("get", Some(&self.namespace));
        access.resource += "/log";
        let parameters = LogParams {
            container: pod.containers.first().cloned(),
            ..parameters
        };
        self.attempt(access, self.pods().logs(&pod.id.name, &parameters))
            .await
    }

    pub async fn exec(&self, pod: &str, command: &[&str]) -> Result<Output> {
        let mut access = access::<core::Pod>("create", Some(&self.namespace));
        access.resource += "/exec";
        let work = async {
            let words = command.iter().copied();
            let mut process = self
                .pods()
                .exec(pod, words, &AttachParams::default())
                .await?;
            let status = process.take_status().expect("it is taken once");
            let (stdout, stderr, status) =
                tokio::join!(read(process.stdout()), read(process.stderr()), status);
            let broken = || kube::Error::Service("the stream broke off".into());
            Ok(Output {
                succeeded: status.ok_or_else(broken)?.status.as_deref() == Some("Success"),
                stdout,
                stderr,
            })
        };
        self.attempt(access, work).await
    }

    pub(super) fn pods(&self) -> Api<core::Pod> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut stream) = stream {
        // A stream that breaks has no status either.
        let _ = stream.read_to_end(&mut bytes).await;
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
