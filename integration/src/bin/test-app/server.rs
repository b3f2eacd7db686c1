//! Answers HTTP with the pod's name. `/ready/true` and `/ready/false` set the outcome of `/ready`.
//! After `/freeze` it takes no more connections from the kernel.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use sluice_integration::plan::TARGET_PORT;

pub struct Server {
    listener: TcpListener,
    name: String,
    ready: AtomicBool,
    frozen: AtomicBool,
}

impl Server {
    pub fn bind(ready: bool) -> io::Result<Self> {
        Ok(Self {
            listener: TcpListener::bind((Ipv4Addr::UNSPECIFIED, TARGET_PORT))?,
            name: env::var("HOSTNAME").map_err(io::Error::other)?,
            ready: ready.into(),
            frozen: false.into(),
        })
    }

    pub fn run(self) {
        let server = &self;
        thread::scope(|scope| {
            for stream in server.listener.incoming().flatten() {
                while server.frozen.load(Ordering::Relaxed) {
                    thread::park();
                }
                scope.spawn(move || server.converse(&stream));
            }
        });
    }

    fn converse(&self, mut stream: &TcpStream) -> io::Result<()> {
        let mut lines = BufReader::new(stream).lines();
        while let Some(request) = lines.next().transpose()? {
            while lines.next().transpose()?.is_some_and(|l| !l.is_empty()) {}
            let path = request.split(' ').nth(1).unwrap_or_default();
            if let Some(Ok(ready)) = path.strip_prefix("/ready/").map(str::parse) {
                self.ready.store(ready, Ordering::Relaxed);
            }
            self.frozen.fetch_or(path == "/freeze", Ordering::Relaxed);
            let status = match path == "/ready" && !self.ready.load(Ordering::Relaxed) {
                true => "503 Service Unavailable",
                false => "200 OK",
            };
            let (name, length) = (&self.name, self.name.len() + 1);
            let response = format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n{name}\n");
            stream.write_all(response.as_bytes())?;
        }
        Ok(())
    }
}
