//! Sluice's tables as the real `nft` lists them, in a form that can be compared.

use std::collections::{BTreeMap, BTreeSet};

use sluice_integration::{Family, Host};

/// Each fact is a line, so that a difference reads well.
///
/// What may differ between two right tables is left out: what expires, and which endpoint has which slot.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    /// By family and name, such as `ip slots`.
    pub elements: BTreeMap<String, BTreeSet<String>>,
    /// The lines of each chain, set and table, by a name such as `ip chain pick`.
    pub definitions: BTreeMap<String, Vec<String>>,
}

#[derive(Debug)]
#[expect(dead_code, reason = "failing tests print the fields")]
pub struct Difference {
    missing: Vec<String>,
    unwanted: Vec<String>,
}

impl Listing {
    pub fn read(node: &Host) -> Self {
        let (ruleset, mut listing) = (node.netns.nft("list ruleset"), Self::default());
        for family in Family::BOTH.map(Family::nft) {
            if let Some((_, rest)) = ruleset.split_once(&format!("table {family} sluice {{")) {
                let (table, _) = rest.split_once("\n}").expect("the end of a table");
                listing.add_table(family, table);
                listing.name_members(family);
            }
        }
        listing
    }

    fn add_table(&mut self, family: &str, table: &str) {
        for object in table.split("\n\t}") {
            let Some((title, body)) = object.split_once(" {") else {
                continue;
            };
            // The table's flags come before its first object.
            let (flags, title) = title.rsplit_once('\n').expect("a line for each object");
            if !flags.trim().is_empty() {
                self.definitions
                    .insert(format!("{family} table"), lines(flags));
            }
            let (kind, name) = title.trim().split_once(' ').expect("a kind and a name");
            let (definition, elements) = body.split_once("elements = {").unwrap_or((body, ""));
            self.definitions
                .insert(format!("{family} {kind} {name}"), lines(definition));

            let elements = elements.trim_end_matches('}').split(',').map(str::trim);
            let elements = elements.filter(|element| !element.is_empty());
            let elements: BTreeSet<_> = match name.trim_start_matches("local-") {
                "slots" => without_order(elements),
                "lease" | "offered" | "retried" | "answering" | "served" | "sampled" => continue,
                name if name.contains("counted") || name.starts_with("clients-") => continue,
                name if name.starts_with("pins/") || name.starts_with("pin-ports/") => continue,
                _ => elements.map(str::to_owned).collect(),
            };
            if !elements.is_empty() {
                self.elements.insert(format!("{family} {name}"), elements);
            }
        }
    }

    /// Lists each member under `members/POOL`, for the pool whose rule has the member's two numbers.
    ///
    /// One that no rule asks for stays in `members`, and so matches nothing.
    fn name_members(&mut self, family: &str) {
        let mut pools = BTreeMap::new();
        for (name, lines) in &self.definitions {
            if let Some(chain) = name.strip_prefix(&format!("{family} chain "))
                && let Some(rule) = lines.iter().find(|line| line.contains("@members"))
            {
                let offsets = rule.split(" offset ").skip(1);
                let numbers = Vec::from_iter(offsets.filter_map(|rest| rest.split(' ').next()));
                pools.insert(numbers.join(" . "), chain.replace("pinning/", "members/"));
            }
        }
        let members = self.elements.remove(&format!("{family} members"));
        for member in members.unwrap_or_default() {
            let fields = Vec::from_iter(member.splitn(3, " . "));
            let (set, element) = match &fields[..] {
                [first, second, endpoint]
                    if let Some(set) = pools.get(&format!("{first} . {second}")) =>
                {
                    (&**set, *endpoint)
                }
                _ => ("members", &*member),
            };
            let elements = self.elements.entry(format!("{family} {set}")).or_default();
            elements.insert(element.to_owned());
        }
    }

    pub fn matches(&self, expected: &Self) -> Result<(), Difference> {
        const SHOWN: usize = 12;
        let (found, expected) = (self.facts(), expected.facts());
        let some = |a: &BTreeSet<String>, b| a.difference(b).take(SHOWN).cloned().collect();
        match found == expected {
            true => Ok(()),
            false => Err(Difference {
                missing: some(&expected, &found),
                unwanted: some(&found, &expected),
            }),
        }
    }

    fn facts(&self) -> BTreeSet<String> {
        let mut facts = BTreeSet::new();
        for (set, elements) in &self.elements {
            facts.extend(elements.iter().map(|element| format!("{set}: {element}")));
        }
        for (name, lines) in &self.definitions {
            facts.insert(format!("{name}: {}", lines.join("; ")));
        }
        facts
    }
}

fn lines(text: &str) -> Vec<String> {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.map(str::to_owned).collect()
}

/// Turns `frontend . index : endpoint` into `frontend : endpoint`.
///
/// A slot behind a gap, or one that repeats an endpoint, keeps its index and so matches nothing.
fn without_order<'a>(slots: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    let mut frontends = BTreeMap::<&str, BTreeMap<u32, &str>>::new();
    for slot in slots {
        let (key, endpoint) = slot.split_once(" : ").expect("a key and a value");
        let (frontend, index) = key.rsplit_once(" . ").expect("a frontend and an index");
        let index = index.parse().expect("a decimal index");
        frontends
            .entry(frontend)
            .or_default()
            .insert(index, endpoint);
    }
    let mut elements = BTreeSet::new();
    for (frontend, slots) in frontends {
        for (place, (index, endpoint)) in (0..).zip(slots) {
            if place != index || !elements.insert(format!("{frontend} : {endpoint}")) {
                elements.insert(format!("{frontend} . {index} : {endpoint}"));
            }
        }
    }
    elements
}
