//! All that Sluice may do differently from kube-proxy 1.34. The rest must be the same.
//!
//! Two more documented differences cannot arise in the generated clusters:
//!
//! - **Two Services claim one frontend.** kube-proxy picks the winner at random.
//!   Here each Service has addresses and a NodePort of its own.
//! - **An endpoint is listed twice with different conditions.** kube-proxy picks
//!   by the order of a hash map. Here all entries of one endpoint are alike.

use std::io::ErrorKind;

use sluice_integration::{Family, plan};

use crate::model::{Kind, Workload};

/// Sluice refuses TCP with a reset, and kube-proxy with an ICMP error. A client
/// gets the same error for both, so that alone is compared.
pub fn is_refusal(error: ErrorKind) -> bool {
    error == ErrorKind::ConnectionRefused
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
