//! The throwaway pods. None asks for resources or has a priority, so none can preempt a workload.

use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, json};

use crate::migrate::survey::KUBE_PROXY;

pub const PROGRAM: &str = "/sluice";

/// Where an endpoint of the checks listens.
pub const PORT: u16 = 8080;

/// It ends the pods of a run that crashed.
const DEADLINE_SECONDS: u32 = 1800;
const NOBODY: u32 = 65534;
const MODULES: &str = "/lib/modules";

/// Sluice's image, and how to pull it.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub image: String,
    pub policy: Value,
    pub secrets: Value,
}

impl Source {
    /// That of a pod template, in JSON.
    pub fn of(template: &Value) -> Option<Self> {
        let container = &template["spec"]["containers"][0];
        Some(Self {
            image: container["image"].as_str()?.to_owned(),
            policy: container["imagePullPolicy"].clone(),
            secrets: template["spec"]["imagePullSecrets"].clone(),
        })
    }

    fn put_into(&self, pod: &mut Value) {
        pod["spec"]["imagePullSecrets"] = self.secrets.clone();
        let container = &mut pod["spec"]["containers"][0];
        container["image"] = json!(self.image);
        container["imagePullPolicy"] = self.policy.clone();
    }
}

pub fn template(set: &DaemonSet) -> Value {
    json!(set.spec.as_ref().map(|spec| &spec.template))
}

/// A pod in the pod network, which answers on [`PORT`].
pub fn endpoint(source: &Source, node: &str) -> Value {
    let mut pod = plain(source, node, PORT);
    pod["spec"]["containers"][0]["securityContext"] = confined(NOBODY, &[]);
    pod
}

/// A pod on the node's network, which only waits for commands.
pub fn host(source: &Source, node: &str) -> Value {
    let mut pod = plain(source, node, 0);
    pod["spec"]["hostNetwork"] = true.into();
    pod["spec"]["containers"][0]["securityContext"] = confined(0, &["NET_ADMIN"]);
    pod
}

/// The agent's own pod, as a dry run.
pub fn dry_run_as_installed(sluice: &DaemonSet, source: &Source, node: &str) -> Value {
    let mut pod = copy(sluice, "sluice", node);
    source.put_into(&mut pod);
    push(
        &mut pod["spec"]["containers"][0]["args"],
        "--dry-run=json".into(),
    );
    pod
}

/// kube-proxy's pod, with its flags, files and role, and a dry run in kube-proxy's place.
pub fn dry_run_as_kube_proxy(
    kube_proxy: &DaemonSet,
    source: &Source,
    node: &str,
) -> Result<Value, String> {
    let mut pod = copy(kube_proxy, KUBE_PROXY, node);
    source.put_into(&mut pod);
    let container = &mut pod["spec"]["containers"][0];
    match container["command"].get_mut(0) {
        Some(program) if is_kube_proxy(program) => *program = PROGRAM.into(),
        Some(other) => {
            return Err(format!(
                "kube-proxy is started through {other}, so its flags cannot be read; install the \
                 chart with nodeSelector.service-proxy=sluice, and run this again"
            ));
        }
        None => container["command"] = json!([PROGRAM]),
    }
    push(&mut container["args"], "--dry-run=json".into());
    container["securityContext"] = confined(0, &["NET_ADMIN"]);
    Ok(pod)
}

/// `kube-proxy --cleanup`. With the node's modules it flushes all of IPVS, whoever uses it.
/// Without them it skips IPVS, and says nothing.
pub fn kube_proxy_cleanup(kube_proxy: &DaemonSet, node: &str, in_ipvs_mode: bool) -> Value {
    let mut pod = copy(kube_proxy, KUBE_PROXY, node);
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = match container["command"].get(0) {
        Some(program) if is_kube_proxy(program) => json!([program]),
        Some(_) => json!([KUBE_PROXY]),
        None => Value::Null,
    };
    container["args"] = json!(["--cleanup"]);
    if let Some(mounts) = container["volumeMounts"].as_array_mut() {
        mounts.retain(|mount| mount["mountPath"] != MODULES);
    }
    if in_ipvs_mode {
        let mount = json!({"name": "node-modules", "mountPath": MODULES, "readOnly": true});
        push(&mut container["volumeMounts"], mount);
        let volume = json!({"name": "node-modules", "hostPath": {"path": MODULES}});
        push(&mut pod["spec"]["volumes"], volume);
    }
    pod
}

