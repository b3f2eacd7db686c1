//! `cargo xtask cluster`

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};

use crate::image::{self, fixtures};
use crate::process::{self, announce, is_ci, is_root};
use crate::tools::{self, Tools};
use crate::workspace::{Built, Workspace};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Run only the tests whose names contain this
    filter: Option<String>,
    /// What makes the nodes
    #[arg(long, value_enum, default_value_t)]
    provider: Provider,
    /// Install this static program instead of a release build of the agent
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
enum Provider {
    /// Kubelets and containerd in private namespaces; needs root
    #[default]
    Namespaces,
    /// A cluster of its own in kind; needs Docker
    Kind,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    ensure!(
        options.provider == Provider::Kind || is_root()?,
        "kubelets need root: run this as root, or with `--provider kind`"
    );
    if options.provider == Provider::Kind {
        require_docker()?;
    }
    let built = workspace.build_for_tests()?;
    let mut tests = workspace.cargo(&["test", "--locked", "--workspace", "--test=cluster"]);
    let binary = options.binary.as_deref();
    prepare(workspace, &built, options.provider, binary, &mut tests)?;
    process::hand_over(
        tests
            .args(&options.filter)
            .args(["--", "--include-ignored"]),
    )
}

/// Before the builds, which take minutes.
fn require_docker() -> Result<()> {
    let problem = match Command::new("docker").arg("info").output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(_) => "`docker info` fails. Start Docker, and let this user reach its socket",
        Err(_) => "there is no `docker` on PATH. Install Docker Engine",
    };
    bail!(
        "kind needs a container engine, and {problem}; or run `cargo xtask cluster` as root, \
         which needs none"
    )
}

/// Why a run of all tests cannot include the suite, if it cannot.
pub fn obstacle(filtered: bool) -> Result<Option<&'static str>> {
    if filtered {
        return Ok(Some("filter its tests with `cargo xtask cluster FILTER`"));
    }
    if !is_root()? {
        ensure!(!is_ci(), "CI must run the cluster suite, which needs root");
        return Ok(Some(
            "it needs root, or `cargo xtask cluster --provider kind`",
        ));
    }
    Ok(None)
}

/// Lets a run of all tests include the suite.
pub fn include(workspace: &Workspace, built: &Built, tests: &mut Command) -> Result<()> {
    prepare(workspace, built, Provider::Namespaces, None, tests)
}

/// Makes the images, and tells the suite where they and its programs are.
fn prepare(
    workspace: &Workspace,
    built: &Built,
    provider: Provider,
    binary: Option<&Path>,
    tests: &mut Command,
) -> Result<()> {
    let (name, groups): (_, &[_]) = match provider {
        Provider::Namespaces => ("namespaces", &[tools::TEST_BED, tools::NODES]),
        Provider::Kind => ("kind", &[tools::KIND]),
    };
    let tools = Tools::provide(workspace, &[groups, &[tools::CLUSTER]].concat())?;
    let folder = workspace.target.join("images/suite");
    // Two tags, so that the suite has something to upgrade to.
    let names = ["localhost/sluice:first", "localhost/sluice:second"];
    let output = folder.join("sluice.tar");
    image::make(workspace, image::AGENT, binary, &names, &output)?;

    announce("Packing", "the drill, the test application and kube-proxy");
    let (drill, output) = (built.path("sluice-drill")?, folder.join("drill.tar"));
    fixtures::pack("localhost/sluice-drill:first", drill, &[], &output)?;
    let (app, output) = (built.path("test-app")?, folder.join("test-app.tar"));
    fixtures::pack("localhost/test-app:suite", app, &[], &output)?;
    let (proxy, nft) = (tools.path("kube-proxy")?, tools.path("nft")?);
    let output = folder.join("kube-proxy.tar");
    fixtures::pack("localhost/kube-proxy:suite", &proxy, &[&nft], &output)?;

    tests
        .env("KUBECTL_SLUICE", built.path("kubectl-sluice")?)
        .env("SLUICE_IMAGES", folder)
        .env("SLUICE_PROVIDER", name);
    tools.expose(tests)
}
