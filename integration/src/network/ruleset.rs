//! The nftables tables of other programs: firewalls, Calico and the like.

use nftables::batch::Batch;
use nftables::expr::{CT, Expression, Meta, MetaKey, NamedExpression};
use nftables::expr::{Payload, PayloadField, SetItem};
use nftables::schema::{self, FlushObject, NfCmd, NfListObject};
pub use nftables::stmt::Statement;
use nftables::stmt::{Match, Operator};
use nftables::types::NfChainType;
pub use nftables::types::{NfChainPolicy, NfFamily, NfHook};

use super::netns::Netns;

pub const ACCEPT: Statement<'static> = Statement::Accept(None);
pub const DROP: Statement<'static> = Statement::Drop(None);
pub const MASQUERADE: Statement<'static> = Statement::Masquerade(None);

pub struct Table {
    table: schema::Table<'static>,
    /// The chains and rules, in the order in which they were given.
    contents: Vec<NfListObject<'static>>,
    last_chain: Option<&'static str>,
}

impl Table {
    pub fn new(family: NfFamily, name: &'static str) -> Self {
        Self {
            table: schema::Table {
                family,
                name: name.into(),
                handle: None,
            },
            contents: Vec::new(),
            last_chain: None,
        }
    }

    /// Calico's, as far as Sluice looks at it.
    pub fn calico() -> Self {
        Self::new(NfFamily::IP, "calico").chain("filter-FORWARD")
    }

    /// Adds a chain without a hook.
    pub fn chain(self, name: &'static str) -> Self {
        self.add_chain(name, schema::Chain::default())
    }

    pub fn filter_chain(self, hook: NfHook, policy: NfChainPolicy) -> Self {
        let chain = schema::Chain {
            _type: Some(NfChainType::Filter),
            hook: Some(hook),
            prio: Some(0),
            policy: Some(policy),
            ..schema::Chain::default()
        };
        self.add_chain("filter", chain)
    }

    pub fn source_nat_chain(self) -> Self {
        let chain = schema::Chain {
            _type: Some(NfChainType::NAT),
            hook: Some(NfHook::Postrouting),
            prio: Some(100),
            ..schema::Chain::default()
        };
        self.add_chain("source-nat", chain)
    }

    fn add_chain(mut self, name: &'static str, chain: schema::Chain<'static>) -> Self {
        self.contents.push(NfListObject::Chain(schema::Chain {
            family: self.table.family,
            table: self.table.name.clone(),
            name: name.into(),
            ..chain
        }));
        self.last_chain = Some(name);
        self
    }

    /// Adds a set of ports, which a rule names as `@name`.
    pub fn port_set(mut self, name: &'static str, ports: &[u16]) -> Self {
        let ports = ports.iter().map(|&port| Expression::Number(port.into()));
        self.contents.push(NfListObject::Set(Box::new(schema::Set {
            family: self.table.family,
            table: self.table.name.clone(),
            name: name.into(),
            set_type: schema::SetTypeValue::Single(schema::SetType::InetService),
            elem: Some(ports.collect()),
            ..schema::Set::default()
        })));
        self
    }

    /// Adds a rule to the last chain.
    #[track_caller]
    pub fn rule<const N: usize>(mut self, statements: [Statement<'static>; N]) -> Self {
        self.contents.push(NfListObject::Rule(schema::Rule {
            family: self.table.family,
            table: self.table.name.clone(),
            chain: self.last_chain.expect("a chain for the rule").into(),
            expr: Vec::from(statements).into(),
            ..schema::Rule::default()
        }));
        self
    }

    fn add_to(&self, batch: &mut Batch<'static>) {
        batch.add(NfListObject::Table(self.table.clone()));
        for object in &self.contents {
            batch.add(object.clone());
        }
    }
}

impl Netns {
    #[track_caller]
    pub fn add_table(&self, table: &Table) {
        let mut batch = Batch::new();
        table.add_to(&mut batch);
        self.commit(batch);
    }

    #[track_caller]
    pub fn delete_table(&self, table: &Table) {
        let mut batch = Batch::new();
        batch.delete(NfListObject::Table(table.table.clone()));
        self.commit(batch);
    }

    /// Makes this the only table, in one transaction, as a firewall's reload does.
    #[track_caller]
    pub fn replace_ruleset(&self, table: &Table) {
        let mut batch = Batch::new();
        batch.add_cmd(NfCmd::Flush(FlushObject::Ruleset(None)));
        table.add_to(&mut batch);
        self.commit(batch);
    }

    /// Not through the crate's helper, whose `nft` would inherit the user's environment.
    #[track_caller]
    fn commit(&self, batch: Batch<'_>) {
        let json = serde_json::to_string(&batch.to_nftables()).expect("a batch in JSON");
        self.run("nft", &["--json", "--file", "-"], &json);
    }
}

/// `tcp FIELD { PORTS }`
pub fn tcp_port(field: &'static str, ports: &[u16]) -> Statement<'static> {
    let ports = ports.iter().map(|&port| Expression::Number(port.into()));
    compare(tcp(field), Operator::EQ, any_of(ports))
}

/// `tcp FIELD @SET`
pub fn tcp_port_in(field: &'static str, set: &str) -> Statement<'static> {
    compare(tcp(field), Operator::EQ, word(&format!("@{set}")))
}

/// `meta l4proto { PROTOCOLS }`
pub fn l4proto(protocols: &[&str]) -> Statement<'static> {
    let protocols = protocols.iter().copied().map(word);
    compare(meta(MetaKey::L4proto), Operator::EQ, any_of(protocols))
}

/// `oifname NAME`
pub fn oifname(name: &str) -> Statement<'static> {
    compare(meta(MetaKey::Oifname), Operator::EQ, word(name))
}

/// `ct state STATE`
pub fn ct_state(state: &str) -> Statement<'static> {
    let key = CT {
        key: "state".into(),
        family: None,
        dir: None,
    };
    compare(NamedExpression::CT(key), Operator::IN, word(state))
}

fn compare<'a>(left: NamedExpression<'a>, op: Operator, right: Expression<'a>) -> Statement<'a> {
    let left = Expression::Named(left);
    Statement::Match(Match { left, right, op })
}

fn tcp(field: &str) -> NamedExpression<'_> {
    NamedExpression::Payload(Payload::PayloadField(PayloadField {
        protocol: "tcp".into(),
        field: field.into(),
    }))
}

fn meta(key: MetaKey) -> NamedExpression<'static> {
    NamedExpression::Meta(Meta { key })
}

fn word(word: &str) -> Expression<'static> {
    Expression::String(word.to_owned().into())
}

fn any_of<'a>(values: impl Iterator<Item = Expression<'a>>) -> Expression<'a> {
    let elements = values.map(SetItem::Element).collect();
    Expression::Named(NamedExpression::Set(elements))
}
