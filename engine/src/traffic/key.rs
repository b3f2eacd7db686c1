//! What one of the kernel's counters counts.

use std::net::IpAddr;

use sluice_proto::admin::Reason;
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Concat, Element};

use crate::kernel::{Kernel, ReadError};
use crate::routing::{Frontend, ObjectName, Policy, Routing, Target};
use crate::table::sets::{Refusal, SetId, frontend_key, take_frontend, take_target, target_key};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Connection(Frontend, Target),
    Refused(Refusal, Frontend),
    /// Any port that this cluster IP lacks.
    UndefinedPort(IpAddr),
    Uncounted(Family),
}

impl Key {
    pub fn read(family: Family, set: SetId, key: &Concat) -> Option<Self> {
        let fields = &mut key.fields(family);
        Some(match set {
            SetId::Connections => {
                let target = take_target(fields)?;
                Self::Connection(take_frontend(fields)?, target)
            }
            SetId::Refused(Refusal::UndefinedPort) => Self::UndefinedPort(fields.ip()?),
            SetId::Refused(why) => Self::Refused(why, take_frontend(fields)?),
            SetId::Uncounted => Self::Uncounted(family),
            _ => return None,
        })
    }

    pub fn place(self) -> (Family, SetId) {
        match self {
            Self::Connection(frontend, _) => (frontend.family(), SetId::Connections),
            Self::Refused(why, frontend) => (frontend.family(), SetId::Refused(why)),
            Self::UndefinedPort(ip) => (Family::of(ip), SetId::Refused(Refusal::UndefinedPort)),
            Self::Uncounted(family) => (family, SetId::Uncounted),
        }
    }

    pub fn element(self) -> Element {
        Element::new(match self {
            Self::Connection(frontend, target) => target_key(target).then(&frontend_key(frontend)),
            Self::Refused(_, frontend) => frontend_key(frontend),
            Self::UndefinedPort(ip) => Concat::default().ip(ip),
            Self::Uncounted(_) => Concat::default().index(0),
        })
    }

    /// The packets that it has counted, if it exists.
    pub fn look_up(self, kernel: &mut dyn Kernel) -> Result<Option<u64>, ReadError> {
        let (family, set) = self.place();
        let element = kernel.element(family, &set.set().name, &self.element())?;
        Ok(element.map(|element| element.counter().map_or(0, |it| it.packets)))
    }

    pub fn frontend(self) -> Option<Frontend> {
        match self {
            Self::Connection(frontend, _) | Self::Refused(_, frontend) => Some(frontend),
            Self::UndefinedPort(_) | Self::Uncounted(_) => None,
        }
    }

    pub fn refusal(self) -> Option<Refusal> {
        match self {
            Self::Refused(why, _) => Some(why),
            Self::UndefinedPort(_) => Some(Refusal::UndefinedPort),
            Self::Connection(..) | Self::Uncounted(_) => None,
        }
    }

    /// Either a host-network endpoint equals its frontend, or iptables mode has let a packet pass.
    pub fn is_untranslated(self) -> bool {
        matches!(self, Self::Connection(from, to) if (from.ip, from.port) == (to.ip, to.port))
    }

    /// The Service that has each key's frontend or cluster IP.
    pub fn owners(routing: &Routing, keys: &[Self]) -> Vec<Option<ObjectName>> {
        let ips = keys.iter().filter_map(|key| match key {
            Self::UndefinedPort(ip) => Some(*ip),
            _ => None,
        });
        let by_ip = routing.owners_of(&ips.collect());
        let owner = |key: &Self| match key {
            Self::UndefinedPort(ip) => by_ip.get(ip).copied(),
            _ => Some(&routing.owner(key.frontend()?)?.service),
        };
        keys.iter().map(|key| owner(key).cloned()).collect()
    }

    /// An endpoint that is merely unready keeps its counters.
    pub fn are_in_use(routing: &Routing, keys: &[Self]) -> Vec<bool> {
        let is_in_use = |(key, owner): (&Self, Option<_>)| match *key {
            Self::Connection(frontend, target) => routing.owner(frontend).is_some_and(|port| {
                routing.reason(port, target, Policy::Cluster) != Reason::Removed
            }),
            Self::Refused(..) | Self::UndefinedPort(_) => owner.is_some(),
            Self::Uncounted(_) => true,
        };
        let owners = Self::owners(routing, keys);
        keys.iter().zip(owners).map(is_in_use).collect()
    }
}
