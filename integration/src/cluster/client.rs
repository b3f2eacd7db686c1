//! Traffic from inside the cluster, sent by the test application under `kubectl exec`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::thread;

use serde_json::json;

use super::kubectl::Kubectl;
use super::namespace::create_namespace;
use super::objects::{Node, Pod};
use super::orders::{Failure, Order, Tally};
use super::settings::{IMAGE, resources};
use crate::api::Api;
use crate::wait::patiently;

const NAMESPACE: &str = "clients";

/// A pod to send from.
pub struct Client {
    pub name: String,
    pub node: String,
    pub host_network: bool,
    exec: Mutex<Command>,
    shared: Mutex<Option<Session>>,
}

/// Every client of the cluster. What is asserted of them holds for each.
pub struct Clients(Vec<Client>);

/// One run of the client program.
struct Session {
    kubectl: Child,
    replies: BufReader<ChildStdout>,
}

/// One TCP connection that stays open.
pub struct Connection {
    session: Session,
    address: SocketAddr,
}

/// A steady flow of new connections from every client.
pub struct Traffic(Vec<(String, Session)>);

/// What one client goes on sending.
pub struct Background(Session);

impl Background {
    pub fn tally(&mut self) -> Tally {
        self.0.order(&Order::Report)
    }
}

impl Session {
    fn order(&mut self, order: &Order) -> Tally {
        let orders = self.kubectl.stdin.as_mut().expect("a pipe");
        let line = format!("{}\n", json!(order));
        orders.write_all(line.as_bytes()).expect("reach a client");
        let mut reply = String::new();
        self.replies.read_line(&mut reply).expect("hear a client");
        serde_json::from_str(&reply).unwrap_or_else(|_| panic!("{order:?} got {reply:?}"))
    }
}

impl Drop for Session {
    /// An empty line ends the program. kubectl can fail to pass on the end of an input that was idle.
    fn drop(&mut self) {
        let _ = self
            .kubectl
            .stdin
            .take()
            .map(|mut orders| orders.write_all(b"\n"));
        let _ = self.kubectl.wait();
    }
}

impl Client {
    fn deploy(api: &Api, kubectl: &Kubectl, node: &Node, host_network: bool) -> Self {
        let name = format!(
            "{}-on-{}",
            if host_network { "host" } else { "pod" },
            node.name
        );
        let spec = json!({
            "nodeName": node.name,
            "hostNetwork": host_network,
            "dnsPolicy": "Default",
            "tolerations": [{"operator": "Exists"}],
            "containers": [{"name": "client", "image": IMAGE, "resources": resources()}],
        });
        let pod = json!({"metadata": {"name": name}, "spec": spec});
        api.create_at(&format!("/api/v1/namespaces/{NAMESPACE}/pods"), &pod);
        let mut exec = kubectl.command("kubectl");
        exec.args([
            "exec", "-i", "-n", NAMESPACE, &name, "--", "test-app", "client",
        ]);
        exec.stdin(Stdio::piped()).stdout(Stdio::piped());
        Self {
            name,
            node: node.name.clone(),
            host_network,
            exec: Mutex::new(exec),
            shared: Mutex::new(None),
        }
    }

    fn session(&self) -> Session {
        let kubectl = self.exec.lock().expect("a sound lock").spawn();
        let mut kubectl = kubectl.expect("run kubectl");
        let replies = BufReader::new(kubectl.stdout.take().expect("a pipe"));
        Session { kubectl, replies }
    }

    pub fn order(&self, order: &Order) -> Tally {
        let mut shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        shared.get_or_insert_with(|| self.session()).order(order)
    }

    /// Makes up to `count` requests, each on a new connection.
    pub fn get(&self, address: SocketAddr, path: &str, count: usize) -> Tally {
        let path = path.to_owned();
        self.order(&Order::Get {
            address,
            path,
            count,
        })
    }

    /// It connects when it is first asked.
    pub fn connection(&self, address: SocketAddr) -> Connection {
        let session = self.session();
        Connection { session, address }
    }

    /// Gives an order that goes on in the background, and returns once answers come.
    pub fn start(&self, order: &Order) -> Background {
        let mut session = self.session();
        session.order(order);
        let mut background = Background(session);
        patiently("answers", || {
            let tally = background.tally();
            (tally.total() >= 20).then_some(()).ok_or(tally)
        });
        background
    }

    /// Whether new connections are answered by each of `pods` and by no other; with none, refused.
    fn reaches(&self, address: SocketAddr, pods: &[Pod]) -> Result<(), (&str, Tally)> {
        // With one stray pod beside them, these draws miss a given pod with a chance below e^-20.
        let tally = self.get(address, "/", 20 * (pods.len() + 1));
        let expected: BTreeSet<_> = pods.iter().map(|pod| &pod.name).collect();
        let failed = Vec::from_iter(pods.is_empty().then_some(Failure::Refused));
        match tally.answered.keys().eq(expected) && tally.failed == failed {
            true => Ok(()),
            false => Err((&self.name, tally)),
        }
    }
}

