use k8s_openapi::api::apps::v1::DaemonSet;

use super::Proxy::{KubeProxy, Sluice};
use super::*;
use crate::migrate::node::Record;

/// Takes `name` or `name,label=value,…` for each node.
fn survey(nodes: &str, kube_proxy: Value, sluice: Value) -> Survey {
    let node = |text: &str| {
        let (name, labels) = text.split_once(',').unwrap_or((text, ""));
        let labels = labels.split(',').filter_map(|label| label.split_once('='));
        Node {
            name: name.to_owned(),
            labels: labels
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
            ready: true,
            ..Node::default()
        }
    };
    let nodes = Vec::from_iter(nodes.split(' ').map(node));
    Survey {
        selected: nodes.iter().map(|node| node.name.clone()).collect(),
        nodes,
        kube_proxy: Some(daemon_set(kube_proxy)),
        sluice: Some(daemon_set(sluice)),
        static_pods: Vec::new(),
    }
}

fn daemon_set(mut pod: Value) -> DaemonSet {
    pod["containers"] = json!([]);
    let spec = json!({"selector": {}, "template": {"spec": pod}});
    serde_json::from_value(json!({"metadata": {"name": "set"}, "spec": spec})).unwrap()
}

fn selector(key: &str, value: &str) -> Value {
    json!({"nodeSelector": {key: value}})
}

fn affinity(key: &str, operator: &str, values: &[&str]) -> Value {
    let term = json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
    let required = json!({"nodeSelectorTerms": [term]});
    json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}})
}

fn apply(survey: &mut Survey, change: &Change) {
    match change {
        Change::Label(name, labels) => {
            let node = survey
                .nodes
                .iter_mut()
                .find(|node| node.name == *name)
                .unwrap();
            let mut merged = json!(node.labels);
            json_patch::merge(&mut merged, labels);
            node.labels = serde_json::from_value(merged).unwrap();
        }
        Change::Place(proxy, placement) => {
            let set = match proxy {
                Sluice => survey.sluice.as_mut().unwrap(),
                KubeProxy => survey.kube_proxy.as_mut().unwrap(),
            };
            let patch = placement.patch(&Placement::of(set));
            let mut merged = json!(set);
            json_patch::merge(&mut merged["spec"]["template"]["spec"], &patch);
            *set = serde_json::from_value(merged).unwrap();
        }
    }
}

/// For each node: `s`luice, `k`ube-proxy, `b`oth or `-`.
fn proxies(survey: &Survey) -> String {
    let letter = |node| {
        let runs = |proxy| Placement::of(survey.daemon_set(proxy).unwrap()).admits(node);
        match (runs(Sluice), runs(KubeProxy)) {
            (true, true) => 'b',
            (true, false) => 's',
            (false, true) => 'k',
            (false, false) => '-',
        }
    };
    survey.nodes.iter().map(letter).collect()
}

fn proxy_of_a_new_node(survey: &Survey) -> String {
    let nodes = vec![Node::default()];
    proxies(&Survey {
        nodes,
        ..survey.clone()
    })
}

/// Carries out at most `writes` of the plan's, and returns whether that was all.
fn migrate(survey: &mut Survey, to: Proxy, writes: usize) -> bool {
    let plan = Plan::new(survey, to, true).unwrap();
    let mut changes = plan.preparation.clone();
    for Move { node, .. } in &plan.moves {
        let label = |it: Assignment| Change::Label(node.name.clone(), it.labels());
        changes.extend([Assignment::Both, Assignment::Only(to)].map(label));
    }
    changes.extend(plan.conclusion);
    let before = proxies(survey);
    for (done, change) in changes.iter().take(writes).enumerate() {
        apply(survey, change);
        let now = proxies(survey);
        assert!(!now.contains('-'), "{now} after {change:?}");
        assert!(
            done >= plan.preparation.len() || now == before,
            "{now} after {change:?}"
        );
    }
    writes >= changes.len()
}

#[test]
fn from_any_start_and_after_any_interruption_every_node_keeps_a_proxy_and_arrives() {
    let labelled = || selector(LABEL, SLUICE);
    let unlabelled = || affinity(LABEL, "DoesNotExist", &[]);
    let nodes = "a b,service-proxy=sluice c";
    for (kube_proxy, sluice, start) in [
        (json!({}), labelled(), "kbk"),
        (json!({}), json!({}), "bbb"),
        (unlabelled(), labelled(), "ksk"),
        (unlabelled(), json!({}), "bsb"),
        (affinity(LABEL, "NotIn", &[SLUICE]), labelled(), "ksk"),
        (affinity("type", "NotIn", &["fargate"]), labelled(), "kbk"),
        (selector("absent", "true"), json!({}), "sss"),
        (affinity("absent", "Exists", &[]), json!({}), "sss"),
    ] {
        let first = survey(nodes, kube_proxy, sluice);
        assert_eq!(proxies(&first), start);
        for (to, back, [end, back_end]) in [
            (Sluice, KubeProxy, ["s", "k"]),
            (KubeProxy, Sluice, ["k", "s"]),
        ] {
            for writes in 0.. {
                let mut survey = first.clone();
                let is_whole = migrate(&mut survey, to, writes);
                for (to, end) in [(to, end), (back, back_end)] {
                    migrate(&mut survey, to, usize::MAX);
                    let all = proxies(&survey) + &proxy_of_a_new_node(&survey);
                    assert_eq!(all, end.repeat(4), "from {start}, stopped after {writes}");
                }
                if is_whole {
                    break;
                }
            }
        }
    }
}

