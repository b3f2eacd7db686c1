//! The archive, and the list of what it holds.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::summary::count;
use crate::terminal::{Page, Report, Span, Tone};

/// The file is removed again unless it is finished.
pub struct Archive {
    tar: tar::Builder<GzEncoder<File>>,
    /// The one folder at its top.
    folder: String,
    time: Timestamp,
    contents: Contents,
    /// The first write that failed.
    failure: Option<io::Error>,
    is_finished: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Contents {
    file: String,
    #[serde(skip)]
    path: PathBuf,
    files: Vec<Listed>,
    missing: Vec<Missing>,
}

#[derive(Clone, Debug, Serialize)]
struct Listed {
    path: String,
    bytes: usize,
    holds: &'static str,
}

#[derive(Clone, Debug, Serialize)]
struct Missing {
    path: String,
    error: String,
}

impl Archive {
    /// It replaces no file.
    pub fn create(path: Option<PathBuf>, time: Timestamp) -> Result<Self> {
        let folder = format!("sluice-bundle-{}", time.strftime("%Y%m%dT%H%M%SZ"));
        let path = path.unwrap_or_else(|| format!("{folder}.tar.gz").into());
        let contents = Contents {
            file: path.display().to_string(),
            path,
            files: Vec::new(),
            missing: Vec::new(),
        };
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(&contents.path);
        let file = file.map_err(|error| contents.cannot_write(&error))?;
        Ok(Self {
            tar: tar::Builder::new(GzEncoder::new(file, Compression::default())),
            folder,
            time,
            contents,
            failure: None,
            is_finished: false,
        })
    }

    pub fn add(&mut self, path: &str, holds: &'static str, content: Result<impl AsRef<[u8]>>) {
        let content = match content {
            Ok(content) => content,
            Err(error) => return self.note_missing(path, &error),
        };
        let written = self.write(path, content.as_ref());
        self.failure = self.failure.take().or(written.err());
        self.contents.files.push(Listed {
            path: path.to_owned(),
            bytes: content.as_ref().len(),
            holds,
        });
    }

    pub fn note_missing(&mut self, path: &str, error: &Error) {
        self.contents.missing.push(Missing {
            path: path.to_owned(),
            error: error.to_string(),
        });
    }

    pub fn finish(mut self) -> Result<Contents> {
        self.contents.files.sort_by(|a, b| a.path.cmp(&b.path));
        self.contents.missing.sort_by(|a, b| a.path.cmp(&b.path));
        let closed = self.close();
        closed.map_err(|error| self.contents.cannot_write(&error))?;
        self.is_finished = true;
        Ok(self.contents.clone())
    }

    fn close(&mut self) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        let mut list = Page::default();
        self.contents.list(&mut list);
        self.write("contents.txt", list.to_string().as_bytes())?;
        self.tar.finish()?;
        self.tar.get_mut().try_finish()
    }

    fn write(&mut self, path: &str, content: &[u8]) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(self.time.as_second().unsigned_abs());
        let path = format!("{}/{path}", self.folder);
        self.tar.append_data(&mut header, path, content)
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        if !self.is_finished {
            // The error that led here is the one to report.
            let _ = fs::remove_file(&self.contents.path);
        }
    }
}

impl Contents {
    pub fn is_whole(&self) -> bool {
        self.missing.is_empty()
    }

    fn cannot_write(&self, error: &io::Error) -> Error {
        Error::Unanswerable(format!("cannot write {}: {error}", self.file))
    }

    fn list(&self, page: &mut Page) {
        let row = |it: &Listed| {
            vec![
                Span::from(&it.path),
                Tone::Plain.on(it.bytes),
                it.holds.into(),
            ]
        };
        page.table(&["FILE", "BYTES", "HOLDS"], self.files.iter().map(row));
        if !self.is_whole() {
            page.gap();
            page.line(Tone::Bad.on("Missing:"));
        }
        for Missing { path, error } in &self.missing {
            page.line(format!("  {path}: {error}"));
        }
    }
}

impl Report for Contents {
    fn add_to(&self, page: &mut Page) {
        self.list(page);
        page.gap();
        let files = count(self.files.len(), "file");
        page.line(Tone::Strong.on(format!("Wrote {}, with {files} and this list.", self.file)));
        page.line("It has no credentials. It does have the names and addresses of nodes, Services and endpoints.");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    #[test]
    fn an_existing_file_stays_and_an_unfinished_one_goes() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("bundle.tar.gz");
        drop(Archive::create(Some(path.clone()), at(0)).unwrap());
        assert!(!path.exists());

        fs::write(&path, "mine").unwrap();
        let error = Archive::create(Some(path.clone()), at(0)).err().unwrap();
        assert!(error.to_string().contains("exists"), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), "mine");
    }
}
