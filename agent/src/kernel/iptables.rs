//! Reads firewalls' tables, and edits the table `filter`.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;

use sluice_engine::firewall;
use sluice_engine::kernel::CommitError;
use sluice_proto::iptables::{Edit, FILTER, Rule, Table, legacy};
use sluice_proto::netlink::{Family, Request};
use sluice_proto::nftables::{Batch, ListedChain, Name, Query, Reply};
use socket2::{Domain, Type};
use tracing::info;

use super::{Error, Socket, teardown};

const ATTEMPTS: usize = 10;

/// Which tables to read, for the packets of one family.
#[derive(Clone, Copy, PartialEq)]
pub enum Tables {
    OfFamily,
    Inet,
}

impl Tables {
    pub(super) fn request(self, query: Query<'_>, family: Family) -> Request {
        match self {
            Self::OfFamily => query.request(family),
            Self::Inet => query.request(family).of_inet(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum EditError {
    #[error(transparent)]
    Read(#[from] Error),
    #[error(transparent)]
    Commit(#[from] CommitError),
    #[error("another program has changed the table meanwhile")]
    Stale,
}

impl Socket {
    /// Any table of `nf_tables`. `chains` are those of all these `tables`.
    pub fn firewall(
        &mut self,
        family: Family,
        tables: Tables,
        table: &Name,
        chains: &[(Name, ListedChain)],
    ) -> Result<Table, Error> {
        let mut found = Table::new();
        for (_, chain) in chains.iter().filter(|(owner, _)| owner == table) {
            found.entry(chain.name.clone()).or_default().drops = chain.drops();
        }
        let request = tables.request(Query::Rules { table, chain: None }, family);
        for (chain, rule) in self.firewall_rules(family, request)? {
            found.entry(chain).or_default().rules.push(rule);
        }
        Ok(found)
    }

    fn firewall_rules(
        &mut self,
        family: Family,
        request: Request,
    ) -> Result<Vec<(Name, Rule)>, Error> {
        self.list(request, |reply| match reply {
            Reply::Rule {
                chain,
                handle,
                rule,
            } => Some((chain, Rule::read(family, handle, &rule))),
            _ => None,
        })
    }

    /// `seen` is the table that the edits were made for.
    pub fn edit_filter(
        &mut self,
        family: Family,
        seen: &Table,
        edits: &[Edit],
    ) -> Result<(), EditError> {
        for _ in 1..ATTEMPTS {
            match self.try_edits(family, seen, edits) {
                // Any commit ends a generation, also one of Sluice's own.
                Err(EditError::Commit(_)) => {}
                outcome => return outcome,
            }
        }
        self.try_edits(family, seen, edits)
    }

    /// After an `iptables-restore`, a handle may be that of another program's rule.
    fn try_edits(&mut self, family: Family, seen: &Table, edits: &[Edit]) -> Result<(), EditError> {
        let generation = self.generation()?;
        for name in edits.iter().filter_map(Edit::chain_of_handle) {
            let (table, chain) = (&FILTER, Some(name));
            let request = Query::Rules { table, chain }.request(family);
            let rules = self.firewall_rules(family, request)?;
            let rules = rules.iter().map(|(_, rule)| rule);
            if !seen.get(name).is_some_and(|seen| rules.eq(&seen.rules)) {
                return Err(EditError::Stale);
            }
        }
        let batch = match edits.iter().find_map(Edit::chain_of_handle) {
            Some(_) => Batch::at_generation(self.sequence, generation),
            None => Batch::new(self.sequence),
        };
        Ok(self.send_edits(family, edits, batch, Batch::finish)?)
    }

    /// Has the kernel check the edits, and commit none of them.
    pub fn rehearse_edits(&mut self, family: Family, edits: &[Edit]) -> Result<(), CommitError> {
        self.send_edits(family, edits, Batch::new(self.sequence), Batch::rehearse)
    }

    /// Removes Sluice's chains from the table `filter`.
    pub(super) fn close_firewall(&mut self, family: Family) -> Result<(), teardown::Error> {
        let chains = self.chains(family)?;
        let filter = self.firewall(family, Tables::OfFamily, &FILTER, &chains)?;
        let edits = firewall::removal(&filter);
        if !edits.is_empty() {
            self.edit_filter(family, &filter, &edits)
                .map_err(teardown::Error::Firewall)?;
            info!("removed Sluice's chains from the table {family} {FILTER}");
        }
        Ok(())
    }

    fn send_edits(
        &mut self,
        family: Family,
        edits: &[Edit],
        mut batch: Batch,
        end: fn(Batch) -> Vec<u8>,
    ) -> Result<(), CommitError> {
        if edits.is_empty() {
            return Ok(());
        }
        for edit in edits {
            edit.push_to(family, &mut batch);
        }
        self.exchange(batch.messages(), &end(batch), &Vec::new())
    }
}

/// Whether the legacy back end has this table in this network namespace. Only root may ask.
pub fn has_legacy_table(family: Family, name: &str) -> io::Result<bool> {
    match fs::read_to_string(format!("/proc/net/{family}_tables_names")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        tables => Ok(tables?.lines().any(|table| table == name)),
    }
}

/// A table of the legacy back end.
pub fn legacy_table(family: Family, name: &Name) -> io::Result<Table> {
    // Asking for the table would create it.
    if !has_legacy_table(family, &name.to_string())? {
        return Ok(Table::new());
    }
    for _ in 1..ATTEMPTS {
        match read_legacy_table(family, name) {
            // The table changed its size between the two questions.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
    }
    read_legacy_table(family, name)
}

fn read_legacy_table(family: Family, name: &Name) -> io::Result<Table> {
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
    let info = ask(legacy::GET_INFO, legacy::info_buffer(name))?;
    let buffer = legacy::entries_buffer(&info).map_err(io::Error::other)?;
    let entries = ask(legacy::GET_ENTRIES, buffer)?;
    legacy::read(family, &info, &entries).map_err(io::Error::other)
}
