//! Downloads from a local server that is laid out like the real ones.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::thread;

use tempfile::TempDir;

use super::*;

const KUBECTL: Program = Program("kubectl", Source::Kubernetes);
const ETCD: Program = Program("etcd", Source::Etcd);

struct Site {
    root: TempDir,
    releases: Releases,
}

impl Site {
    /// Publishes both programs, each a script that prints its name.
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let base = serve(root.path().to_owned());
        let releases = Releases {
            kubernetes: format!("{base}/k8s"),
            etcd: format!("{base}/etcd"),
            architecture: "amd64",
            curl: || {
                let mut curl = Command::new("curl");
                curl.args(["--disable", "--silent", "--noproxy", "*"]);
                curl
            },
        };
        let site = Self { root, releases };
        site.edit(
            r#"mkdir -p bin "$K" "$E/$STEM"
            echo 'echo kubectl' >"$K/kubectl"
            sha256sum <"$K/kubectl" | head -c 64 >"$K/kubectl.sha256"
            cd "$E"
            echo 'echo etcd' >"$STEM/etcd"
            tar -czf "$STEM.tar.gz" "$STEM"
            echo other >etcd-darwin.zip
            sha256sum etcd-darwin.zip "$STEM.tar.gz" >SHA256SUMS"#,
        );
        site
    }

    fn edit(&self, script: &str) {
        let mut shell = Command::new("sh");
        shell.current_dir(self.root.path()).args(["-ec", script]);
        shell.env("K", format!("k8s/v{KUBERNETES_VERSION}/bin/linux/amd64"));
        shell.env("E", format!("etcd/v{ETCD_VERSION}"));
        process::run(shell.env("STEM", format!("etcd-v{ETCD_VERSION}-linux-amd64"))).unwrap();
    }

    fn bin(&self) -> PathBuf {
        self.root.path().join("bin")
    }
}

fn serve(root: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let base = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = stream.unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap().trim_start_matches('/');
            let (status, body) =
                fs::read(root.join(path)).map_or((404, Vec::new()), |body| (200, body));
            let head = format!(
                "HTTP/1.0 {status} \r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            stream
                .write_all(&[head.as_bytes(), &body].concat())
                .unwrap();
        }
    });
    base
}

#[test]
fn programs_arrive_whole_and_executable() {
    let site = Site::new();
    site.edit("mkdir bin/.partial; echo interrupted >bin/.partial/kubectl");
    for program @ Program(name, _) in [KUBECTL, ETCD] {
        site.releases.fetch(program, &site.bin()).unwrap();
        let path = site.bin().join(name);
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("echo {name}\n"));
        assert_eq!(
            fs::metadata(path).unwrap().permissions().mode() & 0o777,
            0o755
        );
    }
    assert_eq!(fs::read_dir(site.bin()).unwrap().count(), 2);
}

#[test]
fn a_bad_download_installs_nothing() {
    for (program, damage, expected) in [
        (KUBECTL, "echo more >>$K/kubectl", "is published"),
        (
            KUBECTL,
            "echo '<html>Sign in</html>' >$K/kubectl.sha256",
            "no checksum",
        ),
        (KUBECTL, "rm $K/kubectl.sha256", "kubectl.sha256"),
        (KUBECTL, "rm $K/kubectl", "failed"),
        (ETCD, "truncate -s 20 $E/$STEM.tar.gz", "is published"),
        (ETCD, "sed -i /linux/d $E/SHA256SUMS", "no checksum"),
    ] {
        let site = Site::new();
        site.edit(damage);
        let message = site
            .releases
            .fetch(program, &site.bin())
            .unwrap_err()
            .to_string();
        assert!(message.contains(expected), "{damage}: {message}");
        assert!(!site.bin().join(program.0).exists(), "{damage}");
    }
}
