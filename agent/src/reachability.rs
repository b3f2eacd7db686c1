//! The two ends of the connections by which `kubectl sluice migrate` checks a node.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use sluice_proto::migrate::Connections;

const GREETING: &[u8] = b"sluice\n";
const PATIENCE: Duration = Duration::from_secs(2);

/// Greets each connection until the process is ended. Port 0 only waits.
pub fn answer(port: u16) -> io::Result<()> {
    if port == 0 {
        loop {
            thread::park();
        }
    }
    let wildcards: [SocketAddr; 2] = [
        (Ipv6Addr::UNSPECIFIED, port).into(),
        (Ipv4Addr::UNSPECIFIED, port).into(),
    ];
    for mut stream in TcpListener::bind(&wildcards[..])?.incoming().flatten() {
        // A client that has gone needs no answer.
        let _ = stream.write_all(GREETING);
    }
    Ok(())
}

pub fn connect(addresses: &[SocketAddr]) -> Connections {
    thread::scope(|scope| {
        let attempt = |address| scope.spawn(move || hear_greeting(address).err());
        let attempts = Vec::from_iter(addresses.iter().map(attempt));
        let failures = attempts.into_iter().map(|attempt| {
            let failure = attempt.join().expect("a panic ends the process");
            failure.map(|error| error.to_string())
        });
        failures.collect()
    })
}

fn hear_greeting(address: &SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(address, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut heard = [0; GREETING.len()];
    stream.read_exact(&mut heard)?;
    match heard == GREETING {
        true => Ok(()),
        false => Err(io::Error::other("another program answered")),
    }
}
