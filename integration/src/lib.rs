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
//! Everything here panics when it fails, with a message that says what was tried.

mod barrier;
mod bed;
pub mod cluster;
mod metrics;
pub mod network;
mod process;
mod proxy;
pub mod real;
pub mod sandbox;
pub mod traffic;
mod wait;

pub use bed::Bed;
pub use cluster::{Endpoint, Resource, Served, Service, Slice};
pub use metrics::{Metrics, Sample};
pub use network::{Family, Host, Ips, Node, Pod, Subnet, plan};
pub use process::{Finished, Process};
pub use proxy::{Launch, Program, Proxy};
pub use traffic::{Flow, Frontend, Outcome, Protocol, Steady, Target};
pub use wait::{eventually, eventually_eq, wait_for, wait_within};
