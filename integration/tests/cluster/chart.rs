//! What the chart renders.

use std::process::Command;

use expect_test::expect_file;
use serde_json::{Value, json};
use sluice_integration::cluster::{deploy_path, run};
use sluice_integration::sandbox;

/// The placeholders of the plain manifests.
const REQUIRED: &str = "image.repository=registry.invalid/sluice,image.tag=unset,apiServer=https://api-server.invalid:6443";

/// The agent refuses it, so the plain manifests cannot run unedited.
const POD_CIDR: &str = "--set=config.clusterCIDR=SET-THE-POD-CIDR";

/// Adds the placeholder, unless the flags have a `config`.
fn template(flags: &[&str]) -> Command {
    let mut helm = bare_template(flags);
    if !flags.iter().any(|flag| flag.contains("config")) {
        helm.arg(POD_CIDR);
    }
    helm
}

fn bare_template(flags: &[&str]) -> Command {
    let mut helm = sandbox::command(&sandbox::program("helm"));
    helm.args(["template", "sluice", "--namespace=kube-system"]);
    helm.arg(deploy_path("chart")).args(["--set", REQUIRED]);
    helm.args(flags);
    helm
}

fn daemon_set(flags: &[&str]) -> Value {
    let set = run(template(flags).arg("--show-only=templates/daemonset.yaml"));
    serde_saphyr::from_str::<Value>(&set).expect("YAML")["spec"].take()
}

fn pod(flags: &[&str]) -> Value {
    daemon_set(flags)["template"].take()
}

fn config(flags: &[&str]) -> Value {
    let pod = pod(flags);
    let text = pod["metadata"]["annotations"]["sluice/config"].as_str();
    serde_saphyr::from_str(text.expect("a configuration")).expect("YAML")
}

pub fn the_plain_manifests_are_the_chart_with_its_defaults() {
    let helms_own = [
        "# Source:",
        "helm.sh/chart:",
        "app.kubernetes.io/managed-by:",
    ];
    let mut plain =
        "# Made from deploy/chart: UPDATE_EXPECT=1 cargo xtask test chart::\n".to_owned();
    for line in run(&mut template(&[])).lines() {
        if !line.is_empty() && !helms_own.iter().any(|own| line.trim().starts_with(own)) {
            plain.extend([line, "\n"]);
        }
    }
    expect_file![deploy_path("manifests/sluice.yaml")].assert_eq(&plain);
}

pub fn the_agent_has_one_capability_and_no_host_port() {
    let flags = "--set=sysctls.enabled=false,monitoring.enabled=true,nodeSelector.canary=x";
    let pod = pod(&[flags])["spec"].take();
    assert_eq!(pod["initContainers"], Value::Null);
    let linux_canaries = json!({"kubernetes.io/os": "linux", "canary": "x"});
    assert_eq!(pod["nodeSelector"], linux_canaries);
    let (agent, only) = (
        &pod["containers"][0],
        json!({"drop": ["ALL"], "add": ["NET_ADMIN"]}),
    );
    assert_eq!(agent["securityContext"]["capabilities"], only);
    assert_eq!(agent["securityContext"]["readOnlyRootFilesystem"], true);
    // On the host's network a declared port is a host port, and would leave no room for a successor.
    assert_eq!(agent["ports"], Value::Null);
}

pub fn an_existing_configuration_keeps_all_that_can_work() {
    let existing = json!({
        "kind": "KubeProxyConfiguration",
        "mode": "ipvs",
        "conntrack": {"min": 4_194_304},
        "metricsBindAddress": "127.0.0.1:10249",
        "clientConnection": {"kubeconfig": "/var/lib/kube-proxy/kubeconfig.conf"},
        "hostnameOverride": "one-node",
        "bindAddressHardFail": true,
    });
    let mut expected = json!({
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "mode": "ipvs",
        "conntrack": {"min": 4_194_304},
        "metricsBindAddress": "127.0.0.1:10249",
        "oomScoreAdj": -997,
    });
    let as_text = format!("--set-literal=config={existing}");
    assert_eq!(config(&[&as_text]), expected);

    expected["metricsBindAddress"] = "0.0.0.0:10249".into();
    let as_map = format!("--set-json=config={existing}");
    assert_eq!(
        config(&[&as_map, "--set=monitoring.enabled=true"]),
        expected
    );
}

