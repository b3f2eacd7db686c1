//! Reads kubeconfigs, and the files that they name.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::format::{FileName, Text};
use crate::bounded::Limits;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub struct Files {
    limits: Limits,
    /// What each file held when it was last read.
    contents: HashMap<PathBuf, Vec<u8>>,
}

impl Files {
    pub fn new(limits: Limits) -> Self {
        let contents = HashMap::new();
        Self { limits, contents }
    }

    /// A pipe gives its content only once, and some remove a secret once it has been read.
    pub fn read(&mut self, path: &Path) -> io::Result<Vec<u8>> {
        let is_spent = match fs::metadata(path) {
            Ok(about) => !about.is_file(),
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        if is_spent && let Some(content) = self.contents.get(path) {
            return Ok(content.clone());
        }
        let content = self.limits.read_file(path)?;
        // As while it is being rewritten. An empty file would mean other credentials, or none.
        if content.is_empty() && self.contents.get(path).is_some_and(|old| !old.is_empty()) {
            return Err(io::Error::other("it has become empty"));
        }
        self.contents.insert(path.to_owned(), content.clone());
        Ok(content)
    }

    pub fn named(&mut self, field: &str, file: &FileName) -> Result<Vec<u8>, String> {
        let path = file.path();
        self.read(&path).map_err(|error| {
            // Any other name may be the secret itself, written into the wrong field.
            if Path::new(&*file.name).is_absolute() || path.exists() {
                return format!("cannot read `{field}` {path:?}: {error}");
            }
            let folder = file.origin.0.parent().unwrap_or(Path::new("."));
            format!("cannot read the file that `{field}` names in {folder:?}: {error}")
        })
    }

    /// The value of `FIELD-data`, or else the content of the file `FIELD`, or else nothing.
    pub fn data_or_file(
        &mut self,
        field: &str,
        data: &Text,
        file: &FileName,
    ) -> Result<Vec<u8>, String> {
        if data.is_set() {
            let digits: String = data.split_ascii_whitespace().collect();
            let decoded = BASE64.decode(digits);
            return decoded.map_err(|_| format!("`{field}-data` is not base64"));
        }
        match file.is_set() {
            true => self.named(field, file),
            false => Ok(Vec::new()),
        }
    }
}
