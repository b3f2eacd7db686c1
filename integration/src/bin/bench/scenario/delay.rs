//! The slowest change to one Service while the agent has much to do for others.
//!
//! Changes follow each other at once, so that one meets any stall. Each is timed from the API
//! write until a lookup finds its endpoint: a listener would have to read all the other work.
//! A figure is the median of several rounds' slowest changes, but for the largest load.
//!
//! The agent's journal gives its own part, from the event to the kernel's acknowledgement. The rest
//! is the API server's, which shares the cores with the agent and the kernel's workers.

use std::net::{IpAddr, Ipv4Addr};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_integration::{Endpoint, Proxy, Resource, Service, Slice, journal, plan};
use sluice_proto::admin;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Batch, Concat, Element, Name, Operation, Query, Reply};
use socket2::Socket;

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::{Plan, Run};
use crate::stats::Target::AtMost;
use crate::stats::Unit::{Bytes, Seconds};
use crate::stats::{median, percentile};
use crate::workload::{Change, cluster_ip};
use crate::{netlink, objects, usage};

const TABLE: Name = Name::fixed("sluice");
const V4: sluice_integration::Family = sluice_integration::Family::V4;
const PATIENCE: Duration = Duration::from_secs(120);
const FIRST_NODE_PORT: u32 = 30_000;

struct Scene<'a> {
    rig: &'a mut Rig,
    agent: &'a Proxy,
    plan: Plan,
    report: &'a mut Report,
    quiet: f64,
}

/// The slowest change of one round, in seconds.
struct Slowest {
    from_write: f64,
    from_event: f64,
}

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.shape(4000, 10));
    let addresses = json!({"nodePortAddresses": ["198.18.0.0/16"]});
    let agent = rig.start(&Contender::Sluice.launch().config(addresses));
    let socket = netlink::open(&rig.station.node.netns, 0);
    let mut change = |_| {
        let change = rig.workload.change();
        time(rig, &change, &socket)
    };
    let quiet = percentile((0..plan.count(500)).map(&mut change), 99);
    let mut scene = Scene {
        rig,
        agent: &agent,
        plan,
        report,
        quiet,
    };
    scene.repair();
    scene.wide_slice_alone();
    scene.new_address();
    scene.wide_slice();
    drop(agent);
    // The cluster no longer has its shape.
    run.drop_rig();
}

