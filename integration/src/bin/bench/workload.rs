//! The Services and endpoints of a benchmark, and the one kind of change that it times.

use std::fmt;
use std::net::Ipv4Addr;

use sluice_integration::plan;

/// The most that the EndpointSlice controller puts into one slice by default.
const SLICE_SIZE: u32 = 100;

/// Where the endpoints listen. Pods' own servers have the bed's usual port.
pub const TARGET_PORT: u16 = 9090;

/// The first endpoints take the lower half of the spare addresses, and their successors the upper.
const HALF: u32 = 1 << (plan::SPARE.host_bits - 1);

/// IPv4 Services with one TCP port, whose endpoints are all ready and on other nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub services: u32,
    /// Of each Service.
    pub endpoints: u32,
    pub affinity: bool,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let affinity = if self.affinity { " with affinity" } else { "" };
        write!(f, "{} × {}{affinity}", self.services, self.endpoints)
    }
}

pub fn cluster_ip(service: u32) -> Ipv4Addr {
    plan::SERVICES.nth(256 + service).v4
}

#[derive(Clone)]
pub struct Slice {
    pub service: u32,
    /// The place of its first endpoint among those of the Service.
    pub offset: u32,
    pub endpoints: Vec<Ipv4Addr>,
}

/// One pod takes the place of another.
pub struct Change {
    /// As it is afterwards.
    pub slice: Slice,
    /// The endpoint's place among those of the Service.
    pub place: u32,
    pub old: Ipv4Addr,
    /// No endpoint has had this address before.
    pub new: Ipv4Addr,
}

pub struct Workload {
    pub slices: Vec<Slice>,
    changes: u32,
}

impl Workload {
    pub fn new(shape: Shape) -> Self {
        let mut slices = Vec::new();
        for service in 0..shape.services {
            for offset in (0..shape.endpoints).step_by(SLICE_SIZE as usize) {
                let places = offset..shape.endpoints.min(offset + SLICE_SIZE);
                let ip = |place| plan::SPARE.nth(1 + service * shape.endpoints + place).v4;
                slices.push(Slice {
                    service,
                    offset,
                    endpoints: places.map(ip).collect(),
                });
            }
        }
        Self { slices, changes: 0 }
    }

    /// Slices take turns, in strides that spread a short series over the whole cluster.
    pub fn change(&mut self) -> Change {
        const PRIME: usize = 7919;
        self.changes += 1;
        let turn = self.changes as usize * PRIME % self.slices.len();
        let slice = &mut self.slices[turn];
        let index = self.changes % u32::try_from(slice.endpoints.len()).expect("a small slice");
        let new = plan::SPARE.nth(HALF + self.changes).v4;
        Change {
            old: std::mem::replace(&mut slice.endpoints[index as usize], new),
            new,
            place: slice.offset + index,
            slice: slice.clone(),
        }
    }
}
