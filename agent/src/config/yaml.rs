//! Says what is wrong with a YAML file without quoting it, since it may hold credentials.

use serde_saphyr::Error;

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
