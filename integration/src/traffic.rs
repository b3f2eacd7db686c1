//! Packets: servers that say who they are, and clients that report what happened.
//!
//! TCP, UDP and SCTP carry the same exchange. The client sends a request, and
//! the server answers with its name and the source address that it saw.

mod assertions;
mod flow;
mod load;
mod sctp;
mod server;
mod shares;
mod steady;
mod stray;
mod target;

pub use flow::{Answer, Flow, Outcome};
pub use load::{Attempt, Load};
pub use server::Server;
pub use shares::assert_in_proportion;
pub use steady::{Steady, Tally};
pub use stray::Tap;
pub use target::{Frontend, Protocol, Target};
