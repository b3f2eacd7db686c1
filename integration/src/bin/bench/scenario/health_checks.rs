//! What health check ports cost on a node with many addresses, against one with two.
//!
//! Each change replaces an endpoint of a Service that has such a port. The Services have no
//! NodePorts, since each address would give those a frontend, with elements of its own.
//! The two nodes' agents run side by side, and so meet the same changes on the same machine.

use procfs::net::TcpState;
use serde_json::json;
use sluice_integration::{Endpoint, Family, Node, Proxy, Service, Slice, Subnet, plan, wait_for};

use crate::report::Report;
use crate::rig::{Contender, Rig};
use crate::run::Run;
use crate::stats::Target::AtMost;
use crate::stats::Unit::{Count, Seconds};
use crate::usage;

/// Where the API server allocates health check ports.
const NODE_PORTS: std::ops::Range<u16> = 30_000..32_768;

pub fn run(run: &mut Run, report: &mut Report) {
    let plan = run.plan;
    let rig = run.rig(plan.shape(2, 2));
    let ports = plan.count(500);
    let spec = json!({"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false});
    let balanced = |number| {
        Service::new(&name(number))
            .spec(spec.clone())
            .external_local()
    };
    let mut last_port = 0;
    for number in 0..ports {
        let service = balanced(number).single_stack(Family::V4);
        last_port = rig.bed.api.put_service(&service).health_check_port();
    }
    let nodes = [(&rig.bed.a, 0, 20), (&rig.bed.b, 1, 2)].map(|(node, part, addresses)| {
        let range = plan::PUBLIC.part(part, 5);
        (start(rig, node, range, addresses), range.nth(addresses).v4)
    });
    let set_endpoints = |number, endpoints: Vec<Endpoint>| {
        let slice = Slice::new(&name(number), endpoints);
        rig.bed.api.put_slice_of(Family::V4, &slice);
    };
    // Gives the last Service so many endpoints on each node, and waits until both say so.
    let catch_up = |count: u32| {
        let on = |node: &Node| {
            let endpoint = |n| Endpoint::at(node.pod_cidr.nth(100 + n)).node(&node.name);
            Vec::from_iter((0..count).map(endpoint))
        };
        set_endpoints(ports - 1, [on(&rig.bed.a), on(&rig.bed.b)].concat());
        for (agent, ip) in &nodes {
            wait_for("a health check", || {
                match agent.node.get((*ip, last_port).into(), "/") {
                    Ok(answer) if answer.json()["localEndpoints"] == count => Ok(()),
                    other => Err(other),
                }
            });
        }
    };
    catch_up(1);

    let cpu = || nodes.each_ref().map(|(agent, _)| usage::cpu(agent));
    let before = cpu();
    let changes = plan.count(1000);
    for change in 0..changes {
        let endpoint = Endpoint::at(plan::SPARE.nth(1000 + change)).node("elsewhere");
        set_endpoints(change % (ports - 1), vec![endpoint]);
    }
    catch_up(2);
    let after = cpu();

    let measure = format!("listeners for {ports} health check ports on 20 addresses");
    report
        .figure(measure, Count, listeners(&nodes[0].0) as f64)
        .target(AtMost(ports.into()));
    let per_change = [0, 1].map(|n| (after[n] - before[n]) / f64::from(changes));
    // "The same", with room for noise.
    report
        .ratio(
            "CPU for a change, on 20 addresses / on 2",
            Seconds,
            per_change,
        )
        .target(AtMost(1.1));
    drop(nodes);
    run.drop_rig();
}

fn name(number: u32) -> String {
    format!("balanced-{number}")
}

fn start(rig: &Rig, node: &Node, range: Subnet, addresses: u32) -> Proxy {
    for number in 1..=addresses {
        node.add_addresses("eth0", range.nth(number));
    }
    let settings = json!({"nodePortAddresses": range.cidrs()});
    let launch = Contender::Sluice.launch().config(settings);
    Proxy::spawn(&rig.bed.control, node, &launch)
}

fn listeners(agent: &Proxy) -> usize {
    let tables = [agent.proc().tcp(), agent.proc().tcp6()];
    let sockets = tables.into_iter().flat_map(|table| table.expect("sockets"));
    sockets
        .filter(|it| it.state == TcpState::Listen && NODE_PORTS.contains(&it.local_address.port()))
        .count()
}
