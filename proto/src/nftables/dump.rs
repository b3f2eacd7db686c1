//! Reading nf_tables: queries, their replies, and the notifications of commits.

use netlink_bindings::nftables::{
    ChainAttrs, GenAttrs, PushRuleAttrs, PushSetAttrs, PushSetelemListAttrs, RuleAttrs, SetAttrs,
    SetFlags, SetelemListAttrs, TableAttrs, VerdictCode,
};

use super::set::{Signature, Type};
use super::{Base, Element, Hook, Name, Rule, SUBSYSTEM, Set, Storage, kind};
use crate::netlink::{ACK, DUMP, Data, Error, Family, Request, attributes};

/// A question about one family's tables.
#[derive(Clone, Copy, Debug)]
pub enum Query<'a> {
    /// The number of the last commit, to any table of any family.
    Generation,
    Tables,
    /// The chains of every table: older kernels cannot filter them.
    Chains,
    /// Those of one chain, or of all.
    Rules {
        table: &'a Name,
        chain: Option<&'a Name>,
    },
    Sets {
        table: &'a Name,
    },
    Elements {
        table: &'a Name,
        set: &'a Name,
    },
}

impl Query<'_> {
    pub fn request(self, family: Family) -> Request {
        let mut attributes = Vec::new();
        let (kind, flags) = match self {
            Self::Generation => (kind::GET_GENERATION, ACK),
            Self::Tables => (kind::GET_TABLE, DUMP),
            Self::Chains => (kind::GET_CHAIN, DUMP),
            Self::Rules { table, chain } => {
                let rule = PushRuleAttrs::new(&mut attributes).push_table_bytes(table.as_bytes());
                if let Some(chain) = chain {
                    rule.push_chain_bytes(chain.as_bytes());
                }
                (kind::GET_RULE, DUMP)
            }
            Self::Sets { table } => {
                PushSetAttrs::new(&mut attributes).push_table_bytes(table.as_bytes());
                (kind::GET_SET, DUMP)
            }
            Self::Elements { table, set } => {
                element_list(&mut attributes, table, set);
                (kind::GET_ELEMENTS, DUMP)
            }
        };
        Request::new(kind, flags, family, attributes)
    }

    /// Asks for the elements with these keys. The answer ends with `ENOENT` at the first that is missing.
    pub fn lookups(family: Family, table: &Name, set: &Name, keys: &[Element]) -> Request {
        let mut attributes = Vec::new();
        let mut elements = element_list(&mut attributes, table, set).nested_elements();
        for key in keys {
            elements = key.write_key(elements.nested_elem()).end_nested();
        }
        elements.end_nested();
        Request::new(kind::GET_ELEMENTS, ACK, family, attributes)
    }
}

fn element_list<'a>(
    buffer: &'a mut Vec<u8>,
    table: &Name,
    set: &Name,
) -> PushSetelemListAttrs<&'a mut Vec<u8>> {
    let list = PushSetelemListAttrs::new(buffer).push_table_bytes(table.as_bytes());
    list.push_set_bytes(set.as_bytes())
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Generation(u32),
    Table {
        name: Name,
        dormant: bool,
    },
    Chain {
        table: Name,
        chain: ListedChain,
    },
    Rule {
        chain: Name,
        handle: u64,
        rule: Rule,
    },
    Set(ListedSet),
    Elements(Vec<Element>),
}

/// A chain that any program may have made.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedChain {
    pub name: Name,
    attachment: Option<Attachment>,
    /// The chain is written inside a rule, and goes with it.
    pub bound: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Attachment {
    kind: Name,
    hook: u32,
    priority: i32,
    drops: bool,
}

impl From<Base> for Attachment {
    fn from(base: Base) -> Self {
        Self {
            kind: base.r#type.name().into(),
            hook: base.hook as u32,
            priority: base.priority,
            drops: false,
        }
    }
}

impl ListedChain {
    /// How the kernel would list a chain added with this base.
    pub fn new(name: Name, base: Option<Base>) -> Self {
        Self {
            name,
            attachment: base.map(Attachment::from),
            bound: false,
        }
    }

    pub fn has_base(&self, base: Option<Base>) -> bool {
        self.attachment == base.map(Attachment::from)
    }

    pub fn is_base(&self) -> bool {
        self.attachment.is_some()
    }

    pub fn priority(&self) -> Option<i32> {
        self.attachment.as_ref().map(|base| base.priority)
    }

    pub fn is_on(&self, hook: Hook) -> bool {
        let attachment = self.attachment.as_ref();
        attachment.is_some_and(|base| base.hook == hook as u32)
    }

    /// Whether this is a base chain with the policy `drop`.
    pub fn drops(&self) -> bool {
        self.attachment.as_ref().is_some_and(|base| base.drops)
    }
}

/// A set that any program may have made.
#[derive(Clone, Debug, PartialEq)]
pub struct ListedSet {
    pub name: Name,
    signature: Signature,
    limited: bool,
    /// Its elements, but for a catch-all. Older kernels do not say, and none does for an empty set.
    pub count: Option<u32>,
}

impl ListedSet {
    /// How the kernel would list `set`.
    pub fn new(family: Family, set: &Set) -> Self {
        Self {
            name: set.name.clone(),
            signature: set.signature(family),
            limited: false,
            count: None,
        }
    }

    /// The kernel itself gives a dynamic set a size.
    pub fn is(&self, family: Family, set: &Set) -> bool {
        self.signature == set.signature(family)
            && (!self.limited || matches!(set.storage, Storage::Dynamic | Storage::Sized(_)))
    }

