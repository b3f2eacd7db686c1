//! Durations as Go spells them.

use std::fmt;
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Go's limit, which also leaves room to add a duration to the clock.
const LONGEST: Duration = Duration::from_nanos(i64::MAX.cast_unsigned());

/// A duration such as `1h30m`. No setting takes a negative one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GoDuration(pub Duration);

impl GoDuration {
    pub fn parse(text: &str) -> Option<Self> {
        let parsed: kube::core::Duration = text.parse().ok()?;
        // The library reads an empty string as zero, and Go does not.
        let valid = !parsed.is_negative() && text.contains(|c: char| c.is_ascii_digit());
        let duration = Duration::from(parsed);
        (valid && duration <= LONGEST).then_some(Self(duration))
    }

    /// For `logging.flushFrequency`, the one field that also takes a count of nanoseconds.
    pub fn or_nanoseconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        match value.as_u64() {
            Some(nanoseconds) => Ok(Self(Duration::from_nanos(nanoseconds))),
            None => Self::deserialize(value).map_err(D::Error::custom),
        }
    }
}

impl fmt::Display for GoDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = self.0.as_secs();
        match (whole / 3600, whole / 60 % 60) {
            (0, 0) => {}
            (0, minutes) => write!(f, "{minutes}m")?,
            (hours, minutes) => write!(f, "{hours}h{minutes}m")?,
        }
        match Duration::new(whole % 60, self.0.subsec_nanos()) {
            Duration::ZERO => f.write_str("0s"),
            rest => write!(f, "{rest:?}"),
        }
    }
}

impl Serialize for GoDuration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for GoDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let parsed = match &value {
            Value::String(text) => Self::parse(text),
            other => (*other == 0).then(Self::default),
        };
        parsed.ok_or_else(|| {
            D::Error::custom(format!(
                "cannot use {value}; give a duration of zero or more with its unit, such as 500ms, 30s or 1h30m"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_and_written_as_in_go() {
        for (text, expected) in [
            ("0", Some("0s")),
            ("30s", Some("30s")),
            ("1.5s", Some("1.5s")),
            ("250ms", Some("250ms")),
            ("15m", Some("15m0s")),
            ("1h90m1s", Some("2h30m1s")),
            ("86400s", Some("24h0m0s")),
            ("30", None),
            ("1d", None),
            ("-1s", None),
            ("9999999h", None),
            ("", None),
        ] {
            let written = GoDuration::parse(text).map(|duration| duration.to_string());
            assert_eq!(written.as_deref(), expected, "{text}");
        }
    }
}
