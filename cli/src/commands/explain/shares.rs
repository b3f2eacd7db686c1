//! Each endpoint's share of a pool that is hashed or weighted, and why it has that.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;

use serde::Serialize;
use sluice_proto::admin::{self as api, Balance, Pool};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Share {
    pub pool: Pool,
    slots: u32,
    /// Those of the whole pool.
    all_slots: u32,
    weight: u16,
    slow_start_percent: Option<u32>,
    balance: Balance,
}

/// By endpoint, one for each pool that it is in.
pub fn of(routing: &api::ServiceRouting) -> BTreeMap<(&api::Port, SocketAddr), Vec<Share>> {
    let mut shares = BTreeMap::<_, Vec<_>>::new();
    for port in &routing.ports {
        for (&pool, balancing) in &port.balancing {
            let slots = balancing.shares.iter().map(|share| share.slots);
            let all_slots = slots.fold(0, u32::saturating_add);
            for share in &balancing.shares {
                let own = shares.entry((&port.port, share.address)).or_default();
                own.push(Share {
                    pool,
                    slots: share.slots,
                    all_slots,
                    weight: share.weight,
                    slow_start_percent: share.slow_start_percent,
                    balance: balancing.balance,
                });
            }
        }
    }
    shares
}

/// The first endpoint of which the kernel has other than its number of slots, with both numbers.
pub fn miscounted(
    balancing: &api::PoolBalance,
    in_kernel: &BTreeSet<SocketAddr>,
    counts: &BTreeMap<SocketAddr, u32>,
) -> Option<(api::Share, u32)> {
    let present = balancing
        .shares
        .iter()
        .filter(|it| in_kernel.contains(&it.address));
    let mut counted = present.map(|it| (*it, counts.get(&it.address).copied().unwrap_or(1)));
    counted.find(|&(share, count)| share.slots != count)
}

/// `None` for a random draw, which needs no word.
pub fn describe(balance: Balance) -> Option<&'static str> {
    match balance {
        Balance::Random => None,
        Balance::HashClient => Some("hashed by the client's address"),
        Balance::HashFlow => Some("hashed by the client's address and port"),
        Balance::Unknown => Some("balanced in a way that this plugin does not know"),
    }
}

/// Such as `4.8 % (weight 100, slow start at 10 %)`.
impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = 100.0 * f64::from(self.slots) / f64::from(self.all_slots);
        let decimals = if percent < 1.0 { 3 } else { 1 };
        write!(f, "{percent:.decimals$} % (weight {}", self.weight)?;
        if let Some(percent) = self.slow_start_percent {
            write!(f, ", slow start at {percent} %")?;
        }
        if self.balance != Balance::Random && self.slots < self.all_slots {
            write!(f, ", {} of {} buckets", self.slots, self.all_slots)?;
        }
        f.write_str(")")
    }
}