fn is_kube_proxy(program: &Value) -> bool {
    program.as_str().and_then(|path| path.rsplit('/').next()) == Some(KUBE_PROXY)
}

fn plain(source: &Source, node: &str, port: u16) -> Value {
    let container = json!({"name": "check", "command": [PROGRAM, format!("--answer={port}")]});
    let mut pod = bound(container, node);
    pod["spec"]["automountServiceAccountToken"] = false.into();
    source.put_into(&mut pod);
    pod
}

/// The main container of a DaemonSet's pod, with what it needs to run once, beside the real one.
fn copy(set: &DaemonSet, name: &str, node: &str) -> Value {
    let template = template(set);
    let spec = &template["spec"];
    let mut containers = spec["containers"].as_array().into_iter().flatten();
    let main = containers.find(|container| container["name"] == name);
    let main = main.unwrap_or(&spec["containers"][0]);
    let mut container = json!({});
    for field in [
        "name",
        "image",
        "imagePullPolicy",
        "command",
        "args",
        "env",
        "envFrom",
        "volumeMounts",
        "securityContext",
    ] {
        container[field] = main[field].clone();
    }
    let mut pod = bound(container, node);
    for field in [
        "hostNetwork",
        "hostAliases",
        "serviceAccountName",
        "automountServiceAccountToken",
        "imagePullSecrets",
        "securityContext",
        "volumes",
    ] {
        pod["spec"][field] = spec[field].clone();
    }
    pod["metadata"]["annotations"] = template["metadata"]["annotations"].clone();
    pod
}

fn bound(container: Value, node: &str) -> Value {
    json!({"spec": {
        "nodeName": node,
        "containers": [container],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": DEADLINE_SECONDS,
        "terminationGracePeriodSeconds": 0,
        "tolerations": [{"operator": "Exists"}],
        "dnsPolicy": "Default",
        "enableServiceLinks": false,
    }})
}

fn confined(user: u32, capabilities: &[&str]) -> Value {
    json!({
        "runAsUser": user,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"], "add": capabilities},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = json!([item]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kube_proxy(command: Value) -> DaemonSet {
        let mounts = json!([{"name": "lib-modules", "mountPath": MODULES}]);
        let container = json!({"name": KUBE_PROXY, "command": command, "args": ["-v=2"], "volumeMounts": mounts});
        let pod = json!({"containers": [container], "priorityClassName": "system-node-critical"});
        serde_json::from_value(json!({"spec": {"selector": {}, "template": {"spec": pod}}}))
            .unwrap()
    }

    #[test]
    fn the_clean_up_has_the_modules_only_in_ipvs_mode() {
        for (in_ipvs_mode, mounts) in [(true, 1), (false, 0)] {
            let pod = kube_proxy_cleanup(&kube_proxy(json!(["sh", "-c"])), "a", in_ipvs_mode);
            let container = &pod["spec"]["containers"][0];
            assert_eq!(container["volumeMounts"].as_array().unwrap().len(), mounts);
            assert_eq!(
                json!([container["command"], container["args"]]),
                json!([[KUBE_PROXY], ["--cleanup"]])
            );
            assert_eq!(pod["spec"]["priorityClassName"], Value::Null);
        }
    }

    #[test]
    fn the_dry_run_takes_kube_proxys_flags_unless_a_shell_hides_them() {
        let source = Source {
            image: "sluice:1".to_owned(),
            policy: Value::Null,
            secrets: Value::Null,
        };
        for (command, expected) in [
            (
                json!(["/bin/kube-proxy", "--config=x"]),
                Some(json!([PROGRAM, "--config=x"])),
            ),
            (Value::Null, Some(json!([PROGRAM]))),
            (json!(["sh", "-c", "exec kube-proxy"]), None),
        ] {
            let pod = dry_run_as_kube_proxy(&kube_proxy(command), &source, "a").ok();
            let container = pod.map(|mut pod| pod["spec"]["containers"][0].take());
            assert_eq!(
                container.as_ref().map(|it| &it["command"]),
                expected.as_ref()
            );
            assert!(container.is_none_or(|it| it["args"] == json!(["-v=2", "--dry-run=json"])));
        }
    }
}
