//! Prometheus' text format, for label values without commas or escapes.

use std::collections::BTreeMap;

/// One scrape.
#[derive(Debug, Default)]
pub struct Metrics {
    /// The declared type of each metric, by name.
    pub types: BTreeMap<String, String>,
    pub samples: Vec<Sample>,
}

#[derive(Debug)]
pub struct Sample {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let mut metrics = Self::default();
        for line in text.lines().filter(|line| !line.is_empty()) {
            if let Some(declaration) = line.strip_prefix("# TYPE ") {
                let (name, kind) = declaration.split_once(' ').expect("a name and a type");
                metrics.types.insert(name.to_owned(), kind.to_owned());
            } else if !line.starts_with('#') {
                let (series, value) = line.rsplit_once(' ').expect("a series and a value");
                let (name, labels) = split(series);
                metrics.samples.push(Sample {
                    name: name.to_owned(),
                    labels,
                    value: value.parse().expect("a number"),
                });
            }
        }
        metrics
    }

    /// The samples that match a selector such as `requests_total{code="200"}`.
    pub fn select(&self, selector: &str) -> impl Iterator<Item = &Sample> {
        let (name, labels) = split(selector);
        self.samples.iter().filter(move |sample| {
            let has = |(key, value)| sample.labels.get(key) == Some(value);
            sample.name == name && labels.iter().all(has)
        })
    }

    /// The sum of the samples that match, of which there must be one at least.
    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        let values = self.select(selector).map(|sample| sample.value);
        let Some(sum) = values.reduce(|sum, value| sum + value) else {
            panic!("no series matches {selector}");
        };
        sum
    }
}

fn split(series: &str) -> (&str, BTreeMap<String, String>) {
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let labels = labels.trim_end_matches('}').split(',');
    let labels = labels.filter_map(|label| label.split_once('='));
    let labels = labels.map(|(key, value)| (key.to_owned(), value.trim_matches('"').to_owned()));
    (name, labels.collect())
}
