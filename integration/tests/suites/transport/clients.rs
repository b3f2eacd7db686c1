//! Runs the agent, the plugin and kubectl with one kubeconfig.

use std::fs;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use json_patch::merge;
use serde_json::{Value, json};
use sluice_integration::bed::{ControlPlane, User};
use sluice_integration::{Bed, Finished, Launch, Process, Program, plan, sandbox};
use tempfile::TempDir;

pub fn data(pem: &str) -> String {
    BASE64_STANDARD.encode(pem)
}

/// Whether kubectl or the plugin was allowed to look for a Service.
pub fn got_through(client: &Finished) -> bool {
    client.output.contains(r#""absent" not found"#)
}

pub struct Kubeconfig {
    directory: TempDir,
    variables: Vec<String>,
}

impl Kubeconfig {
    /// `cluster` is merged into one that reaches the bed. The default user has the admin's token.
    pub fn new(bed: &Bed, cluster: &Value, user: Option<&Value>) -> Self {
        let authority = fs::read_to_string(bed.control.certificate()).expect("a certificate");
        let mut merged = json!({
            "server": format!("https://{}", ControlPlane::address()),
            "certificate-authority-data": data(&authority),
        });
        merge(&mut merged, cluster);
        let admin = json!({"token": User::Admin.token()});
        let file = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "bed",
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "bed"}}],
            "clusters": [{"name": "bed", "cluster": merged}],
            "users": [{"name": "bed", "user": user.unwrap_or(&admin)}],
        });
        Self::of(&file.to_string())
    }

    pub fn of(text: &str) -> Self {
        let kubeconfig = Self {
            directory: sandbox::directory(),
            variables: Vec::new(),
        };
        kubeconfig.beside("kubeconfig", text)
    }

    /// Writes a file into its folder.
    pub fn beside(self, name: &str, content: &str) -> Self {
        fs::write(self.directory.path().join(name), content).expect("write a file");
        self
    }

    /// For the environment of each program.
    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push(format!("{name}={value}"));
        self
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("kubeconfig")
    }

    fn flag(&self) -> String {
        format!("--kubeconfig={}", self.path().display())
    }

    pub fn launch(&self) -> Launch {
        let mut wrapper = vec!["env"];
        wrapper.extend(self.variables.iter().map(String::as_str));
        Launch::of(Program::Sluice)
            .under(&wrapper)
            .without_file()
            .flag(&self.flag())
            .flag("--proxy-mode=nftables")
            .flag("--conntrack-max-per-core=0")
            .flag(&format!("--cluster-cidr={}", plan::PODS))
    }

    pub fn agent(&self, bed: &Bed) -> Finished {
        bed.run_proxy(&bed.a, &self.launch().flag("--check"))
    }

    pub fn kubectl(&self, bed: &Bed) -> Finished {
        self.kubectl_with(bed, &[&self.flag()])
    }

    pub fn plugin(&self, bed: &Bed) -> Finished {
        self.plugin_with(bed, &[&self.flag()])
    }

    /// Only the flags or the environment can name the kubeconfig.
    pub fn kubectl_with(&self, bed: &Bed, flags: &[&str]) -> Finished {
        let arguments = [flags, &["get", "service", "absent"]].concat();
        self.run(bed, sandbox::program("kubectl"), &arguments)
    }

    pub fn plugin_with(&self, bed: &Bed, flags: &[&str]) -> Finished {
        let beside = || Program::Sluice.path().with_file_name("kubectl-sluice");
        let program = std::env::var_os("KUBECTL_SLUICE").map_or_else(beside, PathBuf::from);
        self.run(bed, program, &[flags, &["explain", "absent"]].concat())
    }

    fn run(&self, bed: &Bed, program: PathBuf, arguments: &[&str]) -> Finished {
        let mut command = sandbox::command(&sandbox::program("env"));
        command.current_dir(self.directory.path());
        command.args(&self.variables).arg(program).args(arguments);
        Process::spawn("a client", &bed.a.netns, &mut command).wait()
    }

    #[track_caller]
    pub fn assert_plugin_gets_through(&self, bed: &Bed, case: &str) {
        let plugin = self.plugin(bed);
        assert!(got_through(&plugin), "the plugin, {case}: {plugin:?}");
    }

    /// kubectl shows that the case describes Go.
    #[track_caller]
    pub fn assert_taken(&self, bed: &Bed, case: &str) {
        let kubectl = self.kubectl(bed);
        assert!(got_through(&kubectl), "kubectl, {case}: {kubectl:?}");
        let agent = self.agent(bed);
        assert!(agent.status.success(), "the agent, {case}: {agent:?}");
        self.assert_plugin_gets_through(bed, case);
    }

    /// No message may show a secret, which the tests spell `hush`.
    #[track_caller]
    pub fn assert_refused(&self, bed: &Bed, case: &str, words: &str) {
        let kubectl = self.kubectl(bed);
        assert!(!got_through(&kubectl), "kubectl, {case}: {kubectl:?}");
        for ours in [self.agent(bed), self.plugin(bed)] {
            assert!(!ours.status.success(), "{case}: {ours:?}");
            assert!(ours.output.contains(words), "{case}: {ours:?}");
            assert!(!ours.output.contains("hush"), "{case}: {ours:?}");
        }
    }
}
