//! The `auth-provider` named `oidc`: an ID token, and a refresh token with which to renew it.
//!
//! An issuer's answers may be secret, so no error has more of them than a standard code.

use std::error::Error;
use std::iter;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, LOCATION};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Limited};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{Issued, secrets, store};
use crate::Caller;
use crate::kubeconfig::files::Files;
use crate::kubeconfig::format::{AuthProvider, Text};
use crate::kubeconfig::{proxy, server};

/// A token that expires sooner might not last until the API server has it.
const LEAST_LIFE: SignedDuration = SignedDuration::from_secs(10);

/// For a whole renewal.
const TIME_LIMIT: Duration = Duration::from_secs(30);

const SIZE_LIMIT: usize = 1 << 20;
const REDIRECT_LIMIT: usize = 10;

/// RFC 6749, section 5.2.
const ERROR_CODES: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

#[derive(PartialEq)]
pub struct Provider {
    entry: AuthProvider,
    authorities: Option<Vec<Vec<u8>>>,
}

impl Provider {
    /// Of any other provider, only an `id-token` is used. Kubernetes 1.26 dropped them.
    pub fn new(entry: &AuthProvider, files: &mut Files) -> Result<Self, String> {
        let mut entry = entry.clone();
        let config = &mut entry.config;
        if &*entry.name != "oidc" {
            if !config.id_token.is_set() {
                return Err("its `auth-provider` is not `oidc`: use `exec` instead".to_owned());
            }
            config.refresh_token = Text::default();
        }
        if !config.id_token.is_set() && !config.refresh_token.is_set() {
            return Err("its `auth-provider` has no `id-token` and no `refresh-token`".to_owned());
        }
        let mut authorities = None;
        if config.refresh_token.is_set() {
            authorities = secrets::authorities(&files.data_or_file(
                "idp-certificate-authority",
                &config.idp_certificate_authority_data,
                &config.idp_certificate_authority,
            )?)?;
        }
        Ok(Self { entry, authorities })
    }

    /// Blocks. `previous` is what this gave last, which is about to expire or has been refused.
    pub(super) fn issue(
        &self,
        previous: Option<&Issued>,
        caller: Caller,
    ) -> Result<Issued, String> {
        let config = &self.entry.config;
        let stored = issued(&config.id_token, &config.refresh_token);
        let expiry = stored.expiration_timestamp;
        let life = expiry.map_or(SignedDuration::MAX, |at| {
            Timestamp::now().duration_until(at)
        });
        if !config.refresh_token.is_set() {
            return match life.is_positive() {
                true => Ok(stored),
                false => Err("it has expired, and there is no `refresh-token`".to_owned()),
            };
        }
        if previous.is_none() && config.id_token.is_set() && life > LEAST_LIFE {
            return Ok(stored);
        }
        // A refresh token may be good only once, and the kubeconfig may not have the latest.
        let refresh_token = &previous.unwrap_or(&stored).refresh_token;
        let mut renewed = block_on(self.renew(refresh_token, caller))?;
        if let Err(problem) = store::tokens(&self.entry, &renewed, caller.file_limits()) {
            let path = &self.entry.origin.0;
            renewed.warning = Some(format!(
                "cannot store the renewed OIDC tokens in {path:?}: {problem}"
            ));
        }
        Ok(renewed)
    }

    async fn renew(&self, refresh_token: &Text, caller: Caller) -> Result<Issued, String> {
        let config = &self.entry.config;
        if !config.idp_issuer_url.is_set() || !config.client_id.is_set() {
            return Err("that needs `idp-issuer-url` and `client-id`".to_owned());
        }
        let endpoint = self.token_endpoint(caller).await?;
        // Issuers differ in where they want the client's name and secret.
        let request = self.token_request(&endpoint, refresh_token, Placement::Header)?;
        let mut response = self.send(request, caller).await?;
        if !response.status().is_success() {
            let request = self.token_request(&endpoint, refresh_token, Placement::Form)?;
            response = self.send(request, caller).await?;
        }
        let answer = response.body();
        if !response.status().is_success() {
            let code = ERROR_CODES
                .into_iter()
                .find(|code| answer["error"] == *code);
            let code = code.map(|code| format!(" ({code})")).unwrap_or_default();
            let status = response.status();
            return Err(format!("the issuer answered {status}{code}: log in again"));
        }
        let field = |name: &str| Text::from(answer[name].as_str().unwrap_or_default());
        if !field("id_token").is_set() {
            return Err("the issuer gave no `id_token`: log in with the scope `openid`".to_owned());
        }
        let mut next = field("refresh_token");
        next.fall_back_on(refresh_token);
        Ok(issued(&field("id_token"), &next))
    }

