//! kube-proxy's metrics, with its types, labels and buckets, for existing dashboards and alerts.

use std::time::SystemTime;

use prometheus::{Gauge, Histogram, IntCounter, IntCounterVec, IntGauge};
use sluice_engine::event::Sample;
use sluice_engine::flows::Dump;
use sluice_engine::routing::{Change, Update};
use sluice_engine::sync::{Extent, State, Synced};
use sluice_proto::netlink::Family;

use super::registry::{Registry, raise};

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
    internal_without_local: IntGauge,
    external_without_local: IntGauge,
    sync_failures: IntCounter,
    cleanup_failures: IntCounter,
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
            families: PerFamily::all(registry),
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

    pub(super) fn set_state(&self, state: &State) {
        for (index, family) in self.families.iter().enumerate() {
            let internal = state.sizes.internal_without_local[index];
            let external = state.sizes.external_without_local[index];
            family.internal_without_local.set(internal.into());
            family.external_without_local.set(external.into());
            raise(
                &family.cleanup_failures,
                state.counts.cleanup_failures[index],
            );
        }
    }
}

impl PerFamily {
    fn all(registry: &Registry) -> [Self; Family::ALL.len()] {
        let (by_family, name) = (&["ip_family"], |end| format!("kubeproxy_{end}"));
        let rules = |end| format!("kubeproxy_sync_proxy_rules_{end}");
        let doubling: Vec<_> = (0..15).map(|power| 0.001 * f64::from(1 << power)).collect();
        let duration = |end, help| registry.histograms(&name(end), help, by_family, &doubling);
        let sync = duration(
            "sync_proxy_rules_duration_seconds",
            "Time to write to the kernel.",
        );
        let full = duration(
            "sync_full_proxy_rules_duration_seconds",
            "Time to start or repair.",
        );
        let partial = duration(
            "sync_partial_proxy_rules_duration_seconds",
            "Time to write changes.",
        );
        let pass = duration(
            "conntrack_reconciler_sync_duration_seconds",
            "Time to clear stale flows.",
        );

        let whole = (1..60)
            .chain((60..120).step_by(5))
            .chain((120..=300).step_by(30));
        let bounds: Vec<_> = [0.0, 0.25, 0.5]
            .into_iter()
            .chain(whole.map(f64::from))
            .collect();
        let help = "From a slice's trigger time, which has whole seconds, to the commit.";
        let programming = name("network_programming_duration_seconds");
        let programming = registry.histograms(&programming, help, by_family, &bounds);

        let time = |end, help| registry.seconds(&rules(end), help, by_family);
        let last_sync = time(
            "last_timestamp_seconds",
            "When the table was last up to date.",
        );
        let last_queued = time("last_queued_timestamp_seconds", "When work last arrived.");
        let without_local = registry.gauges(
            &rules("no_local_endpoints_total"),
            "Service ports with a Local policy whose endpoints are all on other nodes.",
            &["ip_family", "traffic_policy"],
        );
        let count = |name: String, help| registry.counters(&name, help, by_family);
        let failures = count(rules("nftables_sync_failures_total"), "Writes that failed.");
        let cleanup = count(
            rules("nftables_cleanup_failures_total"),
            "Leftovers that would not go.",
        );
        let deleted = count(
            name("conntrack_reconciler_deleted_entries_total"),
            "Stale flows cleared.",
        );
        Family::ALL.map(ip_family).map(|family| Self {
            sync: sync.with_label_values(&[family]),
            full_sync: full.with_label_values(&[family]),
            partial_sync: partial.with_label_values(&[family]),
            programming: programming.with_label_values(&[family]),
            last_sync: last_sync.with_label_values(&[family]),
            last_queued: last_queued.with_label_values(&[family]),
            internal_without_local: without_local.with_label_values(&[family, "internal"]),
            external_without_local: without_local.with_label_values(&[family, "external"]),
            sync_failures: failures.with_label_values(&[family]),
            cleanup_failures: cleanup.with_label_values(&[family]),
            conntrack_pass: pass.with_label_values(&[family]),
            conntrack_deleted: deleted.with_label_values(&[family]),
        })
    }
}

fn unix_seconds() -> f64 {
    let since = SystemTime::UNIX_EPOCH.elapsed();
    since.unwrap_or_default().as_secs_f64()
}
