//! An endpoint at which a client has failed, and the facts that its verdict needs.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use sluice_proto::netlink::Protocol;
use sluice_proto::packet::Kind;

use super::controls::{self, Control};
use super::ports::Ports;
use super::probes::{Probe, Probes, Reply};
use super::verdict::{Traffic, Verdict, Witness, verdict};
use super::{Notice, answers};
use crate::kernel::Kernel;
use crate::routing::{PortId, Routing, Target};

/// A sampled datagram is no failure yet: its reply has this long to come.
const TIME_TO_REPLY: Duration = Duration::from_millis(250);

/// Linux repeats a refused SYN after two ticks, which can be 2 ms.
const TIME_FOR_VERDICT: Duration = Duration::from_millis(1);

/// A control is not probed again this soon, so that a flood of notices is no flood of probes.
/// But only an answer that is newer than the failure shows that it has not died with the suspect.
const CONTROL_LASTS: Duration = Duration::from_millis(50);

/// Later ones are heard of again when they repeat their SYN.
const MOST_WAITING: usize = 256;
const MOST_CLIENTS: usize = 8;

pub struct Suspect {
    pub port: PortId,
    pub target: Target,
    pub probe: Probe,
    pub controls: Vec<Control>,
    /// The connections that wait for the verdict.
    pub waiting: Vec<Notice>,
    /// Those that could not wait, and have been retried.
    pub retried_early: Vec<Notice>,
    /// One for each control.
    control_probes: Vec<Probe>,
    /// The first that failed here, each with what it met.
    clients: Vec<(IpAddr, Kind)>,
    /// Replies count from this time on.
    since: Instant,
}

impl Suspect {
    pub fn new(
        port: PortId,
        notice: Notice,
        probe: Probe,
        controls: Vec<Control>,
        routing: &Routing,
        now: Instant,
    ) -> Self {
        let with_probe = |control: Control| {
            let probe = Probe::for_notice(&notice, &port, control.target, routing)?;
            Some((control, probe))
        };
        let (controls, control_probes) = controls.into_iter().filter_map(with_probe).unzip();
        Self {
            port,
            target: notice.endpoint,
            probe,
            controls,
            waiting: Vec::new(),
            retried_early: Vec::new(),
            control_probes,
            clients: Vec::new(),
            since: match notice.kind {
                Kind::Datagram => now + TIME_TO_REPLY,
                _ => now,
            },
        }
    }

    pub fn add(&mut self, notice: Notice, is_waiting: bool) {
        let client = (notice.client.ip(), notice.kind);
        if self.clients.len() < MOST_CLIENTS && !self.clients.contains(&client) {
            self.clients.push(client);
        }
        if is_waiting && self.waiting.len() < MOST_WAITING {
            self.waiting.push(notice);
        }
    }