    async fn token_endpoint(&self, caller: Caller) -> Result<String, String> {
        let issuer = self.entry.config.idp_issuer_url.trim_end_matches('/');
        let mut url = format!("{issuer}/.well-known/openid-configuration");
        for _ in 0..REDIRECT_LIMIT {
            let request = Request::get(&url).body(Vec::new());
            let request = request.map_err(|_| "`idp-issuer-url` does not lead to a URL")?;
            let origin = origin(request.uri())?;
            let response = self.send(request, caller).await?;
            let status = response.status();
            let location = response.headers().get(LOCATION);
            match location.and_then(|value| value.to_str().ok()) {
                Some(path) if status.is_redirection() && path.starts_with('/') => {
                    url = format!("{origin}{}", &path[1..]);
                }
                Some(other) if status.is_redirection() => other.clone_into(&mut url),
                _ => {
                    let endpoint = response.body()["token_endpoint"].as_str();
                    return endpoint.map(str::to_owned).ok_or_else(|| {
                        format!("the issuer answered {status}, and named no `token_endpoint`")
                    });
                }
            }
        }
        Err("the issuer redirects without end".to_owned())
    }

    fn token_request(
        &self,
        endpoint: &str,
        refresh_token: &str,
        placement: Placement,
    ) -> Result<Request<Vec<u8>>, String> {
        let config = &self.entry.config;
        let mut request = Request::post(endpoint)
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "refresh_token");
        form.append_pair("refresh_token", refresh_token);
        match placement {
            Placement::Header => {
                let escape = |text: &str| -> String {
                    form_urlencoded::byte_serialize(text.as_bytes()).collect()
                };
                let value =
                    secrets::basic(&escape(&config.client_id), &escape(&config.client_secret));
                request = request.header(AUTHORIZATION, value);
            }
            Placement::Form => {
                form.append_pair("client_id", &config.client_id);
                if let Some(secret) = config.client_secret.get() {
                    form.append_pair("client_secret", secret);
                }
            }
        }
        let request = request.body(form.finish().into_bytes());
        request.map_err(|_| "the issuer's `token_endpoint` is not a URL".to_owned())
    }

    /// A body that is not JSON comes back as null.
    async fn send(
        &self,
        request: Request<Vec<u8>>,
        caller: Caller,
    ) -> Result<Response<Value>, String> {
        let origin = origin(request.uri())?;
        let mut config = kube::Config::new(origin.clone());
        config.root_cert = self.authorities.clone();
        config.proxy_url = proxy::from_environment(&origin, caller)?;
        let response = exchange(config, request).await.map_err(|error| {
            let first: &(dyn Error + 'static) = &*error;
            let cause = iter::successors(Some(first), |&error| error.source()).last();
            format!("cannot reach {origin}: {}", cause.unwrap_or(first))
        })?;
        Ok(response.map(|body| serde_json::from_slice(&body).unwrap_or_default()))
    }
}

enum Placement {
    Header,
    Form,
}

/// The one place that connects to an issuer.
async fn exchange(
    config: kube::Config,
    request: Request<Vec<u8>>,
) -> Result<Response<Vec<u8>>, Box<dyn Error + Send + Sync>> {
    let client = crate::api::client(config)?;
    let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
    let body = Limited::new(body, SIZE_LIMIT).collect().await?;
    Ok(Response::from_parts(head, body.to_bytes().into()))
}

/// The URL's scheme, host and port, and a slash.
fn origin(url: &Uri) -> Result<Uri, String> {
    let parts = url.scheme().zip(url.authority());
    let origin = parts.and_then(|(scheme, host)| server::parse(&format!("{scheme}://{host}")).ok());
    origin.ok_or_else(|| "the issuer's URLs must begin with https:// or http://".to_owned())
}

/// The caller's thread has no runtime, or one that it must not block.
fn block_on<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().build().map_err(|e| e.to_string())?;
    let outcome = runtime.block_on(async { tokio::time::timeout(TIME_LIMIT, work).await });
    // A name lookup may hang.
    runtime.shutdown_background();
    outcome.map_err(|_| format!("the issuer did not answer within {TIME_LIMIT:?}"))?
}

fn issued(id_token: &Text, refresh_token: &Text) -> Issued {
    Issued {
        token: id_token.clone(),
        refresh_token: refresh_token.clone(),
        expiration_timestamp: expiry(id_token),
        ..Issued::default()
    }
}

/// The claim `exp`. The signature is for the API server to check.
fn expiry(token: &str) -> Option<Timestamp> {
    let claims = token.split('.').nth(1)?.trim_end_matches('=');
    let claims = BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    let since_epoch = SignedDuration::try_from_secs_f64(claims["exp"].as_f64()?).ok()?;
    Timestamp::UNIX_EPOCH.checked_add(since_epoch).ok()
}
