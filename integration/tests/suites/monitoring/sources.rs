//! The files under test.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub const CHART: &str = "deploy/chart";
pub const RULES: &str = "deploy/chart/files/rules.yaml";
pub const DASHBOARD: &str = "deploy/chart/files/dashboard.json";
pub const RULE_TESTS: &str = "deploy/monitoring/rules-test.yaml";
pub const SCRAPE: &str = "deploy/monitoring/scrape.yaml";
pub const RUNBOOK: &str = "docs/runbook.md";

pub fn path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(file)
}

pub fn read(file: &str) -> String {
    fs::read_to_string(path(file)).unwrap_or_else(|error| panic!("cannot read {file}: {error}"))
}

pub fn yaml<T: DeserializeOwned>(file: &str) -> T {
    serde_saphyr::from_str(&read(file)).unwrap_or_else(|error| panic!("{file}: {error}"))
}

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array().expect("a list")
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Rule {
    Alert {
        alert: String,
        expr: String,
        annotations: Annotations,
    },
    Record {
        record: String,
        expr: String,
    },
}

#[derive(Deserialize)]
pub struct Annotations {
    pub runbook: String,
}

pub fn rules() -> Vec<Rule> {
    let file: Value = yaml(RULES);
    let groups = items(&file["groups"]).iter();
    let rules = groups.flat_map(|group| items(&group["rules"]));
    let rules = rules.map(|rule| Rule::deserialize(rule).expect("a rule"));
    rules.collect()
}

pub fn dashboard() -> Value {
    serde_json::from_str(&read(DASHBOARD)).expect("a dashboard in JSON")
}

pub fn scrape_job() -> Value {
    yaml::<Value>(SCRAPE)["scrape_configs"][0].take()
}
