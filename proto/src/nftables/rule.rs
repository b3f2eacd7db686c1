//! Rules, compiled from statements to the kernel's expressions.

mod compile;

use std::ffi::CStr;
use std::fmt;

use super::{Name, Statement};
use crate::netlink::{Family, attributes, nested};

/// An object that a rule names. It cannot be deleted while the rule is there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    Set(Name),
    Chain(Name),
}

/// An encoded list of expressions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule(pub(crate) Vec<u8>);

impl Rule {
    pub fn new(family: Family, statements: &[Statement<'_>]) -> Self {
        Self(compile::expressions(family, statements))
    }

    /// Whether `listed` is this rule, as the kernel lists it.
    ///
    /// The bytes differ: the kernel reorders attributes and adds its defaults.
    /// So the expressions must pair up, and each must have every attribute sent.
    pub fn is(&self, listed: &Self) -> bool {
        let mut theirs = attributes(&listed.0);
        attributes(&self.0).all(|ours| theirs.next().is_some_and(|t| covers(t.value, ours.value)))
            && theirs.next().is_none()
    }

    pub fn references(&self) -> impl Iterator<Item = Reference> {
        attributes(&self.0).filter_map(|expression| reference(expression.value))
    }
}

/// The kinds of its expressions, each with the set or chain that it names.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for expression in attributes(&self.0) {
            let kind = Name::from(name_at(expression.value, KIND).unwrap_or(c"?"));
            match reference(expression.value) {
                Some(Reference::Set(set)) => write!(f, "[{kind} @{set}]")?,
                Some(Reference::Chain(chain)) => write!(f, "[{kind} {chain}]")?,
                None => write!(f, "[{kind}]")?,
            }
        }
        Ok(())
    }
}

// The attributes that lead from an expression to each name.
const KIND: &[u16] = &[1];
const SET: &[u16] = &[2, 1];
const CHAIN: &[u16] = &[2, 2, 2, 2];

fn reference(expression: &[u8]) -> Option<Reference> {
    let name = |path| name_at(expression, path);
    match name(KIND)?.to_bytes() {
        b"lookup" | b"dynset" => Some(Reference::Set(name(SET)?.into())),
        b"immediate" => Some(Reference::Chain(name(CHAIN)?.into())),
        _ => None,
    }
}

fn name_at<'a>(expression: &'a [u8], path: &[u16]) -> Option<&'a CStr> {
    CStr::from_bytes_until_nul(nested(expression, path)?).ok()
}

fn covers(listed: &[u8], sent: &[u8]) -> bool {
    attributes(sent).all(|ours| {
        let theirs = attributes(listed).find(|theirs| theirs.kind == ours.kind);
        theirs.is_some_and(|theirs| match ours.nested {
            true => covers(theirs.value, ours.value),
            false => theirs.value == ours.value,
        })
    })
}
