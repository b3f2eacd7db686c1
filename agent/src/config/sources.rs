//! Names a setting as the user wrote it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::error::{Error, Invalid};
use super::flags::{self, Flag};

/// Where the values came from, so that messages use the user's own words.
#[derive(Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    pub flags: BTreeMap<String, &'static Flag>,
}

impl Sources {
    /// The flag that set a field, or else the field.
    pub fn name(&self, field: &str) -> String {
        match (self.flag(field), &self.file) {
            (Some(flag), _) => format!("--{}", flag.name),
            (None, Some(path)) => format!("{field} in {path:?}"),
            (None, None) => flags::all()
                .find(|flag| flag.field == field)
                .map_or_else(|| field.to_owned(), |flag| format!("--{}", flag.name)),
        }
    }

    pub fn flag(&self, field: &str) -> Option<&'static Flag> {
        self.flags.get(field).copied()
    }

    pub fn blame(&self, Invalid { field, problem }: Invalid) -> Error {
        Error::Setting {
            setting: self.name(&field),
            problem,
        }
    }
}
