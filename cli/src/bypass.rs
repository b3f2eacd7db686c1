//! Traffic that picks its own pod, and of which the agents therefore know nothing.

use std::collections::BTreeSet;

use k8s_openapi::api::networking::v1::Ingress;

use crate::cluster::Cluster;
use crate::cluster::pod::Pod;
use crate::summary::names;
use crate::terminal::{Page, Tone};

/// The names that meshes give their sidecars.
const SIDECARS: [(&str, &str); 7] = [
    ("istio-proxy", "Istio"),
    ("linkerd-proxy", "Linkerd"),
    ("consul-dataplane", "Consul"),
    ("envoy-sidecar", "Consul"),
    ("kuma-sidecar", "Kuma"),
    ("nginx-mesh-sidecar", "NGINX Service Mesh"),
    ("envoy", "Envoy"),
];

/// A sentence for each way around the Services with these names. Not knowing is one too.
pub async fn look_for(cluster: &Cluster, services: &[&str], pods: &[Pod]) -> Vec<String> {
    let mut caveats = meshes(pods);
    match cluster.list::<Ingress>(&cluster.here()).await {
        Ok(all) => caveats.extend(all.iter().filter_map(|one| ingress(one, services))),
        Err(error) => caveats.push(format!("an Ingress may choose pods itself; {error}")),
    }
    caveats
}

pub fn add_to(page: &mut Page, caveats: &[String]) {
    let heading = Tone::Warning.on("This covers Service translation only:");
    page.list(heading, caveats);
}

fn meshes(pods: &[Pod]) -> Vec<String> {
    let caveat = |(sidecar, mesh): (&str, &str)| {
        let has_sidecar = |pod: &&Pod| pod.containers.iter().any(|name| name == sidecar);
        let meshed = Vec::from_iter(pods.iter().filter(has_sidecar).map(|pod| &pod.id.name));
        (!meshed.is_empty()).then(|| {
            let pods = names(&meshed);
            format!("the {mesh} sidecar is in {pods}, and a mesh chooses pods itself")
        })
    };
    SIDECARS.into_iter().filter_map(caveat).collect()
}

fn ingress(ingress: &Ingress, services: &[&str]) -> Option<String> {
    let spec = ingress.spec.as_ref()?;
    let rules = spec.rules.iter().flatten().flat_map(|rule| &rule.http);
    let backends = rules.flat_map(|http| &http.paths).map(|path| &path.backend);
    let backends = backends.chain(&spec.default_backend);
    let named = backends.flat_map(|backend| &backend.service);
    let named: BTreeSet<_> = named.map(|service| &*service.name).collect();
    let service = services.iter().find(|service| named.contains(**service))?;
    let name = ingress.metadata.name.as_deref()?;
    Some(format!(
        "the Ingress {name} names the Service {service}, and most ingress controllers choose pods themselves"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_ingress_counts_by_a_rule_or_its_default() {
        let backend = |name| json!({"service": {"name": name}});
        let rule =
            |name| json!([{"http": {"paths": [{"pathType": "Prefix", "backend": backend(name)}]}}]);
        for (spec, counts) in [
            (json!({"defaultBackend": backend("web")}), true),
            (json!({"rules": rule("web")}), true),
            (json!({"rules": rule("other")}), false),
            (json!({"rules": [{"host": "web"}]}), false),
        ] {
            let object = from_value(json!({"metadata": {"name": "i"}, "spec": spec})).unwrap();
            assert_eq!(ingress(&object, &["web"]).is_some(), counts, "{spec}");
        }
    }

    #[test]
    fn a_sidecar_counts_as_a_container_or_an_init_container() {
        let pod = |name, spec| {
            let object = json!({"metadata": {"name": name}, "spec": spec});
            Pod::from(from_value::<k8s_openapi::api::core::v1::Pod>(object).unwrap())
        };
        let (app, sidecar) = (json!([{"name": "app"}]), json!([{"name": "istio-proxy"}]));
        let pods = [
            pod("a", json!({"containers": sidecar})),
            pod("b", json!({"containers": app})),
            pod("c", json!({"containers": app, "initContainers": sidecar})),
        ];
        let expected = "the Istio sidecar is in a, c, and a mesh chooses pods itself";
        assert_eq!(meshes(&pods), [expected]);
    }
}
