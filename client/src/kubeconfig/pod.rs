//! What a kubelet gives a pod to reach its own cluster.

use std::env;
use std::path::Path;

use super::files::Files;
use super::format::{Cluster, FileName, Text, User};

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
const AUTHORITY: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";
const NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

pub struct Account {
    pub cluster: Cluster,
    pub user: User,
    pub namespace: Text,
}

/// `None` outside a pod, and in a pod without a token.
pub fn account(files: &mut Files) -> Option<Account> {
    let host = variable("KUBERNETES_SERVICE_HOST")?;
    let port = variable("KUBERNETES_SERVICE_PORT")?;
    if !Path::new(TOKEN).is_file() {
        return None;
    }
    let server = match host.contains(':') {
        true => format!("https://[{host}]:{port}"),
        false => format!("https://{host}:{port}"),
    };
    let mut cluster = Cluster {
        server: Text::from(&*server),
        ..Cluster::default()
    };
    // Without it, the system's authorities count.
    if Path::new(AUTHORITY).exists() {
        cluster.certificate_authority = FileName::from(Text::from(AUTHORITY));
    }
    let user = User {
        token_file: FileName::from(Text::from(TOKEN)),
        ..User::default()
    };
    let namespace = variable("POD_NAMESPACE").or_else(|| {
        let content = files.read(Path::new(NAMESPACE)).ok()?;
        Some(String::from_utf8_lossy(&content).trim().to_owned())
    });
    Some(Account {
        cluster,
        user,
        namespace: namespace.into(),
    })
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
