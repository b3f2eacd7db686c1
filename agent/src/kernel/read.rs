//! Reads tables back.

use rustix::io::Errno;
use sluice_engine::routing::{Frontend, Target};
use sluice_engine::table::sets::{Lane, SetId, frontend_key, read_target};
use sluice_engine::table::{Found, NAME};
use sluice_proto::netlink::{Family, Request};
use sluice_proto::nftables::{Element, ListedChain, ListedSet, Name, Query, Reply, Rule};

use super::iptables::Tables;
use super::socket::Dump;
use super::{Error, Socket};

/// How often a dump is tried before a doubtful one is used.
///
/// That is safe, because writes are checked against the real table: a wrong
/// one is rejected, and a missing one is found by the next audit.
const ATTEMPTS: usize = 4;

impl Socket {
    /// The number of the last commit to any table.
    pub fn generation(&mut self) -> Result<u32, Error> {
        let generation = |reply| match reply {
            Reply::Generation(generation) => Some(generation),
            _ => None,
        };
        let listed = self.list(Query::Generation.request(Family::Ip), generation);
        let newest = listed.map_err(Error::or_unsupported)?.pop();
        newest.ok_or(Error::Failed(Errno::NODATA))
    }

    /// Every program's tables, and whether each is dormant.
    fn tables(&mut self, family: Family) -> Result<Vec<(Name, bool)>, Error> {
        self.list(Query::Tables.request(family), |reply| match reply {
            Reply::Table { name, dormant } => Some((name, dormant)),
            _ => None,
        })
    }

    /// Every program's chains, each with its table.
    pub fn chains(&mut self, family: Family) -> Result<Vec<(Name, ListedChain)>, Error> {
        self.chains_of(family, Tables::OfFamily)
    }

    pub fn chains_of(
        &mut self,
        family: Family,
        tables: Tables,
    ) -> Result<Vec<(Name, ListedChain)>, Error> {
        self.list(tables.request(Query::Chains, family), |reply| match reply {
            Reply::Chain { table, chain } => Some((table, chain)),
            _ => None,
        })
    }

    /// Sluice's table without its elements.
    pub fn outline(&mut self, family: Family) -> Result<Found, Error> {
        let tables = self.tables(family)?;
        let Some((table, dormant)) = tables.iter().find(|(name, _)| *name == NAME) else {
            return Ok(Found::absent(family));
        };
        let chains = self.chains(family)?.into_iter();
        let chains = chains.filter_map(|(owner, chain)| (owner == NAME).then_some(chain));
        let rules = self.rules(family, table, None)?;
        let sets = self.sets(family, table)?;
        Ok(Found::new(family, *dormant, chains.collect(), rules, sets))
    }

    /// The sets of any program's table.
    pub fn sets(&mut self, family: Family, table: &Name) -> Result<Vec<ListedSet>, Error> {
        self.list(Query::Sets { table }.request(family), |reply| match reply {
            Reply::Set(set) => Some(set),
            _ => None,
        })
    }

    /// Whether any program's chain exists, and has a rule.
    pub fn has_rules(&mut self, family: Family, table: &Name, chain: &Name) -> Result<bool, Error> {
        Ok(!self.rules(family, table, Some(chain))?.is_empty())
    }

    /// The rules of one chain or of all, each with its chain.
    fn rules(
        &mut self,
        family: Family,
        table: &Name,
        chain: Option<&Name>,
    ) -> Result<Vec<(Name, Rule)>, Error> {
        let request = Query::Rules { table, chain }.request(family);
        self.list(request, |reply| match reply {
            Reply::Rule { chain, rule, .. } => Some((chain, rule)),
            _ => None,
        })
    }

    /// Whether Sluice's table has a Service in this family.
    pub fn has_services(&mut self, family: Family) -> Result<bool, Error> {
        let mut any = false;
        self.elements(family, &SetId::ClusterIps.set().name, |ips| {
            any |= !ips.is_empty();
        })?;
        Ok(any)
    }

    /// While a set is rehashed, its dump repeats some elements and skips as many, unflagged.
    pub fn table(&mut self, family: Family) -> Result<Found, Error> {
        let mut found = Found::absent(family);
        for _ in 0..ATTEMPTS {
            found = self.outline(family)?;
            for set in found.sets_to_read() {
                self.elements(family, &set, |elements| found.add_elements(&set, elements))?;
            }
            if !found.dedup() {
                break;
            }
        }
        Ok(found)
    }

    /// Passes a set's elements on as they come.
    pub fn elements(
        &mut self,
        family: Family,
        set: &Name,
        each: impl FnMut(Vec<Element>),
    ) -> Result<(), Error> {
        self.elements_of(family, &NAME, set, each)
    }

    /// The same for any program's table.
    pub fn elements_of(
        &mut self,
        family: Family,
        table: &Name,
        set: &Name,
        mut each: impl FnMut(Vec<Element>),
    ) -> Result<(), Error> {
        let request = Query::Elements { table, set }.request(family);
        self.replies(&request, |reply| {
            if let Reply::Elements(elements) = reply {
                each(elements);
            }
        })
        .map(drop)
    }

    /// The element with this one's key. Unlike a dump, a lookup is never wrong.
    pub fn element(
        &mut self,
        family: Family,
        set: &Name,
        key: &Element,
    ) -> Result<Option<Element>, Error> {
        let request = Query::lookups(family, &NAME, set, std::slice::from_ref(key));
        let mut found = self.list(request, |reply| match reply {
            Reply::Elements(mut elements) => elements.pop(),
            _ => None,
        })?;
        Ok(found.pop())
    }

    /// Where a frontend's connections go in each lane, or `None` if it is not served.
    pub fn slots(&mut self, frontend: Frontend) -> Result<Option<[Vec<Target>; 2]>, Error> {
        let (family, key) = (frontend.family(), frontend_key(frontend));
        let mut get = |set: SetId, key| self.element(family, &set.set().name, &Element::new(key));
        if get(SetId::Frontends, key.clone())?.is_none() {
            return Ok(None);
        }
        let mut lanes = [Vec::new(), Vec::new()];
        for (lane, targets) in Lane::ALL.into_iter().zip(&mut lanes) {
            for index in 0..lane.capacity() {
                let Some(slot) = get(SetId::Slots(lane), key.clone().index(index))? else {
                    break;
                };
                targets.extend(slot.data().and_then(|data| read_target(family, data)));
            }
        }
        Ok(Some(lanes))
    }

    pub(super) fn list<T>(
        &mut self,
        request: Request,
        pick: impl Fn(Reply) -> Option<T>,
    ) -> Result<Vec<T>, Error> {
        let mut items = Vec::new();
        for _ in 0..ATTEMPTS {
            items.clear();
            if self.replies(&request, |reply| items.extend(pick(reply)))? == Dump::Whole {
                break;
            }
        }
        Ok(items)
    }

    /// What does not exist has nothing in it.
    pub(super) fn replies(
        &mut self,
        request: &Request,
        mut each: impl FnMut(Reply),
    ) -> Result<Dump, Error> {
        let answer = self.ask(request, |data| {
            Reply::read(data)?.map(&mut each);
            Ok(())
        });
        match answer {
            Err(Error::Failed(Errno::NOENT)) => Ok(Dump::Whole),
            answer => answer,
        }
    }
}
