//! Says in plain words why a server's certificate was refused.

use std::fmt;
use std::net::IpAddr;

use openssl::ssl::SslRef;
use openssl::x509::{GeneralNameRef, X509, X509Ref, X509VerifyResult};
use openssl_sys as codes;

use super::ServerName;

const NAMES_SHOWN: usize = 12;

#[derive(Debug)]
pub struct Refusal {
    verdict: X509VerifyResult,
    expected: ServerName,
    /// As the server sent it, with its own certificate first.
    chain: Vec<X509>,
}

impl Refusal {
    pub(super) fn new(ssl: &SslRef, expected: &ServerName) -> Self {
        let chain = ssl.peer_cert_chain().into_iter().flatten();
        Self {
            verdict: ssl.verify_result(),
            expected: expected.clone(),
            chain: chain.map(X509Ref::to_owned).collect(),
        }
    }

    pub(super) fn chain(&self) -> &[X509] {
        &self.chain
    }

    pub(super) fn is_stranger(&self) -> bool {
        matches!(
            self.verdict.as_raw(),
            codes::X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT
                | codes::X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY
                | codes::X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE
                | codes::X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT
                | codes::X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN
                | codes::X509_V_ERR_CERT_SIGNATURE_FAILURE
        )
    }

    fn write_names(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.chain.first().and_then(|own| own.subject_alt_names());
        let mut names: Vec<_> = names.iter().flatten().filter_map(show).collect();
        if names.is_empty() {
            return f
                .write_str("it has no subject alternative name, and a Common Name does not count");
        }
        if names.len() > NAMES_SHOWN {
            names.truncate(NAMES_SHOWN);
            names.push("others".to_owned());
        }
        let names = names.join(", ");
        write!(
            f,
            "it is for {names} (use one as the address, or as `tls-server-name`)"
        )
    }
}

/// The names are a stranger's text.
fn show(name: &GeneralNameRef) -> Option<String> {
    if let Some(name) = name.dnsname() {
        return Some(format!("{name:.253}").escape_debug().to_string());
    }
    let bytes = name.ipaddress()?;
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    Some(ip.ok()?.to_string())
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("its certificate")?;
        match self.verdict.as_raw() {
            _ if self.is_stranger() => f.write_str(
                " is signed by an unknown authority (give the right one as `certificate-authority`)",
            ),
            codes::X509_V_ERR_HOSTNAME_MISMATCH | codes::X509_V_ERR_IP_ADDRESS_MISMATCH => {
                write!(f, " is not valid for {}: ", self.expected)?;
                self.write_names(f)
            }
            codes::X509_V_ERR_CERT_HAS_EXPIRED => {
                f.write_str(", or its authority's, has expired (or this machine's clock is wrong)")
            }
            codes::X509_V_ERR_CERT_NOT_YET_VALID => f.write_str(
                ", or its authority's, is not valid yet (or this machine's clock is wrong)",
            ),
            codes::X509_V_ERR_INVALID_PURPOSE => f.write_str(" is not meant for a server"),
            _ => write!(f, " is refused: {}", self.verdict.error_string()),
        }
    }
}

impl std::error::Error for Refusal {}
