//! Makes certificates, also of kinds that no careful library would.

use std::time::SystemTime;

use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Private};
use openssl::rsa::Rsa;
use openssl::x509::{X509, X509Extension, X509Name};

const DAY: i64 = 24 * 60 * 60;

#[derive(Clone, Copy, Debug)]
pub enum Key {
    P256,
    P384,
    P521,
    Ed25519,
    Rsa(u32),
}

impl Key {
    fn generate(self) -> PKey<Private> {
        let on = |curve| PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(curve)?)?);
        let key = match self {
            Self::P256 => on(Nid::X9_62_PRIME256V1),
            Self::P384 => on(Nid::SECP384R1),
            Self::P521 => on(Nid::SECP521R1),
            Self::Ed25519 => PKey::generate_ed25519(),
            Self::Rsa(bits) => Rsa::generate(bits).and_then(PKey::from_rsa),
        };
        key.expect("a key")
    }
}

/// A certificate that is not signed yet. Without extensions it is of version 1.
#[derive(Clone)]
pub struct Draft {
    name: String,
    key: PKey<Private>,
    extensions: Vec<(&'static str, String)>,
    days: (i64, i64),
    digest: MessageDigest,
}

#[derive(Clone)]
pub struct Issued {
    pub certificate: X509,
    pub key: PKey<Private>,
}

impl Draft {
    pub fn new(name: &str, key: Key) -> Self {
        Self {
            name: name.to_owned(),
            key: key.generate(),
            extensions: Vec::new(),
            days: (-1, 1),
            digest: MessageDigest::sha256(),
        }
    }

    pub fn authority(name: &str, key: Key) -> Self {
        Self::new(name, key).with("basicConstraints", "critical,CA:TRUE")
    }

    /// An extension, as OpenSSL's configuration files write it.
    pub fn with(mut self, extension: &'static str, value: &str) -> Self {
        self.extensions.push((extension, value.to_owned()));
        self
    }

    /// Counted from today.
    pub fn days(mut self, from: i64, to: i64) -> Self {
        self.days = (from, to);
        self
    }

    pub fn sha1(mut self) -> Self {
        self.digest = MessageDigest::sha1();
        self
    }

    pub fn self_signed(&self) -> Issued {
        self.sign(None).expect("a certificate")
    }

    pub fn signed_by(&self, issuer: &Issued) -> Issued {
        self.sign(Some(issuer)).expect("a certificate")
    }

    fn sign(&self, issuer: Option<&Issued>) -> Result<Issued, openssl::error::ErrorStack> {
        let mut name = X509Name::builder()?;
        // So that a client has every permission.
        name.append_entry_by_text("O", "system:masters")?;
        name.append_entry_by_text("CN", &self.name)?;
        let name = name.build();
        let now = SystemTime::UNIX_EPOCH.elapsed().expect("a time").as_secs();
        let day = |day| Asn1Time::from_unix(now.cast_signed() + day * DAY);

        let mut builder = X509::builder()?;
        builder.set_version(if self.extensions.is_empty() { 0 } else { 2 })?;
        builder.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
        builder.set_subject_name(&name)?;
        builder.set_issuer_name(issuer.map_or(&name, |it| it.certificate.subject_name()))?;
        builder.set_not_before(&*day(self.days.0)?)?;
        builder.set_not_after(&*day(self.days.1)?)?;
        builder.set_pubkey(&self.key)?;
        for (extension, value) in &self.extensions {
            let context = builder.x509v3_context(issuer.map(|it| &*it.certificate), None);
            #[expect(deprecated, reason = "the text is the tests' own")]
            let extension = X509Extension::new(None, Some(&context), extension, value)?;
            builder.append_extension(extension)?;
        }
        let signer = issuer.map_or(&self.key, |issuer| &issuer.key);
        let digest = match signer.id() {
            Id::ED25519 => MessageDigest::null(),
            _ => self.digest,
        };
        builder.sign(signer, digest)?;
        Ok(Issued {
            certificate: builder.build(),
            key: self.key.clone(),
        })
    }
}

pub fn text(pem: Result<Vec<u8>, openssl::error::ErrorStack>) -> String {
    String::from_utf8(pem.expect("PEM")).expect("text")
}

impl Issued {
    pub fn pem(&self) -> String {
        text(self.certificate.to_pem())
    }

    pub fn pkcs8(&self) -> String {
        text(self.key.private_key_to_pem_pkcs8())
    }

    /// PKCS #1 or SEC 1, for the kinds of key that have such a form.
    pub fn traditional_key(&self) -> String {
        match self.key.id() {
            Id::RSA => text(self.key.rsa().and_then(|key| key.private_key_to_pem())),
            Id::EC => text(self.key.ec_key().and_then(|key| key.private_key_to_pem())),
            _ => self.pkcs8(),
        }
    }
}
