//! Seeded random histories of API events, kills, tampering, outages and dying endpoints,
//! each checked against a model.
//!
//! `cargo xtask soak` runs the same test for a given time, and asks for a report.

mod deaths;
mod events;
mod reference;
mod report;
mod subject;

use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use sluice_integration::{Bed, Node};

use deaths::Deaths;
use events::{ANCHOR, Events, MORTAL};
use report::Report;
use subject::Subject;

tests![random_histories_end_as_the_model_says];

const QUICK_HISTORIES: usize = 12;
const STEPS: usize = 14;

/// The steps of the current history, which are printed if it fails.
struct History {
    seed: u64,
    number: usize,
    steps: Vec<String>,
}

impl Drop for History {
    fn drop(&mut self) {
        if thread::panicking() {
            let (seed, number, steps) = (self.seed, self.number, self.steps.join("\n"));
            eprintln!("---- history {number} of the seed {seed} ----\n{steps}\n");
        }
    }
}

fn setting<T: FromStr>(name: &str) -> Option<T> {
    let value = env::var(name).ok()?.parse();
    Some(value.unwrap_or_else(|_| panic!("{name} is not a whole number")))
}

fn random_histories_end_as_the_model_says() {
    let seed = setting("SLUICE_SOAK_SEED").unwrap_or(1);
    let soak = setting("SLUICE_SOAK_SECONDS").map(Duration::from_secs);
    let (mut rng, bed) = (Rng::with_seed(seed), Bed::without_proxies());
    let backend = |node: &Node| (node.pod("backend"), node.name.clone());
    let backends = [&bed.a, &bed.a, &bed.a, &bed.b, &bed.b].map(backend);
    let mortals = [&bed.a, &bed.a, &bed.b, &bed.b].map(backend);
    let mut deaths = Deaths::new(&mortals);
    let mut events = Events::start(&bed.api, &backends, &mut rng);
    events.add_mortal(&mortals);
    let anchor = &events.cluster.services[ANCHOR];
    let anchor = anchor.cluster_ips.port(anchor.port);
    let mut subjects = [&bed.a, &bed.b].map(|node| Subject::start(&bed, node, &anchor));

    let (mut report, began) = (Report::new(seed), Instant::now());
    while soak.map_or(report.histories < QUICK_HISTORIES, |time| {
        began.elapsed() < time
    }) {
        report.histories += 1;
        let mut history = History {
            seed,
            number: report.histories,
            steps: Vec::new(),
        };
        for _ in 0..STEPS {
            step(
                &mut rng,
                &mut events,
                &mut subjects,
                &mut deaths,
                &mut report,
                &mut history.steps,
            );
        }
        deaths.revive();
        for subject in &mut subjects {
            subject.reconnect();
            subject.revive();
        }
        for subject in &mut subjects {
            subject.assert_right(&events.cluster);
            for tally in subject.failures.drain(..) {
                let (node, steps) = (&subject.node.name, history.steps.join("\n"));
                eprintln!(
                    "history {}, on {node}: {:?}\n{steps}",
                    history.number, tally.failed
                );
            }
        }
        let memory = subjects[1].agent.memory_kib(|status| status.vmrss);
        report.memory_kib.push((began.elapsed(), memory));
    }

    report.connections = subjects
        .each_ref()
        .map(|subject| subject.connections)
        .into();
    if soak.is_some() {
        println!("\n{report}");
    }
    for connections in &report.connections {
        assert!(connections.total > connections.excused, "{report}");
        assert_eq!(connections.failed, 0, "{report}");
    }
}

/// The second node's agent is never killed, so that leaks and stale state have time to show.
fn step(
    rng: &mut Rng,
    events: &mut Events<'_>,
    subjects: &mut [Subject<'_>; 2],
    deaths: &mut Deaths<'_>,
    report: &mut Report,
    steps: &mut Vec<String>,
) {
    // An agent that is cut off again and again rightly waits long, and would slow the run.
    let (anyone, mostly_first) = (rng.usize(..2), rng.usize(..6) / 5);
    let (count, account) = match rng.u8(..29) {
        0..=1 => (&mut report.kills, subjects[0].kill(rng)),
        2..=3 => (&mut report.tamperings, subjects[anyone].tamper(rng)),
        4 => (&mut report.outages, subjects[mostly_first].cut_off(rng)),
        5..=7 => {
            subjects[0].revive();
            return steps.push("start the agent of node-a, unless it runs".to_owned());
        }
        8 => {
            subjects.iter_mut().for_each(Subject::reconnect);
            return steps.push("end the outages".to_owned());
        }
        9 => {
            let (pod, account) = deaths.kill(rng);
            let mortal = &events.cluster.services[MORTAL];
            subjects[1].expect_suspension(pod, &mortal.cluster_ips.port(mortal.port));
            (&mut report.deaths, account)
        }
        _ => {
            report.events += 1;
            steps.push(events.step(rng));
            if subjects.iter().any(Subject::can_repair) {
                // The model knows no suspension.
                deaths.revive();
            }
            // Only after an event, so that one can race the repair.
            return subjects
                .iter_mut()
                .for_each(|subject| subject.expect_repair(&events.cluster));
        }
    };
    *count += 1;
    steps.push(account);
}
