//! A workload as Kubernetes objects, in the protobuf that etcd stores and controllers send.
//!
//! They carry what real ones do, such as pod references and managed fields, since
//! lists and events cost by the byte. Field numbers are those of `generated.proto`.

use std::net::Ipv4Addr;

use prost::encoding::{WireType, encode_key, encode_varint};
use sluice_integration::api::NAMESPACE;
use sluice_integration::plan;

use crate::workload::{Shape, Slice, TARGET_PORT, cluster_ip};

/// Any time in the past will do.
const CREATED: u64 = 1_700_000_000;

pub struct Object {
    pub name: String,
    /// Where etcd keeps it.
    pub key: String,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn bytes(mut self, field: u32, value: impl AsRef<[u8]>) -> Self {
        encode_key(field, WireType::LengthDelimited, &mut self.0);
        encode_varint(value.as_ref().len() as u64, &mut self.0);
        self.0.extend(value.as_ref());
        self
    }

    fn number(mut self, field: u32, value: impl Into<u64>) -> Self {
        encode_key(field, WireType::Varint, &mut self.0);
        encode_varint(value.into(), &mut self.0);
        self
    }

    fn nested(self, field: u32, fill: impl FnOnce(Self) -> Self) -> Self {
        self.bytes(field, fill(Self::default()).0)
    }

    /// A message of strings, numbered from 1, such as an entry of a map.
    fn strings(self, field: u32, values: &[&str]) -> Self {
        let add = |message: Self, (field, value)| message.bytes(field, value);
        self.nested(field, |message| (1..).zip(values).fold(message, add))
    }

    /// Starts an `ObjectMeta`.
    fn identity(self, name: &str, ip: Ipv4Addr, kind: u32) -> Self {
        self.bytes(1, name)
            .bytes(5, uid(ip, kind))
            .nested(8, |time| time.number(1, CREATED))
    }

    fn managed_fields(self, version: &str, fields: &str) -> Self {
        self.nested(17, |entry| {
            let entry = entry.bytes(1, "bench").bytes(2, "Update").bytes(3, version);
            let entry = entry.nested(4, |time| time.number(1, CREATED));
            entry.bytes(6, "FieldsV1").strings(7, &[fields])
        })
    }

    fn seal(self, version: &str, kind: &str, folder: &str, name: String) -> Object {
        let envelope = Self(b"k8s\0".to_vec()).strings(1, &[version, kind]);
        Object {
            key: format!("/registry/{folder}/{name}"),
            name,
            bytes: envelope.bytes(2, self.0).0,
        }
    }
}

fn uid(ip: Ipv4Addr, kind: u32) -> String {
    format!("{:08x}-0000-4000-8000-{kind:012x}", ip.to_bits())
}

pub const SERVICE_PREFIX: &str = "service-";

pub fn service_name(service: u32) -> String {
    format!("{SERVICE_PREFIX}{service}")
}

pub fn service(shape: Shape, service: u32) -> Object {
    const FIELDS: &str = r#"{"f:spec":{"f:internalTrafficPolicy":{},"f:ports":{".":{},
        "k:{\"port\":80,\"protocol\":\"TCP\"}":{".":{},"f:name":{},"f:port":{},"f:protocol":{},
        "f:targetPort":{}}},"f:selector":{},"f:sessionAffinity":{},"f:type":{}}}"#;
    let (name, ip) = (service_name(service), cluster_ip(service));
    let port = |port: Message| {
        let port = port.bytes(1, "http").bytes(2, "TCP");
        port.number(3, plan::SERVICE_PORT)
            .nested(4, |target| target.number(2, TARGET_PORT))
    };
    let spec = |spec: Message| {
        let spec = spec.nested(1, port).strings(2, &["app", &name]);
        let spec = spec.bytes(3, ip.to_string()).bytes(4, "ClusterIP");
        // The API server fills in the timeout.
        let spec = spec.bytes(7, if shape.affinity { "ClientIP" } else { "None" });
        let spec = spec.bytes(17, "SingleStack").bytes(18, ip.to_string());
        spec.bytes(19, "IPv4").bytes(22, "Cluster")
    };
    let metadata = |meta: Message| {
        let meta = meta.identity(&name, ip, 0).bytes(3, NAMESPACE);
        meta.managed_fields("v1", FIELDS)
    };
    let object = Message::default().nested(1, metadata).nested(2, spec);
    object.seal(
        "v1",
        "Service",
        &format!("services/specs/{NAMESPACE}"),
        name,
    )
}

/// The record of a cluster IP. The API server would otherwise write these during the measurements.
pub fn ip_address(service: u32) -> Object {
    let ip = cluster_ip(service);
    let metadata = |meta: Message| {
        meta.identity(&ip.to_string(), ip, 1)
            .strings(11, &["ipaddress.kubernetes.io/ip-family", "IPv4"])
            .strings(
                11,
                &["ipaddress.kubernetes.io/managed-by", "ipallocator.k8s.io"],
            )
    };
    let parent = ["", "services", NAMESPACE, &service_name(service)];
    let object = Message::default().nested(1, metadata);
    let object = object.nested(2, |spec| spec.strings(1, &parent));
    object.seal(
        "networking.k8s.io/v1",
        "IPAddress",
        "ipaddresses",
        ip.to_string(),
    )
}

pub fn slice(slice: &Slice) -> Object {
    const VERSION: &str = "discovery.k8s.io/v1";
    const FIELDS: &str = r#"{"f:addressType":{},"f:endpoints":{},"f:metadata":{"f:labels":{".":{},
        "f:endpointslice.kubernetes.io/managed-by":{},"f:kubernetes.io/service-name":{}}},
        "f:ports":{}}"#;
    let service = service_name(slice.service);
    let name = format!("{service}-{}", slice.offset);
    let mut object = Message::default().nested(1, |meta| {
        meta.identity(&name, cluster_ip(slice.service), 3 + slice.offset)
            .bytes(3, NAMESPACE)
            .strings(11, &["endpointslice.kubernetes.io/managed-by", "bench"])
            .strings(11, &["kubernetes.io/service-name", &service])
            .managed_fields(VERSION, FIELDS)
    });
    for &ip in &slice.endpoints {
        let number = ip.to_bits();
        let pod = format!("{service}-7d4b9c6f5-{:05x}", number & 0xf_ffff);
        object = object.nested(2, |endpoint| {
            endpoint
                .bytes(1, ip.to_string())
                .nested(2, |is| is.number(1, true).number(2, true).number(3, false))
                .strings(4, &["Pod", NAMESPACE, &pod, &uid(ip, 2)])
                .bytes(6, format!("worker-{}", number % 500))
                .bytes(7, format!("zone-{}", number % 3))
        });
    }
    let port = |port: Message| port.bytes(1, "http").bytes(2, "TCP").number(3, TARGET_PORT);
    let object = object.nested(3, port).bytes(4, "IPv4");
    object.seal(
        VERSION,
        "EndpointSlice",
        &format!("endpointslices/{NAMESPACE}"),
        name,
    )
}
