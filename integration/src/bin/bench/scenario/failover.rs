//! Connections that fail while an endpoint is dead and the API does not know.
//!
//! A pod opens 100 connections a second to four endpoints, two on its own node and two on
//! another, and waits 8 s for each. No kubelet runs, so the API's delays are those below.

use std::thread::sleep;
use std::time::{Duration, Instant};

use sluice_integration::traffic::Attempt;
use sluice_integration::{Bed, Endpoint, Family, Load, Pod, Protocol, Served, Service};

use crate::report::Report;
use crate::rig::Contender;
use crate::run::Run;
use crate::stats::Target::AtMost;
use crate::stats::Unit::{Count, Seconds};

/// Until a slice says that a container has exited.
const CRASH_DELAY: Duration = Duration::from_secs(1);
/// Until a slice says that a pod is terminating, which has had its signal by then.
const DELETION_DELAY: Duration = Duration::from_millis(200);
/// The API takes five times as long to notice a lost node.
const OUTAGE: Duration = Duration::from_secs(10);

const WARM_UP: Duration = Duration::from_millis(500);
const SLOW: Duration = Duration::from_millis(200);

struct Scene {
    client: Pod,
    /// The first two are on the client's node.
    pods: [Pod; 4],
    service: Served,
    bed: Bed,
}

/// The attempts that began after a fault.
struct Aftermath {
    fault: Instant,
    attempts: Vec<Attempt>,
}

type Fault = fn(&Scene);

pub fn run(run: &mut Run, report: &mut Report) {
    run.drop_rig();
    for contender in [Contender::Sluice, Contender::Nftables] {
        let mut play = |name: &str, protocol, fault: Fault| {
            let aftermath = Scene::start(contender).play(protocol, fault);
            let sent = aftermath.attempts.len();
            let measure = format!("{name}: failed of {sent}, {contender}");
            let row = report.figure(measure, Count, aftermath.count(Attempt::has_failed));
            if contender == Contender::Sluice && protocol == Protocol::Tcp {
                row.target(AtMost(0.0));
            }
            aftermath
        };
        let crash = play("one crash", Protocol::Tcp, |scene| scene.crash(1));
        play("three crashes", Protocol::Tcp, |scene| scene.crash(3));
        play("rollout without preStop", Protocol::Tcp, Scene::roll_out);
        let silence = play("silent pod", Protocol::Tcp, Scene::silence_a_pod);
        let lost = play("lost node", Protocol::Tcp, Scene::lose_the_other_node);
        let lookups = play("lost node, UDP", Protocol::Udp, Scene::lose_the_other_node);
        if contender != Contender::Sluice {
            continue;
        }
        let is_slow = |attempt: &Attempt| attempt.took > SLOW;
        let slow = crash.count(is_slow);
        report
            .figure("one crash: over 200 ms", Count, slow)
            .target(AtMost(1.0));
        for (measure, seconds) in [
            ("silent pod: last slow connection", silence.last(is_slow)),
            ("lost node: last slow connection", lost.last(is_slow)),
            (
                "lost node, UDP: last failure",
                lookups.last(Attempt::has_failed),
            ),
        ] {
            report.figure(measure, Seconds, seconds).target(AtMost(3.0));
        }
        let back = Scene::start(contender).time_a_recovery().as_secs_f64();
        report
            .figure("from a recovery to its first connection", Seconds, back)
            .target(AtMost(5.0));
    }
}

impl Scene {
    fn start(contender: Contender) -> Self {
        let bed = Bed::without_proxies();
        bed.start_proxy(&bed.a, &contender.launch());
        let nodes = [&bed.a, &bed.a, &bed.b, &bed.b];
        let pods = [0, 1, 2, 3].map(|number| nodes[number].pod(&format!("web-{number}")));
        let service = Service::new("web").failover("enabled");
        Self {
            client: bed.a.pod("client"),
            service: bed.serve(&service, pods.iter().map(Pod::endpoint)),
            pods,
            bed,
        }
    }

    fn load(&self, protocol: Protocol) -> Load {
        let target = self.service.cluster_ip().target(Family::V4, protocol);
        Load::start(&[(&self.client, target.into())])
    }

    fn play(&self, protocol: Protocol, script: Fault) -> Aftermath {
        let load = self.load(protocol);
        sleep(WARM_UP);
        let fault = Instant::now();
        script(self);
        let mut attempts = load.stop();
        attempts.retain(|attempt| attempt.began >= fault);
        Aftermath { fault, attempts }
    }

    /// Lists all as ready, but for these.
    fn list(&self, withdrawn: &[Pod], how: fn(Endpoint) -> Endpoint) {
        let endpoint = |pod: &Pod| match withdrawn.iter().any(|other| other.ips == pod.ips) {
            true => how(pod.endpoint()),
            false => pod.endpoint(),
        };
        self.bed
            .set_endpoints(&self.service, self.pods.iter().map(endpoint));
    }

    fn crash(&self, count: usize) {
        let crashed = &self.pods[..count];
        crashed.iter().for_each(Pod::stop_listening);
        sleep(CRASH_DELAY);
        self.list(crashed, Endpoint::unready);
        sleep(CRASH_DELAY);
    }

    /// Each pod's successor has its address.
    fn roll_out(&self) {
        for old in self.pods.chunks(1) {
            old[0].stop_listening();
            sleep(DELETION_DELAY);
            self.list(old, Endpoint::draining);
            old[0].recover();
            self.list(&[], Endpoint::draining);
            sleep(WARM_UP);
        }
    }

    fn silence_a_pod(&self) {
        self.pods[3].fall_silent();
        sleep(OUTAGE);
    }

    fn lose_the_other_node(&self) {
        self.bed.lan.cut_off(&self.bed.b);
        sleep(OUTAGE);
    }

    fn time_a_recovery(&self) -> Duration {
        let pod = &self.pods[3];
        let load = self.load(Protocol::Tcp);
        pod.stop_listening();
        sleep(3 * CRASH_DELAY);
        let recovered = Instant::now();
        pod.recover();
        sleep(6 * CRASH_DELAY);
        let attempts = load.stop().into_iter().filter(|it| it.began > recovered);
        let answered = attempts.filter(|it| it.outcome.backend() == Some(&pod.name));
        answered
            .map(|it| it.began - recovered)
            .min()
            .unwrap_or(Duration::MAX)
    }
}

impl Aftermath {
    fn count(&self, test: impl Fn(&Attempt) -> bool) -> f64 {
        self.attempts.iter().filter(|it| test(it)).count() as f64
    }

    /// The seconds from the fault to the start of the last such attempt.
    fn last(&self, test: impl Fn(&Attempt) -> bool) -> f64 {
        let matching = self.attempts.iter().filter(|it| test(it));
        let last = matching.map(|it| it.began - self.fault).max();
        last.unwrap_or_default().as_secs_f64()
    }
}
