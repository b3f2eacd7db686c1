//! What passes between the state machine and the code that talks to the API server.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use crate::event::{Origin, Stamp};
use crate::routing::{Change, ObjectName};

#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub name: &'static str,
    pub plural: &'static str,
    /// A cluster may lack this API.
    pub optional: bool,
}

#[derive(Debug)]
pub enum Request {
    Wait(Instant),
    /// Read the credentials and the server's address again.
    Reload,
    /// Ask for the server's current version.
    Version,
    /// A consistent streaming list, which goes on as a watch. Ask the server to end it after this time.
    Stream(Duration),
    /// A consistent ordinary list, after a streaming one has come to nothing.
    List,
    /// Watch from this version, and ask the server to end the watch after this time.
    Watch(String, Duration),
}

/// What a watch brings. Each has a resource version.
#[derive(Debug)]
pub enum Event<T> {
    /// An object was added or modified. This also holds its encoding.
    Object(Reading<T>, Bytes),
    Deletion(ObjectName, String),
    Bookmark(String),
    /// The bookmark that makes a streaming list whole.
    InitialEventsEnd(String),
}

#[derive(Debug)]
pub enum Output<T> {
    Change(Change<T>, Option<(Origin, Stamp)>),
    /// It comes when an object gets a remark, and not with each version.
    Warning(ObjectName, Warning),
    /// The data is up to date.
    Current,
    Failed,
    /// The cluster lacks the API.
    Absent,
}

#[derive(Debug)]
pub struct Reading<T> {
    pub name: ObjectName,
    pub version: String,
    pub object: Result<Option<T>, String>,
    pub remarks: Vec<String>,
    pub warning: Option<Warning>,
    /// When the change began that led to this version, by the controller's account.
    pub trigger: Option<SystemTime>,
}

/// A remark that the object's owner should see as an Event.
#[derive(Clone, Debug)]
pub struct Warning {
    /// That of the object.
    pub kind: &'static str,
    pub uid: String,
    pub note: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// An HTTP status or an ERROR event, with its code and its `Retry-After`.
    Refused(u16, Option<Duration>),
    /// The connection broke while the answer was being read.
    Broken,
    /// The answer cannot be decoded, and not because it was cut short.
    Garbage,
    Other,
}
