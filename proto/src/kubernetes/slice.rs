//! `discovery.k8s.io/v1` EndpointSlice.

use bytes::Bytes;
use prost::Message;

use super::ObjectMeta;

#[derive(Clone, PartialEq, Message)]
pub struct EndpointSlice {
    #[prost(message, required, tag = "1")]
    pub metadata: ObjectMeta,
    #[prost(message, repeated, tag = "2")]
    pub endpoints: Vec<Endpoint>,
    #[prost(message, repeated, tag = "3")]
    pub ports: Vec<EndpointPort>,
    #[prost(string, tag = "4")]
    pub address_type: String,
}

/// Text is left in the buffer that it arrived in: a slice has up to 1,000 of these.
#[derive(Clone, PartialEq, Message)]
pub struct Endpoint {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub addresses: Vec<Bytes>,
    #[prost(message, required, tag = "2")]
    pub conditions: EndpointConditions,
    #[prost(bytes = "bytes", tag = "6")]
    pub node_name: Bytes,
    #[prost(message, required, tag = "8")]
    pub hints: EndpointHints,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct EndpointConditions {
    #[prost(bool, optional, tag = "1")]
    pub ready: Option<bool>,
    #[prost(bool, optional, tag = "2")]
    pub serving: Option<bool>,
    #[prost(bool, optional, tag = "3")]
    pub terminating: Option<bool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct EndpointHints {
    #[prost(message, repeated, tag = "1")]
    pub for_zones: Vec<Hint>,
    #[prost(message, repeated, tag = "2")]
    pub for_nodes: Vec<Hint>,
}

/// A `ForZone` or a `ForNode`, which have the same shape.
#[derive(Clone, PartialEq, Message)]
pub struct Hint {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct EndpointPort {
    #[prost(string, optional, tag = "1")]
    pub name: Option<String>,
    #[prost(string, tag = "2")]
    pub protocol: String,
    #[prost(int32, tag = "3")]
    pub port: i32,
}
