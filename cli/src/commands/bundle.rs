//! `bundle`: one archive for a bug report.
//!
//! It holds only what is named here. A pod's spec, whose arguments and environment may have
//! secrets, is not among that.

mod archive;

use std::cell::RefCell;
use std::path::PathBuf;

use k8s_openapi::api::core::v1 as core;
use kube::api::LogParams;
use serde_json::json;

use self::archive::Archive;
use crate::cluster::pod::Pod;
use crate::context::Context;
use crate::error::{Error, Result, Verdict};
use crate::fleet::admin::Admin;
use crate::fleet::{self, AgentPod, Node};

const MOST_NODES: usize = 20;
const LOG_LINES: i64 = 10_000;
const LOG_BYTES: i64 = 16 << 20;

/// Each file's name, its path in the admin API, and what it holds.
const ANSWERS: [(&str, &str, &str); 4] = [
    (
        "status.json",
        "/v1/status",
        "the agent's version, health and problems",
    ),
    (
        "settings.json",
        "/v1/settings",
        "its settings, and the kernel's version",
    ),
    ("journal.jsonl", "/v1/journal", "its recent changes"),
    ("traffic.json", "/v1/traffic", "the counts for each Service"),
];

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to write it [default: sluice-bundle-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE.tar.gz")]
    file: Option<PathBuf>,
}

pub async fn run(context: &Context, options: Options) -> Result<Verdict> {
    let Context { cluster, stop, .. } = context;
    let nodes = stop.or(fleet::discover(context)).await?;
    if nodes.len() > MOST_NODES {
        return Err(Error::Unanswerable(format!(
            "a bundle holds at most {MOST_NODES} nodes, and {} are selected: choose with --node or -l",
            nodes.len()
        )));
    }
    let now = context.clock.now();
    let versions = json!({
        "plugin": env!("CARGO_PKG_VERSION"),
        "kubernetes": stop.or(cluster.version()).await?,
    });
    let mut archive = Archive::create(options.file, now)?;
    let holds = "the versions of the plugin and Kubernetes";
    archive.add("versions.json", holds, Ok(format!("{versions:#}\n")));

    let archive = RefCell::new(archive);
    let gather = async |node: &Node| {
        let folder = Folder(&archive, &node.name);
        for pod in &node.agents {
            add_pod(context, pod, &folder).await;
        }
        add_answers(context, node, &folder).await
    };
    let outcomes = fleet::fan_out(context, &nodes, gather).await?;
    let mut archive = archive.into_inner();
    for (node, outcome) in nodes.iter().zip(outcomes) {
        if let Err(error) = outcome {
            archive.note_missing(&format!("nodes/{}", node.name), &error);
        }
    }
    let contents = archive.finish()?;
    context.terminal.print(&contents)?;
    Ok(Verdict::pass_if(contents.is_whole()))
}

/// A node's part of the archive.
struct Folder<'a>(&'a RefCell<Archive>, &'a str);

impl Folder<'_> {
    fn add(&self, name: &str, holds: &'static str, content: Result<impl AsRef<[u8]>>) {
        let Self(archive, node) = self;
        let path = format!("nodes/{node}/{name}");
        archive.borrow_mut().add(&path, holds, content);
    }
}

/// An answer that fails spoils its connection, so each has its own.
async fn add_answers(context: &Context, node: &Node, folder: &Folder<'_>) -> Result<()> {
    for (name, path, holds) in ANSWERS {
        let answer = Admin::open(context, node).await?.bytes(path).await;
        folder.add(name, holds, answer);
    }
    let table = Admin::open(context, node).await?.table().await;
    let text = table.map(|table| table.lines.join("\n") + "\n");
    folder.add("table.txt", "the kernel's table, without clients", text);
    Ok(())
}

async fn add_pod(context: &Context, agent: &AgentPod, folder: &Folder<'_>) {
    let cluster = context.cluster.within(&agent.namespace);
    let name = &agent.name;
    let holds = "the agent's image, restarts and last exit";
    let file = format!("{name}.containers.json");
    let pod = match cluster.get::<core::Pod>(name).await {
        Ok(pod) => pod,
        Err(error) => return folder.add(&file, holds, Err::<String, _>(error)),
    };
    let statuses = json!(pod.status.as_ref().map(|it| &it.container_statuses));
    folder.add(&file, holds, Ok(format!("{statuses:#}\n")));

    let pod = Pod::from(pod);
    let end = |previous| LogParams {
        previous,
        tail_lines: Some(LOG_LINES),
        limit_bytes: Some(LOG_BYTES),
        ..LogParams::default()
    };
    let log = cluster.log_with(&pod, end(false)).await;
    folder.add(&format!("{name}.log"), "the end of its log", log);
    if !pod.exits.is_empty() {
        let log = cluster.log_with(&pod, end(true)).await;
        let holds = "the same from before its last restart";
        folder.add(&format!("{name}.previous.log"), holds, log);
    }
}
