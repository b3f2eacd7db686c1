//! A receipt's two files.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::format::{KIND, Receipt, VERSION};
use super::html;
use crate::error::{Error, Result};
use crate::terminal;

/// Well above what the most operations take.
const LARGEST: u64 = 512 << 20;

pub struct Files {
    json: PathBuf,
    html: PathBuf,
}

impl Files {
    /// Finds out now whether they can be written, and not after the rollout.
    pub fn at(prefix: &Path) -> Result<Self> {
        let prefix = match prefix.extension().and_then(|end| end.to_str()) {
            Some("json" | "html") => prefix.with_extension(""),
            _ => prefix.to_owned(),
        };
        let [json, html] = ["json", "html"].map(|end| prefix.with_added_extension(end));
        for path in [&json, &html] {
            let existed = path.symlink_metadata().is_ok();
            let failed = |error| failure("write", path, &error);
            let opened = OpenOptions::new().create(true).append(true).open(path);
            drop(opened.map_err(failed)?);
            if !existed {
                fs::remove_file(path).map_err(failed)?;
            }
        }
        Ok(Self { json, html })
    }

    pub fn write(&self, receipt: &Receipt) -> Result<()> {
        let json = serde_json::to_string_pretty(receipt).expect("a receipt is plain data");
        let write = |path, text| fs::write(path, text).map_err(|e| failure("write", path, &e));
        write(&self.json, terminal::harden(&json) + "\n")?;
        write(&self.html, html::render(receipt))
    }
}

impl fmt::Display for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}", self.json.display(), self.html.display())
    }
}

pub fn read(path: &Path) -> Result<Receipt> {
    parse(&read_text(path, LARGEST)?).map_err(|why| failure("read", path, &why))
}

pub fn parse(text: &str) -> Result<Receipt, String> {
    #[derive(Deserialize)]
    struct Cover {
        kind: Option<String>,
        version: Option<u32>,
    }
    let cover: Cover =
        serde_json::from_str(text).map_err(|e| format!("it is no receipt in JSON: {e}"))?;
    match (cover.kind.as_deref(), cover.version) {
        (Some(KIND), Some(VERSION)) => {
            let mut receipt: Receipt = serde_json::from_str(text).map_err(|e| e.to_string())?;
            // The stored verdict may rest on no request.
            receipt.withhold_an_unproven_pass();
            Ok(receipt)
        }
        (Some(KIND), Some(other)) => Err(format!(
            "it has version {other}, and this plugin knows up to {VERSION}"
        )),
        _ => Err("it is no drill receipt".to_owned()),
    }
}

/// PowerShell's `>` writes UTF-16, and some editors add a byte order mark.
pub fn read_text(path: &Path, largest: u64) -> Result<String> {
    let limit = format!("it is larger than {} MiB", largest >> 20);
    let too_large = || failure("read", path, &limit);
    let file = File::open(path).map_err(|error| failure("read", path, &error))?;
    if file.metadata().is_ok_and(|about| about.len() > largest) {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let length = file.take(largest + 1).read_to_end(&mut bytes);
    match length.map_err(|error| failure("read", path, &error))? as u64 > largest {
        true => Err(too_large()),
        false => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned()),
    }
}

fn failure(verb: &str, path: &Path, why: &dyn fmt::Display) -> Error {
    Error::Unanswerable(format!("cannot {verb} {}: {why}", path.display()))
}