impl Scene<'_> {
    fn repair(&mut self) {
        let set = Name::fixed("cluster-ips");
        let mut batch = Batch::new(1);
        batch.push(Family::Ip, &TABLE, &Operation::FlushSet(set.clone()));
        let flush = batch.finish();
        let services = self.rig.shape.services;
        // The kernel takes one commit at a time, so no proxy could write during the flush.
        let mut flushes = Vec::new();
        let damage = |socket: &Socket| {
            let began = Instant::now();
            netlink::ask(socket, &flush);
            flushes.push(began.elapsed().as_secs_f64());
        };
        let rounds = self.rounds_after(damage, 5, |socket, _| {
            for ip in (0..services).rev().map(cluster_ip) {
                wait_for(socket, &set, Concat::default().ip(ip.into()), true);
            }
        });
        let slots = services * self.rig.shape.endpoints;
        self.note(&format!("{set} is repaired at {slots} slots"), rounds);
        let measure = "the flush before that repair";
        self.report.figure(measure, Seconds, median(flushes));
    }

    fn wide_slice_alone(&mut self) {
        const ROUNDS: u32 = 5;
        const WEIGHED: u32 = 20;
        let width = self.plan.count(1000);
        let slice = |number| wide_slice(&format!("alone-{number}"), width);
        let slices = Vec::from_iter((0..ROUNDS).map(slice));
        let api = self.rig.bed.api.clone();
        let rounds = self.rounds(ROUNDS, |_, round| {
            api.create(Resource::Slices, &slices[round as usize]);
        });
        let what = format!("a slice of {width} ports × {width} without a Service");
        self.note(&format!("{what} arrives"), rounds);

        // By now the agent has the buffers that decoding one takes.
        let before = usage::resident(self.agent);
        for number in ROUNDS..ROUNDS + WEIGHED {
            api.create(Resource::Slices, &slice(number));
        }
        self.rig.catch_up();
        let growth = (usage::resident(self.agent) - before) / f64::from(WEIGHED);
        let query = "labelSelector=kubernetes.io/service-name=alone-0";
        let bytes = self.rig.reader().download(Resource::Slices, query) as f64;
        let measure = format!("memory for {what} / its bytes");
        let row = self.report.ratio(measure, Bytes, [growth, bytes]);
        row.target(AtMost(10.0));
    }

    fn wide_slice(&mut self) {
        let width = self.plan.count(1000);
        let api = self.rig.bed.api.clone();
        let service = Service::new("wide").single_stack(V4);
        let service = api.put_service(&service.spec(json!({"ports": ports(width)})));
        let target = service
            .cluster_ip()
            .target(V4, sluice_integration::Protocol::Tcp);
        let wait_for_ports = |socket: &Socket, is_there| {
            for port in 1..=width {
                let last = slot(target.address.ip(), port, width - 1);
                wait_for(socket, &Name::fixed("slots"), last, is_there);
            }
        };
        let slice = wide_slice("wide", width);
        let what = format!("a slice of {width} ports × {width} with a Service");

        let (before, began) = (usage::resident(self.agent), Instant::now());
        let rounds = self.rounds(1, |socket, _| {
            api.create(Resource::Slices, &slice);
            wait_for_ports(socket, true);
        });
        let took = began.elapsed().as_secs_f64();
        self.note(&format!("{what} arrives"), rounds);
        self.report.figure("time to write it", Seconds, took);
        let growth = usage::resident(self.agent) - before;
        self.report.figure("memory for it", Bytes, growth);

        let rounds = self.rounds(1, |socket, _| {
            api.delete(&service.path());
            wait_for_ports(socket, false);
        });
        self.note("that Service is deleted", rounds);
    }

    fn new_address(&mut self) {
        let node_ports = self.plan.count(500);
        let addresses = self.plan.count(200);
        let api = &self.rig.bed.api;
        for number in 0..node_ports {
            let name = format!("node-port-{number}");
            let port = json!({"name": "tcp", "port": 80, "nodePort": FIRST_NODE_PORT + number});
            let service = Service::new(&name).single_stack(V4).node_port();
            let service = service.spec(json!({"ports": [port]}));
            api.create(Resource::Services, service.object());
            api.create(
                Resource::Slices,
                &Slice::new(&name, endpoints(2)).object(V4),
            );
        }
        let node = self.rig.station.node.netns.clone();
        let address = |number| Ipv4Addr::from(0xc612_0001 + number);
        let add = |socket: &Socket, numbers: std::ops::Range<u32>| {
            let last = address(numbers.end - 1).into();
            let commands = numbers.map(|n| format!("address add {}/32 dev lo\n", address(n)));
            node.run("ip", &["-batch", "-"], &String::from_iter(commands));
            for port in FIRST_NODE_PORT..FIRST_NODE_PORT + node_ports {
                wait_for(socket, &Name::fixed("slots"), slot(last, port, 1), true);
            }
        };
        add(&netlink::open(&node, 0), 0..addresses);
        let rounds = self.rounds(5, |socket, round| {
            add(socket, addresses + round..addresses + round + 1);
        });
        let what = format!("an address is added to {addresses}, with {node_ports} NodePorts");
        self.note(&what, rounds);
    }

    /// `work` returns when the kernel has its outcome.
    fn rounds(&mut self, rounds: u32, work: impl Fn(&Socket, u32) + Sync) -> Vec<Slowest> {
        self.rounds_after(|_| {}, rounds, work)
    }

    /// Each round's changes begin when `cause` has returned.
    fn rounds_after(
        &mut self,
        mut cause: impl FnMut(&Socket),
        rounds: u32,
        work: impl Fn(&Socket, u32) + Sync,
    ) -> Vec<Slowest> {
        /// The agent may not have begun with work that writes nothing.
        const CHANGES_AFTER: u32 = 3;
        /// It paces its repairs.
        const PAUSE: Duration = Duration::from_millis(500);
        let agent = self.agent;
        let rig = &mut *self.rig;
        let [ours, theirs] = [(); 2].map(|()| netlink::open(&rig.station.node.netns, 0));
        let round = |round| {
            sleep(PAUSE);
            cause(&theirs);
            let began = Timestamp::now();
            let from_write = thread::scope(|scope| {
                let (work, theirs) = (&work, &theirs);
                let worker = scope.spawn(move || work(theirs, round));
                let mut slowest = 0.0_f64;
                let mut after = 0;
                while after < CHANGES_AFTER {
                    after += u32::from(worker.is_finished());
                    let change = rig.workload.change();
                    slowest = slowest.max(time(rig, &change, &ours));
                }
                slowest
            });
            Slowest {
                from_write,
                from_event: slowest_in_journal(agent, began),
            }
        };
        (0..rounds).map(round).collect()
    }

    fn note(&mut self, what: &str, rounds: Vec<Slowest>) {
        let measure = format!("slowest change while {what} / quiet p99");
        let terms = [median(rounds.iter().map(|it| it.from_write)), self.quiet];
        let row = self.report.ratio(measure, Seconds, terms);
        row.target(AtMost(3.0));
        let own = median(rounds.iter().map(|it| it.from_event));
        self.report
            .figure("the slowest from its event", Seconds, own);
    }
}

