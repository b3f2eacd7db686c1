//! All that Sluice may do differently from kube-proxy 1.34. The rest must be the same.
//!
//! Two more documented differences cannot arise in the generated clusters:
//!
//! - **Two Services claim one frontend.** kube-proxy picks the winner at random.
//!   Here each Service has addresses and a NodePort of its own.
//! - **An endpoint is listed twice with different conditions.** kube-proxy picks
//!   by the order of a hash map. Here all entries of one endpoint are alike.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use sluice_integration::{Family, plan};

use crate::cases::{Case, Place};
use crate::model::{Backend, Cluster, Kind, Workload};
use crate::probe::{Outcome, Sample, Source};

/// Sluice refuses TCP with a reset, and kube-proxy with an ICMP error. A client
/// gets the same error for both, so that alone is compared. The relay for 127.0.0.1 refuses
/// after the handshake.
pub fn is_refusal(error: ErrorKind) -> bool {
    matches!(
        error,
        ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset
    )
}

/// Where a Service has source ranges, Sluice closes a family that has none, and kube-proxy
/// opens it. So kube-proxy's copy gets a range of that family in which there is no client.
pub fn for_kube_proxy(service: &Workload) -> Workload {
    let mut service = service.clone();
    if let Some(spec) = &mut service.spec
        && let Kind::LoadBalancer { source_ranges, .. } = &mut spec.kind
        && !source_ranges.is_empty()
    {
        let nobody = plan::PUBLIC.nth(255).alone();
        for family in Family::BOTH {
            let is_kin = |range: &String| range.contains(':') == (family == Family::V6);
            if !source_ranges.iter().any(is_kin) {
                source_ranges.push(nobody.cidr(family));
            }
        }
    }
    service
}

/// The relay for 127.0.0.1 chooses its own source address, so all its clients share one pin.
pub fn on_localhost(outcome: Outcome, has_affinity: bool) -> Sample {
    match outcome {
        Outcome::Reached(..) if has_affinity => Sample::Served,
        Outcome::Reached(backend, port, _) => {
            Sample::One(Outcome::Reached(backend, port, Source::Kept))
        }
        outcome => Sample::One(outcome),
    }
}

/// Whether Sluice's samples may differ from those of iptables mode in this way.
pub fn is_allowed(cluster: &Cluster, case: Case<'_>, seen: &[BTreeSet<Sample>; 2]) -> bool {
    let [sluice, kube_proxy] = seen.each_ref().map(Vec::from_iter);
    let (&[&Sample::One(sluice)], &[&Sample::One(kube_proxy)]) = (&*sluice, &*kube_proxy) else {
        return false;
    };
    let is_unserved = |outcome| matches!(outcome, Outcome::Refused | Outcome::Silence);
    let is_passed_on = matches!(kube_proxy, Outcome::Reached(Backend::Gateway, ..));
    match case.place {
        _ if !cluster.setup.is_iptables() => false,
        // That mode forgets source ranges while a Service has no endpoints.
        Place::LoadBalancer => {
            case.service.is_some_and(Workload::has_source_ranges)
                && sluice == Outcome::Silence
                && (kube_proxy == Outcome::Refused || is_passed_on)
        }
        // It refuses or drops a NodePort without endpoints even where NodePorts do not answer.
        Place::NodePort | Place::Localhost => {
            !cluster.has_node_ports_at(case.target.address.ip())
                && is_unserved(sluice)
                && is_unserved(kube_proxy)
        }
        _ => false,
    }
}
