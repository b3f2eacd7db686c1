//! Sluice's own metrics. None has a label for a Service or a pod.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use prometheus::core::Collector;
use prometheus::process_collector::ProcessCollector;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounter, IntCounterVec};
use prometheus::{IntGauge, IntGaugeVec, Opts, TextEncoder};
use sluice_engine::problems::{Board, ProblemKind};
use sluice_engine::routing::Sizes;
use sluice_proto::admin;

use super::compatible::Compatible;
use super::latency::Latency;
use crate::logging;

/// Creates metrics and registers them. Their names are constants, so neither can fail.
#[derive(Default)]
pub(super) struct Registry(prometheus::Registry);

impl Registry {
    fn add<C: Collector + Clone + 'static>(&self, metric: prometheus::Result<C>) -> C {
        let metric = metric.expect("the metric is valid");
        let registered = self.0.register(Box::new(metric.clone()));
        registered.expect("the metric's name is unique");
        metric
    }

    pub fn counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.add(IntCounterVec::new(Opts::new(name, help), labels))
    }

    pub fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(IntCounter::new(name, help))
    }

    pub fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
        self.add(IntGaugeVec::new(Opts::new(name, help), labels))
    }

    pub fn gauge(&self, name: &str, help: &str) -> IntGauge {
        self.add(IntGauge::new(name, help))
    }

    pub fn seconds(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.add(GaugeVec::new(Opts::new(name, help), labels))
    }

    pub fn histograms(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
        buckets: &[f64],
    ) -> HistogramVec {
        let options = HistogramOpts::new(name, help).buckets(buckets.to_vec());
        self.add(HistogramVec::new(options, labels))
    }
}

pub struct Metrics {
    registry: Registry,
    pub compatible: Compatible,
    pub(super) latency: Latency,
    pub commits: IntCounter,
    pub commit_errors: IntCounter,
    pub elements_written: IntCounter,
    pub events_without_effect: IntCounter,
    pub pins_swept: IntCounter,
    pub audits: IntCounter,
    repairs: IntCounterVec,
    log_lines_dropped: IntCounter,
    pub board: Arc<Board>,
    problems: IntGaugeVec,
    sizes: SizeGauges,
    feeds: Feeds,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let registry = Registry::default();
        let process = registry.0.register(Box::new(ProcessCollector::for_self()));
        process.expect("the process metrics are registered once");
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
            board: Arc::default(),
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

    pub fn repairs(&self, cause: &str) -> IntCounter {
        self.repairs.with_label_values(&[cause])
    }

    pub fn repairs_by_cause(&self) -> BTreeMap<String, u64> {
        let families = self.repairs.collect();
        let series = families.iter().flat_map(|family| family.get_metric());
        let causes = series
            .flat_map(|series| series.get_label())
            .map(|label| label.value());
        causes
            .map(|cause| (cause.to_owned(), self.repairs(cause).get()))
            .collect()
    }

    pub fn sizes(&self) -> admin::Sizes {
        let gauges = &self.sizes;
        admin::Sizes {
            services: gauges.services.get(),
            ready_endpoints: gauges.ready.get(),
            draining_endpoints: gauges.draining.get(),
            unusable_endpoints: gauges.unusable.get(),
            ports_on_fallback: gauges.ports_on_fallback.get(),
            ports_without_endpoints: gauges.ports_without_endpoints.get(),
        }
    }

    pub fn set_sizes(&self, sizes: &Sizes) {
        let gauges = &self.sizes;
        gauges
            .services
            .set(sizes.services.try_into().unwrap_or(i64::MAX));
        gauges.ready.set(sizes.ready.into());
        gauges.draining.set(sizes.draining.into());
        gauges.unusable.set(sizes.unusable.into());
        gauges.ports_on_fallback.set(sizes.ports_on_fallback.into());
        gauges
            .ports_without_endpoints
            .set(sizes.ports_without_endpoints.into());
        self.compatible.set_sizes(sizes);
    }

    pub fn feed(&self, resource: &'static str) -> Feed {
        let feed = Feed {
            errors: self.feeds.errors.with_label_values(&[resource]),
            lists: self.feeds.lists.with_label_values(&[resource]),
            heard: Arc::new(Mutex::new(Contact {
                heard: Some(Instant::now()),
                lost: true,
            })),
        };
        self.feeds
            .heard
            .lock()
            .unwrap()
            .push((resource, feed.heard.clone()));
        feed
    }

    /// In seconds, by resource.
    pub fn data_ages(&self) -> BTreeMap<String, f64> {
        let age = |contact: &Heard| {
            let heard = contact.lock().unwrap().heard;
            heard.map_or(0.0, |at| at.elapsed().as_secs_f64())
        };
        let feeds = self.feeds.heard.lock().unwrap();
        feeds
            .iter()
            .map(|(resource, heard)| ((*resource).to_owned(), age(heard)))
            .collect()
    }

    /// The resources whose list or watch has failed, and has not been resumed.
    pub fn unwatched(&self) -> Vec<String> {
        let feeds = self.feeds.heard.lock().unwrap();
        let lost = feeds
            .iter()
            .filter(|(_, contact)| contact.lock().unwrap().lost);
        lost.map(|(resource, _)| (*resource).to_owned()).collect()
    }

    pub(super) fn render(&self) -> prometheus::Result<String> {
        for (resource, age) in self.data_ages() {
            self.feeds.age.with_label_values(&[resource]).set(age);
        }
        for kind in ProblemKind::ALL {
            let gauge = self.problems.with_label_values(&[kind.label()]);
            gauge.set(self.board.count(kind));
        }
        let uncounted = logging::dropped_lines().saturating_sub(self.log_lines_dropped.get());
        self.log_lines_dropped.inc_by(uncounted);
        TextEncoder::new().encode_to_string(&self.registry.0.gather())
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
}

/// The state of contact about one resource.
#[derive(Clone, Copy)]
struct Contact {
    /// When the API server last spoke. `None` if it has no such resource.
    heard: Option<Instant>,
    lost: bool,
}

type Heard = Arc<Mutex<Contact>>;

struct Feeds {
    errors: IntCounterVec,
    lists: IntCounterVec,
    age: GaugeVec,
    heard: Mutex<Vec<(&'static str, Heard)>>,
}

impl Feeds {
    fn new(registry: &Registry) -> Self {
        let labels = &["resource"];
        Self {
            errors: registry.counters(
                "sluice_api_errors_total",
                "Lists and watches that failed.",
                labels,
            ),
            lists: registry.counters("sluice_api_lists_total", "Lists that were begun.", labels),
            age: registry.seconds(
                "sluice_data_age_seconds",
                "Time since a list or a watch showed the data to be current. Under 150 s on a quiet watch.",
                labels,
            ),
            heard: Mutex::default(),
        }
    }
}

/// The metrics of one resource's lists and watches.
pub struct Feed {
    errors: IntCounter,
    pub lists: IntCounter,
    heard: Heard,
}

impl Feed {
    pub fn heard(&self) {
        *self.heard.lock().unwrap() = Contact {
            heard: Some(Instant::now()),
            lost: false,
        };
    }

    pub fn failed(&self) {
        self.errors.inc();
        self.heard.lock().unwrap().lost = true;
    }

    /// The cluster lacks the resource, so there is no data to grow old.
    pub fn give_up(&self) {
        *self.heard.lock().unwrap() = Contact {
            heard: None,
            lost: false,
        };
    }
}
