//! Everything that a drill listens to, apart from its client: the API's watches, and the agents.

use std::net::IpAddr;

use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use sluice_proto::admin::FlowLine;

use super::preflight::Target;
use crate::cluster::service::Service;
use crate::cluster::watch::{ServiceWatch, Update, Updates};
use crate::context::Context;
use crate::drill::judge::requests::Requests;
use crate::drill::judge::roles::Roles;
use crate::drill::judge::timeline::Timeline;
use crate::drill::workload::Workload;
use crate::error::{Error, Result};
use crate::fleet::flows::{self, NewFlows};
use crate::fleet::journal::Journals;

pub struct Observer {
    context: Context,
    pub timeline: Timeline,
    pub requests: Requests,
    /// `None` once it is deleted.
    pub workload: Option<Workload>,
    pub watch: ServiceWatch,
    pub journals: Journals,
    deployment: Updates<Update<Deployment>>,
    roles: Roles,
    flows: NewFlows,
    /// The client's, while its flows are followed.
    pub flow_node: Option<String>,
    /// When the agent there last had no flow to report.
    pub flows_quiet: Option<Timestamp>,
}

impl Observer {
    /// `routed` is the Service that the traffic goes through: the inspected one, or its twin.
    pub async fn start(context: &Context, target: &Target<'_>, routed: &Service) -> Result<Self> {
        let Context { cluster, clock, .. } = context;
        let service = &target.service;
        // The journals come first, so that they hold whatever the watches show.
        let journals = Journals::follow(context, &target.setup.nodes, &routed.id()).await?;
        let container = target.subject.serving();
        let events =
            format!("involvedObject.fieldPath=spec.containers{{{container}}},reason=Killing");
        let watch = ServiceWatch::start(cluster, service, &events, *clock).await?;
        let name = format!("metadata.name={}", target.workload.name);
        let (mut listed, deployment) = cluster.watch(cluster.here().fields(name), *clock).await?;

        let now = clock.now();
        let roles = Roles::new(&target.workload, &watch.pods);
        let port = target.port.id(service.cluster_ips[0]);
        let mut timeline = Timeline::new(target.subject.clone(), port, now);
        for (node, news) in journals.first_news() {
            timeline.hear(now, &node, &news);
        }
        for pod in &watch.pods {
            timeline.begin_with(now, pod.clone(), roles.of(pod));
        }
        for slice in &watch.slices {
            timeline.put_slice(now, slice.clone());
        }
        Ok(Self {
            context: context.clone(),
            timeline,
            requests: Requests::default(),
            workload: listed.pop().map(Workload::from),
            watch,
            journals,
            deployment,
            roles,
            flows: stream::empty().boxed(),
            flow_node: None,
            flows_quiet: None,
        })
    }

    /// An agent that cannot do this costs the pods' names, and not the drill.
    pub async fn follow_flows(
        &mut self,
        target: &Target<'_>,
        node: &str,
        source: IpAddr,
    ) -> Result<()> {
        let flows = match target.setup.nodes.iter().find(|known| known.name == node) {
            Some(node) => flows::follow(&self.context, node, source).await,
            None => Err(Error::NoAgent),
        };
        match flows {
            Ok(flows) => {
                self.flows = flows;
                self.flow_node = Some(node.to_owned());
            }
            Err(error) if error.is_fatal() => return Err(error),
            Err(error) => self.lose_flows(node, &error),
        }
        Ok(())
    }

    /// Takes in one piece of news. Cancelling this loses none.
    pub async fn listen(&mut self) {
        let clock = self.context.clock;
        tokio::select! {
            Some((at, update)) = self.watch.updates.next() => {
                self.timeline.see(at, update, |pod| self.roles.of(pod));
            }
            Some((_, update)) = self.deployment.next() => match update {
                Update::Put(deployment) => self.workload = Some(deployment.into()),
                Update::Deleted(_) => self.workload = None,
                Update::Interrupted(_) | Update::Resumed => {}
            },
            (node, news) = self.journals.next() => self.timeline.hear(clock.now(), &node, &news),
            Some(line) = self.flows.next() => self.note(line),
        }
    }

    fn note(&mut self, line: Result<FlowLine>) {
        let node = self.flow_node.clone().unwrap_or_default();
        match line {
            Ok(FlowLine::Flow { time, flow }) => {
                let offset = self.timeline.history.offset(&node);
                let at = offset.map_or(self.context.clock.now(), |o| o.translate(time).middle());
                self.requests.add_flow(at, &flow);
            }
            Ok(FlowLine::Missed) => {
                self.lose_flows(&node, &"the kernel dropped some of its events")
            }
            Ok(FlowLine::Listening { .. }) => self.flows_quiet = Some(self.context.clock.now()),
            Ok(FlowLine::Unknown) => {}
            Err(error) => {
                self.flow_node = None;
                self.lose_flows(&node, &error);
            }
        }
    }

    fn lose_flows(&mut self, node: &str, why: &dyn std::fmt::Display) {
        let caveat = format!("conntrack on {node} did not name every request's pod: {why}");
        self.timeline.caveats.insert(caveat);
    }
}
