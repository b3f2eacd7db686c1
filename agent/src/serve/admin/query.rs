//! What a request asks for.

use std::collections::HashMap;
use std::net::IpAddr;
use std::str::FromStr;

use http::{StatusCode, Uri};
use sluice_engine::routing::ObjectName;

#[derive(Debug, PartialEq)]
pub enum Query {
    Time,
    Status,
    Settings,
    Large(Topic),
    /// Those that this source makes from now on.
    NewFlows(IpAddr),
    Journal(JournalQuery),
}

/// What an answer that can be large is about.
#[derive(Debug, PartialEq)]
pub enum Topic {
    Service(ObjectName),
    Endpoint(IpAddr),
    Flows(FlowQuery),
    Summaries(Scope),
    Traffic(Scope),
    Table,
}

/// Which Services.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    All,
    Namespace(String),
    Service(ObjectName),
}

impl Scope {
    pub fn has(&self, service: &ObjectName) -> bool {
        match self {
            Self::All => true,
            Self::Namespace(namespace) => service.parts().0 == namespace,
            Self::Service(name) => service == name,
        }
    }
}

/// At least one is given, and both are of one family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FlowQuery {
    pub endpoint: Option<IpAddr>,
    pub source: Option<IpAddr>,
}

#[derive(Debug, PartialEq)]
pub struct JournalQuery {
    pub since: Option<u64>,
    pub service: Option<ObjectName>,
    pub follow: bool,
}

pub type Refusal = (StatusCode, String);

const PATHS: &str = "the paths are /v1/status, /v1/time, /v1/settings, /v1/services, \
    /v1/services/NAMESPACE/NAME, /v1/endpoints/IP, /v1/flows, /v1/traffic, /v1/table and /v1/journal";

impl Query {
    pub fn parse(uri: &Uri) -> Result<Self, Refusal> {
        let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let mut parameters = Parameters(pairs.into_owned().collect());
        let query = match *uri.path().split('/').collect::<Vec<_>>() {
            ["", "v1", "time"] => Self::Time,
            ["", "v1", "status"] => Self::Status,
            ["", "v1", "settings"] => Self::Settings,
            ["", "v1", "table"] => Self::Large(Topic::Table),
            ["", "v1", "traffic"] => Self::Large(Topic::Traffic(parameters.scope()?)),
            ["", "v1", "services"] => Self::Large(Topic::Summaries(parameters.scope()?)),
            ["", "v1", "services", namespace, name] => {
                Self::Large(Topic::Service(ObjectName::new(namespace, name)))
            }
            ["", "v1", "endpoints", ip] => {
                Self::Large(Topic::Endpoint(parse("the endpoint", ip, "an IP address")?))
            }
            ["", "v1", "flows"] => parameters.flows()?,
            ["", "v1", "journal"] => Self::Journal(parameters.journal()?),
            _ => return Err((StatusCode::NOT_FOUND, PATHS.to_owned())),
        };
        match parameters.0.keys().min() {
            None => Ok(query),
            Some(name) => Err(bad(format!("this path has no parameter {name:?}"))),
        }
    }
}

/// Each is taken out as it is read, so that a misspelt one is left over.
struct Parameters(HashMap<String, String>);

impl Parameters {
    fn take<T: FromStr>(&mut self, name: &str, kind: &str) -> Result<Option<T>, Refusal> {
        self.0
            .remove(name)
            .map(|text| parse(name, &text, kind))
            .transpose()
    }

    fn flows(&mut self) -> Result<Query, Refusal> {
        let follow = self.take("follow", "true or false")?.unwrap_or(false);
        let endpoint: Option<IpAddr> = self.take("endpoint", "an IP address")?;
        match (endpoint, self.take::<IpAddr>("source", "an IP address")?) {
            (None, Some(source)) if follow => Ok(Query::NewFlows(source)),
            _ if follow => Err(bad("with follow, give source=IP alone".to_owned())),
            (None, None) => Err(bad("give endpoint=IP, source=IP or both".to_owned())),
            (Some(one), Some(other)) if one.is_ipv4() != other.is_ipv4() => {
                Err(bad("endpoint and source must be of one family".to_owned()))
            }
            (endpoint, source) => Ok(Query::Large(Topic::Flows(FlowQuery { endpoint, source }))),
        }
    }

    fn scope(&mut self) -> Result<Scope, Refusal> {
        match (self.0.remove("namespace"), self.service()?) {
            (None, None) => Ok(Scope::All),
            (Some(namespace), None) => Ok(Scope::Namespace(namespace)),
            (None, Some(service)) => Ok(Scope::Service(service)),
            (Some(_), Some(_)) => Err(bad("give namespace or service, not both".to_owned())),
        }
    }

    fn service(&mut self) -> Result<Option<ObjectName>, Refusal> {
        let service = self.0.remove("service").map(|text| {
            let parts = text
                .split_once('/')
                .map(|(namespace, name)| ObjectName::new(namespace, name));
            parts.ok_or_else(|| bad(format!("service {text:?} is not NAMESPACE/NAME")))
        });
        service.transpose()
    }

    fn journal(&mut self) -> Result<JournalQuery, Refusal> {
        Ok(JournalQuery {
            since: self.take("since", "a sequence number")?,
            service: self.service()?,
            follow: self.take("follow", "true or false")?.unwrap_or(false),
        })
    }
}

fn parse<T: FromStr>(name: &str, text: &str, kind: &str) -> Result<T, Refusal> {
    text.parse()
        .map_err(|_| bad(format!("{name} {text:?} is not {kind}")))
}

fn bad(message: String) -> Refusal {
    (StatusCode::BAD_REQUEST, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_request_is_told_what_is_wrong() {
        for (uri, code, message) in [
            ("/v2/status", 404, PATHS),
            ("/v1/services/web", 404, PATHS),
            (
                "/v1/endpoints/web",
                400,
                "the endpoint \"web\" is not an IP address",
            ),
            (
                "/v1/traffic?namespace=a&service=a/b",
                400,
                "give namespace or service, not both",
            ),
            ("/v1/flows", 400, "give endpoint=IP, source=IP or both"),
            (
                "/v1/flows?endpoint=::1&source=10.0.0.1",
                400,
                "endpoint and source must be of one family",
            ),
            (
                "/v1/flows?endpoint=::1&follow=true",
                400,
                "with follow, give source=IP alone",
            ),
            (
                "/v1/journal?since=-1",
                400,
                "since \"-1\" is not a sequence number",
            ),
            (
                "/v1/journal?service=web",
                400,
                "service \"web\" is not NAMESPACE/NAME",
            ),
            (
                "/v1/journal?folow=true",
                400,
                "this path has no parameter \"folow\"",
            ),
        ] {
            let (status, text) = Query::parse(&uri.parse().unwrap()).unwrap_err();
            assert_eq!((status.as_u16(), &*text), (code, message));
        }
    }
}
