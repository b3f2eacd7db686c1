//! The clients that have been refused of late. The kernel forgets them by itself.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use sluice_proto::netlink::Family;
use sluice_proto::nftables::Element;

use super::key::Key;
use super::{Ask, Traffic};
use crate::kernel::{Kernel, ReadError};
use crate::routing::{Frontend, ObjectName};
use crate::table::sets::{MOST_CLIENTS, RECENT, Refusal, SetId, take_frontend};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Client {
    pub ip: IpAddr,
    pub dialled: Frontend,
    pub refusal: Refusal,
    pub packets: u64,
    /// Since its last packet.
    pub age: Duration,
}

#[derive(Debug, Default)]
pub struct Clients {
    pub of_service: Vec<Client>,
    /// The reasons whose set is full in some family.
    pub omitted: Vec<Refusal>,
}

impl Traffic {
    pub fn clients(
        &self,
        service: &ObjectName,
        kernel: &mut dyn Kernel,
        routing: &impl Ask,
    ) -> Result<Clients, ReadError> {
        let mut clients = Clients::default();
        for refusal in Refusal::ALL {
            let mut is_full = false;
            for &family in &self.families {
                let all = read(family, refusal, kernel)?;
                is_full |= all.len() >= MOST_CLIENTS as usize;
                let owners = routing.ask_about(all.iter().map(Client::key), Key::owners);
                for (client, (_, owner)) in all.into_iter().zip(owners) {
                    if owner.as_ref() == Some(service) {
                        clients.of_service.push(client);
                    }
                }
            }
            if is_full {
                clients.omitted.push(refusal);
            }
        }
        Ok(clients)
    }
}

fn read(family: Family, why: Refusal, kernel: &mut dyn Kernel) -> Result<Vec<Client>, ReadError> {
    // A dump may repeat an element.
    let mut clients = BTreeMap::new();
    kernel.elements(family, &SetId::Clients(why).set().name, &mut |elements| {
        for client in elements
            .iter()
            .filter_map(|it| Client::read(family, why, it))
        {
            clients.insert((client.dialled, client.ip), client);
        }
    })?;
    Ok(clients.into_values().collect())
}

impl Client {
    fn read(family: Family, refusal: Refusal, element: &Element) -> Option<Self> {
        let counter = element.counter()?;
        let fields = &mut element.key.fields(family);
        Some(Self {
            dialled: take_frontend(fields)?,
            ip: fields.ip()?,
            refusal,
            packets: counter.packets,
            age: RECENT.saturating_sub(Duration::from_millis(counter.expires_in_millis)),
        })
    }

    fn key(&self) -> Key {
        match self.refusal {
            Refusal::UndefinedPort => Key::UndefinedPort(self.dialled.ip),
            why => Key::Refused(why, self.dialled),
        }
    }
}
