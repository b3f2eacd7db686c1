//! Random clusters and changes. The same seed gives the same ones.

use fastrand::Rng;
use serde_json::{Value, json};
use sluice_integration::{Family, Node, plan};

use crate::model::{Backend, Client, Cluster, Entry, Kind, Listing, Spec, Workload};
use crate::model::{NODES, TARGET_PORTS};
use crate::setup::Setup;

const SERVICES: u8 = 4;

pub fn cluster(setup: Setup, seed: u64, rng: &mut Rng) -> Cluster {
    Cluster {
        setup,
        config: config(setup, seed, rng),
        services: (0..SERVICES).map(|index| workload(index, rng)).collect(),
    }
}

/// Edits every Service or its slices, a little or a lot.
pub fn change(cluster: &mut Cluster, rng: &mut Rng) {
    for service in &mut cluster.services {
        for _ in 0..rng.usize(1..=3) {
            edit(service, rng);
        }
    }
}

fn edit(service: &mut Workload, rng: &mut Rng) {
    let (slice, backend) = (rng.usize(..service.slices.len()), pick(rng, Backend::ALL));
    match (rng.u8(..16), &mut service.spec) {
        (0, spec @ Some(_)) => *spec = None,
        (1, old) | (_, old @ None) => *old = Some(spec(rng)),
        (2..=6, Some(spec)) => match rng.u8(..7) {
            0 => spec.kind = kind(rng),
            1 => spec.external_ips ^= true,
            2 => spec.internal_local ^= true,
            3 => spec.external_local ^= true,
            4 => spec.affinity ^= true,
            5 => spec.second_port ^= true,
            _ => spec.other_proxy ^= true,
        },
        (7 | 8, _) => service.slices[slice] = listing(rng),
        (9 | 10, _) => service.entries = entries(rng),
        (11 | 12, _) => {
            let listing = service.slices[slice].get_or_insert(Listing {
                port: TARGET_PORTS[0],
                backends: [].into(),
            });
            if !listing.backends.remove(&backend) {
                listing.backends.insert(backend);
            }
        }
        _ => {
            let listed = service.slices.iter().flatten();
            let listed: Vec<_> = listed.flat_map(|listing| &listing.backends).collect();
            let backend = rng.choice(listed).copied().unwrap_or(backend);
            set_conditions(&mut service.entries[backend as usize], 30, rng);
        }
    }
}

/// The detector goes by the seed, so that a short run has them all.
fn config(setup: Setup, seed: u64, rng: &mut Rng) -> Value {
    let mut config = match seed % 5 {
        0 => json!({"detectLocalMode": "ClusterCIDR"}),
        1 => json!({"detectLocalMode": "NodeCIDR"}),
        2 => json!({
            "detectLocalMode": "BridgeInterface",
            "detectLocal": {"bridgeInterface": Node::BRIDGE},
        }),
        3 => json!({
            "detectLocalMode": "InterfaceNamePrefix",
            "detectLocal": {"interfaceNamePrefix": Node::POD_INTERFACE_PREFIX},
        }),
        // One family has no detector, or neither has.
        _ => {
            let family = pick(rng, [None, Some(Family::V4), Some(Family::V6)]);
            json!({"clusterCIDR": family.map(|family| plan::PODS.cidr(family))})
        }
    };
    json_patch::merge(&mut config, &setup.config(chance(rng, 25)));
    config["nodePortAddresses"] = match rng.u8(..5) {
        0 => json!(["0.0.0.0/0", "::/0"]),
        1 => json!(plan::PODS.cidrs()),
        _ => Value::Null,
    };
    config
}

fn workload(index: u8, rng: &mut Rng) -> Workload {
    Workload {
        index,
        spec: Some(spec(rng)),
        slices: [(); 3].map(|()| listing(rng)),
        entries: entries(rng),
    }
}

fn spec(rng: &mut Rng) -> Spec {
    Spec {
        only_family: chance(rng, 15).then(|| pick(rng, Family::BOTH)),
        second_port: rng.bool(),
        kind: kind(rng),
        external_ips: rng.bool(),
        internal_local: chance(rng, 35),
        external_local: rng.bool(),
        affinity: chance(rng, 25),
        other_proxy: false,
    }
}

fn kind(rng: &mut Rng) -> Kind {
    match rng.u8(..5) {
        0 => Kind::ClusterIp,
        1 => Kind::NodePort,
        _ => Kind::LoadBalancer {
            ip_mode: pick(rng, [None, Some("VIP"), Some("VIP"), Some("Proxy")]),
            source_ranges: source_ranges(rng),
        },
    }
}

/// They may overlap, repeat, and leave a family out. None divides a crowd.
fn source_ranges(rng: &mut Rng) -> Vec<String> {
    let mut ranges = Vec::new();
    for _ in 0..pick(rng, [0, 0, 1, 2, 4]) {
        let client = pick(rng, Client::ALL);
        let (own, crowd) = (client.ips().alone(), client.crowd());
        let subnet = pick(rng, [own, crowd, plan::PODS, plan::LAN, plan::SPARE]);
        let families = Family::BOTH.into_iter().filter(|_| chance(rng, 85));
        ranges.extend(families.map(|family| subnet.cidr(family)));
    }
    ranges
}

fn listing(rng: &mut Rng) -> Option<Listing> {
    chance(rng, 65).then(|| Listing {
        port: TARGET_PORTS[usize::from(chance(rng, 25))],
        backends: (0..rng.u8(..5)).map(|_| pick(rng, Backend::ALL)).collect(),
    })
}

/// Fallback and hints depend on all endpoints together, so their odds are drawn once for all.
fn entries(rng: &mut Rng) -> [Entry; 8] {
    let ready = pick(rng, [0, 40, 70, 100]);
    let (zoned, noded) = (pick(rng, [0, 85, 100]), pick(rng, [0, 0, 85, 100]));
    Backend::ALL.map(|_| {
        let mut entry = Entry {
            lacks_node_name: chance(rng, 10),
            for_zone: chance(rng, zoned).then(|| pick(rng, ["zone-a", "zone-b"])),
            for_node: chance(rng, noded).then(|| pick(rng, NODES)),
            ..Entry::default()
        };
        set_conditions(&mut entry, ready, rng);
        entry
    })
}

fn set_conditions(entry: &mut Entry, percent_ready: u8, rng: &mut Rng) {
    let (yes, no) = (Some(true), Some(false));
    entry.ready = match chance(rng, percent_ready) {
        true => pick(rng, [yes, yes, None]),
        false => no,
    };
    entry.serving = pick(rng, [yes, yes, no, None]);
    entry.terminating = pick(rng, [yes, yes, no, None]);
}

fn chance(rng: &mut Rng, percent: u8) -> bool {
    rng.u8(..100) < percent
}

fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
