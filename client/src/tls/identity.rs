//! The client's certificate and key.

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::AuthInfo;
use openssl::pkey::{PKey, Private};
use openssl::ssl::SslContextBuilder;
use openssl::x509::X509;
use secrecy::ExposeSecret;

use super::SettingsError;

/// Both in PEM.
#[derive(Clone, PartialEq)]
pub struct Identity {
    /// The client's own comes first.
    pub certificates: Vec<u8>,
    pub key: Vec<u8>,
}

impl Identity {
    /// The loader has put the content of any file into the settings.
    pub fn of(user: &AuthInfo) -> Result<Option<Self>, SettingsError> {
        let (Some(certificates), Some(key)) =
            (&user.client_certificate_data, &user.client_key_data)
        else {
            return Ok(None);
        };
        let decode = |data| {
            BASE64_STANDARD
                .decode(data)
                .map_err(|_| SettingsError::Unreadable)
        };
        Ok(Some(Self {
            certificates: decode(certificates.as_str())?,
            key: decode(key.expose_secret())?,
        }))
    }

    pub(super) fn install(&self, context: &mut SslContextBuilder) -> Result<(), SettingsError> {
        let mut chain = X509::stack_from_pem(&self.certificates)
            .into_iter()
            .flatten();
        let own = chain.next().ok_or(SettingsError::Unreadable)?;
        let key = self.key()?;
        if !own.public_key().is_ok_and(|public| public.public_eq(&key)) {
            return Err(SettingsError::WrongKey);
        }
        context
            .set_certificate(&own)
            .and_then(|()| context.set_private_key(&key))
            .and_then(|()| chain.try_for_each(|issuer| context.add_extra_chain_cert(issuer)))
            .map_err(SettingsError::Unusable)
    }

    /// In PKCS #1, SEC 1 or PKCS #8, among any other blocks.
    fn key(&self) -> Result<PKey<Private>, SettingsError> {
        let mut problem = SettingsError::Unreadable;
        // Without a callback, OpenSSL would ask for the passphrase on the terminal.
        let key = PKey::private_key_from_pem_callback(&self.key, |_| {
            problem = SettingsError::EncryptedKey;
            Ok(0)
        });
        key.map_err(|_| problem)
    }
}
