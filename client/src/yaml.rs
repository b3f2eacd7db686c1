//! Reads YAML as Go does, and says what is wrong with it without quoting it: it may hold credentials.

use serde::de::DeserializeOwned;
use serde_saphyr::{DuplicateKeyPolicy, Error, NonFiniteFloatPolicy};

/// Only the first document counts, and the last value of a repeated key.
pub(crate) fn read<T: DeserializeOwned + Default>(content: &[u8]) -> Result<T, String> {
    // A byte order mark selects UTF-16.
    let (text, ..) = encoding_rs::UTF_8.decode(content);
    let options = serde_saphyr::options! {
        // Hundreds of contexts may share one anchor. The other budgets still bound the work.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    };
    let first = serde_saphyr::read_with_options(&mut text.as_bytes(), options).next();
    let first = first.transpose().map_err(|error| describe(&error))?;
    Ok(first.unwrap_or_default())
}

/// Only words of the parser's own are passed on. Its full messages have values and whole lines.
pub fn describe(error: &Error) -> String {
    let cause = match error.without_snippet() {
        Error::ExternalMessage { msg, .. } => msg.clone(),
        Error::DuplicateMappingKey { .. } => "duplicate key".to_owned(),
        Error::SerdeMissingField { field, .. } => format!("the field `{field}` is missing"),
        Error::Unexpected { expected, .. } => format!("expected {expected}"),
        Error::InvalidScalar { ty, .. } => format!("expected a {ty}"),
        Error::SerdeInvalidType { expected, .. } | Error::SerdeInvalidValue { expected, .. } => {
            format!("expected {expected}")
        }
        Error::SerdeUnknownVariant { expected, .. } => {
            format!("expected one of {}", expected.join(", "))
        }
        Error::UnknownAnchor { .. } => "an alias has no anchor".to_owned(),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => {
            "it is too complex".to_owned()
        }
        Error::InvalidUtf8Input | Error::IOError { .. } => "it is not text".to_owned(),
        Error::Eof { .. } => "it ends too early".to_owned(),
        _ => "a value cannot be used".to_owned(),
    };
    match error.location() {
        Some(place) => format!(
            "{cause} at line {}, column {}",
            place.line(),
            place.column()
        ),
        None => cause,
    }
}