impl Clients {
    pub(super) fn deploy(api: &Api, kubectl: &Kubectl, nodes: &[Node]) -> Self {
        create_namespace(api, NAMESPACE);
        let on = |node| {
            [false, true].map(|host_network| Client::deploy(api, kubectl, node, host_network))
        };
        let clients = Self(nodes.iter().flat_map(on).collect());
        patiently("the client pods", || {
            let pods = Pod::list(api, NAMESPACE, "");
            match pods.len() == clients.0.len() && pods.iter().all(|pod| pod.ready) {
                true => Ok(()),
                false => Err(api
                    .list_at(&format!("/api/v1/namespaces/{NAMESPACE}/events"))
                    .pop()),
            }
        });
        clients
    }

    /// The first is in a pod's network.
    pub fn all(&self) -> &[Client] {
        &self.0
    }

    /// Asserts that new connections are answered by each of `pods` and by no other.
    /// With no pods, they must be refused.
    #[track_caller]
    pub fn assert_reach(&self, address: SocketAddr, pods: &[Pod]) {
        if let Err(seen) = self.reach(address, pods) {
            panic!("{address} should lead to {pods:?}; saw {seen:?}");
        }
    }

    /// Waits until [`Self::assert_reach`] holds.
    #[track_caller]
    pub fn wait_to_reach(&self, address: SocketAddr, pods: &[Pod]) {
        let what = format!("{address} to lead to {pods:?}");
        patiently(&what, || self.reach(address, pods));
    }

    /// Waits until new connections are refused, apart from those of the nodes' own network.
    #[track_caller]
    pub fn wait_to_refuse_pods(&self, address: SocketAddr) {
        patiently(&format!("{address} to refuse pods"), || {
            let mut pods = self.0.iter().filter(|client| !client.host_network);
            pods.try_for_each(|client| client.reaches(address, &[]))
        });
    }

    fn reach(&self, address: SocketAddr, pods: &[Pod]) -> Result<(), (&str, Tally)> {
        thread::scope(|scope| {
            let clients = self.0.iter();
            let samples = clients.map(|c| scope.spawn(move || c.reaches(address, pods)));
            let mut samples = samples.collect::<Vec<_>>().into_iter();
            samples.try_for_each(|sample| sample.join().expect("a client's answer"))
        })
    }

    /// Makes a pod's readiness probe pass or fail.
    pub fn set_ready(&self, pod: &Pod, ready: bool) {
        patiently(&format!("{} to listen", pod.name), || {
            let tally = self.0[0].get(pod.address(), &format!("/ready/{ready}"), 1);
            tally.failed.is_empty().then_some(()).ok_or(tally)
        });
    }

    /// Returns once it is flowing.
    pub fn traffic(&self, address: SocketAddr) -> Traffic {
        let sessions = self.0.iter().map(|c| (c.name.clone(), c.session()));
        let mut traffic = Traffic(sessions.collect());
        for (_, session) in &mut traffic.0 {
            session.order(&Order::Stream(address));
        }
        traffic.assert_no_failures();
        traffic
    }
}

impl Connection {
    /// The name of the pod that answers.
    #[track_caller]
    pub fn ask(&mut self) -> String {
        let Tally {
            answered, failed, ..
        } = self.session.order(&Order::Reuse(self.address));
        let pod = answered.into_keys().next();
        pod.unwrap_or_else(|| panic!("the connection to {} broke: {failed:?}", self.address))
    }
}

impl Traffic {
    /// Waits for some more requests from each client, and returns each one's tally since the start.
    pub fn tallies(&mut self) -> Vec<(&str, Tally)> {
        let total = |(_, session): &mut (_, Session)| session.order(&Order::Report).total();
        let before: Vec<_> = self.0.iter_mut().map(total).collect();
        let mut tallies = Vec::new();
        for ((client, session), before) in self.0.iter_mut().zip(before) {
            let tally = patiently("more traffic", || match session.order(&Order::Report) {
                tally if tally.total() >= before + 20 => Ok(tally),
                tally => Err(tally),
            });
            tallies.push((client.as_str(), tally));
        }
        tallies
    }

    #[track_caller]
    pub fn assert_no_failures(&mut self) {
        let tallies = self.tallies();
        let clean = tallies.iter().all(|(_, tally)| tally.failed.is_empty());
        assert!(clean, "requests failed: {tallies:#?}");
    }
}
