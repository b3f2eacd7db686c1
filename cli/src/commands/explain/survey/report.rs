//! What `explain` prints about many Services.

use itertools::Itertools;
use serde::Serialize;

use super::findings::{Finding, Look};
use crate::fleet::admin::Scope;
use crate::summary::{Group, Remark, count, names};
use crate::terminal::{Page, Report, Tone};

/// Of one Service, in the text.
const MOST_FINDINGS: usize = 4;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Survey {
    services_checked: usize,
    nodes_asked: usize,
    nodes_answered: usize,
    /// Only those with findings, the gravest first.
    services: Vec<Troubled>,
    changing: Vec<String>,
    unconfirmed: Vec<Group<Remark>>,
    traffic_unknown: Vec<Group<Remark>>,
    second_look_missed: bool,
    #[serde(skip)]
    scope: Scope,
    #[serde(skip)]
    all: bool,
}

#[derive(Serialize)]
struct Troubled {
    service: String,
    findings: Vec<Finding>,
}

impl Survey {
    pub fn new(scope: Scope, look: Look, all: bool) -> Self {
        let troubled = |(service, mut findings): (String, Vec<Finding>)| {
            findings.sort();
            Troubled { service, findings }
        };
        let services = look.findings.into_iter().map(troubled);
        let silent: usize = look.unconfirmed.iter().map(|it| it.nodes.len()).sum();
        Self {
            services_checked: look.services,
            nodes_asked: look.nodes,
            nodes_answered: look.nodes - silent,
            services: services.sorted_by_key(|it| it.findings[0].kind).collect(),
            changing: look.changing,
            unconfirmed: look.unconfirmed,
            traffic_unknown: look.incomplete,
            second_look_missed: look.is_hasty,
            scope,
            all,
        }
    }

    pub fn is_sound(&self) -> bool {
        self.services.is_empty() && self.unconfirmed.is_empty()
    }
}

impl Report for Survey {
    fn add_to(&self, page: &mut Page) {
        let (most_services, most_findings) = match self.all {
            true => (usize::MAX, usize::MAX),
            false => (Page::MOST_ITEMS, MOST_FINDINGS),
        };
        for Troubled { service, findings } in self.services.iter().take(most_services) {
            page.line(Tone::Bad.on(service));
            for finding in findings.iter().take(most_findings) {
                page.line(format!("  {finding}"));
            }
            page.more(findings.len().saturating_sub(most_findings));
        }
        if let more @ 1.. = self.services.len().saturating_sub(most_services) {
            page.line(Tone::Faint.on(format!("--all shows {}.", count(more, "more Service"))));
        }
        page.list(
            Tone::Bad.on("Nodes that are not confirmed:"),
            &self.unconfirmed,
        );
        page.list(
            Tone::Warning.on("Nodes whose connections are not all known:"),
            &self.traffic_unknown,
        );
        page.gap();
        if self.second_look_missed {
            page.line(
                "The timeout left no second look, so a difference may be a change under way.",
            );
        }
        if !self.changing.is_empty() {
            let changing = names(&self.changing);
            page.line(format!("Changing, and so not compared: {changing}"));
        }
        let services = count(self.services_checked, "Service");
        let nodes = count(self.nodes_asked, "node");
        let place = format!("in {}, on {} of {nodes}", self.scope, self.nodes_answered);
        let tone = if self.is_sound() {
            Tone::Good
        } else {
            Tone::Bad
        };
        match self.services.len() {
            0 => page.line(tone.on(format!("Nothing is wrong with {services} {place}."))),
            wrong => {
                page.line(tone.on(format!(
                    "Something is wrong with {wrong} of {services} {place}."
                )));
                page.line("`kubectl sluice explain -n NAMESPACE svc/NAME` has the details.");
            }
        }
    }
}
