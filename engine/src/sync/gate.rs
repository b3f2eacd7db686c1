//! When the first sync may happen. Until then, an earlier run's table keeps serving.

use std::time::{Duration, Instant};

use crate::routing::{DetectLocal, Node, Routing, Settings, Update};

/// How long to wait for the Node, its IPs, the ServiceCIDRs and the API server's address, once all else is there.
const NODE_PATIENCE: Duration = Duration::from_secs(30);
const POD_CIDR_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "the Node has had no pod CIDR for 5 minutes: let the controller manager allocate one \
     (--allocate-node-cidrs), or choose another detectLocalMode than NodeCIDR"
)]
pub struct NoPodCidr;

#[derive(Debug, Default)]
pub struct Gate {
    needs_node_ip: bool,
    needs_pod_cidr: bool,
    services: bool,
    slices: bool,
    addresses: bool,
    service_cidrs: bool,
    node: bool,
    api_server: bool,
    /// When the parts that nothing can do without were complete.
    since: Option<Instant>,
    deadline: Option<Instant>,
    open: bool,
}

impl Gate {
    pub fn new(settings: &Settings) -> Self {
        Self {
            needs_node_ip: needs_node_ip(settings),
            needs_pod_cidr: settings.detect_local == DetectLocal::NodeCidr,
            ..Self::default()
        }
    }

    /// The first update of each kind is a whole list.
    pub fn note(&mut self, update: &Update) {
        *match update {
            Update::Services(_) => &mut self.services,
            Update::Slices(_) => &mut self.slices,
            Update::ServiceCidrs(_) => &mut self.service_cidrs,
            Update::Node(_) => &mut self.node,
            Update::Addresses(_) => &mut self.addresses,
            Update::ApiServer(_) => &mut self.api_server,
        } = true;
    }

    pub fn is_open(&self) -> bool {
        self.open
    }

    /// When to ask [`Self::opens`] again, if nothing happens before.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline.filter(|_| !self.open)
    }

    /// Once open, it stays open.
    pub fn opens(&mut self, node: Option<&Node>, now: Instant) -> Result<bool, NoPodCidr> {
        if self.open || !(self.services && self.slices && self.addresses) {
            return Ok(self.open);
        }
        let since = *self.since.get_or_insert(now);
        if self.needs_pod_cidr && node.is_none_or(|node| node.pod_cidrs.is_empty()) {
            let deadline = self.deadline.insert(since + POD_CIDR_PATIENCE);
            return if now < *deadline {
                Ok(false)
            } else {
                Err(NoPodCidr)
            };
        }
        let has_ip = !self.needs_node_ip || node.is_some_and(|node| !node.ips.is_empty());
        let deadline = self.deadline.insert(since + NODE_PATIENCE);
        let has_all = self.node && self.service_cidrs && self.api_server && has_ip;
        self.open = has_all || now >= *deadline;
        Ok(self.open)
    }
}

fn needs_node_ip(settings: &Settings) -> bool {
    settings.bind_address.is_none_or(|ip| ip.is_loopback())
}

/// What is wrong with the Node, and the fix.
pub fn node_problem(name: &str, routing: &Routing) -> Option<String> {
    let settings = routing.settings();
    match routing.node() {
        None => Some(format!(
            "there is no Node named {name:?}, so no endpoint counts as local: \
             give this node's name with --hostname-override"
        )),
        Some(node)
            if settings.detect_local == DetectLocal::NodeCidr && node.pod_cidrs.is_empty() =>
        {
            Some(format!(
                "the Node {name} has no pod CIDR yet, which detectLocalMode NodeCIDR needs"
            ))
        }
        Some(node) if node.ips.is_empty() && needs_node_ip(settings) => Some(format!(
            "the Node {name} has no IP address yet: check its kubelet or cloud provider, \
             or give --bind-address"
        )),
        Some(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::Change;

    fn listed(mut gate: Gate) -> Gate {
        gate.note(&Update::Services(Change::Replace(Vec::new())));
        gate.note(&Update::ServiceCidrs(Change::Replace(Vec::new())));
        gate.note(&Update::Node(Change::Replace(Vec::new())));
        gate.note(&Update::Addresses(Vec::new()));
        gate.note(&Update::ApiServer(Vec::new()));
        gate
    }

    fn slices() -> Update {
        Update::Slices(Change::Replace(Vec::new()))
    }

    #[test]
    fn nothing_is_written_without_the_slices_however_long_they_take() {
        let (mut gate, start) = (listed(Gate::default()), Instant::now());
        assert_eq!(gate.opens(None, start), Ok(false));
        assert_eq!(gate.opens(None, start + POD_CIDR_PATIENCE), Ok(false));
        gate.note(&slices());
        assert_eq!(gate.opens(None, start + POD_CIDR_PATIENCE), Ok(true));
    }

    #[test]
    fn a_node_ip_is_waited_for_and_then_done_without() {
        let mut gate = listed(Gate {
            needs_node_ip: true,
            ..Gate::default()
        });
        gate.note(&slices());
        let start = Instant::now();
        assert_eq!(gate.opens(Some(&Node::default()), start), Ok(false));
        assert_eq!(gate.deadline(), Some(start + Duration::from_secs(30)));
        assert_eq!(gate.opens(None, start + Duration::from_secs(30)), Ok(true));
    }

    #[test]
    fn a_pod_cidr_that_never_comes_is_fatal() {
        let mut gate = listed(Gate {
            needs_pod_cidr: true,
            ..Gate::default()
        });
        gate.note(&slices());
        let start = Instant::now();
        assert_eq!(gate.opens(None, start), Ok(false));
        assert_eq!(
            gate.opens(None, start + Duration::from_secs(299)),
            Ok(false)
        );
        assert_eq!(
            gate.opens(None, start + Duration::from_secs(300)),
            Err(NoPodCidr)
        );
    }
}
