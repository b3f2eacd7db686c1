//! Other words for those of `kube`'s errors that quote a kubeconfig or a credential plugin.

use std::error::Error;

use kube::client::{AuthError, RustlsTlsError};
use kube::config::{KubeconfigError, LoadDataError};

/// `None` if the error's own message is safe to show.
pub fn reword(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(error) = error.downcast_ref() {
        return kubeconfig(error);
    }
    if let Some(error) = error.downcast_ref() {
        return credentials(error);
    }
    let problem = match error.downcast_ref()? {
        kube::Error::ProxyProtocolUnsupported { .. }
        | kube::Error::ProxyProtocolDisabled { .. } => {
            "`proxy-url`, or else HTTPS_PROXY, must begin with http://, https:// or socks5://"
        }
        kube::Error::RustlsTls(RustlsTlsError::InvalidIdentityPem(_)) => {
            "the client certificate or its key is not valid PEM"
        }
        _ => return None,
    };
    Some(problem.to_owned())
}

fn kubeconfig(error: &KubeconfigError) -> Option<String> {
    let (what, error) = match error {
        KubeconfigError::Parse(error) => return Some(yaml(error)),
        KubeconfigError::ParseCertificates(_) => {
            return Some("the certificate authority is not valid PEM".to_owned());
        }
        KubeconfigError::LoadClientCertificate(error) => ("client certificate", error),
        KubeconfigError::LoadClientKey(error) => ("client key", error),
        _ => return None,
    };
    Some(match error {
        // The name may be the secret itself, written into the wrong field.
        LoadDataError::ReadFile(error, _) => format!("cannot read the {what}'s file: {error}"),
        LoadDataError::DecodeBase64(_) => format!("the {what}'s data is not base64"),
        LoadDataError::NoBase64DataOrFile => format!("the {what} is missing"),
    })
}

fn credentials(error: &AuthError) -> Option<String> {
    Some(match error {
        AuthError::AuthExecRun { cmd, out } => format!(
            "the credential plugin {cmd:?} failed with {}: run it by hand to see why",
            out.status
        ),
        AuthError::AuthExecParse(error) => format!(
            "the credential plugin printed no ExecCredential: {}",
            yaml(error)
        ),
        AuthError::MalformedTokenExpirationDate(_) => {
            "the credentials' time of expiry is not a timestamp".to_owned()
        }
        AuthError::ReadTokenFile(error, _) => {
            format!("cannot read the file that `tokenFile` names: {error}")
        }
        _ => return None,
    })
}

/// Only words of the parser's own are passed on. Its full messages have values and whole lines.
fn yaml(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error;

    let cause = match error.without_snippet() {
        Error::ExternalMessage { msg, .. } => msg.clone(),
        Error::DuplicateMappingKey { .. } => "duplicate key".to_owned(),
        Error::SerdeMissingField { field, .. } => format!("the field `{field}` is missing"),
        Error::Unexpected { expected, .. } => format!("expected {expected}"),
        Error::InvalidScalar { ty, .. } => format!("expected a {ty}"),
        Error::SerdeInvalidType { expected, .. } => format!("expected {expected}"),
        _ => "a value cannot be used".to_owned(),
    };
    match error.location() {
        Some(place) => format!(
            "{cause} at line {}, column {}",
            place.line(),
            place.column()
        ),
        None => cause,
    }
}
