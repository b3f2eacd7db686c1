//! What the dry runs have found, and what the migration would do.

use std::collections::BTreeMap;
use std::iter;

use serde::Serialize;
use serde_json::{Map, Value};
use sluice_proto::migrate::{DryRun, Severity};

use crate::error::Result;
use crate::migrate::node::{LABEL, Proxy, SLUICE};
use crate::migrate::options::Image;
use crate::migrate::plan::Plan;
use crate::summary::{Group, Remark, count, remarks};
use crate::terminal::{Page, Report, Tone};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    to: Proxy,
    nodes: BTreeMap<String, DryRun>,
    /// The nodes whose dry run did not run, and why.
    failures: BTreeMap<String, String>,
    /// The nodes that cannot move, and why.
    stuck: BTreeMap<String, String>,
    /// What concerns all nodes.
    warnings: Vec<String>,
    helm_install: Option<String>,
    pub steps: Vec<String>,
}

impl Preview {
    pub fn new(plan: &Plan, steps: Vec<String>) -> Self {
        Self {
            to: plan.to,
            nodes: BTreeMap::new(),
            failures: BTreeMap::new(),
            stuck: plan.stuck.iter().cloned().collect(),
            warnings: Vec::from_iter(
                plan.inconclusive
                    .iter()
                    .map(|why| format!("new nodes would still get kube-proxy: {why}")),
            ),
            helm_install: None,
            steps,
        }
    }

    pub fn add_node(&mut self, node: &str, outcome: Result<DryRun>) {
        match outcome {
            Ok(report) => drop(self.nodes.insert(node.to_owned(), report)),
            Err(error) => drop(self.failures.insert(node.to_owned(), error.to_string())),
        }
    }

    pub fn is_safe(&self, accepts_loss: bool) -> bool {
        self.failures.is_empty()
            && (accepts_loss || !self.nodes.values().any(DryRun::would_lose_traffic))
    }

    /// `theirs` ran with kube-proxy's configuration, and the nodes' dry runs with the chart's.
    pub fn compare_settings(&mut self, theirs: Result<DryRun>) {
        let theirs = match theirs {
            Ok(report) => report,
            Err(error) => {
                return self
                    .warnings
                    .push(format!("kube-proxy's settings are not compared: {error}"));
            }
        };
        self.warn_of_hard_fail(&theirs.config);
        let Some(ours) = self.nodes.values().next() else {
            return;
        };
        for (name, old) in theirs.settings {
            if let Some(new) = ours.settings.get(&name).filter(|new| **new != old) {
                self.warnings.push(format!(
                    "{name} is {old} for kube-proxy, and {new} in the chart"
                ));
            }
        }
    }

    pub fn add_helm_line(&mut self, image: &Image, secret: Option<&str>) {
        let Some(server) = self
            .nodes
            .values()
            .find_map(|report| report.api_server.clone())
        else {
            return;
        };
        let config = self.shared_config();
        self.warn_of_hard_fail(&config);
        let config = Value::from(config);
        let Image { repository, tag } = image;
        let mut values = vec![
            ("--set-string", format!("image.repository={repository}")),
            ("--set-string", format!("image.tag={tag}")),
        ];
        if let Some(name) = secret {
            values.push(("--set-string", format!("imagePullSecrets[0].name={name}")));
        }
        values.push(("--set-string", format!("nodeSelector.{LABEL}={SLUICE}")));
        values.push(("--set-json", format!("apiServer={}", Value::from(server))));
        values.push(("--set-json", format!("config={config}")));
        let mut line = "helm install sluice deploy/chart -n kube-system".to_owned();
        for (flag, value) in values {
            line += &format!(" {flag} '{}'", value.replace('\'', r"'\''"));
        }
        self.helm_install = Some(line);
    }

    fn warn_of_hard_fail(&mut self, of_kube_proxy: &Map<String, Value>) {
        if of_kube_proxy.contains_key("bindAddressHardFail") {
            let warning = "with bindAddressHardFail kube-proxy cannot start beside Sluice, so no \
                           node could go back; switch it off first";
            self.warnings.push(warning.to_owned());
        }
    }

    /// A flag may take a value from its node, which one file for all nodes cannot hold.
    fn shared_config(&mut self) -> Map<String, Value> {
        let configs = Vec::from_iter(self.nodes.values().map(|report| &report.config));
        let mut shared = configs.first().copied().cloned().unwrap_or_default();
        shared.retain(|field, value| {
            let is_shared = configs
                .iter()
                .all(|config| config.get(field) == Some(value));
            if !is_shared {
                self.warnings.push(format!(
                    "{field} differs between nodes, so the command below leaves it out"
                ));
            }
            is_shared
        });
        shared
    }

    fn findings(&self, severity: Severity) -> Vec<Group<Remark>> {
        self.by_node(|report| {
            let findings = report.findings.iter().filter(|it| it.severity == severity);
            findings.map(ToString::to_string).collect()
        })
    }

    fn differences(&self, lost: bool) -> Vec<Group<Remark>> {
        self.by_node(|report| {
            let differences = report.differences.iter().filter(|it| it.lost == lost);
            differences.map(ToString::to_string).collect()
        })
    }

    fn by_node(&self, lines: impl Fn(&DryRun) -> Vec<String>) -> Vec<Group<Remark>> {
        let nodes = self.nodes.iter();
        remarks(nodes.flat_map(|(node, report)| iter::repeat(&**node).zip(lines(report))))
    }

    fn add_verdict(&self, page: &mut Page) {
        let Some(most) = self.nodes.values().map(|report| report.compared).max() else {
            return;
        };
        let looked = format!(
            "Looked at {}, with up to {}",
            count(self.nodes.len(), "node"),
            count(most, "frontend")
        );
        page.gap();
        page.line(match self.nodes.values().any(DryRun::would_lose_traffic) {
            true => Tone::Bad.on(format!("{looked}: traffic would be lost.")),
            false => Tone::Good.on(format!("{looked}: no traffic would be lost there.")),
        });
    }
}

impl Report for Preview {
    fn add_to(&self, page: &mut Page) {
        for (heading, reasons) in [
            ("Cannot move:", &self.stuck),
            ("Not looked at:", &self.failures),
        ] {
            let reasons = reasons.iter().map(|(node, why)| (&**node, why));
            page.list(Tone::Bad.on(heading), &remarks(reasons));
        }
        page.list(Tone::Bad.on("Errors:"), &self.findings(Severity::Error));
        let lost = Tone::Bad.on("Served by kube-proxy, and not by Sluice:");
        page.list(lost, &self.differences(true));
        page.list(
            Tone::Warning.on("Served differently:"),
            &self.differences(false),
        );
        page.list(
            Tone::Warning.on("Warnings:"),
            &self.findings(Severity::Warning),
        );
        page.list(Tone::Warning.on("On all nodes:"), &self.warnings);
        self.add_verdict(page);
        page.list(
            Tone::Strong.on("This installs Sluice, on no node yet:"),
            self.helm_install.as_slice(),
        );
        page.list(
            Tone::Strong.on("Without --dry-run, the migration would:"),
            &self.steps,
        );
    }
}
