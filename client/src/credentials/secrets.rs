//! Checks tokens and PEM on their way into the settings, so that no later error quotes them.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use kube::config::AuthInfo;
use pem::{EncodeConfig, LineEnding, Pem};

pub fn set_token(auth: &mut AuthInfo, token: &str) -> Result<(), String> {
    let token = token.trim();
    if HeaderValue::from_str(token).is_err() {
        return Err("the token has a line break or a control character".to_owned());
    }
    auth.token = Some(token.to_owned().into());
    Ok(())
}

/// The value of an `Authorization` or `Proxy-Authorization` header.
pub fn basic(user: &str, password: &str) -> String {
    let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
    format!("Basic {encoded}")
}

/// Both may be the same file, as a kubelet's are.
pub fn set_certificate(auth: &mut AuthInfo, certificate: &[u8], key: &[u8]) -> Result<(), String> {
    let chain = certificates(certificate);
    if chain.is_empty() {
        return Err("the client certificate is not valid PEM".to_owned());
    }
    let mut keys = blocks(key).into_iter();
    let key = keys.find(|block| block.tag().ends_with("PRIVATE KEY"));
    let key = key.ok_or("the client key is not valid PEM")?;
    auth.client_certificate_data = Some(encode(&chain));
    auth.client_key_data = Some(encode(&[key]).into());
    Ok(())
}

/// In DER. `None` stands for the system's.
pub fn authorities(content: &[u8]) -> Result<Option<Vec<Vec<u8>>>, String> {
    if content.is_empty() {
        return Ok(None);
    }
    let found = certificates(content);
    if found.is_empty() {
        return Err("the certificate authority is not valid PEM".to_owned());
    }
    Ok(Some(found.into_iter().map(Pem::into_contents).collect()))
}

fn certificates(content: &[u8]) -> Vec<Pem> {
    let mut found = blocks(content);
    found.retain(|block| block.tag() == "CERTIFICATE");
    found
}

/// Go skips a damaged block, and any text between blocks.
fn blocks(content: &[u8]) -> Vec<Pem> {
    const BEGIN: &str = "-----BEGIN ";
    let text = String::from_utf8_lossy(content);
    let pieces = text.split(BEGIN).skip(1);
    let parsed = pieces.map(|piece| pem::parse(format!("{BEGIN}{piece}")));
    parsed.flatten().collect()
}

fn encode(blocks: &[Pem]) -> String {
    let style = EncodeConfig::new().set_line_ending(LineEnding::LF);
    BASE64_STANDARD.encode(pem::encode_many_config(blocks, style))
}
