//! client-go's metrics of requests to the API server, with its labels and buckets.

use http::{Method, StatusCode};
use prometheus::{HistogramOpts, HistogramTimer, HistogramVec, IntCounterVec, Opts};

use super::registry::Registry;

const BUCKETS: [f64; 12] = [
    0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0,
];

/// Clones share their series. No label holds a path, so there are few.
#[derive(Clone)]
pub struct Requests {
    results: IntCounterVec,
    durations: HistogramVec,
}

impl Default for Requests {
    fn default() -> Self {
        let results = Opts::new("rest_client_requests_total", "Requests to the API server.");
        let durations = HistogramOpts::new(
            "rest_client_request_duration_seconds",
            "Time for a request to the API server that is no watch, with its whole answer.",
        );
        let results = IntCounterVec::new(results, &["code", "host", "method"]);
        let durations = HistogramVec::new(durations.buckets(BUCKETS.into()), &["host", "verb"]);
        Self {
            results: results.expect("the metric is valid"),
            durations: durations.expect("the metric is valid"),
        }
    }
}

impl Requests {
    pub(super) fn register(&self, registry: &Registry) {
        registry.register(self.results.clone());
        registry.register(self.durations.clone());
    }

    /// `None` if no answer came.
    pub fn count(&self, host: &str, method: &Method, status: Option<StatusCode>) {
        let code = status.as_ref().map_or("<error>", StatusCode::as_str);
        let labels = [code, host, method.as_str()];
        self.results.with_label_values(&labels).inc();
    }

    /// Takes its sample when it is dropped.
    pub fn timer(&self, host: &str, method: &Method) -> HistogramTimer {
        let labels = [host, method.as_str()];
        self.durations.with_label_values(&labels).start_timer()
    }
}
