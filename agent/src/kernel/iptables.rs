//! Reads firewalls' tables, and edits the table `filter`.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;

use sluice_engine::firewall;
use sluice_engine::kernel::CommitError;
use sluice_proto::iptables::{self, Edit, FILTER, Table, legacy};
use sluice_proto::netlink::Family;
use sluice_proto::nftables::{Batch, ListedChain, Name, Query, Reply};
use socket2::{Domain, Type};
use tracing::info;

use super::{Error, Socket, teardown};

impl Socket {
    /// Any table of `nf_tables`. `chains` are those of all the family's tables.
    pub fn firewall(
        &mut self,
        family: Family,
        table: &Name,
        chains: &[(Name, ListedChain)],
    ) -> Result<Table, Error> {
        let mut found = Table::new();
        for (_, chain) in chains.iter().filter(|(owner, _)| owner == table) {
            found.entry(chain.name.clone()).or_default().drops = chain.drops();
        }
        let request = Query::Rules { table, chain: None }.request(family);
        let rules = self.list(request, |reply| match reply {
            Reply::Rule {
                chain,
                handle,
                rule,
            } => Some((chain, iptables::Rule::read(family, handle, &rule))),
            _ => None,
        })?;
        for (chain, rule) in rules {
            found.entry(chain).or_default().rules.push(rule);
        }
        Ok(found)
    }

    pub fn edit_filter(&mut self, family: Family, edits: &[Edit]) -> Result<(), CommitError> {
        self.send_edits(family, edits, Batch::finish)
    }

    /// Has the kernel check the edits, and commit none of them.
    pub fn rehearse_edits(&mut self, family: Family, edits: &[Edit]) -> Result<(), CommitError> {
        self.send_edits(family, edits, Batch::rehearse)
    }

    /// Removes Sluice's chains from the table `filter`.
    pub(super) fn close_firewall(&mut self, family: Family) -> Result<(), teardown::Error> {
        let chains = self.chains(family)?;
        let edits = firewall::removal(&self.firewall(family, &FILTER, &chains)?);
        if !edits.is_empty() {
            self.edit_filter(family, &edits)
                .map_err(teardown::Error::Firewall)?;
            info!("removed Sluice's chains from the table {family} {FILTER}");
        }
        Ok(())
    }

    fn send_edits(
        &mut self,
        family: Family,
        edits: &[Edit],
        end: fn(Batch) -> Vec<u8>,
    ) -> Result<(), CommitError> {
        if edits.is_empty() {
            return Ok(());
        }
        let mut batch = Batch::new(self.sequence);
        for edit in edits {
            edit.push_to(family, &mut batch);
        }
        self.exchange(batch.messages(), &end(batch), &Vec::new())
    }
}

/// Whether the legacy back end has this table in this network namespace.
pub fn has_legacy_table(family: Family, name: &str) -> bool {
    let tables = fs::read_to_string(format!("/proc/net/{family}_tables_names"));
    tables.is_ok_and(|tables| tables.lines().any(|table| table == name))
}

/// The legacy back end's table `filter`.
pub fn legacy_filter(family: Family) -> io::Result<Table> {
    const ATTEMPTS: usize = 10;
    // Asking for the table would create it.
    if !has_legacy_table(family, "filter") {
        return Ok(Table::new());
    }
    for _ in 1..ATTEMPTS {
        match read_legacy_filter(family) {
            // The table changed its size between the two questions.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
    read_legacy_filter(family)
}

fn read_legacy_filter(family: Family) -> io::Result<Table> {
    let (domain, level) = match family {
        Family::Ip => (Domain::IPV4, uapi::c::IPPROTO_IP),
        Family::Ip6 => (Domain::IPV6, uapi::c::IPPROTO_IPV6),
    };
    // iptables asks through a raw socket. Any other does, and needs no `NET_RAW`.
    let socket = socket2::Socket::new(domain, Type::DGRAM, None)?;
    let ask = |option, mut buffer: Vec<u8>| {
        uapi::getsockopt(socket.as_raw_fd(), level, option, &mut buffer[..])?;
        io::Result::Ok(buffer)
    };
    let info = ask(legacy::GET_INFO, legacy::info_buffer())?;
    let buffer = legacy::entries_buffer(&info).map_err(io::Error::other)?;
    let entries = ask(legacy::GET_ENTRIES, buffer)?;
    legacy::read(family, &info, &entries).map_err(io::Error::other)
}
