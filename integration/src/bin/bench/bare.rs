//! The least that the kernel needs for Sluice's elements: a table without rules
//! or listeners, in a namespace of its own, and batches that are encoded beforehand.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use sluice_integration::network::Netns;
use sluice_integration::plan;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::Selector::{Daddr, Dport, L4proto, Random};
use sluice_proto::nftables::{
    Batch, Concat, Element, Mapping, Name, Operation, Selector, Set, Storage, Value,
};
use socket2::Socket;

use crate::netlink;
use crate::workload::{Change, TARGET_PORT, Workload, cluster_ip};

const FRONTEND: &[Selector] = &[Daddr, L4proto, Dport];
const SLOTS: Set = Set {
    name: Name::fixed("slots"),
    key: &[Daddr, L4proto, Dport, Random(1)],
    mapping: Some(Mapping::Data(&[Daddr, Dport])),
    storage: Storage::Plain,
};

/// More than an element takes in a batch.
const ELEMENT_BYTES: usize = 64;

/// A set's hash table grows only between commits, so the fewest batches need not be the fastest.
pub const BATCH_SIZES: [usize; 3] = [64, 2048, usize::MAX];

/// The socket keeps the namespace alive.
pub struct Table(Socket);

impl Table {
    /// Loads a slot for each endpoint, and the three other elements of each Service,
    /// in batches of so many elements.
    pub fn load(workload: &Workload, batch_size: usize) -> (Self, Duration) {
        let table = Self(netlink::open(&Netns::create(), 0));
        let firsts = workload.slices.iter().filter(|slice| slice.offset == 0);
        let each_service = |key: fn(u32) -> Concat| -> Vec<_> {
            let keys = firsts.clone().map(|slice| key(slice.service));
            keys.map(Element::new).collect()
        };
        let slots = workload.slices.iter().flat_map(|slice| {
            let places = (slice.offset..).zip(&slice.endpoints);
            places.map(|(place, &ip)| slot(slice.service, place, ip))
        });
        let sets = [
            (SLOTS, slots.collect()),
            (plain("frontends", FRONTEND), each_service(frontend)),
            (plain("upto", FRONTEND), each_service(frontend)),
            (plain("cluster-ips", &[Daddr]), each_service(address)),
        ];
        let mut operations = vec![Operation::AddTable];
        operations.extend(sets.iter().map(|(set, _)| Operation::AddSet(set.clone())));
        let mut batches = vec![batch(&operations)];
        let most = table.0.send_buffer_size().expect("a buffer size") / ELEMENT_BYTES;
        for (set, elements) in &sets {
            let add = |part: &[Element]| batch(&[Operation::AddElements(set.clone(), part.into())]);
            batches.extend(elements.chunks(most.min(batch_size)).map(add));
        }
        let took = batches.iter().map(|batch| table.commit(batch)).sum();
        (table, took)
    }

    /// Replaces one slot: two elements.
    pub fn apply(&self, change: &Change) -> Duration {
        let slot = |ip| vec![slot(change.slice.service, change.place, ip)];
        self.commit(&batch(&[
            Operation::DeleteElements(SLOTS, slot(change.old)),
            Operation::AddElements(SLOTS, slot(change.new)),
        ]))
    }

    fn commit(&self, batch: &[u8]) -> Duration {
        let began = Instant::now();
        netlink::ask(&self.0, batch);
        began.elapsed()
    }
}

fn batch(operations: &[Operation]) -> Vec<u8> {
    let mut batch = Batch::new(1);
    for operation in operations {
        batch.push(Family::Ip, &Name::fixed("bare"), operation);
    }
    batch.finish()
}

fn plain(name: &'static str, key: &'static [Selector]) -> Set {
    Set {
        name: Name::fixed(name),
        key,
        mapping: None,
        storage: Storage::Plain,
    }
}

fn address(service: u32) -> Concat {
    Concat::default().ip(cluster_ip(service).into())
}

fn frontend(service: u32) -> Concat {
    address(service)
        .protocol(Protocol::Tcp)
        .port(plan::SERVICE_PORT)
}

fn slot(service: u32, place: u32, endpoint: Ipv4Addr) -> Element {
    let target = Concat::default().ip(endpoint.into()).port(TARGET_PORT);
    Element::mapping(frontend(service).index(place), Value::Data(target))
}
