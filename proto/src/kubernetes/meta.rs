//! `meta/v1`.

use bytes::Bytes;
use prost::Message;

/// Any object, read for its metadata alone.
#[derive(Clone, PartialEq, Message)]
pub struct Object {
    #[prost(message, required, tag = "1")]
    pub metadata: ObjectMeta,
}

#[derive(Clone, PartialEq, Message)]
pub struct ObjectMeta {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
    #[prost(string, tag = "5")]
    pub uid: String,
    #[prost(string, tag = "6")]
    pub resource_version: String,
    #[prost(message, required, tag = "8")]
    pub creation_timestamp: Time,
    #[prost(message, optional, tag = "9")]
    pub deletion_timestamp: Option<Time>,
    #[prost(message, repeated, tag = "11")]
    pub labels: Vec<Entry>,
    #[prost(message, repeated, tag = "12")]
    pub annotations: Vec<Entry>,
}

impl ObjectMeta {
    pub fn label(&self, key: &str) -> Option<&[u8]> {
        find(&self.labels, key)
    }

    pub fn annotation(&self, key: &str) -> Option<&[u8]> {
        find(&self.annotations, key)
    }
}

fn find<'a>(entries: &'a [Entry], key: &str) -> Option<&'a [u8]> {
    let entry = entries.iter().find(|entry| entry.key == key)?;
    Some(&entry.value)
}

/// A label or an annotation. The API server does not insist on UTF-8 in annotations.
#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListMeta {
    #[prost(string, tag = "2")]
    pub resource_version: String,
    /// Empty on the last page.
    #[prost(string, tag = "3")]
    pub continue_token: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(string, tag = "3")]
    pub message: String,
    #[prost(string, tag = "4")]
    pub reason: String,
    #[prost(message, required, tag = "5")]
    pub details: StatusDetails,
    #[prost(uint32, tag = "6")]
    pub code: u32,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct StatusDetails {
    #[prost(int32, tag = "5")]
    pub retry_after_seconds: i32,
}