    /// When it needs a look, although no probe has ended.
    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let deadline = match self.has_waiting_reset() {
            true => self.since + TIME_FOR_VERDICT,
            false => self.since,
        };
        (now < deadline).then_some(deadline)
    }

    /// Starts the probes that are missing. `None` until they have told enough.
    pub fn verdict(
        &self,
        probes: &mut Probes,
        ports: &Ports,
        routing: &Routing,
        kernel: &mut dyn Kernel,
    ) -> Option<Verdict> {
        let protocol = self.port.name.protocol;
        let is_by_proxy = self.probe.protocol != protocol;
        if kernel.now() < self.since {
            return None;
        }
        if is_by_proxy && self.traffic(kernel).is_answered {
            return Some(Verdict::Spared);
        }
        let reply = probes.ask(self.probe, self.since);
        if protocol == Protocol::Tcp && reply.is_none() {
            // The client's next SYN does not wait for a second round.
            for &probe in &self.control_probes {
                probes.ask(probe, self.since - CONTROL_LASTS);
            }
        }
        if !self.has_error() {
            probes.ask(Probe::of_host(self.target), self.since - CONTROL_LASTS);
        }
        match reply? {
            Reply::Answered => Some(Verdict::Spared),
            // A closed TCP port says nothing about the UDP port beside it.
            Reply::Refused if is_by_proxy => Some(Verdict::Spared),
            reply => {
                let witnesses = self.witnesses(probes, ports, routing, kernel);
                verdict(reply, self.traffic(kernel), &witnesses)
            }
        }
    }

    /// Whether refused connections are about to try again, and another endpoint seems to be well.
    pub fn is_verdict_late(
        &self,
        probes: &Probes,
        routing: &Routing,
        kernel: &mut dyn Kernel,
    ) -> bool {
        if !self.has_waiting_reset() || kernel.now() < self.since + TIME_FOR_VERDICT {
            return false;
        }
        let mut answering = Vec::new();
        for (&control, &probe) in self.controls.iter().zip(&self.control_probes) {
            let is_well = match probes.reply(probe, self.since) {
                Some(reply) => reply == Reply::Answered,
                None => answers::is_answering(&self.port, control.target, kernel) == Some(true),
            };
            if is_well {
                answering.push(control);
            }
        }
        controls::can_replace(&answering, &self.port, self.target, routing)
    }

    /// Then silence on its port is a full accept queue.
    pub fn is_host_alive(&self, probes: &Probes) -> bool {
        let reply = probes.reply(Probe::of_host(self.target), self.since - CONTROL_LASTS);
        reply.is_some_and(Reply::is_from_host)
    }

    pub fn answered_controls(&self, probes: &Probes) -> Vec<Control> {
        let has_answered = |probe| probes.reply(probe, self.since) == Some(Reply::Answered);
        let both = self.controls.iter().zip(&self.control_probes);
        both.filter(|(_, probe)| has_answered(**probe))
            .map(|(control, _)| *control)
            .collect()
    }

    fn has_waiting_reset(&self) -> bool {
        self.waiting.iter().any(|notice| notice.kind == Kind::Reset)
    }

    fn has_error(&self) -> bool {
        let mut kinds = self.clients.iter().map(|&(_, kind)| kind);
        kinds.any(|kind| matches!(kind, Kind::Reset | Kind::Error(_)))
    }

    fn traffic(&self, kernel: &mut dyn Kernel) -> Traffic {
        Traffic {
            // In doubt it is, since that changes nothing.
            is_answered: answers::is_answering(&self.port, self.target, kernel) != Some(false),
            has_error: self.has_error(),
        }
    }

    fn control_replies(&self, probes: &mut Probes) -> Vec<Option<Reply>> {
        let mut replies = Vec::new();
        for &probe in &self.control_probes {
            replies.push(match probes.ask(probe, self.since - CONTROL_LASTS) {
                Some(Reply::Answered) => probes.ask(probe, self.since),
                other => other,
            });
        }
        replies
    }

    fn witnesses(
        &self,
        probes: &mut Probes,
        ports: &Ports,
        routing: &Routing,
        kernel: &mut dyn Kernel,
    ) -> Vec<Witness> {
        let is_here = controls::is_here(&self.port, self.target, routing);
        let was_reached = ports.was_reached(&self.port, false, routing, kernel.now());
        // These follow only an ICMP error from the endpoint itself, so no policy is in the way.
        let is_udp_probe = self.probe.protocol == Protocol::Udp;
        let mut witnesses = Vec::new();
        for (control, reply) in self.controls.iter().zip(self.control_replies(probes)) {
            let vouches = is_udp_probe || control.vouches_for(is_here);
            let matters = !vouches && reply == Some(Reply::Answered);
            witnesses.push(Witness {
                reply,
                vouches,
                clears_client: matters
                    && self.clears_client(control.target, was_reached, routing, kernel),
            });
        }
        witnesses
    }

    /// For a control on this node that has answered a probe, while the suspect is elsewhere.
    ///
    /// A masqueraded client is the node to a policy, and so is always let in here. Only a reset shows
    /// whether a client is masqueraded. For the others, earlier probes must have reached other nodes.
    fn clears_client(
        &self,
        control: Target,
        was_reached: bool,
        routing: &Routing,
        kernel: &mut dyn Kernel,
    ) -> bool {
        self.clients.iter().any(|&(client, kind)| {
            if routing.is_own(client) {
                return was_reached;
            }
            (was_reached || kind == Kind::Reset)
                && answers::has_served(&self.port, control, client, kernel)
        })
    }
}
