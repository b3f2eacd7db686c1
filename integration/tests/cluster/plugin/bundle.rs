//! `bundle`, unpacked with the real `tar`.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use sluice_integration::cluster::{Cluster, run};
use sluice_integration::json::{items, text};

use super::runner::Plugin;

pub fn a_bundle_lists_what_it_holds_and_has_no_secret(cluster: &Cluster) {
    let plugin = Plugin::new(cluster, "default");
    let folder = tempfile::tempdir().expect("a folder");
    let file = folder.path().join("bundle.tar.gz");
    let node = &cluster.nodes[0].name;
    let line = format!("bundle --node={node} --file={}", file.display());
    let report = plugin.json(&line, 0);
    let tar = |mode| run(cluster.kubectl.command("tar").arg(mode).arg(&file));

    let entries = tar("-tzf");
    let entries = entries
        .lines()
        .map(|entry| entry.split_once('/').expect("a folder").1);
    let listed = items(&report["files"]).map(|it| text(&it["path"]));
    assert_eq!(
        BTreeSet::from_iter(entries),
        listed.chain(["contents.txt"]).collect()
    );
    let all = tar("-xzOf");
    for words in [
        "\"kubernetes\": \"v1.",
        &format!("\"node\":\"{node}\""),
        "\"kernel\":",
        "\"type\":\"position\"",
        "is starting",
        "add element slots { ",
        "restartCount",
    ] {
        assert!(all.contains(words), "{words} is not in the bundle");
    }
    // How a service account's token begins, and a key.
    assert!(!all.contains("eyJhbGci") && !all.contains("PRIVATE KEY"));
    let mode = file.metadata().expect("the file").permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    plugin.says(&line, 3, "exists");
    let partial = plugin.text(&format!("{line}.2 --admin-port=19248"), 1);
    assert!(
        partial.contains("status.json: nothing listens") && partial.contains(".log "),
        "{partial}"
    );
}
