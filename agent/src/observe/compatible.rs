//! kube-proxy's metrics, with its types, labels and buckets, for existing dashboards and alerts.

use std::time::SystemTime;

use prometheus::{Gauge, Histogram, IntCounter, IntCounterVec, IntGauge};
use sluice_engine::event::Sample;
use sluice_engine::flows::Dump;
use sluice_engine::routing::{Change, Update};
use sluice_engine::sync::{Extent, State, Synced};
use sluice_proto::netlink::Family;

use super::registry::Registry;

pub fn ip_family(family: Family) -> &'static str {
    match family {
        Family::Ip => "IPv4",
        Family::Ip6 => "IPv6",
    }
}

pub struct Compatible {
    families: [PerFamily; Family::ALL.len()],
    services: Changes,
    slices: Changes,
    pub healthz: IntCounterVec,
    pub livez: IntCounterVec,
    started: SystemTime,
}

struct PerFamily {
    sync: Histogram,
    full_sync: Histogram,
    partial_sync: Histogram,
    programming: Histogram,
    last_sync: Gauge,
    last_queued: Gauge,
    sync_failures: IntCounter,
    conntrack_pass: Histogram,
    conntrack_deleted: IntCounter,
}

struct Changes {
    total: IntCounter,
    pending: IntGauge,
}

impl Changes {
    fn new(registry: &Registry, kind: &str) -> Self {
        let name = |end| format!("kubeproxy_sync_proxy_rules_{kind}_changes_{end}");
        Self {
            total: registry.counter(&name("total"), "Objects received from the API server."),
            pending: registry.gauge(&name("pending"), "Objects waiting to be planned."),
        }
    }
}

impl Compatible {
    pub(super) fn new(registry: &Registry) -> Self {
        let probes = |name| registry.counters(name, "Answers to probes.", &["code"]);
        Self {
            families: Family::ALL.map(|family| PerFamily::new(registry, family)),
            services: Changes::new(registry, "service"),
            slices: Changes::new(registry, "endpoint"),
            healthz: probes("kubeproxy_proxy_healthz_total"),
            livez: probes("kubeproxy_proxy_livez_total"),
            started: SystemTime::now(),
        }
    }

    pub fn synced(&self, synced: &Synced) {
        let family = &self.families[synced.family as usize];
        let of_extent = match synced.extent {
            Extent::Full => &family.full_sync,
            Extent::Partial => &family.partial_sync,
        };
        family.sync.observe(synced.took.as_secs_f64());
        of_extent.observe(synced.took.as_secs_f64());
        family.sync_failures.inc_by(synced.failed.into());
    }

    pub fn cleared(&self, dump: &Dump) {
        let family = &self.families[dump.family as usize];
        family.conntrack_pass.observe(dump.took.as_secs_f64());
        family.conntrack_deleted.inc_by(dump.deleted);
    }

    pub(super) fn programmed(&self, sample: &Sample, now: SystemTime) {
        // An older trigger is a change that this process was not there for.
        let trigger = sample
            .stamp
            .trigger
            .filter(|trigger| *trigger > self.started);
        if let Some((trigger, family)) = trigger.zip(sample.slice) {
            let took = now.duration_since(trigger).unwrap_or_default();
            self.families[family as usize]
                .programming
                .observe(took.as_secs_f64());
        }
    }

    pub fn queued(&self, update: &Update) {
        if let Some((changes, count)) = self.changes(update) {
            changes.total.inc_by(count.into());
            changes.pending.add(count.into());
        }
    }

    pub fn taken(&self, update: &Update) {
        if let Some((changes, count)) = self.changes(update) {
            changes.pending.sub(count.into());
        }
    }

    fn changes(&self, update: &Update) -> Option<(&Changes, u32)> {
        fn count<T>(change: &Change<T>) -> u32 {
            match change {
                Change::Replace(objects) => objects.len().try_into().unwrap_or(u32::MAX),
                Change::Put(..) | Change::Remove(_) => 1,
            }
        }
        match update {
            Update::Services(change) => Some((&self.services, count(change))),
            Update::Slices(change) => Some((&self.slices, count(change))),
            _ => None,
        }
    }

    /// There is work for the kernel. Alerts compare this time with that of the last success.
    pub fn sync_requested(&self) {
        let now = unix_seconds();
        self.families.iter().for_each(|f| f.last_queued.set(now));
    }

    pub fn in_sync(&self) {
        let now = unix_seconds();
        self.families.iter().for_each(|f| f.last_sync.set(now));
    }
}

pub(super) fn copy_state(copies: &Registry, State { sizes, counts, .. }: &State) {
    for (index, family) in Family::ALL.into_iter().enumerate() {
        let copies = copies.with("ip_family", ip_family(family));
        let name = "kubeproxy_sync_proxy_rules_no_local_endpoints_total";
        let help = "Service ports with a Local policy whose endpoints are all on other nodes.";
        let without_local = |policy| copies.with("traffic_policy", policy).gauge(name, help);
        without_local("internal").set(sizes.internal_without_local[index].into());
        without_local("external").set(sizes.external_without_local[index].into());
        let name = "kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total";
        let failures = copies.counter(name, "Leftovers that would not go.");
        failures.inc_by(counts.cleanup_failures[index]);
    }
}

impl PerFamily {
    fn new(registry: &Registry, family: Family) -> Self {
        let registry = registry.with("ip_family", ip_family(family));
        let doubling: Vec<_> = (0..15).map(|power| 0.001 * f64::from(1 << power)).collect();
        let duration = |name, help| registry.histogram(name, help, &doubling);
        let whole = (1..60)
            .chain((60..120).step_by(5))
            .chain((120..=300).step_by(30));
        let mut bounds = vec![0.0, 0.25, 0.5];
        bounds.extend(whole.map(f64::from));
        Self {
            sync: duration(
                "kubeproxy_sync_proxy_rules_duration_seconds",
                "Time to write to the kernel.",
            ),
            full_sync: duration(
                "kubeproxy_sync_full_proxy_rules_duration_seconds",
                "Time to start or repair.",
            ),
            partial_sync: duration(
                "kubeproxy_sync_partial_proxy_rules_duration_seconds",
                "Time to write changes.",
            ),
            programming: registry.histogram(
                "kubeproxy_network_programming_duration_seconds",
                "From a slice's trigger time, which has whole seconds, to the commit.",
                &bounds,
            ),
            last_sync: registry.seconds(
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
                "When the table was last up to date.",
            ),
            last_queued: registry.seconds(
                "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds",
                "When work last arrived.",
            ),
            sync_failures: registry.counter(
                "kubeproxy_sync_proxy_rules_nftables_sync_failures_total",
                "Writes that failed.",
            ),
            conntrack_pass: duration(
                "kubeproxy_conntrack_reconciler_sync_duration_seconds",
                "Time to clear stale flows.",
            ),
            conntrack_deleted: registry.counter(
                "kubeproxy_conntrack_reconciler_deleted_entries_total",
                "Stale flows cleared.",
            ),
        }
    }
}

fn unix_seconds() -> f64 {
    let since = SystemTime::UNIX_EPOCH.elapsed();
    since.unwrap_or_default().as_secs_f64()
}
