//! The lease, which keeps the table ahead of other proxies for as long as an agent renews it.

use sluice_proto::netlink::{Family, Protocol};
use sluice_proto::nftables::{Element, Operation};

use super::diff::{Scope, Unit};
use super::sets::SetId;

/// Flushes first: before Linux 6.12, adding an element that is there does not extend its timeout.
pub fn renewal(family: Family) -> Unit {
    let lease = SetId::Lease.set();
    // A key of one field is not padded.
    let element = |protocol| Element::new([protocol as u8].as_slice().into());
    Unit {
        family,
        scope: Scope::Table,
        operations: vec![
            Operation::FlushSet(SetId::OtherProxy.set().name),
            Operation::FlushSet(lease.name.clone()),
            Operation::AddElements(lease, Protocol::ALL.map(element).into()),
        ],
    }
}
