//! A short notation for what a drill sees. Times are in milliseconds, and pods from 10 on are new.

use std::net::SocketAddr;

use serde_json::{from_value, json};
use sluice_proto::admin::{Entry, Flow, Move, Pool, Reason};
use sluice_proto::drill::{Connection, Operation, Outcome};

use crate::clock::{Offset, at};
use crate::cluster::fixtures::{address, pods, port, slice, suspension};
use crate::cluster::pod::{Exit, Pod};
use crate::cluster::watch::{ServiceUpdate, Update};
use crate::drill::Options;
use crate::drill::judge::baseline::Baseline;
use crate::drill::judge::findings::{self, Metadata, Observations};
use crate::drill::judge::requests::Requests;
use crate::drill::judge::timeline::Timeline;
use crate::drill::receipt::format::{Container, Ending, Receipt, Role, Subject};
use crate::fleet::journal::News;

pub struct Story {
    pub metadata: Metadata,
    timeline: Timeline,
    requests: Requests,
}

fn same_clock() -> Offset {
    Offset::sample(at(0), at(0), at(0))
}

fn role(pod: &Pod) -> Role {
    if pod.id.name.len() > "web-9".len() {
        Role::New
    } else {
        Role::Old
    }
}

impl Story {
    /// The client is on the node `a`, and the grace period is 10 s. Each line is one of:
    ///
    /// ```text
    /// 100 pod 1 deleting           100 slice 1 draining, 2      100 node a 1 Terminating [Local]
    /// 100 pod 11 with 1            100 stopping 1               100 exit 1 137 [sidecar]
    /// 100 gone 1                   100 lost b                   100 pod 2 on b
    /// 100 short 1 refused 105      (traffic, the pod or `?`, outcome, end, and then any of
    ///                              `opened=50`, `lost=90`, `status=308`, `header=web-1`, `tried=2`
    ///                              and `unconnected`)
    /// ```
    pub fn of(first_pods: &str, lines: &str) -> Self {
        let app = Container {
            name: "app".into(),
            pre_stop_seconds: Some(0),
            ..Container::default()
        };
        let subject = Subject {
            grace_seconds: 10,
            containers: vec![app],
            ..Subject::default()
        };
        let mut story = Self {
            metadata: Metadata {
                drill: String::new(),
                settings: Default::default(),
                versions: Default::default(),
                bypasses: Vec::new(),
                publishes_unready: false,
                pool: Pool::Cluster,
            },
            timeline: Timeline::new(subject, port(), at(0)),
            requests: Requests::default(),
        };
        story.metadata.settings.client_node = "a".into();
        story
            .timeline
            .hear(at(0), "a", &News::Following(same_clock()));
        for pod in pods(first_pods) {
            story.timeline.begin_with(at(0), pod, Role::Old);
        }
        story.timeline.put_slice(at(0), slice(first_pods));
        for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let words = Vec::from_iter(line.split(' '));
            story.play(words[0].parse().unwrap(), words[1], &words[2..]);
        }
        story
    }

    fn play(&mut self, millis: i64, what: &str, words: &[&str]) {
        let (timeline, now) = (&mut self.timeline, at(millis));
        let mut pod = pods(
            words
                .first()
                .filter(|w| w.parse::<u8>().is_ok())
                .unwrap_or(&"0"),
        )
        .remove(0);
        match (what, words) {
            ("pod", [_, "with", other]) => {
                pod.id.addresses = vec![address(other).ip()];
                timeline.see(now, ServiceUpdate::Pod(Update::Put(pod)), role);
            }
            ("pod", [_, "on", node]) => {
                pod.id.node = Some((*node).into());
                timeline.see(now, ServiceUpdate::Pod(Update::Put(pod)), role);
            }
            ("pod", _) => timeline.see(
                now,
                ServiceUpdate::Pod(Update::Put(pods(&words.join(" ")).remove(0))),
                role,
            ),
            ("gone", _) => timeline.see(now, ServiceUpdate::Pod(Update::Deleted(pod)), role),
            ("stopping", _) => {
                let message = "Stopping container app".to_owned();
                let uid = pod.id.uid;
                timeline.see(now, ServiceUpdate::Event { uid, message }, role);
            }
            ("slice", _) => timeline.put_slice(now, slice(&words.join(" "))),
            ("lost", [node]) => timeline.hear(now, node, &News::Lost("no agent".into())),
            ("exit", [_, code, container @ ..]) => {
                pod.exits.push(Exit {
                    has_run: true,
                    container: container.first().map_or("app", |name| name).into(),
                    code: code.parse().unwrap(),
                    finished: Some(at(millis / 1000 * 1000)),
                });
                timeline.see(at(millis + 500), ServiceUpdate::Pod(Update::Put(pod)), role);
            }
            ("node", [node, number, reason, pool @ ..]) => {
                let pool = from_value(json!(pool.first().unwrap_or(&"Cluster"))).unwrap();
                let reason = from_value(json!(reason)).unwrap();
                let mut entry = entry(millis, address(number), pool, reason);
                if reason == Reason::Suspended {
                    entry.suspension = Some(Box::new(suspension(number, millis)));
                }
                timeline.hear(now, node, &News::Entry(entry.into(), same_clock()));
            }
            (traffic, _) => self.request(millis, traffic, words),
        }
    }

    fn request(&mut self, started: i64, traffic: &str, words: &[&str]) {
        let word = |name: &str| words.iter().find_map(|word| word.strip_prefix(name));
        let given = |name: &str| Some(at(word(name)?.parse().unwrap()));
        let id = u16::try_from(self.requests.all.len()).unwrap() + 1;
        let outcome: Outcome = from_value(json!(words[1])).unwrap();
        let connection = Connection {
            source_port: id,
            destination: address(if traffic == "direct" { words[0] } else { "200" }),
            opened: given("opened=").unwrap_or(at(started)),
        };
        if words[0] != "?" {
            let flow = Flow {
                protocol: "TCP".into(),
                source: (address("100").ip(), id).into(),
                destination: connection.destination,
                endpoint: address(words[0]),
                replied: false,
                masqueraded_as: None,
                closing: false,
                closed: false,
            };
            if let Some(first) = word("tried=") {
                let endpoint = address(first);
                let earlier = Flow {
                    endpoint,
                    ..flow.clone()
                };
                self.requests.add_flow(at(started - 1), &earlier);
            }
            self.requests.add_flow(connection.opened, &flow);
        }
        let operation = Operation {
            id: id.into(),
            traffic: from_value(json!(traffic)).unwrap(),
            started: at(started),
            ended: at(words[2].parse().unwrap()),
            connection,
            connected: outcome != Outcome::Refused && !words.contains(&"unconnected"),
            lost: given("lost="),
            outcome,
            status: word("status=").map(|status| status.parse().unwrap()),
            error: None,
            pod_header: word("header=").map(str::to_owned),
        };
        self.requests.add(operation, same_clock());
    }

    pub fn baseline(
        mut self,
        flags: &str,
        answered_until: i64,
        now: i64,
    ) -> Option<Result<(), String>> {
        self.requests.answered_until = Some(at(answered_until));
        let baseline = Baseline {
            options: &Options::parse(&format!("web {flags}")).unwrap(),
            requests: &self.requests,
            timeline: &self.timeline,
            started: at(0),
            slow_ones_placed: true,
        };
        baseline.verdict(at(now))
    }

    pub fn receipt(self) -> Receipt {
        let seen = Observations {
            timeline: self.timeline,
            requests: self.requests,
            started: at(0),
            began: at(0),
            ended: at(30_000),
            end: (Ending::Completed, String::new()),
        };
        findings::receipt(self.metadata, seen, Vec::new())
    }
}

fn entry(millis: i64, address: SocketAddr, pool: Pool, reason: Reason) -> Entry {
    let step = Move {
        port: port(),
        address,
        pool,
        entered: reason.gets_traffic(),
        reason,
    };
    Entry {
        sequence: 0,
        service: "shop/web".into(),
        object: None,
        received: at(millis),
        applied: Some(at(millis)),
        wrote: true,
        rerouted: false,
        moves: vec![step],
        omitted_moves: 0,
        suspension: None,
    }
}