#[test]
fn there_and_back_leaves_kube_proxy_as_it_was() {
    let apart = json!({"affinity": {"podAntiAffinity": {}}});
    for mut original in [json!({}), apart, affinity("type", "NotIn", &["fargate"])] {
        original["nodeSelector"] = json!({});
        let mut survey = survey("a b", original.clone(), selector(LABEL, SLUICE));
        migrate(&mut survey, Sluice, usize::MAX);
        let again = Plan::new(&survey, Sluice, true).unwrap();
        assert!(again.describe(&survey, 3).is_empty());
        migrate(&mut survey, KubeProxy, usize::MAX);
        let restored = json!(survey.kube_proxy)
            .to_string()
            .replace(r#""nodeAffinity":{},"#, "");
        assert_eq!(restored, json!(daemon_set(original)).to_string());
    }
}

#[test]
fn nodes_that_cannot_move_are_named_and_keep_kube_proxy_for_new_nodes() {
    let nodes =
        "down,os=linux,pool=x other,os=linux resumed,os=linux,pool=x,service-proxy=sluice windows";
    let mut kube_proxy = affinity(LABEL, "DoesNotExist", &[]);
    kube_proxy["nodeSelector"] = json!({"os": "linux"});
    let sluice = json!({"nodeSelector": {LABEL: SLUICE, "pool": "x"}});
    let mut survey = survey(nodes, kube_proxy, sluice);
    survey.nodes[0].ready = false;
    survey.nodes[2].record = Some(Record::default());
    let plan = Plan::new(&survey, Sluice, true).unwrap();
    let stuck = Vec::from_iter(plan.stuck.iter().map(|(name, _)| name));
    assert_eq!(stuck, ["down", "other"]);
    let resumed = Move {
        node: survey.nodes[2].clone(),
        has_old_proxy: false,
    };
    assert_eq!(plan.moves, [resumed]);
    assert!(plan.conclusion.is_empty() && plan.inconclusive.is_some());
}

#[test]
fn a_node_that_kube_proxy_leaves_out_never_gets_sluice() {
    let kube_proxy = affinity("type", "NotIn", &["fargate"]);
    let mut survey = survey("a b,type=fargate", kube_proxy, selector(LABEL, SLUICE));
    let plan = Plan::new(&survey, Sluice, true).unwrap();
    assert!(plan.stuck.is_empty() && plan.conclusion.is_empty());
    assert!(
        plan.inconclusive
            .is_some_and(|why| why.contains("start on b"))
    );
    survey.sluice = survey.kube_proxy.clone();
    assert_eq!(Plan::new(&survey, Sluice, true).unwrap().inconclusive, None);
}

#[test]
fn an_unready_node_goes_back_unless_its_kubelet_is_lost() {
    let mut survey = survey("lost unready", selector("absent", "true"), json!({}));
    survey.nodes.iter_mut().for_each(|node| node.ready = false);
    survey.nodes[0].lost = true;
    let plan = Plan::new(&survey, KubeProxy, true).unwrap();
    assert_eq!(
        (&*plan.stuck[0].0, &*plan.moves[0].node.name),
        ("lost", "unready")
    );
}

#[test]
fn clusters_that_would_undo_the_change_are_refused() {
    type Edit = fn(&mut Survey);
    fn mark(survey: &mut Survey, metadata: Value) {
        survey.kube_proxy.as_mut().unwrap().metadata = serde_json::from_value(metadata).unwrap();
    }
    const MODE: &str = "addonmanager.kubernetes.io/mode";
    let cases: [(Edit, Option<&str>); 8] = [
        (
            |it| it.nodes[0].kubelet_version = "v1.34.3+k3s1".into(),
            Some("k3s"),
        ),
        (
            |it| it.static_pods.push("kube-proxy-a".into()),
            Some("static pods"),
        ),
        (|it| it.kube_proxy = None, Some("no DaemonSet")),
        (
            |it| mark(it, json!({"labels": {MODE: "Reconcile"}})),
            Some("add-on manager"),
        ),
        (
            |it| mark(it, json!({"labels": {MODE: "EnsureExists"}})),
            None,
        ),
        (
            |it| mark(it, json!({"managedFields": [{"manager": "eks"}]})),
            Some("EKS"),
        ),
        (
            |it| mark(it, json!({"managedFields": [{"manager": "kubeadm"}]})),
            None,
        ),
        (
            |it| drop(it.nodes[0].labels.insert(LABEL.into(), "other".into())),
            Some("=other"),
        ),
    ];
    for (edit, words) in cases {
        let mut survey = survey("a", json!({}), selector(LABEL, SLUICE));
        edit(&mut survey);
        match (Plan::new(&survey, Sluice, true), words) {
            (Err(why), Some(words)) => assert!(
                why.contains(words) && why.contains("docs/migration.md"),
                "{why}"
            ),
            (outcome, _) => assert!(outcome.is_ok() && words.is_none(), "{outcome:?}"),
        }
    }
}
