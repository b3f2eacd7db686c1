//! The time from a change to the kernel's acknowledgement.

use std::time::{Instant, SystemTime};

use prometheus::Histogram;
use sluice_engine::event::Sample;

use super::Metrics;
use super::metrics::Registry;

const BUCKETS: &[f64] = &[
    25e-6, 50e-6, 75e-6, 100e-6, 150e-6, 200e-6, 300e-6, 500e-6, 750e-6, 1e-3, 2.5e-3, 5e-3, 10e-3,
    25e-3, 50e-3, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
];

pub(super) struct Latency {
    total: Histogram,
    stages: [Histogram; 4],
    started: SystemTime,
}

impl Latency {
    pub fn new(registry: &Registry) -> Self {
        let help = "From an event's first byte to the kernel's acknowledgement.";
        let total = registry.histograms("sluice_apply_latency_seconds", help, &[], BUCKETS);
        let help = "The stages of sluice_apply_latency_seconds, which add up to it.";
        let stages = registry.histograms("sluice_apply_stage_seconds", help, &["stage"], BUCKETS);
        Self {
            total: total.with_label_values::<&str>(&[]),
            stages: ["decode", "queue", "plan", "commit"].map(|s| stages.with_label_values(&[s])),
            started: SystemTime::now(),
        }
    }
}

impl Metrics {
    /// Records events whose batch went to the kernel at `sent`, and that are in force now.
    pub fn applied(&self, samples: impl IntoIterator<Item = Sample>, sent: Instant) {
        let (latency, now, wall) = (&self.latency, Instant::now(), SystemTime::now());
        for Sample {
            stamp,
            taken,
            effective,
            slice,
        } in samples
        {
            // An older trigger is a change that this process was not there for.
            let trigger = stamp.trigger.filter(|trigger| *trigger > latency.started);
            if let Some((trigger, family)) = trigger.zip(slice) {
                let took = wall.duration_since(trigger).unwrap_or_default();
                self.compatible
                    .family(family)
                    .programming
                    .observe(took.as_secs_f64());
            }
            if !effective {
                self.events_without_effect.inc();
                continue;
            }
            latency.total.observe((now - stamp.received).as_secs_f64());
            let times = [stamp.received, stamp.decoded, taken, sent, now];
            for (stage, &[from, to]) in latency.stages.iter().zip(times.array_windows()) {
                stage.observe((to - from).as_secs_f64());
            }
        }
    }
}
