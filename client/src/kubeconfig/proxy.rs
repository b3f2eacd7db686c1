//! The proxy through which a server is reached.

use http::Uri;
use kube::config::Kubeconfig;
use serde_json::json;

use crate::Caller;

const FIX: &str = "must be a URL that begins with http://, https:// or socks5://";

/// `proxy-url` is used whatever NO_PROXY says.
pub fn parse(text: &str) -> Result<Uri, String> {
    let url = text.parse().ok().filter(is_proxy);
    url.ok_or_else(|| format!("`proxy-url` {FIX}"))
}

/// What HTTPS_PROXY and NO_PROXY say. On a node they are meant for other traffic than the agent's.
pub fn from_environment(server: &Uri, caller: Caller) -> Result<Option<Uri>, String> {
    if caller == Caller::Agent {
        return Ok(None);
    }
    // `kube` reads these variables only while it loads a kubeconfig.
    let kubeconfig = json!({
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": server.to_string()}}],
    });
    let kubeconfig: Kubeconfig = serde_json::from_value(kubeconfig).expect("a kubeconfig");
    match kube::Config::try_from(kubeconfig) {
        Ok(config) if config.proxy_url.iter().all(is_proxy) => Ok(config.proxy_url),
        _ => Err(format!("HTTPS_PROXY {FIX}, and NO_PROXY a list of hosts")),
    }
}

fn is_proxy(url: &Uri) -> bool {
    let has_host = url.host().is_some_and(|host| !host.is_empty());
    let scheme = url.scheme_str().unwrap_or_default();
    has_host && matches!(scheme, "http" | "https" | "socks5" | "socks5h")
}
