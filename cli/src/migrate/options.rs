//! The flags of `migrate`.

use std::fmt;
use std::num::NonZeroUsize;

use clap::error::ErrorKind;

use super::node::Proxy;
use crate::options::{Global, name};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Move every node. Afterwards new nodes get the same proxy
    #[arg(long)]
    pub all: bool,
    /// Move from Sluice to kube-proxy
    #[arg(long)]
    pub back: bool,
    /// Only say what would happen, and what would be lost
    #[arg(long)]
    pub dry_run: bool,
    /// Sluice's image, for the throwaway pods [default: that of the installed chart]
    #[arg(long, value_name = "REPOSITORY:TAG", value_parser = Image::parse)]
    pub image: Option<Image>,
    /// The Secret with which --image is pulled
    #[arg(long, value_name = "NAME", value_parser = name, requires = "image")]
    pub image_pull_secret: Option<String>,
    /// How many nodes move at a time, after the first
    #[arg(long, value_name = "COUNT", default_value = "3")]
    pub batch_size: NonZeroUsize,
    /// Go on even if traffic would be lost, or if no pod's connections can be checked
    #[arg(long)]
    pub force: bool,
    /// Begin without asking
    #[arg(short, long)]
    pub yes: bool,
}

impl Options {
    pub fn target(&self) -> Proxy {
        match self.back {
            true => Proxy::KubeProxy,
            false => Proxy::Sluice,
        }
    }

    /// clap cannot relate these to global flags, which may come before the command.
    pub fn check_selection(&self, global: &Global) -> Result<(), clap::Error> {
        let is_narrowed = !global.node.is_empty() || global.node_selector.is_some();
        let (kind, message) = match (self.all, is_narrowed) {
            (true, true) => (
                ErrorKind::ArgumentConflict,
                "give --all without --node and -l\n",
            ),
            (false, false) if !self.dry_run => (
                ErrorKind::MissingRequiredArgument,
                "say which nodes to move: --node, -l or --all\n",
            ),
            _ => return Ok(()),
        };
        Err(clap::Error::raw(kind, message))
    }
}

/// In the two parts that the chart takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Image {
    pub repository: String,
    /// It may end in a digest.
    pub tag: String,
}

impl Image {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
        let name = text.split('@').next().unwrap_or_default();
        match name.rsplit_once(':') {
            Some((repository, tag))
                if !repository.is_empty()
                    && !tag.is_empty()
                    && !tag.contains('/')
                    && text.chars().all(is_plain) =>
            {
                Ok(Self {
                    repository: repository.to_owned(),
                    tag: text[repository.len() + 1..].to_owned(),
                })
            }
            _ => Err("give an image with its tag, such as registry.example/sluice:0.1.0"),
        }
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.repository, self.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_split_at_its_tag() {
        for (text, tag) in [
            ("sluice:1", Some("1")),
            ("host:5000/net/sluice:1@sha256:ab", Some("1@sha256:ab")),
            ("host:5000/sluice", None),
            ("sluice@sha256:ab", None),
            ("sluice:", None),
            ("sluice:1,apiServer=x", None),
        ] {
            let image = Image::parse(text).ok();
            assert_eq!(image.as_ref().map(|image| &*image.tag), tag, "{text}");
            assert!(image.is_none_or(|image| image.to_string() == text));
        }
    }
}
