//! Sluice's own metrics. None has a label for a Service or a pod.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use sluice_engine::event::Sample;
use sluice_engine::problems::{Board, ProblemKind};
use sluice_engine::routing::Sizes;

use super::compatible::Compatible;
use super::feeds::Feeds;
use super::health::Health;
use super::latency::Latency;
use super::logging;
use super::registry::{Registry, raise};

pub struct Metrics {
    registry: Registry,
    health: Arc<Health>,
    pub board: Arc<Board>,
    pub compatible: Compatible,
    pub feeds: Feeds,
    pub pins_swept: IntCounter,
    latency: Latency,
    commits: IntCounter,
    commit_errors: IntCounter,
    elements_written: IntCounter,
    events_without_effect: IntCounter,
    audits: IntCounter,
    repairs: IntCounterVec,
    log_lines_dropped: IntCounter,
    problems: IntGaugeVec,
    sizes: SizeGauges,
}

impl Metrics {
    pub(super) fn new(health: Arc<Health>, board: Arc<Board>) -> Self {
        let registry = Registry::new();
        let build = registry.gauges("sluice_build_info", "Always 1.", &["version"]);
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        Self {
            compatible: Compatible::new(&registry),
            latency: Latency::new(&registry),
            commits: registry.counter("sluice_commits_total", "Batches that the kernel applied."),
            commit_errors: registry.counter(
                "sluice_commit_errors_total",
                "Batches that the kernel rejected or did not answer.",
            ),
            elements_written: registry.counter(
                "sluice_elements_written_total",
                "Set elements added or deleted.",
            ),
            events_without_effect: registry.counter(
                "sluice_events_without_effect_total",
                "Events of Services and slices that changed no element.",
            ),
            pins_swept: registry.counter(
                "sluice_pins_swept_total",
                "Affinity pins deleted because their endpoint left.",
            ),
            audits: registry.counter(
                "sluice_audits_total",
                "Finished comparisons of the kernel's table with a plan from scratch.",
            ),
            repairs: registry.counters(
                "sluice_repairs_total",
                "Times that the table was found wrong and mended.",
                &["cause"],
            ),
            log_lines_dropped: registry.counter(
                "sluice_log_lines_dropped_total",
                "Log lines that stderr did not take.",
            ),
            health,
            board,
            problems: registry.gauges(
                "sluice_problems",
                "Problems that are going on. The log names each.",
                &["kind"],
            ),
            sizes: SizeGauges::new(&registry),
            feeds: Feeds::new(&registry),
            registry,
        }
    }

    /// Records events that are in force now, each with the time at which its batch left.
    pub fn applied(&self, samples: impl IntoIterator<Item = (Sample, Instant)>) {
        let now = Instant::now();
        let wall = SystemTime::now();
        for (sample, sent) in samples {
            self.compatible.programmed(&sample, wall);
            if sample.effective {
                self.latency.observe(&sample, sent, now);
            } else {
                self.events_without_effect.inc();
            }
        }
    }

    /// What the loop counts is copied only now, so that a commit need not.
    pub fn render(&self) -> prometheus::Result<String> {
        let state = self.health.state();
        raise(&self.commits, state.counts.commits);
        raise(&self.commit_errors, state.counts.commit_errors);
        raise(&self.elements_written, state.counts.elements_written);
        raise(&self.audits, state.counts.audits);
        for (cause, total) in state.counts.repairs() {
            raise(&self.repairs.with_label_values(&[cause]), total);
        }
        raise(&self.log_lines_dropped, logging::dropped_lines());
        for kind in ProblemKind::ALL {
            let gauge = self.problems.with_label_values(&[kind.label()]);
            gauge.set(self.board.count(kind));
        }
        self.sizes.set(&state.sizes);
        self.compatible.set_state(&state);
        self.feeds.refresh();
        self.registry.render()
    }
}

struct SizeGauges {
    services: IntGauge,
    ready: IntGauge,
    draining: IntGauge,
    unusable: IntGauge,
    ports_on_fallback: IntGauge,
    ports_without_endpoints: IntGauge,
}

impl SizeGauges {
    fn new(registry: &Registry) -> Self {
        let endpoints = registry.gauges(
            "sluice_endpoints",
            "Endpoints, once for each port and family that they serve.",
            &["state"],
        );
        Self {
            services: registry.gauge("sluice_services", "Services that have a cluster IP."),
            ready: endpoints.with_label_values(&["ready"]),
            draining: endpoints.with_label_values(&["draining"]),
            unusable: endpoints.with_label_values(&["unusable"]),
            ports_on_fallback: registry.gauge(
                "sluice_ports_on_fallback",
                "Service ports that have only terminating endpoints left.",
            ),
            ports_without_endpoints: registry.gauge(
                "sluice_ports_without_endpoints",
                "Service ports that refuse connections.",
            ),
        }
    }

    fn set(&self, sizes: &Sizes) {
        self.services
            .set(sizes.services.try_into().unwrap_or(i64::MAX));
        self.ready.set(sizes.ready.into());
        self.draining.set(sizes.draining.into());
        self.unusable.set(sizes.unusable.into());
        self.ports_on_fallback.set(sizes.ports_on_fallback.into());
        self.ports_without_endpoints
            .set(sizes.ports_without_endpoints.into());
    }
}
