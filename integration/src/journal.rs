//! Reads the admin API's journal.

use sluice_proto::admin::{Entry, JournalLine};

pub fn parse(line: &str) -> JournalLine {
    serde_json::from_str(line).unwrap_or_else(|error| panic!("{error} in {line:?}"))
}

/// Leaves out the other kinds of line.
pub fn entries(body: &str) -> Vec<Entry> {
    let entry = |line| match parse(line) {
        JournalLine::Entry(entry) => Some(entry),
        _ => None,
    };
    body.lines().filter_map(entry).collect()
}
