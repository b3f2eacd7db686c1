//! Whether the kernel can do what Sluice will ask of it.

use ipnet::IpNet;
use sluice_engine::problems::describe;
use sluice_engine::routing::{Detector, Mode, Shape};
use sluice_engine::table;
use sluice_proto::admin::Shortfall;
use sluice_proto::netlink::Family;

use super::Finding;
use crate::config::{Config, unknown_scheduler};
use crate::kernel::flows::Conntrack;
use crate::kernel::{self, Socket};

pub fn check(config: &Config) -> Vec<Finding> {
    let opened = Socket::open().and_then(|mut socket| socket.generation().and(Ok(socket)));
    let mut socket = match opened {
        Ok(socket) => socket,
        Err(error) => return vec![Finding::error("cannot use nftables", describe(&error))],
    };
    let mut findings = Vec::new();
    for family in kernel::families() {
        if let Err(error) = socket.rehearse(family, table::sample(shape(family, config))) {
            findings.push(Finding::error(
                format!("this kernel cannot hold Sluice's table for {family}: {error}"),
                "use Linux 5.10 or later, with the modules nft_chain_nat, nft_nat, nft_masq, \
                 nft_ct, nft_counter, nft_numgen, nft_fib_ipv4, nft_fib_ipv6, nft_reject_ipv4 and nft_reject_ipv6",
            ));
        }
    }
    findings.extend(check_scheduler(config));
    if let Err(error) = Conntrack::probe() {
        let problem = "cannot list conntrack entries, so UDP flows would stick to dead endpoints";
        findings.push(Finding::error(problem, describe(&*error)));
    }
    findings
}

fn check_scheduler(config: &Config) -> Option<Finding> {
    let problem = unknown_scheduler(config.scheduler.as_ref()?)?;
    let fix = "set sh or mh if clients must keep their endpoints, or else leave it out";
    Some(Finding::warning(problem, fix))
}

/// For a node on which some Service hashes. Without nftables at all, that is a finding already.
pub fn check_hashing(config: &Config) -> Option<Finding> {
    let mut shape = shape(Family::Ip, config);
    shape.hashing = true;
    let mut socket = Socket::open().ok()?;
    let error = socket.rehearse(Family::Ip, table::sample(shape)).err()?;
    Some(Finding::error(
        format!("Services that hash would draw at random on this kernel: {error}"),
        Shortfall::KernelLacksHash.fix(),
    ))
}

/// A shape that uses both kinds of match: by prefix and by interface.
fn shape(family: Family, config: &Config) -> Shape {
    let everything = match family {
        Family::Ip => IpNet::V4(Default::default()),
        Family::Ip6 => IpNet::V6(Default::default()),
    };
    Shape {
        family,
        mode: Mode::Nftables,
        detector: Some(Detector::Bridge("bridge".to_owned())),
        masquerade_all: false,
        masquerade_priority: config.masquerade_priority,
        service_cidrs: vec![everything],
        marking: config.routing(Vec::new()).marking(),
        failover: None,
        hashing: false,
    }
}
