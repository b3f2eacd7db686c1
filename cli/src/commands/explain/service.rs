//! Asks the API and every node about one Service.

use std::cell::RefCell;
use std::time::Duration;

use serde::Serialize;

use super::compare;
use super::report::Explanation;
use super::subject::{Lead, Leads};
use crate::bypass;
use crate::cluster::Cluster;
use crate::cluster::pod::Pod;
use crate::context::Context;
use crate::error::{Error, Result, StopReason};
use crate::fleet::admin::{Admin, Scope};
use crate::fleet::health::Health;
use crate::fleet::traffic::Totals;
use crate::fleet::{self, Node};
use crate::terminal::{Page, Report, Tone};

/// The sources are not read at one instant, so a difference may be a change under way.
const SECOND_LOOKS: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(1)];

/// Each takes a round of questions to all nodes.
const MOST_SERVICES: usize = 5;

/// `cluster` is in the Service's namespace.
pub async fn explain(
    context: &Context,
    cluster: &Cluster,
    nodes: &[Node],
    name: &str,
    all: bool,
) -> Result<Explanation> {
    let stop = &context.stop;
    let (mut report, pods) = look(context, cluster, nodes, name).await?;
    for pause in SECOND_LOOKS {
        if !report.may_pass() {
            break;
        }
        let again = async {
            stop.sleep(pause).await?;
            stop.or(look(context, cluster, nodes, name)).await
        };
        match again.await {
            Err(Error::Stopped(StopReason::Timeout)) => break,
            outcome => report = outcome?.0,
        }
    }
    report.caveats = bypass::look_for(cluster, &[name], &pods).await;
    report.all = all;
    Ok(report)
}

async fn look(
    context: &Context,
    cluster: &Cluster,
    nodes: &[Node],
    name: &str,
) -> Result<(Explanation, Vec<Pod>)> {
    let objects = context.stop.or(cluster.objects_of(name)).await?;
    let now = context.clock.now();
    let service = &objects.service;
    let listings = service.listings(&objects.slices);
    let scope = Scope::Service(service.id());
    let totals = RefCell::new(Totals::default());
    // Each answer is reduced at once: a thousand whole ones would be large.
    let ask = async |node: &Node| {
        let mut admin = Admin::open(context, node).await?;
        let routing = admin.service(&service.id()).await?;
        let health = Health::of(&admin.status().await?);
        let traffic = admin.traffic(&scope).await;
        totals.borrow_mut().add_or_note(&node.name, traffic);
        let alone = nodes.len() == 1;
        Ok(compare::view(service, &listings, &routing, health, alone))
    };
    let views = fleet::fan_out(context, nodes, ask).await?;
    let views: Vec<_> = nodes.iter().map(|node| &*node.name).zip(views).collect();
    let report = Explanation::new(&objects, &views, totals.into_inner(), now);
    Ok((report, objects.pods))
}

/// The Services to which a pod or an address leads.
#[derive(Serialize)]
pub struct Explanations {
    #[serde(flatten)]
    leads: Leads,
    services: Vec<Explanation>,
}

pub async fn explain_each(
    context: &Context,
    nodes: &[Node],
    leads: Leads,
    all: bool,
) -> Result<Explanations> {
    let most = if all { usize::MAX } else { MOST_SERVICES };
    let mut services = Vec::new();
    for Lead {
        namespace, name, ..
    } in leads.leads.iter().take(most)
    {
        let cluster = context.cluster.within(namespace);
        services.push(explain(context, &cluster, nodes, name, all).await?);
    }
    Ok(Explanations { leads, services })
}

impl Explanations {
    /// A Service that was left out is not known to be.
    pub fn is_sound(&self) -> bool {
        self.leads.problem.is_none()
            && self.services.len() == self.leads.leads.len()
            && self.services.iter().all(Explanation::is_sound)
    }
}

impl Report for Explanations {
    fn add_to(&self, page: &mut Page) {
        let Leads {
            subject,
            leads,
            problem,
        } = &self.leads;
        page.list(Tone::Strong.on(format!("{subject} is:")), leads);
        if let Some(problem) = problem {
            page.line(Tone::Bad.on(problem));
        }
        for service in &self.services {
            page.gap();
            service.add_to(page);
        }
        if let more @ 1.. = leads.len() - self.services.len() {
            page.gap();
            page.line(Tone::Warning.on(format!("--all explains the other {more} too.")));
        }
    }
}
