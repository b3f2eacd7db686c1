//! Sluice's own metrics. None has a label for a pod, or by default for a Service.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use prometheus::IntCounter;
use prometheus::process_collector::ProcessCollector;
use sluice_engine::event::Sample;
use sluice_engine::failover;
use sluice_engine::problems::{Board, ProblemKind};
use sluice_engine::routing::{Failover, Sizes};
use sluice_engine::sync::State;

use super::compatible::{self, Compatible};
use super::feeds::Feeds;
use super::health::Health;
use super::latency::Latency;
use super::logging;
use super::registry::Registry;
use super::requests::Requests;
use super::traffic::TrafficMetrics;

pub struct Metrics {
    registry: Registry,
    health: Arc<Health>,
    pub board: Arc<Board>,
    pub compatible: Compatible,
    pub feeds: Feeds,
    pub traffic: TrafficMetrics,
    pub pins_swept: IntCounter,
    pub connections_reset: IntCounter,
    latency: Latency,
    events_without_effect: IntCounter,
}

impl Metrics {
    pub(super) fn new(health: Arc<Health>, board: Arc<Board>) -> Self {
        let registry = Registry::default();
        registry.register(ProcessCollector::for_self());
        let build = registry.with("version", env!("CARGO_PKG_VERSION"));
        build.gauge("sluice_build_info", "Always 1.").set(1);
        Self {
            compatible: Compatible::new(&registry),
            latency: Latency::new(&registry),
            events_without_effect: registry.counter(
                "sluice_events_without_effect_total",
                "Events of Services and slices that changed no element.",
            ),
            pins_swept: registry.counter(
                "sluice_pins_swept_total",
                "Affinity pins deleted because their endpoint left.",
            ),
            connections_reset: registry.counter(
                "sluice_failover_resets_total",
                "Open connections that were ended, because their endpoint was withdrawn and silent.",
            ),
            health,
            board,
            feeds: Feeds::new(&registry),
            traffic: TrafficMetrics::default(),
            registry,
        }
    }

    /// The client is older than the metrics, so it brings its own.
    pub fn include(&self, requests: &Requests) {
        requests.register(&self.registry);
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
        let copies = Registry::default();
        copy_counts(&copies, &state);
        copy_sizes(&copies, &state.sizes);
        copy_failover(&copies, &state.failover);
        compatible::copy_state(&copies, &state);
        self.feeds.copy_ages(&copies);
        self.traffic.copy_to(&copies);
        for kind in ProblemKind::ALL {
            let help = "Problems that are going on. The log names each.";
            let of_kind = copies.with("kind", kind.label());
            let problems = of_kind.gauge("sluice_problems", help);
            problems.set(self.board.count(kind));
        }
        self.registry.render_with(&copies)
    }
}

fn copy_counts(copies: &Registry, State { counts, .. }: &State) {
    let copy = |name, help, total| copies.counter(name, help).inc_by(total);
    let help = "Batches that the kernel applied.";
    copy("sluice_commits_total", help, counts.commits);
    let help = "Batches that the kernel rejected or did not answer.";
    copy("sluice_commit_errors_total", help, counts.commit_errors);
    let help = "Set elements added or deleted.";
    copy(
        "sluice_elements_written_total",
        help,
        counts.elements_written,
    );
    let help = "Finished comparisons of the kernel's table with a plan from scratch.";
    copy("sluice_audits_total", help, counts.audits);
    let help = "Log lines that stderr did not take.";
    copy(
        "sluice_log_lines_dropped_total",
        help,
        logging::dropped_lines(),
    );
    for (cause, total) in counts.repairs() {
        let help = "Times that the table was found wrong and mended.";
        let of_cause = copies.with("cause", cause);
        of_cause.counter("sluice_repairs_total", help).inc_by(total);
    }
}

fn copy_failover(copies: &Registry, counts: &failover::Counts) {
    let help = "Probes that the node has sent to endpoints.";
    copies
        .counter("sluice_failover_probes_total", help)
        .inc_by(counts.probes);
    for (mode, counts) in [
        (Failover::Enabled, counts.enabled),
        (Failover::Observe, counts.observe),
    ] {
        let of_mode = copies.with("mode", mode.name());
        let help = "Connections and flows that failed at one endpoint, and were let try another.";
        of_mode
            .counter("sluice_failover_retries_total", help)
            .inc_by(counts.retries);
        let help = "Endpoints that are suspended, once for each port and family.";
        of_mode
            .gauge("sluice_failover_suspended_endpoints", help)
            .set(counts.suspended);
        for (evidence, total) in [
            ("refused", counts.refused),
            ("unreachable", counts.unreachable),
            ("silent", counts.silent),
        ] {
            let help = "Times that an endpoint was found dead before the API said so.";
            let of_evidence = of_mode.with("evidence", evidence);
            of_evidence
                .counter("sluice_failover_suspensions_total", help)
                .inc_by(total);
        }
    }
}

fn copy_sizes(copies: &Registry, sizes: &Sizes) {
    let services = copies.gauge("sluice_services", "Services that have a cluster IP.");
    services.set(sizes.services.try_into().unwrap_or(i64::MAX));
    for (state, count) in [
        ("ready", sizes.ready),
        ("draining", sizes.draining),
        ("unusable", sizes.unusable),
    ] {
        let help = "Endpoints, once for each port and family that they serve.";
        let in_state = copies.with("state", state);
        in_state.gauge("sluice_endpoints", help).set(count.into());
    }
    let help = "Service ports that have only terminating endpoints left.";
    let on_fallback = copies.gauge("sluice_ports_on_fallback", help);
    on_fallback.set(sizes.ports_on_fallback.into());
    let help = "Service ports that refuse connections.";
    let refusing = copies.gauge("sluice_ports_without_endpoints", help);
    refusing.set(sizes.ports_without_endpoints.into());
}
