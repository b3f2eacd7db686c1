//! The annotations of Services and slices. A bad one is reported as an Event, and counts as absent.

use std::time::Duration;

use sluice_engine::routing::{BUCKETS, Balance, DEFAULT_WEIGHT, Failover, Hash};
use sluice_proto::annotation;
use sluice_proto::kubernetes::ObjectMeta;

use super::Remarks;
use crate::config::GoDuration;

/// A way of balancing. `None` is at random.
type Algorithm = Option<Hash>;

pub struct Annotations<'a> {
    pub metadata: &'a ObjectMeta,
    pub remarks: &'a mut Remarks,
}

impl Annotations<'_> {
    pub fn failover(&mut self) -> Option<Failover> {
        let kind = "enabled, observe or disabled";
        self.read(annotation::FAILOVER, kind, Failover::named)
    }

    pub fn balance(&mut self, default: Algorithm) -> Balance {
        let algorithm = self.algorithm();
        let buckets = self.read(annotation::BUCKETS, "1024, 4096 or 16384", |text| {
            text.parse().ok().filter(|count| BUCKETS.contains(count))
        });
        let kind = "a duration with its unit, such as 30s or 2m";
        let slow_start = self.read(annotation::SLOW_START, kind, GoDuration::parse);
        Balance {
            hash: algorithm.unwrap_or(default),
            buckets: buckets.unwrap_or(BUCKETS[0]),
            slow_start: slow_start.map_or(Duration::ZERO, |duration| duration.0),
        }
    }

    pub fn weight(&mut self) -> u16 {
        let read = |key| self.read(key, "a whole number from 0 to 65535", |it| it.parse().ok());
        annotation::WEIGHTS
            .into_iter()
            .find_map(read)
            .unwrap_or(DEFAULT_WEIGHT)
    }

    fn algorithm(&mut self) -> Option<Algorithm> {
        let kind = "random, hash-client or hash-flow";
        let own = self.read(annotation::BALANCE, kind, |text| match text {
            "random" => Some(None),
            _ => Hash::ALL.into_iter().find(|it| it.name() == text).map(Some),
        });
        own.or_else(|| self.of_cilium())
            .or_else(|| self.of_kube_router())
    }

    fn of_cilium(&mut self) -> Option<Algorithm> {
        let key = annotation::CILIUM_ALGORITHM;
        self.read(key, "random or maglev", |text| match text {
            "random" => Some(None),
            "maglev" => Some(Some(Hash::Flow)),
            _ => None,
        })
    }

    fn of_kube_router(&mut self) -> Option<Algorithm> {
        // IPVS's `mh` hashes the port only with this flag. kube-proxy always sets it.
        let flags = self.metadata.annotation(annotation::KUBE_ROUTER_FLAGS);
        let flags = String::from_utf8_lossy(flags.unwrap_or_default());
        let with_port = flags.split(',').any(|flag| flag.trim() == "flag-2");
        let key = annotation::KUBE_ROUTER_SCHEDULER;
        self.read(key, "sh, mh or rr", |text| match text {
            "mh" if with_port => Some(Some(Hash::Flow)),
            "sh" | "mh" => Some(Some(Hash::Client)),
            // Across many nodes, taking turns comes to the same.
            "rr" => Some(None),
            _ => None,
        })
    }

    /// `kind` names the values that `parse` takes.
    fn read<T>(&mut self, key: &str, kind: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let text = String::from_utf8_lossy(self.metadata.annotation(key)?);
        let value = parse(text.trim());
        if value.is_none() {
            let shown: String = text.chars().take(80).collect();
            let remark = format!("the annotation {key} is ignored: {shown:?} is not {kind}");
            self.remarks.add_event(remark);
        }
        value
    }
}
