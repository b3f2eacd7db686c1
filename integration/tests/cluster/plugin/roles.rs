//! The chart's roles for the plugin's users.

use std::fs;
use std::sync::Once;

use sluice_integration::cluster::{Cluster, deploy_path, patiently, run};

pub fn install_roles(cluster: &Cluster) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let chart = deploy_path("chart").display().to_string();
        let values =
            "--set=image.repository=r,image.tag=t,apiServer=https://a,pluginRole.enabled=true,\
             config.clusterCIDR=10.244.0.0/16";
        let only = "--show-only=templates/plugin-role.yaml";
        let roles = tempfile::NamedTempFile::new().expect("a file");
        fs::write(
            &roles,
            cluster
                .sluice()
                .helm(&["template", "sluice", &chart, values, only]),
        )
        .expect("room");
        run(cluster.kubectl
            .command("kubectl")
            .args(["apply", "-f"])
            .arg(roles.path()));
    });
}

/// Creates a binding, and waits until `kubectl auth can-i` allows `proof`.
pub fn bind(cluster: &Cluster, user: &str, binding: &str, proof: &str) {
    let kubectl = |line: String| {
        let mut kubectl = cluster.kubectl.command("kubectl");
        kubectl.args(line.split(' '));
        kubectl
    };
    run(&mut kubectl(format!("create {binding} --user={user}")));
    patiently("the binding to count", || {
        let answer = kubectl(format!("auth can-i --as={user} {proof}")).output();
        let allowed = answer.expect("run kubectl").status.success();
        allowed.then_some(()).ok_or("no")
    });
}
