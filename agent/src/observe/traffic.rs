//! The metrics of connections and refusals, as of the last reading of the kernel's counters.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use itertools::Itertools;
use sluice_engine::routing::ObjectName;
use sluice_engine::traffic::{Counts, Traffic};

use super::registry::Registry;

#[derive(Default)]
pub struct TrafficMetrics(Mutex<Reading>);

#[derive(Default)]
struct Reading {
    node: Counts,
    uncounted: u64,
    most_services: usize,
    /// A Service keeps its series for as long as it exists, so that none comes and goes.
    services: BTreeMap<ObjectName, Counts>,
    omitted_services: usize,
}

impl TrafficMetrics {
    pub fn allow_services(&self, most: usize) {
        self.lock().most_services = most;
    }

    pub fn set(&self, traffic: &Traffic) {
        let mut reading = self.lock();
        reading.node = traffic.node.clone();
        reading.uncounted = traffic.uncounted;
        if reading.most_services == 0 {
            return;
        }
        let is_newcomer = |name| !reading.services.contains_key(name);
        let all = traffic.services.iter();
        let chosen = all.k_smallest_by_key(reading.most_services, |&(name, counts)| {
            (is_newcomer(name), Reverse(counts.new.total), name)
        });
        reading.services = chosen
            .map(|(name, it)| (name.clone(), it.clone()))
            .collect();
        reading.omitted_services = traffic.services.len() - reading.services.len();
    }

    pub(super) fn copy_to(&self, copies: &Registry) {
        let reading = self.lock();
        let names = ["sluice_connections_total", "sluice_refusals_total"];
        copy_counts(copies, names, &reading.node);
        let help = "New connections and refusals for which the kernel's sets had no room.";
        let uncounted = copies.counter("sluice_uncounted_total", help);
        uncounted.inc_by(reading.uncounted);
        let help =
            "Services with traffic that have no series, because --service-metrics allows no more.";
        let omitted = copies.gauge("sluice_services_without_series", help);
        omitted.set(reading.omitted_services.try_into().unwrap_or(i64::MAX));

        for (service, counts) in &reading.services {
            // Prometheus gives each target the labels `namespace` and `service` of its own.
            let (namespace, name) = service.parts();
            let of_service = copies
                .with("service_namespace", namespace)
                .with("service_name", name);
            let names = [
                "sluice_service_connections_total",
                "sluice_service_refusals_total",
            ];
            copy_counts(&of_service, names, counts);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Reading> {
        self.0.lock().expect("a panic ends the process")
    }
}

fn copy_counts(copies: &Registry, [connections, refusals]: [&str; 2], counts: &Counts) {
    let help = "New connections and flows that this node has sent to an endpoint.";
    copies.counter(connections, help).inc_by(counts.new.total);
    for (why, count) in counts.refused() {
        let help = "Packets that would have begun a connection, and were refused or dropped.";
        let of_reason = copies.with("reason", &why.name().replace('-', "_"));
        of_reason.counter(refusals, help).inc_by(count.total);
    }
}