    /// The set is written inside a rule, and goes with it.
    pub fn is_anonymous(&self) -> bool {
        self.signature.flags & SetFlags::Anonymous as u32 != 0
    }
}

impl Reply {
    /// `None` for a kind of message that no [`Query`] asks for.
    pub fn read(data: Data<'_>) -> Result<Option<Self>, Error> {
        const DORMANT: u32 = 1;
        Ok(Some(match data.kind {
            kind::NEW_GENERATION => Self::Generation(GenAttrs::new(data.attributes).get_id()?),
            kind::NEW_TABLE => {
                let table = TableAttrs::new(data.attributes);
                Self::Table {
                    name: table.get_name()?.into(),
                    dormant: table.get_flags()? & DORMANT != 0,
                }
            }
            kind::NEW_CHAIN => read_chain(data.attributes)?,
            kind::NEW_RULE => {
                let rule = RuleAttrs::new(data.attributes);
                let expressions = rule.get_expressions().map(|list| list.get_buf().to_vec());
                Self::Rule {
                    chain: rule.get_chain()?.into(),
                    handle: rule.get_handle().unwrap_or_default(),
                    rule: Rule(expressions.unwrap_or_default()),
                }
            }
            kind::NEW_SET => Self::Set(read_set(data.attributes)?),
            kind::NEW_ELEMENTS => Self::Elements(read_elements(data.attributes)?),
            _ => return Ok(None),
        }))
    }
}

fn read_elements(attributes: &[u8]) -> Result<Vec<Element>, Error> {
    let list = SetelemListAttrs::new(attributes).get_elements()?;
    list.get_elem().map(|it| Element::read(&it)).collect()
}

fn read_chain(buffer: &[u8]) -> Result<Reply, Error> {
    /// `NFTA_CHAIN_FLAGS`. The bindings number it one too low.
    const FLAGS: u16 = 10;
    const BINDING: u32 = 4;
    let chain = ChainAttrs::new(buffer);
    let flags = attributes(buffer).find(|attribute| attribute.kind == FLAGS);
    let flags = flags.and_then(|flags| flags.value.try_into().ok());
    let attachment = match chain.get_hook() {
        Err(_) => None,
        Ok(hook) => Some(Attachment {
            kind: chain.get_type()?.into(),
            hook: hook.get_num()?,
            priority: hook.get_priority()?,
            drops: chain.get_policy()? == VerdictCode::Drop as u32,
        }),
    };
    Ok(Reply::Chain {
        table: chain.get_table()?.into(),
        chain: ListedChain {
            name: chain.get_name()?.into(),
            attachment,
            bound: flags.is_some_and(|flags| u32::from_be_bytes(flags) & BINDING != 0),
        },
    })
}

fn read_set(attributes: &[u8]) -> Result<ListedSet, Error> {
    let set = SetAttrs::new(attributes);
    let data = set.get_data_type().ok().zip(set.get_data_len().ok());
    Ok(ListedSet {
        name: set.get_name()?.into(),
        signature: Signature {
            flags: set.get_flags().unwrap_or(0),
            key: Type {
                id: set.get_key_type()?,
                len: set.get_key_len()?,
            },
            data: data.map(|(id, len)| Type { id, len }),
        },
        limited: set.get_desc().and_then(|desc| desc.get_size()).is_ok(),
        count: set.get_count().ok(),
    })
}

/// What the kernel announces of a commit: each change, and then the commit itself.
#[derive(Clone, Debug, PartialEq)]
pub enum Notification<'a> {
    Changed(Change<'a>),
    Committed {
        generation: u32,
        process: Name,
        pid: u32,
    },
}

/// Where a commit has changed something.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Change<'a> {
    pub family: Family,
    pub table: &'a [u8],
    /// The chain, if what changed is a rule.
    pub chain: Option<&'a [u8]>,
    /// The message's attributes, if what changed is elements.
    pub element_list: Option<&'a [u8]>,
}

impl Change<'_> {
    /// The set, and the elements that it has gained or lost. `None` for any other change.
    pub fn elements(&self) -> Option<(Name, Vec<Element>)> {
        let list = self.element_list?;
        let set = SetelemListAttrs::new(list).get_set().ok()?;
        Some((set.into(), read_elements(list).ok()?))
    }
}

impl<'a> Notification<'a> {
    /// `None` for a change in a family other than `ip` and `ip6`.
    pub fn read(data: Data<'a>) -> Result<Option<Self>, Error> {
        if data.kind == kind::NEW_GENERATION {
            let commit = GenAttrs::new(data.attributes);
            return Ok(Some(Self::Committed {
                generation: commit.get_id()?,
                process: commit.get_proc_name()?.into(),
                pid: commit.get_proc_pid()?,
            }));
        }
        let Some(family) = data.family.filter(|_| data.kind >> 8 == SUBSYSTEM) else {
            return Ok(None);
        };
        // Every kind of object names its table in attribute 1, as a table names itself.
        let table = TableAttrs::new(data.attributes).get_name()?.to_bytes();
        let chain = match data.kind {
            kind::NEW_RULE | kind::DEL_RULE => {
                Some(RuleAttrs::new(data.attributes).get_chain()?.to_bytes())
            }
            _ => None,
        };
        let has_elements = matches!(data.kind, kind::NEW_ELEMENTS | kind::DEL_ELEMENTS);
        Ok(Some(Self::Changed(Change {
            family,
            table,
            chain,
            element_list: has_elements.then_some(data.attributes),
        })))
    }
}
