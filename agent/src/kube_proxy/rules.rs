//! Where kube-proxy keeps its rules, and which of them decide where a Service's traffic goes.

use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Change, ListedChain, Name, Operation};

use crate::kernel::{Error, Socket};

pub(super) const TABLE: Name = Name::fixed("kube-proxy");
pub(super) const NAT: Name = Name::fixed("nat");
const FILTER: Name = Name::fixed("filter");
pub(super) const SERVICES: Name = Name::fixed("KUBE-SERVICES");
const CALICO: Name = Name::fixed("calico");

/// The chains of `filter` that refuse or drop. Those that accept stay, since a firewall may rely
/// on them. So does `KUBE-FIREWALL`, which is also the kubelet's.
const REFUSING: [&str; 4] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-PROXY-FIREWALL",
    "KUBE-IPVS-FILTER",
];

/// The chains of `nat` that lead to Services. `KUBE-MARK-MASQ` and `KUBE-POSTROUTING` stay, since
/// CNIs use them too.
const TRANSLATING: [&str; 2] = ["KUBE-SERVICES", "KUBE-NODEPORTS"];

/// The chains of each Service. Those with one prefix jump only to those with a later one.
const PER_SERVICE: [&str; 6] = [
    "KUBE-FW-",
    "KUBE-EXT-",
    "KUBE-XLB-",
    "KUBE-SVL-",
    "KUBE-SVC-",
    "KUBE-SEP-",
];

const CHAINS_PER_BATCH: usize = 1000;

/// The modes whose rules netlink can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    Nftables,
    /// With the `nf_tables` back end. IPVS mode has these chains too.
    Iptables,
}

/// The modes in which kube-proxy has completed a sync in this family, however long ago.
pub fn modes(socket: &mut Socket, family: Family) -> Result<Vec<Mode>, Error> {
    let mut modes = Vec::new();
    if socket.has_rules(family, &TABLE, &Name::fixed("nat-prerouting"))? {
        modes.push(Mode::Nftables);
    }
    if socket.has_rules(family, &NAT, &SERVICES)? {
        modes.push(Mode::Iptables);
    }
    Ok(modes)
}

pub fn has_calico(socket: &mut Socket, family: Family) -> Result<bool, Error> {
    let chains = socket.chains(family)?;
    Ok(chains.iter().any(|(table, _)| *table == CALICO))
}

/// Whether a change is one that kube-proxy makes when it syncs.
pub fn is_sync(change: Change<'_>) -> bool {
    let is_services = |chain: &[u8]| chain == SERVICES.as_bytes() || rank(chain).is_some();
    change.table == TABLE.as_bytes()
        || (change.table == NAT.as_bytes() && change.chain.is_some_and(is_services))
}

/// `None` unless it is the chain of a Service.
pub(super) fn rank(chain: &[u8]) -> Option<usize> {
    let mut prefixes = PER_SERVICE.iter();
    prefixes.position(|prefix| chain.starts_with(prefix.as_bytes()))
}

/// The batches that remove a mode's rules, each with its table. `chains` are those of all tables.
///
/// The first two take the rules out of use. The kernel rejects a later one whole if a kube-proxy
/// has come back meanwhile and uses its chains again.
pub fn removal(mode: Mode, chains: &[(Name, ListedChain)]) -> Vec<(Name, Vec<Operation>)> {
    let chains_of = |table: Name| {
        let chains = chains.iter().filter(move |(owner, _)| *owner == table);
        chains.map(|(_, chain)| chain.name.clone())
    };
    if mode == Mode::Nftables {
        let mut operations = vec![Operation::DeleteTable];
        // Calico can choose its own mode by whether this table has a chain.
        if chains_of(CALICO).next().is_some() {
            operations.push(Operation::AddTable);
            operations.push(Operation::AddChain(Name::fixed("kept-for-calico"), None));
        }
        return vec![(TABLE, operations)];
    }

    let flush = |table: Name, names: &[&str]| {
        let is_named = |chain: &Name| names.iter().any(|name| name.as_bytes() == chain.as_bytes());
        let chains = chains_of(table.clone()).filter(is_named);
        (table, chains.map(Operation::FlushChain).collect())
    };
    let mut batches = vec![flush(FILTER, &REFUSING), flush(NAT, &TRANSLATING)];
    let mut unused: Vec<_> = chains_of(NAT)
        .filter(|chain| rank(chain.as_bytes()).is_some())
        .collect();
    unused.sort_by_key(|chain| rank(chain.as_bytes()));
    for chunk in unused.chunks(CHAINS_PER_BATCH) {
        let deletions = chunk.iter().cloned().map(Operation::DeleteChain);
        batches.push((NAT, deletions.collect()));
    }
    batches
}
