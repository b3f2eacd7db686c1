//! The time from a change to the kernel's acknowledgement.

use std::time::Instant;

use prometheus::Histogram;
use sluice_engine::event::Sample;

use super::registry::Registry;

const BUCKETS: &[f64] = &[
    25e-6, 50e-6, 75e-6, 100e-6, 150e-6, 200e-6, 300e-6, 500e-6, 750e-6, 1e-3, 2.5e-3, 5e-3, 10e-3,
    25e-3, 50e-3, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
];

pub(super) struct Latency {
    total: Histogram,
    stages: [Histogram; 4],
}

impl Latency {
    pub fn new(registry: &Registry) -> Self {
        let help = "From an event's first byte to the kernel's acknowledgement.";
        let total = registry.histogram("sluice_apply_latency_seconds", help, BUCKETS);
        let help = "The stages of sluice_apply_latency_seconds, which add up to it.";
        let stages = ["decode", "queue", "plan", "commit"]
            .map(|stage| registry.with("stage", stage))
            .map(|stage| stage.histogram("sluice_apply_stage_seconds", help, BUCKETS));
        Self { total, stages }
    }

    pub fn observe(&self, sample: &Sample, sent: Instant, now: Instant) {
        let stamp = sample.stamp;
        self.total.observe((now - stamp.received).as_secs_f64());
        let times = [stamp.received, stamp.decoded, sample.taken, sent, now];
        for (stage, &[from, to]) in self.stages.iter().zip(times.array_windows()) {
            stage.observe((to - from).as_secs_f64());
        }
    }
}
