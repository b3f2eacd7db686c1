//! Reads from the kernel which frontends kube-proxy's rules send to an endpoint, in any mode.

mod iptables;
mod ipvs;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::{fs, io};

use anyhow::Context;
use sluice_engine::routing::Frontend;
use sluice_engine::table::sets::read_frontend;
use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Concat, Name};

use super::rules::{NAT, TABLE};
use crate::kernel::addresses::{IPVS_INTERFACE, interface_index};
use crate::kernel::iptables::{Tables, legacy_table};
use crate::kernel::{self, Error, Socket};

/// `addresses` are the node's own.
pub fn read(socket: &mut Socket, addresses: &[IpAddr]) -> anyhow::Result<BTreeSet<Frontend>> {
    let mut frontends = BTreeSet::new();
    for family in kernel::families() {
        let is_usable = |ip: &IpAddr| Family::of(*ip) == family && !is_local_to_a_link(*ip);
        let own = Vec::from_iter(addresses.iter().copied().filter(is_usable));
        frontends.extend(of_nftables_mode(socket, family, &own)?);
        let chains = socket.chains(family)?;
        let nat = socket.firewall(family, Tables::OfFamily, &NAT, &chains)?;
        let legacy = legacy_table(family, &NAT).context("cannot read legacy iptables")?;
        for table in [nat, legacy] {
            frontends.extend(iptables::frontends(&table, &own));
        }
    }
    if is_in_ipvs_mode() {
        match fs::read_to_string("/proc/net/ip_vs") {
            // The module is not loaded.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            listing => frontends.extend(ipvs::frontends(&listing.context("cannot read IPVS")?)),
        }
    }
    Ok(frontends)
}

/// Otherwise any virtual servers are another program's, such as keepalived's.
pub fn is_in_ipvs_mode() -> bool {
    interface_index(IPVS_INTERFACE).is_some()
}

/// Every interface has such an address, and no endpoint could answer a client there.
fn is_local_to_a_link(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn of_nftables_mode(
    socket: &mut Socket,
    family: Family,
    own: &[IpAddr],
) -> Result<Vec<Frontend>, Error> {
    const ADDRESSES: Name = Name::fixed("nodeport-ips");
    let sets = socket.sets(family, &TABLE)?;
    let mut keys = |set: Name| -> Result<Vec<Concat>, Error> {
        let mut keys = Vec::new();
        socket.elements_of(family, &TABLE, &set, |elements| {
            keys.extend(elements.into_iter().map(|element| element.key));
        })?;
        Ok(keys)
    };
    // That set exists only if `nodePortAddresses` leaves some address out.
    let addresses: Vec<_> = if sets.iter().any(|set| set.name == ADDRESSES) {
        let listed = keys(ADDRESSES)?.into_iter();
        listed.filter_map(|key| key.fields(family).ip()).collect()
    } else {
        own.iter().copied().filter(|ip| !ip.is_loopback()).collect()
    };
    let port = |key: Concat| {
        let mut fields = key.fields(family);
        fields.protocol().zip(fields.port())
    };
    let ports = keys(Name::fixed("service-nodeports"))?.into_iter();
    let mut frontends = node_ports(&addresses, ports.filter_map(port));
    let services = keys(Name::fixed("service-ips"))?;
    frontends.extend(services.iter().filter_map(|key| read_frontend(family, key)));
    Ok(frontends)
}

fn node_ports(addresses: &[IpAddr], ports: impl Iterator<Item = (Protocol, u16)>) -> Vec<Frontend> {
    let on_each = |(protocol, port)| {
        let addresses = addresses.iter();
        addresses.map(move |&ip| Frontend { ip, protocol, port })
    };
    ports.flat_map(on_each).collect()
}
