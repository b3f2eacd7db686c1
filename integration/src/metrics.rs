//! Prometheus' text format. Escapes in label values stay as they are.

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
    /// That none does is an error, since a mistyped name or label would look the same.
    pub fn try_select(&self, selector: &str) -> Result<Vec<&Sample>, String> {
        let (name, labels) = split(selector);
        let is_match = |sample: &&Sample| {
            let has = |(key, value)| sample.labels.get(key) == Some(value);
            sample.name == name && labels.iter().all(has)
        };
        let samples = Vec::from_iter(self.samples.iter().filter(is_match));
        if samples.is_empty() {
            return Err(format!("no series matches {selector}"));
        }
        Ok(samples)
    }

    /// The samples that match, of which there must be one at least.
    #[track_caller]
    pub fn select(&self, selector: &str) -> std::vec::IntoIter<&Sample> {
        match self.try_select(selector) {
            Ok(samples) => samples.into_iter(),
            Err(error) => panic!("{error}"),
        }
    }

    #[track_caller]
    pub fn sum(&self, selector: &str) -> f64 {
        self.select(selector).map(|sample| sample.value).sum()
    }
}

fn split(series: &str) -> (&str, BTreeMap<String, String>) {
    let (name, labels) = series.split_once('{').unwrap_or((series, ""));
    let mut rest = labels.trim_end_matches('}');
    let mut labels = BTreeMap::new();
    while !rest.is_empty() {
        let Some((key, value, after)) = first_label(rest) else {
            panic!("cannot read the labels of {series}");
        };
        labels.insert(key.to_owned(), value.to_owned());
        rest = after.trim_start_matches(',');
    }
    (name, labels)
}

/// The key, the value, and what follows.
fn first_label(labels: &str) -> Option<(&str, &str, &str)> {
    let (key, rest) = labels.split_once("=\"")?;
    let mut quotes = rest.match_indices('"').map(|(at, _)| at);
    let end = quotes.find(|&at| !rest[..at].ends_with('\\'))?;
    Some((key, &rest[..end], &rest[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRAPE: &str = "errors{code=\"500\",path=\"a,b\"} 2\nerrors{code=\"503\"} 1\n";

    #[test]
    fn only_a_selector_that_matches_selects() {
        let metrics = Metrics::parse(SCRAPE);
        assert_eq!(metrics.sum("errors"), 3.0);
        assert_eq!(metrics.sum(r#"errors{path="a,b"}"#), 2.0);
        for mistyped in ["erors", r#"errors{cod="500"}"#, r#"errors{code="50"}"#] {
            assert!(metrics.try_select(mistyped).is_err(), "{mistyped}");
        }
    }

    #[test]
    #[should_panic(expected = "cannot read the labels")]
    fn a_malformed_label_is_not_ignored() {
        Metrics::parse(SCRAPE).sum("errors{code}");
    }
}
