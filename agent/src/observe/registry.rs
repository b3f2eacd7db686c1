//! Creates metrics and registers them. Their names are constants, so neither can fail.

use std::collections::HashMap;

use prometheus::core::Collector;
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge};
use prometheus::{Opts, TextEncoder};

/// Clones share their metrics.
#[derive(Clone, Default)]
pub struct Registry {
    metrics: prometheus::Registry,
    labels: HashMap<String, String>,
}

impl Registry {
    /// A clone that gives this label to the metrics that it creates.
    pub fn with(&self, label: &str, value: &str) -> Self {
        let mut labelled = self.clone();
        labelled.labels.insert(label.to_owned(), value.to_owned());
        labelled
    }

    /// The metrics of both registries, which must share no name.
    pub fn render_with(&self, other: &Self) -> prometheus::Result<String> {
        let mut families = self.metrics.gather();
        families.extend(other.metrics.gather());
        families.sort_by(|a, b| a.name().cmp(b.name()));
        TextEncoder::new().encode_to_string(&families)
    }

    pub fn register(&self, collector: impl Collector + 'static) {
        let registered = self.metrics.register(Box::new(collector));
        registered.expect("the metric's name and labels are unique");
    }

    fn add<C: Collector + Clone + 'static>(&self, metric: prometheus::Result<C>) -> C {
        let metric = metric.expect("the metric is valid");
        self.register(metric.clone());
        metric
    }

    fn options(&self, name: &str, help: &str) -> Opts {
        Opts::new(name, help).const_labels(self.labels.clone())
    }

    /// For labels whose values are not known beforehand.
    pub fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.add(IntCounterVec::new(self.options(name, help), labels))
    }

    pub fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(IntCounter::with_opts(self.options(name, help)))
    }

    pub fn gauge(&self, name: &str, help: &str) -> IntGauge {
        self.add(IntGauge::with_opts(self.options(name, help)))
    }

    pub fn seconds(&self, name: &str, help: &str) -> Gauge {
        self.add(Gauge::with_opts(self.options(name, help)))
    }

    pub fn histogram(&self, name: &str, help: &str, buckets: &[f64]) -> Histogram {
        let options = HistogramOpts::from(self.options(name, help));
        self.add(Histogram::with_opts(options.buckets(buckets.to_vec())))
    }
}
