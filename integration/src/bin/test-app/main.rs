//! What the cluster suite runs in its pods.
//!
//! `serve [--unready]` is a backend, and `client` takes orders on its input. With no argument it
//! idles, which also makes it the pods' sandbox.

mod client;
mod server;

use std::{env, io, thread};

use nix::sys::signal::{SigSet, Signal};

fn main() -> io::Result<()> {
    // A container's first process gets a signal only if it asks for it.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    match env::args().nth(1).as_deref() {
        Some("client") => return client::obey(),
        Some("serve") => {
            let server = server::Server::bind(env::args().all(|flag| flag != "--unready"))?;
            thread::spawn(|| server.run());
        }
        Some(other) => return Err(io::Error::other(format!("unknown command {other}"))),
        None => {}
    }
    signals.wait()?;
    Ok(())
}
