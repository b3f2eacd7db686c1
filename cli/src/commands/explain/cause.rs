//! Why a port has no endpoint to send to, and whether the slices have kept up with the pods.

use std::collections::{HashMap, HashSet};
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use crate::cluster::pod::{Obstacle, Pod};
use crate::cluster::service::{Port, Service};
use crate::cluster::slice::{Slice, State};
use crate::summary::{Group, group, names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    NoSelector,
    SelectorMatchesNothing,
    PortNameDiffers,
    SliceLags,
    ProbesFail,
    PodsNotReady,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Cause {
    pub kind: Kind,
    /// The Service's ports that it leaves without an endpoint, such as `80/TCP`.
    ports: Vec<String>,
    message: String,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", names(&self.ports), self.message)
    }
}

pub fn causes(service: &Service, slices: &[Slice], pods: &[Pod]) -> Vec<Cause> {
    let listings = service.listings(slices);
    let usable = listings
        .iter()
        .filter(|(_, e)| e.conditions.state() != State::Unusable);
    let served: HashSet<_> = usable.map(|((port, _), _)| &port.port_name).collect();
    let pods = pods.iter().filter(|pod| !pod.ended).collect_vec();
    let mut causes = Vec::<Cause>::new();
    for port in service.ports.iter().filter(|p| !served.contains(&p.name)) {
        let label = format!("{}/{}", port.number, port.protocol);
        let found = match service.selector.is_empty() {
            true => vec![without_selector(service, port, slices)],
            false => with_selector(service, port, &pods),
        };
        for (kind, message) in found {
            let ports = vec![label.clone()];
            match causes.iter_mut().find(|cause| cause.message == message) {
                Some(known) => known.ports.extend(ports),
                None => causes.push(Cause {
                    kind,
                    ports,
                    message,
                }),
            }
        }
    }
    causes
}

fn without_selector(service: &Service, port: &Port, slices: &[Slice]) -> (Kind, String) {
    let filled = slices.iter().filter(|slice| !slice.endpoints.is_empty());
    let label = |name: &str, protocol: &str| format!("{name:?}/{protocol}");
    let offered = filled.flat_map(|slice| &slice.ports);
    let offered = offered.map(|(p, _)| label(&p.port_name, &p.protocol));
    let offered = offered.unique().collect_vec();
    let wanted = label(&port.name, &port.protocol);
    let name = &service.name;
    if offered.is_empty() || offered.contains(&wanted) {
        let message = format!(
            "the Service has no selector, and no slice labelled kubernetes.io/service-name={name} has a ready endpoint of its family"
        );
        return (Kind::NoSelector, message);
    }
    let offered = names(&offered);
    let message = format!("the Service's port is {wanted}, and its slices have {offered}");
    (Kind::PortNameDiffers, message)
}

fn with_selector(service: &Service, port: &Port, pods: &[&Pod]) -> Vec<(Kind, String)> {
    if pods.is_empty() {
        let (selector, namespace) = (service.selector_text(), &service.namespace);
        let message =
            format!("the selector {selector} matches no running pod in the namespace {namespace}");
        return vec![(Kind::SelectorMatchesNothing, message)];
    }
    let mut fitting = pods.to_vec();
    fitting.retain(|pod| has_target(pod, port));
    if let (Some(name), []) = (&port.target_name, &fitting[..]) {
        let named = pods.iter().flat_map(|pod| &pod.ports);
        let named = named.filter_map(|p| Some(format!("{:?}/{}", p.name.as_ref()?, p.protocol)));
        let offered = match &named.unique().collect_vec()[..] {
            [] => "no named port".to_owned(),
            some => names(some),
        };
        let message = format!(
            "the target port is {name:?}/{}, and the pods have {offered}",
            port.protocol
        );
        return vec![(Kind::PortNameDiffers, message)];
    }
    let plights = fitting
        .iter()
        .map(|pod| (&*pod.id.name, plight(service, pod)));
    let cause = |Group::<Plight> { what, nodes }| (what.kind(), what.describe(&names(&nodes)));
    group(plights).into_iter().map(cause).collect()
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Plight {
    Unlisted,
    Held(Obstacle),
    Deleting,
    Starting,
}

impl Plight {
    fn kind(&self) -> Kind {
        match self {
            Self::Unlisted => Kind::SliceLags,
            Self::Held(Obstacle::Probe { .. }) => Kind::ProbesFail,
            Self::Held(_) | Self::Deleting | Self::Starting => Kind::PodsNotReady,
        }
    }

    fn describe(&self, pods: &str) -> String {
        match self {
            Self::Unlisted => format!(
                "the slices lag behind the pods, and should list {pods} as ready; is the controller manager running?"
            ),
            Self::Held(Obstacle::Probe { container }) => format!(
                "a probe of the container {container} fails in {pods}; `kubectl describe pod` has its output"
            ),
            Self::Held(Obstacle::NotRunning { container, reason }) => {
                format!("the container {container} is not running in {pods}: {reason}")
            }
            Self::Held(Obstacle::Condition(why)) => format!("not ready: {pods}: {why}"),
            Self::Held(Obstacle::NodeNotReady) => format!("on a node that is not ready: {pods}"),
            Self::Deleting => format!("terminating, and no longer ready: {pods}"),
            Self::Starting => format!("not started yet: {pods}"),
        }
    }
}

fn plight(service: &Service, pod: &Pod) -> Plight {
    match &pod.obstacle {
        _ if due(service, pod) != State::Unusable => Plight::Unlisted,
        _ if pod.deleting => Plight::Deleting,
        Some(obstacle) => Plight::Held(obstacle.clone()),
        None => Plight::Starting,
    }
}

fn has_target(pod: &Pod, port: &Port) -> bool {
    let mut ports = pod.ports.iter();
    port.target_name.is_none()
        || ports.any(|p| p.name == port.target_name && p.protocol == port.protocol)
}

/// How the EndpointSlice controller would list the pod.
fn due(service: &Service, pod: &Pod) -> State {
    match (pod.ready, pod.deleting) {
        _ if pod.ended || pod.id.addresses.is_empty() => State::Unusable,
        _ if service.publishes_unready => State::Ready,
        (true, false) => State::Ready,
        (true, true) => State::Draining,
        (false, _) => State::Unusable,
    }
}

/// The names of the pods that the controller's slices describe wrongly.
pub fn lagging(service: &Service, slices: &[Slice], pods: &[Pod]) -> Vec<String> {
    if service.selector.is_empty() {
        return Vec::new();
    }
    let is_controllers =
        |s: &&Slice| s.manager.as_deref() == Some("endpointslice-controller.k8s.io");
    let slices = slices.iter().filter(is_controllers);
    let endpoints = slices.flat_map(|slice| &slice.endpoints);
    let listed = endpoints.filter_map(|e| {
        let pod = e.pod.as_ref()?;
        Some(((&pod.uid, &pod.name), e.conditions.state()))
    });
    let mut listed: HashMap<_, _> = listed.into_grouping_map().min();
    let mut wrong = Vec::new();
    for pod in pods {
        let state = listed.remove(&(&pod.id.uid, &pod.id.name));
        let belongs = service.ports.iter().any(|port| has_target(pod, port));
        if belongs && state.unwrap_or(State::Unusable) != due(service, pod) {
            wrong.push(pod.id.name.clone());
        }
    }
    let gone = listed.into_iter().filter(|(_, s)| *s != State::Unusable);
    wrong.extend(gone.map(|((_, name), _)| name.clone()));
    wrong.sort();
    wrong
}
