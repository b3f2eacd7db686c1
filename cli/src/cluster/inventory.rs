//! Services, each with all that the API says about it.

use std::collections::HashMap;

use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;

use super::event::{UNHEALTHY, Unhealthy};
use super::pod::Pod;
use super::service::Service;
use super::slice::Slice;
use super::{Cluster, Selection};
use crate::error::Result;

#[derive(Clone, Debug, Default)]
pub struct Objects {
    pub service: Service,
    pub slices: Vec<Slice>,
    pub pods: Vec<Pod>,
    pub failed_probes: Vec<Unhealthy>,
}

impl Cluster {
    pub async fn objects_of(&self, name: &str) -> Result<Objects> {
        let service = self.service(name).await?;
        Ok(Objects {
            pods: self.pods_of(&service).await?,
            slices: self.slices_of(&service).await?,
            failed_probes: self.failed_probes(service.here()).await?,
            service,
        })
    }

    /// Of each Service that the agents serve.
    pub async fn inventory(&self, selection: &Selection) -> Result<Vec<Objects>> {
        let (services, slices, pods, failed_probes) = tokio::try_join!(
            self.read::<core::Service, _>(selection),
            self.read::<EndpointSlice, _>(selection),
            self.read::<core::Pod, _>(selection),
            self.failed_probes(selection.clone()),
        )?;
        Ok(sort(services, slices, &pods, failed_probes))
    }

    async fn failed_probes(&self, selection: Selection) -> Result<Vec<Unhealthy>> {
        let selection = selection.fields(UNHEALTHY);
        self.read::<core::Event, _>(&selection).await
    }
}

/// Its time grows with the objects, and not with Services times pods.
pub fn sort(
    mut services: Vec<Service>,
    slices: Vec<Slice>,
    pods: &[Pod],
    failed_probes: Vec<Unhealthy>,
) -> Vec<Objects> {
    let owner = |slice: &Slice| (slice.namespace.clone(), slice.service.clone());
    let mut slices = slices.into_iter().into_group_map_by(owner);
    let failed_probes = failed_probes.into_iter();
    let failed_probes = failed_probes.into_group_map_by(|event| event.uid.clone());
    let mut by_label = HashMap::<_, Vec<_>>::new();
    for pod in pods {
        for label in &pod.labels {
            let place = (&pod.namespace, label);
            by_label.entry(place).or_default().push(pod);
        }
    }
    let selected = |service: &Service| {
        let with = |label| by_label.get(&(&service.namespace, label));
        let fewest = service
            .selector
            .iter()
            .filter_map(with)
            .min_by_key(|it| it.len());
        let candidates = fewest.into_iter().flatten().copied();
        candidates
            .filter(|pod| service.selects(pod))
            .cloned()
            .collect_vec()
    };
    services.retain(|service| service.unserved.is_none());
    let gather = |service: Service| {
        let pods = selected(&service);
        let events = pods.iter().filter_map(|pod| failed_probes.get(&pod.id.uid));
        let name = (service.namespace.clone(), service.name.clone());
        Objects {
            slices: slices.remove(&name).unwrap_or_default(),
            failed_probes: events.flatten().cloned().collect(),
            pods,
            service,
        }
    };
    services.into_iter().map(gather).collect()
}
