//! A stderr that nobody reads, and the last lines on one that works.

use std::io::{self, BufRead, BufReader, PipeWriter};
use std::os::fd::AsRawFd;
use std::{fs, process};

use serde_json::json;
use sluice_integration::{Bed, Family, Launch, Service, eventually, plan};

use super::scene::{Scene, sluice};

tests![
    a_full_pipe_holds_up_no_change_no_probe_and_no_exit,
    the_last_line_is_written_before_a_restart_and_an_exit,
];

const DROPPED: &str = "sluice_log_lines_dropped_total";

fn logging_to(pipe: &PipeWriter) -> Launch {
    let path = format!("/proc/{}/fd/{}", process::id(), pipe.as_raw_fd());
    sluice().under(&["sh", "-c", &format!(r#"exec "$@" 2>{path}"#), "sh"])
}

/// Has the agent log more than it keeps: a warning of 250 bytes for each of 5,000 conflicts.
fn flood(bed: &Bed, rival: &str) {
    let port = |n: u16| json!({"name": format!("p{n}"), "port": 1000 + n});
    let spec = json!({
        "ports": Vec::from_iter((0..100).map(port)),
        "externalIPs": Vec::from_iter((1..=50).map(|n| plan::PUBLIC.nth(n).v4)),
    });
    for name in ["first", rival] {
        let service = Service::new(&format!("{name:x<63}")).single_stack(Family::V4);
        bed.set_service(&service.spec(spec.clone()));
    }
}

fn a_full_pipe_holds_up_no_change_no_probe_and_no_exit() {
    let (reader, writer) = io::pipe().expect("a pipe");
    let launch = logging_to(&writer);
    let mut scene = Scene::on(Bed::without_proxies().with_large_updates(), &launch);
    scene.stop_traffic();
    let agent = scene.agent();
    flood(&scene.bed, "second");
    scene.assert_follows_changes();
    assert_eq!(agent.health("/livez").status, 200);
    let dropped = agent.metric(DROPPED);
    assert!(dropped > 0.0);

    let mut lines = BufReader::new(reader).lines();
    let notice = lines.find(|line| line.as_ref().is_ok_and(|line| line.contains("dropped")));
    let notice = notice.expect("a notice").expect("a line");
    let dropped = agent.metric(DROPPED);
    assert!(
        notice.contains(&format!(" {dropped} log lines")),
        "{notice}"
    );

    flood(&scene.bed, "third");
    assert!(agent.metric(DROPPED) > dropped);
    assert_eq!(agent.terminate().status.code(), Some(0));
    let mistaken = launch.config(json!({"clusterCIDR": "nonsense"}));
    let finished = scene.bed.run_proxy(&scene.bed.a, &mistaken);
    assert_eq!(finished.status.code(), Some(1));
}

fn the_last_line_is_written_before_a_restart_and_an_exit() {
    let bed = Bed::without_proxies();
    let agent = bed.start_proxy(&bed.a, &sluice());
    let path = agent.directory.path().join("config.json");
    let next = path.with_extension("next");
    let config = fs::read_to_string(&path).expect("a file");
    fs::write(&next, config.replace("1ms", "2ms")).expect("a new file");
    fs::rename(next, path).expect("a swap");
    let starts = || agent.log().matches("is starting").count();
    eventually("a second start", || starts() == 2);
    let output = agent.terminate().output;
    assert!(output.contains("restarting"), "{output}");
    assert!(output.contains("stopping"), "{output}");
}
