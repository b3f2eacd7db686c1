//! Lays the file over the defaults, and the flags over both.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::check::bare_ip;
use super::command::Setting;
use super::document::{self, Document, ZERO_IS_DEFAULT};
use super::duration::GoDuration;
use super::error::{Error, Invalid};
use super::file::ConfigFile;
use super::flags::Flag;
use super::notes::{self, Note};
use super::number;
use super::sources::Sources;
use crate::address::parse_ip;

pub struct Merged {
    pub document: Document,
    pub sources: Sources,
    pub notes: Vec<Note>,
}

pub fn merge(settings: &[Setting], file: Option<&ConfigFile>) -> Result<Merged, Error> {
    let mut tree = document::defaults();
    let mut sources = Sources::default();
    let mut notes = Vec::new();
    let mode = if let Some(file) = file {
        sources.file = Some(file.path.clone());
        let written = file.parse(&mut notes)?;
        let mode = written["mode"].clone();
        let mut unknown = Vec::new();
        overlay(&mut tree, written, "", &mut unknown).map_err(|invalid| sources.blame(invalid))?;
        notes.extend(unknown.iter().map(|field| notes::unknown(field, &sources)));
        mode
    } else {
        let given = settings.iter().find(|setting| setting.flag.field == "mode");
        // The mode decides which section other flags set, so it goes first.
        if let Some(Setting { flag, value }) = given {
            apply(&mut tree, flag, value, &mut sources);
        }
        given
            .map(|setting| setting.value.clone())
            .unwrap_or_default()
    };
    for Setting { flag, value } in settings {
        if file.is_some() && !flag.overrides_file() {
            notes.push(notes::replaced(flag));
        } else {
            notes.extend(flag.is_inert().then(|| notes::inert_flag(flag)));
            apply(&mut tree, flag, value, &mut sources);
        }
    }
    derive_defaults(&mut tree);
    if file.is_none() {
        for setting in settings {
            notes.extend(apply_port(&mut tree, setting)?);
        }
    }
    let document = deserialize(tree).map_err(|invalid| sources.blame(invalid))?;
    notes.extend(notes::other_mode(&mode));
    notes.extend(notes::without_effect(&document, &sources));
    Ok(Merged {
        document,
        sources,
        notes,
    })
}

/// The defaults, with those that follow from this document's `bindAddress`.
pub fn derived_defaults(document: &Document) -> Value {
    let mut tree = document::defaults();
    let wildcard = std::mem::replace(&mut tree["bindAddress"], json!(document.bind_address));
    derive_defaults(&mut tree);
    tree["bindAddress"] = wildcard;
    tree
}

/// Copies what a file sets. The defaults name every field, so they also tell which are unknown.
fn overlay(
    section: &mut Value,
    written: Value,
    prefix: &str,
    unknown: &mut Vec<String>,
) -> Result<(), Invalid> {
    let Value::Object(written) = written else {
        return Err(Invalid {
            field: prefix.trim_end_matches('.').to_owned(),
            problem: "write `name: value` lines, indented under it".to_owned(),
        });
    };
    for (key, value) in written {
        let field = format!("{prefix}{key}");
        match section.get_mut(&key) {
            None => unknown.push(field),
            Some(_) if is_unset(&key, &value) => {}
            Some(inner) if inner.as_object().is_some_and(|fields| !fields.is_empty()) => {
                overlay(inner, value, &format!("{field}."), unknown)?;
            }
            Some(slot) => *slot = as_go_reads(value, slot),
        }
    }
    Ok(())
}

/// Go's YAML knows more ways to write a number, and takes null for a map's zero value.
fn as_go_reads(value: Value, default: &Value) -> Value {
    match value {
        Value::String(text) if default.is_number() => {
            number::parse(&text).unwrap_or(Value::String(text))
        }
        Value::Object(mut gates) if default.is_object() => {
            for state in gates.values_mut().filter(|state| state.is_null()) {
                *state = false.into();
            }
            gates.into()
        }
        other => number::whole_if_exact(other),
    }
}

