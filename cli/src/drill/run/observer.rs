//! Everything that a drill listens to, apart from its client: the API's watches, and the agents.

use std::collections::HashSet;
use std::net::IpAddr;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use sluice_proto::admin::{self, FlowLine};

use super::preflight::Target;
use crate::cluster::pod::Pod;
use crate::cluster::service::{Service, family};
use crate::cluster::slice::Slice;
use crate::cluster::watch::Update;
use crate::context::Context;
use crate::drill::judge::requests::Requests;
use crate::drill::judge::timeline::Timeline;
use crate::drill::receipt::format::Role;
use crate::drill::workload::Workload;
use crate::error::{Error, Result};
use crate::fleet::flows::{self, NewFlows};
use crate::fleet::journal::{Journals, News};

const TEMPLATE_HASH: &str = "pod-template-hash";

pub struct Observer {
    context: Context,
    pub timeline: Timeline,
    pub requests: Requests,
    /// `None` once it is deleted.
    pub workload: Option<Workload>,
    /// As they were at the start.
    pub pods: Vec<Pod>,
    roles: Roles,
    journals: Journals,
    sightings: BoxStream<'static, (Timestamp, Sighting)>,
    flows: NewFlows,
    /// The client's, while its flows are followed.
    pub flow_node: Option<String>,
    /// When the agent there last had no flow to report.
    pub flows_quiet: Option<Timestamp>,
}

enum Sighting {
    Pod(Update<Pod>),
    Slice(Update<Slice>),
    Deployment(Box<Update<Workload>>),
    /// The kubelet is stopping the serving container of the pod with this UID.
    Stopping(String),
}

struct Roles {
    workload: Workload,
    old_hashes: HashSet<String>,
    /// The UIDs of those that were on their way out already.
    strays: HashSet<String>,
}

impl Observer {
    /// `routed` is the Service that the traffic goes through: the inspected one, or its twin.
    pub async fn start(context: &Context, target: &Target<'_>, routed: &Service) -> Result<Self> {
        let Context { cluster, clock, .. } = context;
        let service = &target.service;
        // The journals come first, so that they hold whatever the watches show.
        let journals = Journals::follow(context, &target.setup.nodes, Some(&routed.id())).await?;
        let selection = service.pods().expect("it was chosen by its selector");
        let (pods, of_pods) = cluster.watch::<core::Pod>(selection, *clock).await?;
        let (slices, of_slices) = cluster
            .watch::<EndpointSlice>(service.slices(), *clock)
            .await?;
        let one = cluster
            .here()
            .fields(format!("metadata.name={}", target.workload.name));
        let (mut deployments, of_deployment) = cluster.watch::<Deployment>(one, *clock).await?;
        let container = target.subject.serving();
        let stopping = cluster.here().fields(format!(
            "involvedObject.kind=Pod,involvedObject.fieldPath=spec.containers{{{container}}},reason=Killing"
        ));
        let (_, events) = cluster.watch::<core::Event>(stopping, *clock).await?;
        let sightings = [
            of_pods
                .map(|(at, update)| (at, Sighting::Pod(update.convert())))
                .boxed(),
            of_slices
                .map(|(at, update)| (at, Sighting::Slice(update.convert())))
                .boxed(),
            of_deployment
                .map(|(at, update)| (at, Sighting::Deployment(update.convert().into())))
                .boxed(),
            events
                .filter_map(|(at, update)| future::ready(stopped(update).map(|seen| (at, seen))))
                .boxed(),
        ];

        let port = admin::Port {
            port_name: target.port.name.clone(),
            protocol: target.port.protocol.clone(),
            family: family(service.cluster_ips[0]).to_owned(),
        };
        let (now, pods) = (clock.now(), pods.into_iter().map(Pod::from).collect_vec());
        let (mut timeline, roles) = (
            Timeline::new(port, now),
            Roles::new(&target.workload, &pods),
        );
        for (node, offset) in &journals.nodes {
            let news = offset
                .as_ref()
                .map_or_else(|e| News::Lost(e.to_string()), |&o| News::Following(o));
            timeline.hear(now, node.clone(), news);
        }
        for pod in &pods {
            timeline.begin_with(now, pod.clone(), roles.of(pod));
        }
        for slice in slices {
            timeline.see_slice(now, Update::Put(slice.into()));
        }
        Ok(Self {
            context: context.clone(),
            timeline,
            requests: Requests::default(),
            workload: deployments.pop().map(Workload::from),
            pods,
            roles,
            journals,
            sightings: stream::select_all(sightings).boxed(),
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
            Ok(flows) => (self.flows, self.flow_node) = (flows, Some(node.to_owned())),
            Err(error) if error.is_fatal() => return Err(error),
            Err(error) => self.lose_flows(node, &error),
        }
        Ok(())
    }

    /// Takes in one piece of news. Cancelling this loses none.
    pub async fn listen(&mut self) {
        let clock = self.context.clock;
        tokio::select! {
            Some((at, sighting)) = self.sightings.next() => self.see(at, sighting),
            (node, news) = self.journals.next() => self.timeline.hear(clock.now(), node, news),
            Some(line) = self.flows.next() => self.note(line),
        }
    }

    fn see(&mut self, at: Timestamp, sighting: Sighting) {
        match sighting {
            Sighting::Pod(update) => self.timeline.see_pod(at, update, |pod| self.roles.of(pod)),
            Sighting::Slice(update) => self.timeline.see_slice(at, update),
            Sighting::Stopping(uid) => self.timeline.see_stopping(at, uid),
            Sighting::Deployment(update) => match *update {
                Update::Put(workload) => self.workload = Some(workload),
                Update::Deleted(_) => self.workload = None,
                Update::Interrupted(_) | Update::Resumed => {}
            },
        }
    }

    fn note(&mut self, line: Result<FlowLine>) {
        let node = self.flow_node.clone().unwrap_or_default();
        match line {
            Ok(FlowLine::Flow { time, flow }) => {
                let offset = self.timeline.offsets.get(&node);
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

/// A failed probe has an Event of the same reason, with other words.
fn stopped(update: Update<core::Event>) -> Option<Sighting> {
    let Update::Put(event) = update else {
        return None;
    };
    let uid = event.involved_object.uid?;
    event
        .message?
        .starts_with("Stopping container")
        .then_some(Sighting::Stopping(uid))
}

impl Roles {
    fn new(workload: &Workload, pods: &[Pod]) -> Self {
        let (strays, old): (Vec<_>, Vec<_>) =
            pods.iter().partition(|pod| pod.deleting || pod.ended);
        let hashes = old.iter().filter_map(|pod| pod.labels.get(TEMPLATE_HASH));
        Self {
            workload: workload.clone(),
            old_hashes: hashes.cloned().collect(),
            strays: strays.iter().map(|pod| pod.id.uid.clone()).collect(),
        }
    }

    /// A Deployment's selector may match another's pods, whose names have that one's prefix.
    fn of(&self, pod: &Pod) -> Role {
        let is_ours = |hash: &&String| {
            let set = format!("{}-{hash}-", self.workload.name);
            let stem = pod.id.name.len().saturating_sub(5).min(set.len());
            self.workload.owns(pod) && pod.id.name.as_bytes()[..stem] == set.as_bytes()[..stem]
        };
        match pod.labels.get(TEMPLATE_HASH).filter(is_ours) {
            _ if self.strays.contains(&pod.id.uid) => Role::Other,
            Some(hash) if self.old_hashes.contains(hash) => Role::Old,
            Some(_) => Role::New,
            None => Role::Other,
        }
    }
}
