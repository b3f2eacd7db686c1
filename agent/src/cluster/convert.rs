//! Turns the API's objects into routing's. Wire types stop here.
//!
//! A value that cannot be used is left out with a remark. An object that makes
//! no sense as a whole is an error.

mod annotations;
mod node;
mod service;
mod slice;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::SystemTime;

use bytes::Bytes;
use ipnet::IpNet;
use prost::Message;
use sluice_engine::routing::{Change, ObjectName, PortName, Update};
use sluice_engine::watch::{Reading, Warning};
use sluice_proto::kubernetes::{Error, Object, ObjectMeta, decode};
use sluice_proto::netlink::Protocol;

use crate::address::{parse_cidr, parse_ip};
use crate::config::Config;

/// A kind of object that the agent follows.
pub trait Resource: Sized {
    type Wire: Message + Default;

    const KIND: &str;
    const API: &str;
    const PLURAL: &str;
    /// A cluster may lack this API.
    const OPTIONAL: bool = false;
    const UPDATE: fn(Change<Self>) -> Update;

    fn selector(config: &Config) -> Option<(&'static str, String)>;

    fn metadata(wire: &mut Self::Wire) -> &mut ObjectMeta;

    /// `None` for an object that is no business of a Service proxy.
    fn convert(
        wire: &Self::Wire,
        config: &Config,
        remarks: &mut Remarks,
    ) -> Result<Option<Self>, String>;
}

/// Fails only if not even the metadata can be decoded.
pub fn read<T: Resource>(bytes: Bytes, config: &Config) -> Result<Reading<T>, Error> {
    let mut remarks = Remarks::default();
    let (object, meta) = match decode::<T::Wire>(bytes.clone()) {
        Ok(mut wire) => {
            let object = T::convert(&wire, config, &mut remarks);
            (object, std::mem::take(T::metadata(&mut wire)))
        }
        Err(error) => (Err(error.to_string()), decode::<Object>(bytes)?.metadata),
    };
    Ok(Reading {
        name: ObjectName::new(&meta.namespace, &meta.name),
        trigger: trigger_time(&meta),
        version: meta.resource_version,
        object,
        warning: remarks.event_note().map(|note| Warning {
            kind: T::KIND,
            uid: meta.uid,
            note,
        }),
        remarks: remarks.all,
    })
}

fn trigger_time(meta: &ObjectMeta) -> Option<SystemTime> {
    let text = meta.annotation("endpoints.kubernetes.io/last-change-trigger-time")?;
    let time: jiff::Timestamp = str::from_utf8(text).ok()?.parse().ok()?;
    Some(time.into())
}

/// What was left out of one object, and why.
#[derive(Debug, Default)]
pub struct Remarks {
    all: Vec<String>,
    /// Those that also become an Event.
    of_event: Vec<String>,
}

impl Remarks {
    /// One object must not flood the log.
    const MOST: usize = 5;

    fn add(&mut self, remark: String) {
        if self.all.len() < Self::MOST {
            self.all.push(remark);
        }
    }

    fn add_event(&mut self, remark: String) {
        self.all.push(remark.clone());
        self.of_event.push(remark);
    }

    fn event_note(&self) -> Option<String> {
        /// The API server refuses a longer one.
        const MOST_BYTES: usize = 1024;
        let mut note = self.of_event.join("; ");
        note.truncate(note.floor_char_boundary(MOST_BYTES));
        (!note.is_empty()).then_some(note)
    }

    fn check<T>(&mut self, field: &str, text: &str, value: Option<T>, kind: &str) -> Option<T> {
        if value.is_none() {
            self.add(format!(
                "{field} \"{text:.80}\" is ignored: it is not {kind}"
            ));
        }
        value
    }

    fn ips<'a>(&mut self, field: &str, texts: impl IntoIterator<Item = &'a String>) -> Vec<IpAddr> {
        let ip = |text: &String| self.check(field, text, parse_ip(text), "an IP address");
        texts.into_iter().filter_map(ip).collect()
    }

    fn cidrs(&mut self, field: &str, texts: &[String]) -> Vec<IpNet> {
        let cidr = |text: &String| self.check(field, text, parse_cidr(text.trim()), "a CIDR");
        texts.iter().filter_map(cidr).collect()
    }

    fn port(&mut self, name: &str, protocol: &str, number: i32) -> Option<(PortName, u16)> {
        let known = match protocol {
            "TCP" | "" => Some(Protocol::Tcp),
            "UDP" => Some(Protocol::Udp),
            "SCTP" => Some(Protocol::Sctp),
            _ => None,
        };
        let label = (name.is_empty() || is_label(name)).then_some(name);
        let name = PortName {
            protocol: self.check("the protocol", protocol, known, "TCP, UDP or SCTP")?,
            name: self.check("the port", name, label, "a DNS label")?.into(),
        };
        let port = port_number(number);
        if port.is_none() {
            self.add(format!(
                "the port {number} is ignored: it is not between 1 and 65535"
            ));
        }
        Some((name, port?))
    }
}

fn port_number(number: i32) -> Option<u16> {
    u16::try_from(number).ok().filter(|&port| port != 0)
}

/// Such names become part of the names of sets and chains.
fn is_label(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    (1..=63).contains(&name.len()) && name.bytes().all(allowed)
}
