//! Kubeconfigs and credential plugins that are mistaken, slow or endless.

use std::fs;
use std::path::{Path, PathBuf};

use procfs::process::FDTarget;
use serde_json::json;
use sluice_integration::bed::{ControlPlane, User};
use sluice_integration::{Bed, Launch, Proxy, eventually, sandbox};
use tempfile::TempDir;

use super::scene::sluice;

tests![
    a_mistake_in_the_kubeconfig_is_named_and_no_secret_is_quoted,
    a_password_in_the_servers_url_reaches_no_output,
    files_that_never_end_are_refused,
    a_kubeconfig_from_a_pipe_is_read_once,
    a_plugin_runs_once_and_delays_no_probe,
    a_plugin_runs_again_after_a_401_and_before_expiry,
    a_plugin_that_hangs_delays_no_change_and_no_exit,
];

const SECRET: &str = "hush";

/// The fields of a user begin on this line.
const USER_LINE: usize = 10;

struct Setup {
    bed: Bed,
    directory: TempDir,
}

impl Setup {
    fn new() -> Self {
        Self {
            bed: Bed::without_proxies(),
            directory: sandbox::directory(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn fifo(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        let name = path.display().to_string();
        self.bed.a.netns.run("mkfifo", &[&name], "");
        path
    }

    /// `cluster` has fields in flow style, and `user` in block style.
    fn kubeconfig(&self, cluster: &str, user: &str) -> PathBuf {
        let authority = self.bed.control.certificate();
        let text = format!(
            "kind: Config\ncurrent-context: a\n\
             contexts:\n- {{name: a, context: {{cluster: a, user: a}}}}\n\
             clusters:\n- {{name: a, cluster: {{certificate-authority: {authority:?}, {cluster}}}}}\n\
             users:\n- name: a\n  user:\n    {user}\n"
        );
        let path = self.path("kubeconfig");
        fs::write(&path, text).expect("write a kubeconfig");
        path
    }

    /// The script runs in the directory, with the number of its run in `$run`.
    fn plugin(&self, script: &str) -> Launch {
        let script = format!(
            r#"cd {:?}; echo >>runs; run=$(wc -l <runs); good={}
            issue() {{ echo "status: {{token: $1, expirationTimestamp: ${{2:-null}}}}"; }}
            {script}"#,
            self.directory.path(),
            User::Proxy.token()
        );
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", script, SECRET],
            "env": [{"name": "KEY", "value": SECRET}],
        });
        launch(&self.kubeconfig(&server(), &format!("exec: {exec}")))
    }

    fn runs(&self) -> usize {
        fs::read(self.path("runs")).map_or(0, |lines| lines.len())
    }

    #[track_caller]
    fn assert_refused(&self, launch: &Launch, words: &[&str]) {
        let finished = self.bed.run_proxy(&self.bed.a, launch);
        assert!(
            matches!(finished.status.code(), Some(1 | 2)),
            "{finished:?}"
        );
        for word in words {
            assert!(finished.output.contains(word), "{word}: {finished:?}");
        }
        assert!(!finished.output.contains(SECRET), "{finished:?}");
    }
}

fn server() -> String {
    format!("server: 'https://{}'", ControlPlane::address())
}

fn token() -> String {
    format!("token: {}", User::Proxy.token())
}

fn launch(kubeconfig: &Path) -> Launch {
    sluice()
        .without_file()
        .flag(&format!("--kubeconfig={}", kubeconfig.display()))
        .flag("--conntrack-max-per-core=0")
        .flag("-v=9")
}

fn a_mistake_in_the_kubeconfig_is_named_and_no_secret_is_quoted() {
    let setup = Setup::new();
    let (server, token) = (&*server(), &*token());
    let line = &*format!("line {USER_LINE}");
    let tab = &*format!("tab at {line}");
    let proxy = &*format!("{server}, proxy-url: 'http://me:hush hush@proxy.invalid'");
    let key = "-----BEGIN PRIVATE KEY----- hush\n";
    fs::write(setup.path("key"), key).expect("write a key");
    for (cluster, user, cause) in [
        (server, "username: a\n\ttoken: hush", tab),
        (server, "as-groups: hush", line),
        (server, "exec: {interactiveMode: hush}", "`interactiveMode`"),
        (server, r#"token: "hush\nhush""#, "line break"),
        (server, "tokenFile: hush", "`tokenFile`"),
        (
            server,
            "{client-key: hush, client-certificate: key}",
            "`client-key`",
        ),
        (server, "{client-key: key, client-certificate: key}", "PEM"),
        ("server: 'https://me:1/hush@api.invalid'", token, "`server`"),
        (proxy, token, "`proxy-url`"),
    ] {
        let path = setup.kubeconfig(cluster, user);
        let words = [cause, path.to_str().expect("a plain path")];
        setup.assert_refused(&launch(&path), &words);
        setup.assert_refused(&launch(&path).flag("--check"), &words);
        let misplaced = format!("--config={}", path.display());
        setup.assert_refused(&sluice().flag(&misplaced), &words[1..]);
    }
    for (script, cause) in [
        ("echo hush; echo hush >&2; exit 7", "exit status: 7"),
        ("issue '[hush]'", "no ExecCredential"),
        (r#"issue '"hush\\nhush"'"#, "line break"),
        ("yes hush", "limit of 1 MiB"),
    ] {
        setup.assert_refused(&setup.plugin(script).flag("--check"), &[cause]);
    }
}

fn a_password_in_the_servers_url_reaches_no_output() {
    let setup = Setup::new();
    let bed = &setup.bed;
    let url = format!("https://me:hush@{}", ControlPlane::address());
    let launch = launch(&setup.kubeconfig(&format!("server: '{url}'"), &token()));
    for launch in [
        launch.clone(),
        launch.clone().flag(&format!("--master={url}")),
    ] {
        let agent = bed.start_proxy(&bed.a, &launch);
        let outputs = [
            agent.get(Proxy::METRICS_PORT, "/configz").body,
            agent.get(sluice_proto::admin::PORT, "/v1/status").body,
            agent.terminate().output,
        ];
        assert!(!outputs.concat().contains(SECRET), "{outputs:?}");
    }
    // Nothing listens on the node's loopback.
    let closed = launch
        .flag("--master=me:hush@127.0.0.1:6443")
        .flag("--check");
    setup.assert_refused(&closed, &["cannot reach", "https://127.0.0.1:6443"]);
}

fn files_that_never_end_are_refused() {
    let setup = Setup::new();
    let bed = &setup.bed;
    // An agent without the limit must not take the machine's memory.
    let limited = |launch: Launch| launch.under(&["prlimit", "--data=500000000"]);
    let silent = setup.fifo("silent");
    let waiting = [
        launch(&silent),
        sluice().flag(&format!("--config={}", silent.display())),
    ];
    let waiting = waiting.map(|launch| Proxy::spawn(&bed.control, &bed.a, &launch));

    let words = ["/dev/zero", "limit of 1 MiB"];
    setup.assert_refused(&limited(launch(Path::new("/dev/zero"))), &words);
    setup.assert_refused(&limited(sluice().flag("--config=/dev/zero")), &words);
    for user in [
        "tokenFile: /dev/zero",
        "client-certificate: /dev/zero",
        "{client-certificate-data: AAAA, client-key: /dev/zero}",
    ] {
        let path = setup.kubeconfig(&server(), user);
        setup.assert_refused(&limited(launch(&path)), &words);
    }

    let stopped = Proxy::spawn(&bed.control, &bed.a, &launch(&silent));
    eventually("the agent to open the kubeconfig", || {
        let files = stopped.proc().fd().expect("its descriptors");
        files
            .flatten()
            .any(|file| matches!(file.target, FDTarget::Path(path) if path == silent))
    });
    assert_eq!(stopped.terminate().status.code(), Some(0));

    for agent in waiting {
        let finished = agent.wait();
        assert!(finished.output.contains("limit of 5s"), "{finished:?}");
    }
}

fn a_kubeconfig_from_a_pipe_is_read_once() {
    let setup = Setup::new();
    let bed = &setup.bed;
    let (pipe, token) = (setup.fifo("pipe"), setup.path("token"));
    fs::write(&token, "expired").expect("write a token");
    let file = setup.kubeconfig(&server(), "tokenFile: token");
    let agent = bed.spawn_proxy(&bed.a, &launch(&pipe));
    fs::write(pipe, fs::read(file).expect("a kubeconfig")).expect("write to the pipe");
    agent.wait_for_line(&["renew the token"]);

    fs::write(&token, User::Proxy.token() + "\n").expect("write a token");
    bed.sync();
}

fn a_plugin_runs_once_and_delays_no_probe() {
    let setup = Setup::new();
    let bed = &setup.bed;
    let launch = setup.plugin("until [ -e go ]; do sleep 0.05; done; issue $good");
    let agent = bed.spawn_proxy(&bed.a, &launch);
    eventually("the plugin to run", || setup.runs() > 0);
    assert_eq!(agent.health("/livez").status, 200);

    let events = || bed.api.events_of_proxies().len();
    let before = events();
    fs::write(setup.path("go"), "").expect("write a file");
    bed.sync();
    eventually("the Event of the start", || events() > before);
    bed.sync();
    assert_eq!(setup.runs(), 1);
}

fn a_plugin_runs_again_after_a_401_and_before_expiry() {
    let setup = Setup::new();
    let launch = setup.plugin(
        "case $run in
            1) issue revoked;;
            2) issue $good $(date -u -d +3sec +%FT%TZ);;
            *) issue $good;;
        esac",
    );
    setup.bed.start_proxy(&setup.bed.a, &launch);
    eventually("the renewal", || setup.runs() >= 3);
    setup.bed.sync();
    assert_eq!(setup.runs(), 3);
}

fn a_plugin_that_hangs_delays_no_change_and_no_exit() {
    let setup = Setup::new();
    let launch = setup.plugin(
        "[ $run = 1 ] || while [ -e runs ]; do sleep 0.1; done
        issue $good $(date -u -d +3sec +%FT%TZ)",
    );
    let agent = setup.bed.start_proxy(&setup.bed.a, &launch);
    eventually("the renewal to hang", || setup.runs() == 2);
    setup.bed.sync();
    assert_eq!(agent.health("/livez").status, 200);
    assert_eq!(agent.terminate().status.code(), Some(0));
}
