//! The certificates that a server's must lead to.

use std::sync::LazyLock;

use openssl::asn1::Asn1Time;
use openssl::error::ErrorStack;
use openssl::x509::X509;
use openssl::x509::store::{X509Store, X509StoreBuilder};
use rustls_pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};

use super::SettingsError;

#[derive(Clone)]
pub struct Authorities(Vec<X509>);

impl Authorities {
    pub fn given(encoded: &[Vec<u8>]) -> Result<Self, SettingsError> {
        let authorities = Self::read(encoded);
        if authorities.0.is_empty() {
            return Err(SettingsError::NoAuthority);
        }
        Ok(authorities)
    }

    /// Read once, as in Go. `SSL_CERT_FILE` and `SSL_CERT_DIR` name others.
    pub fn of_system() -> Self {
        static SYSTEM: LazyLock<Authorities> =
            LazyLock::new(|| Authorities::read(&rustls_native_certs::load_native_certs().certs));
        SYSTEM.clone()
    }

    /// One entry that makes no sense does not spoil a bundle.
    fn read(encoded: &[impl AsRef<[u8]>]) -> Self {
        let read = encoded.iter().map(|der| X509::from_der(der.as_ref()));
        Self(read.flatten().collect())
    }

    pub fn all(&self) -> &[X509] {
        &self.0
    }

    /// The server's own certificate, if webpki finds a path from it to an authority.
    ///
    /// Like Go, webpki tries every issuer of the right name. OpenSSL tries only the likeliest, and
    /// none if the certificate has its issuer's name, or gives the serial number of an earlier issue.
    pub fn vouch_for(&self, chain: &[X509]) -> Option<X509> {
        let now = Asn1Time::days_from_now(0).ok()?;
        let is_valid = |it: &&X509| it.not_before() <= now && now <= it.not_after();
        let authorities = encode(self.0.iter().filter(is_valid));
        let anchors = authorities.iter().map(webpki::anchor_from_trusted_cert);
        let anchors: Vec<_> = anchors.flatten().collect();
        let (own, intermediates) = chain.split_first()?;
        let encoded = own.to_der().ok()?.into();
        let certificate = EndEntityCert::try_from(&encoded).ok()?;
        let intermediates = encode(intermediates.iter());
        let path = certificate.verify_for_usage(
            webpki::ALL_VERIFICATION_ALGS,
            &anchors,
            &intermediates,
            UnixTime::now(),
            KeyUsage::server_auth(),
            None,
            None,
        );
        path.is_ok().then(|| own.clone())
    }
}

fn encode<'a>(certificates: impl Iterator<Item = &'a X509>) -> Vec<CertificateDer<'static>> {
    let encoded = certificates.flat_map(|certificate| certificate.to_der());
    encoded.map(CertificateDer::from).collect()
}

pub fn store(authorities: &[X509]) -> Result<X509Store, ErrorStack> {
    let mut store = X509StoreBuilder::new()?;
    for authority in authorities {
        store.add_cert(authority.clone())?;
    }
    Ok(store.build())
}
