//! The client pod.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as core;
use serde_json::{Value, json};

use super::preflight::Target;
use crate::cluster::pod::Pod;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::terminal::Progress;

const NOBODY: u32 = 65534;
const POLL: Duration = Duration::from_millis(250);
const LONGEST_START: Duration = Duration::from_secs(180);

/// Each is a term of the pod's affinity.
const MOST_NODES: usize = 100;

/// A pod's spec that passes the Pod Security level `restricted`, and any quota that wants limits.
pub fn confined(container: &str, image: &str, args: &[&str]) -> Value {
    json!({
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": NOBODY,
            "runAsGroup": NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [{
            "name": container,
            "image": image,
            "args": args,
            "resources": {
                "requests": {"cpu": "50m", "memory": "32Mi"},
                "limits": {"cpu": "500m", "memory": "128Mi"},
            },
            "securityContext": {
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
                "readOnlyRootFilesystem": true,
            },
        }],
    })
}

/// `nodes` are those on which it may run, if not all. Returns once it runs.
pub async fn start(
    context: &Context,
    target: &Target<'_>,
    nodes: Option<Vec<&str>>,
) -> Result<Pod> {
    let Context { cluster, stop, .. } = context;
    let setup = target.setup;
    let theirs = target.workload.pod_spec();
    let mut spec = confined("client", &setup.image, &["client"]);
    // It ends by itself once the plugin has gone.
    spec["restartPolicy"] = json!("Never");
    spec["terminationGracePeriodSeconds"] = json!(1);
    spec["imagePullSecrets"] = json!(theirs.image_pull_secrets);
    spec["tolerations"] = json!(theirs.tolerations);
    if let Some(nodes) = nodes {
        let term = |node| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let terms = Vec::from_iter(nodes.iter().take(MOST_NODES).map(term));
        spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!({"nodeSelectorTerms": terms});
    }
    let pod =
        json!({"metadata": {"name": setup.drill, "labels": setup.client_labels()}, "spec": spec});
    cluster.create::<core::Pod>(&pod).await?;
    let what = format!("the client, from {},", setup.image);
    let progress = Progress::start();
    let since = Instant::now();
    loop {
        let pod = Pod::from(stop.or(cluster.get::<core::Pod>(&setup.drill)).await?);
        if pod.running && !pod.id.addresses.is_empty() {
            return Ok(pod);
        }
        check_start(&what, &[pod], since.elapsed())?;
        progress.show("waiting for the client pod");
        stop.sleep(POLL).await?;
    }
}

/// Gives up on pods that will not start, or that take too long.
pub fn check_start(what: &str, pods: &[Pod], waited: Duration) -> Result<()> {
    let (hopeless, mut why) = pods
        .iter()
        .filter_map(Pod::trouble)
        .max()
        .unwrap_or_default();
    if why.contains("Image") {
        why += "; --image names another image";
    }
    if !hopeless && waited <= LONGEST_START {
        return Ok(());
    }
    Err(Error::Unanswerable(match why.is_empty() {
        true => format!("{what} has not started in {waited:.0?}"),
        false => format!("{what} does not start: {why}"),
    }))
}
