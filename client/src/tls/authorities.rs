//! The certificates that a server's must lead to.

use std::sync::LazyLock;

use openssl::error::ErrorStack;
use openssl::x509::store::{X509Store, X509StoreBuilder};
use openssl::x509::{X509, X509NameRef};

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

    /// Those that share their name with another, as an old and a new one do during a rotation.
    pub fn namesakes(&self) -> Vec<&X509> {
        let has_namesake = |authority: &&X509| {
            let names = self.0.iter().map(|other| other.subject_name());
            let same = names.filter(|name| is_same(name, authority.subject_name()));
            same.count() > 1
        };
        self.0.iter().filter(has_namesake).collect()
    }
}

pub fn is_same(a: &X509NameRef, b: &X509NameRef) -> bool {
    a.try_cmp(b).is_ok_and(|order| order.is_eq())
}

pub fn store(authorities: &[X509]) -> Result<X509Store, ErrorStack> {
    let mut store = X509StoreBuilder::new()?;
    for authority in authorities {
        store.add_cert(authority.clone())?;
    }
    Ok(store.build())
}