/// kubeadm writes Go's zero values for the fields that it leaves alone.
fn is_unset(key: &str, value: &Value) -> bool {
    let is_zero = || {
        value.as_f64() == Some(0.0)
            || value.as_str().and_then(GoDuration::parse) == Some(GoDuration::default())
    };
    value.is_null() || value == "" || ZERO_IS_DEFAULT.contains(&key) && is_zero()
}

fn apply(tree: &mut Value, flag: &'static Flag, value: &Value, sources: &mut Sources) {
    // An empty value asks for the default, except that it switches a server off.
    if flag.field.is_empty() || value == "" && !flag.field.ends_with("BindAddress") {
        return;
    }
    if flag.field == "configSyncPeriod" && is_unset(flag.field, value) {
        return;
    }
    // The nftables section has no flags of its own, and borrows these.
    let borrowed = ["masqueradeAll", "minSyncPeriod", "syncPeriod"];
    let field = match flag.field.strip_prefix("iptables.") {
        Some(key) if tree["mode"] == "nftables" && borrowed.contains(&key) => {
            format!("nftables.{key}")
        }
        _ => flag.field.to_owned(),
    };
    *field.split('.').fold(tree, |tree, key| &mut tree[key]) = value.clone();
    sources.flags.insert(field, flag);
}

/// `--healthz-port` and `--metrics-port` switch a server off, or complete an address without a port.
fn apply_port(tree: &mut Value, Setting { flag, value }: &Setting) -> Result<Option<Note>, Error> {
    let address = match flag.name {
        "healthz-port" => &mut tree["healthzBindAddress"],
        "metrics-port" => &mut tree["metricsBindAddress"],
        _ => return Ok(None),
    };
    let text = address.as_str().unwrap_or_default().trim();
    if *value == 0 {
        *address = "".into();
    } else if let Some(ip) = bare_ip(text) {
        let port = value.as_u64().and_then(|port| port.try_into().ok());
        let port = port.ok_or_else(|| Error::Setting {
            setting: format!("--{}", flag.name),
            problem: format!("cannot use {value}; give a port from 1 to 65535, or 0 for off"),
        })?;
        *address = SocketAddr::new(ip, port).to_string().into();
    } else if !text.is_empty() && !text.ends_with(&format!(":{value}")) {
        return Ok(Some(notes::idle_port(flag, text)));
    }
    Ok(None)
}

fn derive_defaults(tree: &mut Value) {
    let bind_address = tree["bindAddress"].as_str().and_then(parse_ip);
    let (healthz, metrics) = match bind_address {
        Some(ip) if ip.is_ipv6() => ("[::]:10256", "[::1]:10249"),
        _ => ("0.0.0.0:10256", "127.0.0.1:10249"),
    };
    if tree["healthzBindAddress"].is_null() {
        tree["healthzBindAddress"] = healthz.into();
    }
    if tree["metricsBindAddress"].is_null() {
        tree["metricsBindAddress"] = metrics.into();
    }
    if tree["mode"] == "nftables" && tree["nodePortAddresses"] == json!([]) {
        tree["nodePortAddresses"] = json!(["primary"]);
    }
}

fn deserialize(tree: Value) -> Result<Document, Invalid> {
    serde_path_to_error::deserialize(tree).map_err(|error| {
        let message = error.inner().to_string();
        let problem = match message.rsplit_once(", expected ") {
            Some((found, expected)) => {
                // Text in the wrong place may be a secret.
                let found = match found.trim_start_matches("invalid type: ") {
                    text if text.starts_with("string ") => "text",
                    other => other.trim_start_matches("invalid value: "),
                };
                let found = found.trim_start_matches("unknown variant ");
                format!("cannot use {found}; give {}", in_plain_words(expected))
            }
            None => message,
        };
        Invalid {
            field: error.path().to_string(),
            problem,
        }
    })
}

/// serde names Rust's types.
fn in_plain_words(expected: &str) -> &str {
    match expected {
        "i32" => "a whole number of at most 32 bits, without quotes",
        "u32" => "a whole number from 0 to 4294967295, without quotes",
        "f64" => "a number, without quotes",
        "a boolean" => "true or false, without quotes",
        "a string" => "one piece of text, in quotes",
        "a sequence" => "a list, such as [first, second]",
        "a map" => "`name: value` lines",
        "string or map" => "one of `iptables`, `ipvs`, `nftables`",
        other => other,
    }
}