fn slowest_in_journal(agent: &Proxy, since: Timestamp) -> f64 {
    let body = agent.get(admin::PORT, "/v1/journal").body;
    let mut slowest = 0.0_f64;
    for entry in journal::entries(&body) {
        if let Some(applied) = entry.applied
            && entry.received >= since
            && entry.service.contains(objects::SERVICE_PREFIX)
        {
            slowest = slowest.max(applied.duration_since(entry.received).as_secs_f64());
        }
    }
    slowest
}

fn time(rig: &Rig, change: &Change, socket: &Socket) -> f64 {
    let ip = cluster_ip(change.slice.service).into();
    let has_endpoint = |index| {
        let key = slot(ip, plan::SERVICE_PORT.into(), index);
        let element = look_up(socket, &Name::fixed("slots"), key);
        let endpoint = element.and_then(|element| element.data()?.fields(Family::Ip).ip());
        endpoint == Some(change.new.into())
    };
    let began = rig.writer.write(change);
    while !(0..rig.shape.endpoints).any(has_endpoint) {
        assert!(began.elapsed() < PATIENCE, "a change was not applied");
        sleep(Duration::from_micros(200));
    }
    began.elapsed().as_secs_f64()
}

fn wait_for(socket: &Socket, set: &Name, key: Concat, is_there: bool) {
    let began = Instant::now();
    while look_up(socket, set, key.clone()).is_some() != is_there {
        assert!(began.elapsed() < PATIENCE, "{set} stays as it was");
        sleep(Duration::from_millis(5));
    }
}

fn look_up(socket: &Socket, set: &Name, key: Concat) -> Option<Element> {
    let request = Query::lookups(Family::Ip, &TABLE, set, &[Element::new(key)]);
    match netlink::try_ask(socket, &request.encode(1)) {
        Ok(Some(Reply::Elements(mut elements))) => elements.pop(),
        Err(nix::libc::ENOENT) => None,
        other => panic!("looked for an element, and got {other:?}"),
    }
}

fn slot(ip: IpAddr, port: u32, index: u32) -> Concat {
    let port = port.try_into().expect("a port");
    let frontend = Concat::default().ip(ip).protocol(Protocol::Tcp).port(port);
    frontend.index(index)
}

fn endpoints(count: u32) -> impl Iterator<Item = Endpoint> {
    (1..=count).map(|number| Endpoint::at(plan::SPARE.nth(number)))
}

fn ports(count: u32) -> Value {
    let port = |number| json!({"name": format!("p{number:04}"), "port": number});
    (1..=count).map(port).collect()
}

fn wide_slice(service: &str, width: u32) -> Value {
    let slice = Slice::new(service, endpoints(width));
    slice.with(json!({"ports": ports(width)})).object(V4)
}
