//! The proxy through which a server is reached.

use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

use crate::Caller;
use crate::connect::server_address;

const FIX: &str = "must be a URL that begins with http://, https:// or socks5://";

/// `name` is that of the field or the variable.
pub fn parse(name: &str, text: &str) -> Result<Uri, String> {
    let url = text.parse().ok().filter(is_proxy);
    url.ok_or_else(|| format!("{name} {FIX}"))
}

/// What the variables say to Go. On a node they are meant for other traffic than the agent's.
pub fn from_environment(server: &Uri, caller: Caller) -> Result<Option<Uri>, String> {
    match caller {
        Caller::Agent => Ok(None),
        Caller::Kubectl => from_variables(server, |name| std::env::var(name).ok()),
    }
}

fn from_variables(
    server: &Uri,
    read: impl Fn(&str) -> Option<String>,
) -> Result<Option<Uri>, String> {
    let variable = |name: &str| {
        let spellings = [read(name), read(&name.to_lowercase())];
        spellings.into_iter().flatten().find(|it| !it.is_empty())
    };
    let name = match server.scheme_str() {
        Some("http") => "HTTP_PROXY",
        _ => "HTTPS_PROXY",
    };
    let no_proxy = variable("NO_PROXY").unwrap_or_default();
    let Some(mut text) = variable(name).filter(|_| !is_exempt(server, &no_proxy)) else {
        return Ok(None);
    };
    if !text.contains("://") {
        text.insert_str(0, "http://");
    }
    parse(name, &text).map(Some)
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let port = server_address(server).map(|address| format!(":{}", address.port));
    // Go also reads `*.example.com` and `example.com:6443`.
    let simplify = |entry: &str| {
        let entry = entry.strip_suffix(port.as_ref().ok()?).unwrap_or(entry);
        Some(entry.trim_matches(['[', ']']).replacen("*.", ".", 1))
    };
    let entries = no_proxy.split(',').map(str::trim).filter_map(simplify);
    let mut entries: Vec<_> = entries.filter(|entry| !entry.is_empty()).collect();
    if entries.iter().any(|entry| entry == "*") {
        return true;
    }
    entries.push("localhost,127.0.0.0/8,::1".to_owned());
    let matcher = Matcher::builder().all("http://any").no(entries.join(","));
    matcher.build().intercept(server).is_none()
}

fn is_proxy(url: &Uri) -> bool {
    let has_host = url.host().is_some_and(|host| !host.is_empty());
    let scheme = url.scheme_str().unwrap_or_default();
    has_host && matches!(scheme, "http" | "https" | "socks5" | "socks5h")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_count_as_in_go() {
        const API: &str = "https://api.example.com:6443";
        for (server, no_proxy, expected) in [
            (API, "", Some("http://secure:3128/")),
            ("http://api.example.com", "", Some("socks5://plain/")),
            ("https://127.0.0.1:6443", "", None),
            ("https://[::1]", "", None),
            ("https://localhost", "", None),
            (API, "other,", Some("http://secure:3128/")),
            (API, "other, example.com", None),
            (API, "*.example.com", None),
            (API, "api.example.com:6443", None),
            (API, "api.example.com:443", Some("http://secure:3128/")),
            ("https://10.0.0.1", "10.0.0.0/8", None),
            ("https://10.0.0.1", "*", None),
        ] {
            let read = |name: &str| match name {
                "https_proxy" => Some("secure:3128".to_owned()),
                "HTTP_PROXY" => Some("socks5://plain".to_owned()),
                "NO_PROXY" => Some(no_proxy.to_owned()),
                _ => None,
            };
            let proxy = from_variables(&server.parse().unwrap(), read).unwrap();
            let proxy = proxy.map(|url| url.to_string());
            assert_eq!(proxy.as_deref(), expected, "{server} {no_proxy}");
        }
    }
}
