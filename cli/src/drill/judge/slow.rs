//! Puts a slow request in each old pod's hands.
//!
//! The Service draws a pod for each connection, so this dials until conntrack shows one that has none.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sluice_proto::drill::{Connection, Order};

use crate::clock::seconds;

const MOST_HELD: usize = 100;
const MOST_DIALLING: usize = 4;

/// Then conntrack will not tell: a mesh is in between, say.
const PATIENCE_SECONDS: f64 = 2.0;

#[derive(Debug, Default)]
pub struct SlowRequests {
    /// Conntrack is not being followed.
    pub blind: bool,
    lines: BTreeMap<u32, Line>,
    last: u32,
    /// Dials since the last one that was of use. Some pods cannot be reached from this client.
    misses: usize,
}

#[derive(Debug)]
enum Line {
    Dialling,
    Open(Connection, Timestamp),
    /// With the pod's UID, if that is known.
    Held(Option<String>),
}

impl SlowRequests {
    pub fn opened(&mut self, now: Timestamp, line: u32, connection: Connection) {
        self.lines.insert(line, Line::Open(connection, now));
    }

    pub fn closed(&mut self, line: u32) {
        if let Some(Line::Held(_)) = self.lines.remove(&line) {
            self.misses = 0;
        }
    }

    /// `wanted` holds the UIDs of the old pods that are still in service.
    pub fn orders(
        &mut self,
        now: Timestamp,
        wanted: &[&str],
        pod_behind: impl Fn(&Connection) -> Option<String>,
    ) -> Vec<Order> {
        let open = self.lines.iter().filter_map(|(&number, line)| match line {
            Line::Open(connection, since) => Some((number, pod_behind(connection), *since)),
            _ => None,
        });
        let mut orders = Vec::new();
        for (line, pod, since) in Vec::from_iter(open) {
            let useful = match &pod {
                Some(uid) => wanted.contains(&&**uid) && !self.holds(uid),
                None if self.blind || seconds(since, now) >= PATIENCE_SECONDS => true,
                None => continue,
            };
            if useful && self.lacks(wanted) {
                self.lines.insert(line, Line::Held(pod));
                self.misses = 0;
                orders.push(Order::Hold { line });
            } else {
                self.lines.remove(&line);
                orders.push(Order::HangUp { line });
            }
        }
        if !self.is_done(wanted) && self.lines.len() - self.held().count() < MOST_DIALLING {
            self.last += 1;
            self.misses += 1;
            self.lines.insert(self.last, Line::Dialling);
            orders.push(Order::Dial { line: self.last });
        }
        orders
    }

    /// Ten draws for each pod miss a given one once in 20,000 times.
    pub fn is_done(&self, wanted: &[&str]) -> bool {
        !self.lacks(wanted) || self.misses >= 10 * wanted.len() + 20
    }

    /// Where pods are unknown, three connections for each leave one in twenty without any.
    fn lacks(&self, wanted: &[&str]) -> bool {
        let without = wanted.iter().filter(|uid| !self.holds(uid)).count();
        let unknown = self.held().filter(|pod| pod.is_none()).count();
        unknown < 3 * without && self.held().count() < MOST_HELD
    }

    fn holds(&self, uid: &str) -> bool {
        self.held().any(|pod| pod == Some(uid))
    }

    fn held(&self) -> impl Iterator<Item = Option<&str>> {
        self.lines.values().filter_map(|line| match line {
            Line::Held(pod) => Some(pod.as_deref()),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;
    use crate::cluster::fixtures::address;

    /// Each dial leads to the next pod of `draws`, round and round. `?` is one that is unknown.
    fn place(wanted: &[&str], draws: &str) -> (String, u32) {
        let draw = |port: u16| draws.chars().cycle().nth(usize::from(port) - 1).unwrap();
        let pod = |c: &Connection| Some(draw(c.source_port).to_string()).filter(|pod| pod != "?");
        let mut slow = SlowRequests::default();
        let mut held = String::new();
        for now in (0..500).map(|tick| at(tick * 50)) {
            for order in slow.orders(now, wanted, pod) {
                match order {
                    Order::Dial { line } => {
                        let connection = Connection {
                            source_port: line.try_into().unwrap(),
                            destination: address("1"),
                            opened: now,
                        };
                        slow.opened(now, line, connection);
                    }
                    Order::Hold { line } => held.push(draw(line.try_into().unwrap())),
                    _ => {}
                }
            }
        }
        assert!(slow.is_done(wanted));
        (held, slow.last)
    }

    #[test]
    fn each_pod_gets_one_and_dialling_has_an_end() {
        assert_eq!(place(&["a", "b"], "aaxab"), ("ab".into(), 5));
        assert_eq!(place(&["a", "b"], "a"), ("a".into(), 41));
        assert_eq!(place(&["a", "b"], "?").0, "??????");
        assert_eq!(place(&[], "a"), (String::new(), 0));
    }
}