pub fn pods_must_be_recognisable_unless_the_file_exists_already() {
    let kubeadm = deploy_path("../agent/src/config/kubeadm.yaml");
    let kubeadm = format!("--set-file=config={}", kubeadm.display());
    let bridge = "--set=config.detectLocalMode=BridgeInterface";
    let prefix = "--set=config.detectLocalMode=InterfaceNamePrefix";
    for (flags, installs) in [
        (&[][..], false),
        (&["--set=config="], false),
        (&["--set=config.clusterCIDR="], false),
        (&["--set=config.mode=nftables"], false),
        (&["--set=config.clusterCidr=10.244.0.0/16"], false),
        (&["--set=config.detectLocalMode=ClusterCIDR"], false),
        (&["--set-literal=config=mode: nftables"], false),
        (&[bridge], false),
        (&[prefix, "--set=config.clusterCIDR=10.244.0.0/16"], false),
        (&["--set=config.clusterCIDR=10.244.0.0/16"], true),
        (&["--set=config.detectLocalMode=NodeCIDR"], true),
        (
            &[bridge, "--set=config.detectLocal.bridgeInterface=cni0"],
            true,
        ),
        (
            &[prefix, "--set=config.detectLocal.interfaceNamePrefix=cali"],
            true,
        ),
        (&[&kubeadm], true),
    ] {
        let output = bare_template(flags).output().expect("run helm");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.success(), installs, "{flags:?}: {errors}");
        let has_fix = errors.contains("set config.clusterCIDR");
        assert_eq!(has_fix, !installs, "{flags:?}: {errors}");
    }
}

pub fn a_rollout_of_several_nodes_needs_no_timer_of_the_controller() {
    for (values, expected) in [
        ("rollout.maxSurge=1", json!([5, null])),
        ("rollout.maxSurge=2", json!([0, 5])),
        ("rollout.maxSurge=10%", json!([0, 5])),
        (
            "rollout.maxSurge=2,rollout.minReadySeconds=0",
            json!([0, null]),
        ),
    ] {
        let set = daemon_set(&["--set", values]);
        let probe = &set["template"]["spec"]["containers"][0]["readinessProbe"];
        let waits = json!([set["minReadySeconds"], probe["initialDelaySeconds"]]);
        assert_eq!(waits, expected, "{values}");
    }
}

pub fn max_unavailable_takes_the_place_of_the_surge() {
    for (values, expected) in [
        ("rollout.maxUnavailable=0", json!([1, 0, 5])),
        ("rollout.maxUnavailable=1", json!([0, 1, 5])),
        (
            "rollout.maxUnavailable=1,rollout.maxSurge=0",
            json!([0, 1, 5]),
        ),
        ("rollout.maxUnavailable=10%", json!([0, "10%", 0])),
        // As after `--reuse-values`, from a chart that lacked it.
        ("rollout.maxUnavailable=null", json!([1, 0, 5])),
    ] {
        let set = daemon_set(&["--set", values]);
        let limits = &set["updateStrategy"]["rollingUpdate"];
        let seen = json!([
            limits["maxSurge"],
            limits["maxUnavailable"],
            set["minReadySeconds"]
        ]);
        assert_eq!(seen, expected, "{values}");
    }
}

pub fn failover_is_a_flag_only_if_it_is_on() {
    for (mode, expected) in [("observe", 1), ("enabled", 1), ("disabled", 0)] {
        let pod = pod(&[&format!("--set=failover={mode}")]).to_string();
        assert_eq!(pod.matches("--failover").count(), expected, "{mode}");
        assert_eq!(pod.matches(&format!("--failover={mode}")).count(), expected);
    }
}

pub fn mistaken_values_are_refused() {
    for (value, complaint) in [
        ("image.repository=", "set image.repository"),
        ("image.tag=", "set image.tag"),
        ("apiServer=", "set apiServer"),
        ("apiServer=http://plain.invalid", "apiServer"),
        ("apiServer=https://me:pw@api.invalid", "password out of"),
        ("rollout.maxSurge=0", "maxSurge"),
        ("failover=true", "failover"),
        ("nodeSelectors.a=b", "nodeSelectors"),
        ("config=config.conf", "config is not a YAML map"),
        ("config.kind=ConfigMap", "config is a ConfigMap"),
    ] {
        let output = template(&["--set", value]).output().expect("run helm");
        let errors = String::from_utf8_lossy(&output.stderr);
        let refused = !output.status.success() && errors.contains(complaint);
        assert!(refused, "{value}: {errors}");
    }
}
