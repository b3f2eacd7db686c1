//! What a drill changes, written down before it does, and how to put that back.
//!
//! The record is a ConfigMap named after the Deployment's UID, so it also keeps two drills apart.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::workload::{Limits, Workload, amount};
use crate::cluster::MANAGER;

/// Selects what any drill has made.
pub const SELECTOR: &str = "app.kubernetes.io/name=sluice-drill";

/// The annotation by which `kubectl rollout restart` rolls.
const STAMP: &str = "kubectl.kubernetes.io/restartedAt";
const KEY: &str = "record.json";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    version: u32,
    /// Also the name of the client pod, and of the twin.
    pub drill: String,
    pub deployment: String,
    pub uid: String,
    /// The Deployment's, before the roll.
    generation: i64,
    /// A digest of the pods' template, which may hold secrets.
    template: String,
    stamp: Change<Option<String>>,
    limits: Option<Change<Limits>>,
    pub twin: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Change<T> {
    before: T,
    during: T,
}

/// A merge patch that only applies to the Deployment as it was read, and what it does in words.
#[derive(Debug, Default, PartialEq)]
pub struct Amendment {
    pub patch: Option<Value>,
    pub words: Vec<String>,
}

/// Whether a rollout that the drill has paused is to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    Keep,
    Lift,
}

pub fn labels(drill: &str) -> BTreeMap<String, String> {
    let labels = [
        ("app.kubernetes.io/name", "sluice-drill"),
        ("app.kubernetes.io/instance", drill),
        ("app.kubernetes.io/managed-by", MANAGER),
    ];
    BTreeMap::from(labels.map(|(key, value)| (key.to_owned(), value.to_owned())))
}

pub fn name_for(uid: &str) -> String {
    format!("sluice-drill-{uid}")
}

/// The limits under `--reduced-capacity`. One pod must be allowed to go, or nothing would roll.
pub fn reduced(workload: &Workload) -> Option<Limits> {
    let (_, unavailable) = workload.surge_and_unavailable()?;
    let unavailable = match &*amount(&unavailable) {
        "0" | "0%" => IntOrString::Int(1),
        _ => unavailable,
    };
    Some((IntOrString::Int(0), unavailable))
}

pub fn pause() -> Value {
    json!({"spec": {"paused": true}})
}

/// Gives up the fields that the drill has written: a later server-side apply would conflict.
pub fn disown(now: &Workload) -> Option<Value> {
    let (ours, others): (Vec<_>, Vec<_>) = now.managers.iter().partition(|entry| is_ours(entry));
    let metadata = json!({"resourceVersion": now.version, "managedFields": others});
    (!ours.is_empty()).then(|| json!({"metadata": metadata}))
}

impl Record {
    pub fn new(drill: &str, workload: &Workload, stamp: String, reduce: bool, twin: bool) -> Self {
        let limits = workload.surge_and_unavailable().zip(reduced(workload));
        let limits = limits.filter(|(before, during)| reduce && before != during);
        Self {
            version: VERSION,
            drill: drill.to_owned(),
            deployment: workload.name.clone(),
            uid: workload.uid.clone(),
            generation: workload.generation,
            template: digest(workload),
            stamp: Change {
                before: stamp_of(workload),
                during: Some(stamp),
            },
            limits: limits.map(|(before, during)| Change { before, during }),
            twin,
        }
    }

    pub fn read(map: &ConfigMap) -> Result<Self, String> {
        let text = map.data.as_ref().and_then(|data| data.get(KEY));
        let record = serde_json::from_str::<Self>(text.map_or("", String::as_str));
        let why = match record {
            Ok(record) if record.version == VERSION => return Ok(record),
            Ok(Self { version, .. }) => {
                format!("it has version {version}: use the plugin that wrote it")
            }
            Err(error) => error.to_string(),
        };
        let name = map.name_any();
        Err(format!("cannot read the ConfigMap {name}: {why}"))
    }

