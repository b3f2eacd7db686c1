//! A test bed for Service proxies: a real API server, nodes and pods made of
//! network namespaces, and real packets.
//!
//! A program calls [`sandbox::enter`] first, and then builds any number of [`Bed`]s:
//!
//! ```text
//! let bed = Bed::start();
//! let (client, backend) = (bed.a.pod("client"), bed.b.pod("backend"));
//! let web = bed.serve(&Service::new("web"), [backend.endpoint()]);
//! client.assert_reaches(&web.cluster_ip(), &[&backend]);
//! ```
//!
//! Each of [`network`], [`traffic`], [`api`], [`bed`] and [`cluster`] uses only those before it.
//!
//! Everything here panics when it fails, with a message that says what was tried.

pub mod api;
pub mod bed;
pub mod cluster;
pub mod journal;
pub mod json;
mod metrics;
pub mod network;
mod process;
pub mod sandbox;
pub mod traffic;
mod wait;

pub use api::{Endpoint, Resource, Served, Service, Slice};
pub use bed::{Bed, Launch, Node, Pod, Program, Proxy};
pub use metrics::{Metrics, Sample};
pub use network::{Family, Host, Ips, Subnet, plan};
pub use process::{Finished, Process};
pub use traffic::{Flow, Frontend, Load, Outcome, Protocol, Steady, Target};
pub use wait::{eventually, eventually_eq, wait_for, wait_within};
