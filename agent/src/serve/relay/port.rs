//! One address of one NodePort on localhost: it waits for its port, and admits clients.

use std::collections::HashSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use sluice_engine::problems::{ProblemKind, Problems};
use sluice_engine::routing::ObjectName;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tracing::debug;

use super::connection;
use super::listener::Listener;
use crate::descriptors::{self, Place, Use};
use crate::serve::http::{Servers, Site};

/// The addresses on which the relay listens now.
#[derive(Clone, Default)]
pub struct Listening(Arc<Mutex<HashSet<SocketAddr>>>);

impl Listening {
    pub fn on(&self, address: SocketAddr) -> bool {
        self.0.lock().unwrap().contains(&address)
    }
}

/// What all ports have in common.
#[derive(Clone)]
pub struct Shared {
    servers: Servers,
    listening: Listening,
    /// Each open connection holds a receiver.
    connections: watch::Sender<()>,
    turned_away: Arc<Mutex<Problems<()>>>,
}

impl Shared {
    pub fn new(servers: Servers, listening: Listening) -> Self {
        let turned_away = Problems::new(&servers.board, ProblemKind::Bind);
        Self {
            servers,
            listening,
            connections: watch::Sender::default(),
            turned_away: Arc::new(Mutex::new(turned_away)),
        }
    }

    pub async fn until_idle(&self) {
        self.connections.closed().await;
    }

    fn bind(&self, address: SocketAddr) -> io::Result<(Place, Listener)> {
        let place = descriptors::take(Use::LocalhostPort)?;
        Ok((place, Listener::bind(address)?))
    }

    /// A client that is not admitted gets a reset.
    fn admit(&self, client: TcpStream, frontend: SocketAddr) {
        // The wildcard also gets what is sent to any other address that `lo` has.
        if !client.local_addr().is_ok_and(|at| at.ip().is_loopback()) {
            return;
        }
        let place = match descriptors::take(Use::LocalhostConnection) {
            Ok(place) => place,
            Err(error) => {
                let message = format!("new connections are being reset: {error}");
                self.turned_away.lock().unwrap().set(&(), [message]);
                return;
            }
        };
        let open = self.connections.subscribe();
        let shared = self.clone();
        tokio::spawn(async move {
            if let Err(error) = connection::relay(client, frontend).await {
                debug!("a connection from localhost to {frontend} was reset: {error}");
            }
            drop((place, open));
            // Not at the first free place, or a steady overload would fill the log.
            if descriptors::is_half_free(Use::LocalhostConnection) {
                shared.turned_away.lock().unwrap().set(&(), []);
            }
        });
    }
}

pub struct Port {
    /// Dropping it closes the port.
    frontend: watch::Sender<SocketAddr>,
    task: JoinHandle<()>,
}

impl Port {
    /// The first attempt to listen is over when this returns.
    pub fn open(
        address: SocketAddr,
        frontend: SocketAddr,
        service: &ObjectName,
        shared: &Shared,
    ) -> Self {
        let (frontend, receiver) = watch::channel(frontend);
        let task = Task {
            address,
            site: site(address, service),
            frontend: receiver,
            shared: shared.clone(),
        };
        Self {
            frontend,
            task: tokio::spawn(task.run(shared.bind(address).ok())),
        }
    }

    pub fn lead_to(&self, frontend: SocketAddr) {
        self.frontend.send_replace(frontend);
    }

    /// Its connections go on, as they would in the kernel.
    pub async fn close(self) {
        drop(self.frontend);
        self.task.await.expect("a panic ends the process");
    }
}

fn site(mut address: SocketAddr, service: &ObjectName) -> Site {
    // Users know the wildcard on `lo` by this name.
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let reason = "FailedToStartLocalhostNodePort";
    Site::of_service(address, service, "NodePort", reason)
}

struct Task {
    address: SocketAddr,
    site: Site,
    frontend: watch::Receiver<SocketAddr>,
    shared: Shared,
}

impl Task {
    async fn run(self, bound: Option<(Place, Listener)>) {
        let bound = match bound {
            Some(bound) => Some(bound),
            None => self.bind_patiently().await,
        };
        let Some((_place, listener)) = bound else {
            return;
        };
        let listening = &self.shared.listening.0;
        listening.lock().unwrap().insert(self.site.address);
        let admit = |client| self.shared.admit(client, *self.frontend.borrow());
        let serve = async {
            loop {
                admit(listener.accept().await);
            }
        };
        tokio::select! {
            () = serve => {}
            () = self.until_closed() => {}
        }
        listening.lock().unwrap().remove(&self.site.address);
        if let Err(error) = listener.close(admit) {
            debug!(
                "clients that waited on {} were reset: {error}",
                self.site.address
            );
        }
    }

    /// `None` if the port is closed before it could be bound.
    async fn bind_patiently(&self) -> Option<(Place, Listener)> {
        let bind = || self.shared.bind(self.address);
        tokio::select! {
            bound = self.shared.servers.bind_patiently(&self.site, bind) => bound.ok(),
            () = self.until_closed() => None,
        }
    }

    async fn until_closed(&self) {
        let mut frontend = self.frontend.clone();
        while frontend.changed().await.is_ok() {}
    }
}