    pub fn config_map(&self) -> Value {
        json!({
            "metadata": {"name": name_for(&self.uid), "labels": labels(&self.drill)},
            "data": {KEY: json!(self).to_string()},
        })
    }

    pub fn roll(&self, now: &Workload) -> Value {
        let mut patch = json!({"metadata": {"resourceVersion": now.version}});
        set_stamp(&mut patch, self.stamp.during.as_deref());
        if let Some(limits) = &self.limits {
            set_limits(&mut patch, &limits.during);
        }
        patch
    }

    /// Touches only what still is as the drill set it.
    pub fn put_back(&self, now: &Workload, pause: Pause) -> Amendment {
        let mut patch = json!({});
        let mut words = Vec::new();
        if now.uid != self.uid {
            return Amendment::default();
        }
        let limits = now.surge_and_unavailable();
        if let Some(change) = &self.limits
            && limits.as_ref() == Some(&change.during)
        {
            set_limits(&mut patch, &change.before);
            let [surge, unavailable] = [&change.before.0, &change.before.1].map(amount);
            words.push(format!(
                "set maxSurge back to {surge}, and maxUnavailable to {unavailable}"
            ));
        }
        let edited = digest(now) != self.template;
        // Resuming or rolling back must not act on what someone else has staged.
        let held = now.is_paused() && (edited || !is_paused_by_us(now));
        if pause == Pause::Lift && now.is_paused() {
            if held {
                words.push("leave it paused, since someone else has paused or edited it".into());
            } else {
                patch["spec"]["paused"] = Value::Null;
                words.push("resume the rollout".into());
            }
        }
        if pause == Pause::Lift && stamp_of(now) == self.stamp.during {
            if !edited && !held && self.is_cheaper_to_undo(now) {
                set_stamp(&mut patch, self.stamp.before.as_deref());
                words.push("roll back, since at most half of the pods were new".to_owned());
            } else {
                words
                    .push("keep restartedAt, since taking it back would replace pods again".into());
            }
        }
        let changes = patch != json!({});
        patch["metadata"]["resourceVersion"] = json!(now.version);
        let patch = changes.then_some(patch);
        Amendment { patch, words }
    }

    /// Taking the stamp back is a rollout too, so whichever way ends fewer pods is taken.
    fn is_cheaper_to_undo(&self, now: &Workload) -> bool {
        let begun = now.observed_generation > self.generation;
        let few_are_new = now.updated * 2 <= now.pods && !now.is_rolled_out();
        !begun || few_are_new
    }
}

fn is_ours(entry: &ManagedFieldsEntry) -> bool {
    entry.manager.as_deref() == Some(MANAGER)
}

/// The API server notes who last wrote each field.
fn is_paused_by_us(now: &Workload) -> bool {
    let ours = now.managers.iter().filter(|entry| is_ours(entry));
    let mut fields = ours.flat_map(|entry| &entry.fields_v1);
    fields.any(|fields| fields.0.pointer("/f:spec/f:paused").is_some())
}

