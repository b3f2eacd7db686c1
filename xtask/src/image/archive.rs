//! An OCI image layout in a tar file. Its bytes depend on nothing but the files and the names.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::elf::Executable;

/// Contents by relative path.
type Files = BTreeMap<String, Vec<u8>>;

/// An image of one layer.
pub struct Image {
    entrypoint: String,
    environment: Vec<String>,
    architecture: &'static str,
    files: Files,
    compressed: bool,
}

pub struct Written {
    /// The manifest's, by which a registry will know the image.
    pub digest: String,
    pub bytes: u64,
}

impl Image {
    pub fn new(entrypoint: &str, program: Executable) -> Self {
        let mut image = Self {
            entrypoint: entrypoint.to_owned(),
            environment: vec!["PATH=/:/bin".to_owned()],
            architecture: program.architecture,
            files: Files::new(),
            compressed: true,
        };
        image.add(entrypoint, program.bytes);
        image
    }

    /// Adds an executable file.
    pub fn add(&mut self, path: &str, content: Vec<u8>) {
        let path = path.trim_start_matches('/');
        self.files.insert(path.to_owned(), content);
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.environment.push(format!("{name}={value}"));
    }

    /// Saves time for an image that never crosses a network.
    pub fn uncompressed(mut self) -> Self {
        self.compressed = false;
        self
    }

    pub fn write(&self, names: &[&str], path: &Path) -> Result<Written> {
        let (archive, digest) = self.encode(names)?;
        let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
        folder
            .and_then(|()| fs::write(path, &archive))
            .with_context(|| format!("cannot write {path:?}"))?;
        let bytes = archive.len() as u64;
        Ok(Written { digest, bytes })
    }

    fn encode(&self, names: &[&str]) -> Result<(Vec<u8>, String)> {
        let mut layout = Files::new();
        let layer = tar(&self.files, 0o755)?;
        let config = json!({
            "architecture": self.architecture,
            "os": "linux",
            "config": {"Entrypoint": [self.entrypoint], "Env": self.environment},
            "rootfs": {"type": "layers", "diff_ids": [digest(&layer)]},
        });
        let config = store(&mut layout, "config.v1+json", config.to_string().into());
        let layer = match self.compressed {
            true => store(&mut layout, "layer.v1.tar+gzip", gzip(&layer)?),
            false => store(&mut layout, "layer.v1.tar", layer),
        };
        // For `docker load` before version 25, which reads no OCI index.
        let legacy =
            json!([{"Config": blob(&config), "Layers": [blob(&layer)], "RepoTags": names}]);
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": config,
            "layers": [layer],
        });
        let manifest = manifest.to_string().into_bytes();
        let digest = digest(&manifest);
        let manifest = store(&mut layout, "manifest.v1+json", manifest);
        let mut manifests = Vec::new();
        for name in names {
            let mut entry = manifest.clone();
            entry["platform"] = json!({"architecture": self.architecture, "os": "linux"});
            entry["annotations"] = json!({
                "io.containerd.image.name": name,
                "org.opencontainers.image.ref.name": tag_of(name)?,
            });
            manifests.push(entry);
        }
        let index = json!({"schemaVersion": 2, "manifests": manifests});
        for (name, content) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", index),
            ("manifest.json", legacy),
        ] {
            layout.insert(name.to_owned(), content.to_string().into());
        }
        Ok((tar(&layout, 0o644)?, digest))
    }
}

/// Insists on a registry, because a kubelet would look for `sluice:1` as `docker.io/library/sluice:1`.
pub fn tag_of(name: &str) -> Result<&str> {
    let tag = || {
        let (registry, rest) = name.split_once('/')?;
        let (repository, tag) = rest.split_once(':')?;
        let made_of = |text: &str, signs: &str| {
            let fits = |c: char| c.is_ascii_alphanumeric() || signs.contains(c);
            !text.is_empty() && text.chars().all(fits)
        };
        let is_host = registry == "localhost" || registry.contains(['.', ':']);
        let is_path = made_of(repository, "._-/") && repository == repository.to_lowercase();
        (is_host && made_of(registry, ".-:") && is_path && made_of(tag, "._-")).then_some(tag)
    };
    tag().with_context(|| format!("{name:?} is no full image name, such as localhost/sluice:dev"))
}

/// Adds a blob, and returns its descriptor.
fn store(layout: &mut Files, kind: &str, content: Vec<u8>) -> Value {
    let descriptor = json!({
        "mediaType": format!("application/vnd.oci.image.{kind}"),
        "digest": digest(&content),
        "size": content.len(),
    });
    layout.insert(blob(&descriptor), content);
    descriptor
}

fn blob(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap_or_default();
    format!("blobs/{}", digest.replace(':', "/"))
}

fn digest(content: &[u8]) -> String {
    let digits = Sha256::digest(content)
        .into_iter()
        .map(|byte| format!("{byte:02x}"));
    format!("sha256:{}", digits.collect::<String>())
}

fn gzip(content: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content)?;
    Ok(encoder.finish()?)
}

fn tar(files: &Files, mode: u32) -> Result<Vec<u8>> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, path, &content[..])?;
    }
    Ok(builder.into_inner()?)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use flate2::read::GzDecoder;

    use super::*;

    /// Also checks that no entry has a time or an owner.
    fn unpack(archive: impl Read) -> Files {
        let mut files = Files::new();
        for entry in tar::Archive::new(archive).entries().unwrap() {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            let header = entry.header();
            let stamps = [header.mtime(), header.uid(), header.gid()];
            assert_eq!(stamps.map(Result::unwrap), [0; 3]);
            entry.read_to_end(&mut content).unwrap();
            files.insert(entry.path().unwrap().display().to_string(), content);
        }
        files
    }

    #[test]
    fn the_index_leads_to_the_program_and_nothing_else() {
        let program = Executable {
            bytes: b"program".to_vec(),
            architecture: "arm64",
            is_static: true,
        };
        let mut image = Image::new("/sluice", program);
        image.set_variable("A", "b=c");
        let (archive, _) = image.encode(&["a.test:5000/sluice:1"]).unwrap();
        let layout = unpack(&archive[..]);
        let parse = |content: &[u8]| serde_json::from_slice::<Value>(content).unwrap();
        let follow = |descriptor: &Value| {
            let content = &layout[&blob(descriptor)][..];
            assert_eq!(descriptor["digest"], digest(content));
            assert_eq!(descriptor["size"], content.len());
            content
        };
        let manifest = parse(follow(&parse(&layout["index.json"])["manifests"][0]));
        let config = parse(follow(&manifest["config"]));
        assert_eq!(config["architecture"], "arm64");
        assert_eq!(config["config"]["Env"], json!(["PATH=/:/bin", "A=b=c"]));
        let layer = GzDecoder::new(follow(&manifest["layers"][0]));
        assert_eq!(layer.header().unwrap().mtime(), 0);
        assert_eq!(unpack(layer), [("sluice".into(), b"program".into())].into());
    }

    #[test]
    fn a_name_has_a_registry_and_a_tag() {
        assert_eq!(tag_of("a.test:5000/team/sluice:1.0").unwrap(), "1.0");
        for name in [
            "sluice:1",
            "team/sluice:1",
            "a.test/sluice",
            "a.test/S:1",
            "a.test/s:",
        ] {
            assert!(tag_of(name).is_err(), "{name}");
        }
    }
}
