//! The API server's URL, from a flag or a kubeconfig.

use http::Uri;

/// `kube` panics if a request's path, joined to the server's, is too long for a URL.
const LONGEST: usize = 4096;

/// Returns a URL that is safe to show: without a user, a password or a query, none of which is
/// ever sent. A bare `host:port` stands for HTTPS.
pub fn parse(text: &str) -> Result<Uri, &'static str> {
    const FIX: &str = "give a URL such as https://192.168.0.1:6443";
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // A password with one of those characters would pass for a port and a path.
    if tail.contains('@') || text.len() > LONGEST {
        return Err(FIX);
    }
    let address = authority.rsplit('@').next().unwrap_or_default();
    let address = address.strip_suffix(':').unwrap_or(address);
    let path = tail.split(['?', '#']).next().unwrap_or_default();
    let path = path.replace(' ', "%20");
    let url: Uri = format!("{scheme}://{address}{path}")
        .parse()
        .map_err(|_| FIX)?;
    let host = url.host().unwrap_or_default();
    let is_http = matches!(url.scheme_str(), Some("http" | "https"));
    let has_bad_port = address != host && url.port_u16().is_none();
    if !is_http || host.is_empty() || has_bad_port {
        return Err(FIX);
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_loses_its_secrets_or_is_refused() {
        for (text, expected) in [
            ("10.0.0.1:6443", Some("https://10.0.0.1:6443/")),
            ("http://[::1]", Some("http://[::1]/")),
            ("https://api/k8s/c-1", Some("https://api/k8s/c-1")),
            ("HTTPS://api:/a b", Some("https://api/a%20b")),
            (&format!("https://api/{}", "a".repeat(65_500)), None),
            ("https://me:hush@api:1", Some("https://api:1/")),
            ("me:h@u sh@api", Some("https://api/")),
            ("https://api/?token=hush", Some("https://api/")),
            ("https://me:12/hush@api", None),
            ("https://me:12#hush@api", None),
            ("https://me:hush", None),
            ("https:/me:hush@api", None),
            ("ftp://api", None),
            ("https://", None),
        ] {
            let url = parse(text).ok().map(|url| url.to_string());
            assert_eq!(url.as_deref(), expected, "{text}");
        }
    }
}