/// Of all in the pods' template but the stamp.
fn digest(workload: &Workload) -> String {
    let template = workload.spec.template.clone();
    let metadata = template.metadata.unwrap_or_default();
    let mut annotations = metadata.annotations.unwrap_or_default();
    annotations.remove(STAMP);
    let digest = Sha256::digest(json!([metadata.labels, annotations, template.spec]).to_string());
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn stamp_of(workload: &Workload) -> Option<String> {
    let metadata = workload.spec.template.metadata.as_ref()?;
    metadata.annotations.as_ref()?.get(STAMP).cloned()
}

fn set_stamp(patch: &mut Value, stamp: Option<&str>) {
    patch["spec"]["template"] = json!({"metadata": {"annotations": {STAMP: stamp}}});
}

fn set_limits(patch: &mut Value, (surge, unavailable): &Limits) {
    let limits = json!({"maxSurge": surge, "maxUnavailable": unavailable});
    patch["spec"]["strategy"] = json!({"rollingUpdate": limits});
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;

    use super::*;

    /// Four replicas, of which `new` have been replaced.
    fn workload(traits: &str, new: i32) -> Workload {
        let has = |word| traits.contains(word);
        let stamp = has("stamped").then(|| json!({STAMP: "now"}));
        let (surge, unavailable) = match () {
            () if has("reduced") => (json!(0), json!(1)),
            () if has("retuned") => (json!(2), json!(2)),
            () => (json!("25%"), json!(0)),
        };
        let manager = if has("ours") {
            MANAGER
        } else {
            "kubectl-rollout"
        };
        let managers = json!([{"manager": manager, "fieldsV1": {"f:spec": {"f:paused": {}}}}]);
        let labels = has("edited").then(|| json!({"new": "label"}));
        let deployment = json!({
            "metadata": {
                "uid": if has("replaced") { "v" } else { "u" },
                "generation": 1 + i32::from(has("stamped")),
                "managedFields": managers,
            },
            "spec": {
                "replicas": 4,
                "paused": has("paused"),
                "selector": {},
                "strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}},
                "template": {"metadata": {"annotations": stamp, "labels": labels}},
            },
            "status": {
                "observedGeneration": 1 + i32::from(has("stamped") && !has("unseen")),
                "replicas": 4, "updatedReplicas": new, "availableReplicas": 4,
            },
        });
        serde_json::from_value::<Deployment>(deployment)
            .unwrap()
            .into()
    }

    #[test]
    fn only_what_is_still_the_drills_is_put_back() {
        let record = Record::new("d", &workload("", 4), "now".into(), true, false);
        for (traits, new, pause, expected) in [
            ("", 4, Pause::Lift, ""),
            ("stamped reduced", 4, Pause::Lift, "set keep"),
            ("stamped reduced", 3, Pause::Lift, "set keep"),
            ("stamped reduced", 2, Pause::Lift, "set roll"),
            ("stamped reduced unseen", 4, Pause::Lift, "set roll"),
            ("stamped retuned", 1, Pause::Lift, "roll"),
            ("stamped edited", 1, Pause::Lift, "keep"),
            ("stamped reduced replaced", 1, Pause::Lift, ""),
            ("stamped reduced paused ours", 1, Pause::Keep, "set"),
            ("stamped paused ours", 1, Pause::Lift, "resume roll"),
            ("stamped paused", 1, Pause::Lift, "leave keep"),
            ("stamped paused ours edited", 1, Pause::Lift, "leave keep"),
        ] {
            let Amendment { patch, words } = record.put_back(&workload(traits, new), pause);
            let verbs = Vec::from_iter(words.iter().filter_map(|w| w.split(' ').next()));
            assert_eq!(verbs.join(" "), expected, "{traits} {new}");
            assert_eq!(
                patch.is_some(),
                !matches!(expected, "" | "keep" | "leave keep"),
                "{traits} {new}"
            );
        }
    }

    /// A later plugin must clean up after this one.
    #[test]
    fn a_record_of_version_1_is_read_whole() {
        let stored = r#"{"version":1,"drill":"d","deployment":"","uid":"u","generation":1,
            "template":"b9b7c1e8d4bfdb0cd267fb5bd50d48e3bc470a677a390df2031a2800df7c9b4a",
            "stamp":{"before":null,"during":"now"},
            "limits":{"before":["25%",0],"during":[0,1]},"twin":true}"#;
        let map = |text: &str| serde_json::from_value(json!({"data": {KEY: text}})).unwrap();
        let expected = Record::new("d", &workload("", 4), "now".into(), true, true);
        assert_eq!(Record::read(&map(stored)), Ok(expected));
        let newer = Record::read(&map(&stored.replace(r#""version":1"#, r#""version":2"#)));
        assert!(newer.unwrap_err().contains("version 2"));
    }
}
