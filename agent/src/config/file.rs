//! The configuration file: reading it, and noticing that it changed.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;
use tokio::sync::oneshot;

use super::document::{API_VERSION, KIND};
use super::notes::Note;
use super::{Error, bounded, yaml};

/// Reading by path sees writes, renames and swapped symlinks alike, and uses
/// none of the inotify instances that a busy node runs out of.
const POLL_PERIOD: Duration = Duration::from_millis(500);

/// A configuration file, with the content that is in force.
#[derive(Clone, Debug)]
pub struct ConfigFile {
    pub(super) path: PathBuf,
    pub(super) content: Vec<u8>,
}

impl ConfigFile {
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        let path = path.to_owned();
        match bounded::read_file(&path) {
            Ok(content) => Ok(Self { path, content }),
            Err(source) => Err(Error::Read { path, source }),
        }
    }

    /// Resolves when the file holds something else.
    ///
    /// A file that is missing, empty or still changing is taken to be in the
    /// middle of an update, which a restart could not read.
    pub async fn changed(&self) -> io::Result<()> {
        self.poll(POLL_PERIOD).await
    }

    /// A read may block, so it has a thread, which wakes no other until there is news.
    async fn poll(&self, period: Duration) -> io::Result<()> {
        let (Self { path, content }, (news, changed)) = (self.clone(), oneshot::channel());
        thread::Builder::new()
            .name("config".into())
            .spawn(move || {
                let mut previous = None;
                while !news.is_closed() {
                    thread::sleep(period);
                    let current = read_again(&path).filter(|current| *current != content);
                    if current.is_some() && current == previous {
                        break;
                    }
                    previous = current;
                }
                news.send(())
            })?;
        changed.await.map_err(io::Error::other)
    }

    /// The file's `KubeProxyConfiguration`, not yet checked.
    pub(super) fn parse(&self, notes: &mut Vec<Note>) -> Result<Value, Error> {
        let unusable = |problem| Error::File {
            path: self.path.clone(),
            problem,
        };
        let documents = self.documents(DuplicateKeyPolicy::Error).or_else(|strict| {
            // kube-proxy starts with a repeated key, so Sluice must too.
            let documents = self.documents(DuplicateKeyPolicy::LastWins)?;
            notes.push(Note::Warning(format!(
                "{:?}: {strict}; the last value counts",
                self.path
            )));
            Ok(documents)
        });
        let documents = documents
            .map_err(|error: String| unusable(format!("it is not valid YAML or JSON: {error}")))?;
        select(documents).map_err(unusable)
    }

    fn documents(&self, duplicate_keys: DuplicateKeyPolicy) -> Result<Vec<Value>, String> {
        let options = serde_saphyr::options! {
            duplicate_keys: duplicate_keys,
            legacy_octal_numbers: true,
            with_snippet: false,
        };
        serde_saphyr::read_with_options(&mut self.content.as_slice(), options)
            .collect::<Result<_, _>>()
            .map_err(|error| yaml::describe(&error))
    }
}

/// kubeadm's own files hold several documents, of which one is ours.
fn select(documents: Vec<Value>) -> Result<Value, String> {
    let (mut ours, others): (Vec<_>, Vec<_>) = documents
        .into_iter()
        .partition(|document| document["kind"] == KIND);
    let Some(document) = ours.pop() else {
        let kind = others.iter().find_map(|other| other["kind"].as_str());
        return Err(match kind {
            Some("ConfigMap") => "it is a ConfigMap; pass the file under its `data` instead".into(),
            Some("Config") => "it is a kubeconfig; pass it with --kubeconfig instead".into(),
            Some(kind) => format!("its kind is {kind:?}; it must be {KIND}"),
            None => format!(
                "it has no kind; start it with `apiVersion: {API_VERSION}` and `kind: {KIND}`"
            ),
        });
    };
    if !ours.is_empty() {
        return Err(format!("it holds more than one {KIND}; keep one"));
    }
    match &document["apiVersion"] {
        version if version == API_VERSION => Ok(document),
        Value::Null => Err(format!(
            "it has no apiVersion; add `apiVersion: {API_VERSION}`"
        )),
        version => Err(format!(
            "its apiVersion is {version}; it must be {API_VERSION}"
        )),
    }
}

/// A pipe can be read only once, and opening it again may block.
fn read_again(path: &Path) -> Option<Vec<u8>> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    bounded::read_file(path)
        .ok()
        .filter(|content| !content.is_empty())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tokio::time::timeout;

    use super::*;

    /// Lays a file out as the kubelet mounts a ConfigMap, and tells whether `edit` counts as a change.
    async fn notices(edit: fn(&Path), patience: Duration) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        publish(root, "..first", "old");
        symlink("..data/config.conf", root.join("config.conf")).unwrap();
        let file = ConfigFile::read(&root.join("config.conf")).unwrap();
        edit(root);
        timeout(patience, file.poll(Duration::from_millis(1)))
            .await
            .is_ok_and(|polled| polled.is_ok())
    }

    fn publish(root: &Path, version: &str, content: &str) {
        fs::create_dir(root.join(version)).unwrap();
        fs::write(root.join(version).join("config.conf"), content).unwrap();
        symlink(version, root.join("..next")).unwrap();
        fs::rename(root.join("..next"), root.join("..data")).unwrap();
    }

    #[tokio::test]
    async fn new_content_is_a_change() {
        let patience = Duration::from_secs(10);
        assert!(notices(|root| publish(root, "..second", "new"), patience).await);
        assert!(
            notices(
                |root| fs::write(root.join("config.conf"), "new").unwrap(),
                patience
            )
            .await
        );
    }

    #[tokio::test]
    async fn the_same_content_or_none_is_no_change() {
        let patience = Duration::from_millis(100);
        assert!(!notices(|root| publish(root, "..second", "old"), patience).await);
        assert!(
            !notices(
                |root| fs::write(root.join("config.conf"), "").unwrap(),
                patience
            )
            .await
        );
        assert!(
            !notices(
                |root| fs::remove_file(root.join("..data")).unwrap(),
                patience
            )
            .await
        );
    }
}
