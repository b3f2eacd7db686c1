//! Kubernetes' protobuf encoding, cut down to the fields that a Service proxy reads.
//!
//! Field numbers are those of `generated.proto` in `k8s.io/api` and
//! `k8s.io/apimachinery`. Every other field is skipped without being copied.

mod budget;
mod meta;
mod node;
mod service;
mod slice;
mod stream;

pub use budget::decode;
pub use meta::{Entry, ListMeta, Object, ObjectMeta, Status, StatusDetails, Time};
pub use node::{Node, NodeAddress, NodeSpec, NodeStatus, Taint};
pub use service::{
    ClientIpConfig, LoadBalancerIngress, LoadBalancerStatus, Service, ServiceCidr, ServiceCidrSpec,
    ServicePort, ServiceSpec, ServiceStatus, SessionAffinityConfig,
};
pub use slice::{Endpoint, EndpointConditions, EndpointHints, EndpointPort, EndpointSlice, Hint};
pub use stream::{Error, ListDecoder, MAX_OBJECT_BYTES, WatchDecoder, WatchEvent, unwrap};

/// The media type of this encoding.
pub const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
