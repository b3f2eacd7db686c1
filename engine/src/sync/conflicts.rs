//! Reports the frontends that ports ask for and do not get.
//!
//! Each loser is logged once. A new winner costs one line, however many losers it has.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use sluice_proto::admin::Omission;
use tracing::info;

use crate::problems::{Board, ProblemKind, Problems, Reason};
use crate::routing::{Frontend, ObjectName, PortChange, PortId, Route, Routing};

pub struct Conflicts {
    problems: Problems<PortId>,
    /// By the frontend, for as long as a port loses it.
    conflicts: HashMap<Frontend, Conflict>,
}

#[derive(Default)]
struct Conflict {
    winner: Option<ObjectName>,
    /// Names the winner in every loser's problem.
    reason: Reason,
    losers: usize,
}

impl Conflicts {
    pub fn new(board: &Arc<Board>) -> Self {
        Self {
            problems: Problems::new(board, ProblemKind::Conflict),
            conflicts: HashMap::new(),
        }
    }

    pub fn note(&mut self, changes: &[PortChange], routing: &Routing) {
        for change in changes.iter().filter(|change| change.is_rerouted()) {
            self.count_losers(change);
            // A frontend changes hands only with the route of a port that asks for it.
            let routes = change.previous.iter().chain(&change.route);
            for frontend in routes.flat_map(|route| asked_for(route)) {
                self.follow_winner(frontend, routing);
            }
            let denied = self.denied(change);
            self.problems.set_with_reasons(&change.port, denied);
        }
    }

    fn count_losers(&mut self, change: &PortChange) {
        for &frontend in change.route.iter().flat_map(|route| &route.conflicts) {
            self.conflicts.entry(frontend).or_default().losers += 1;
        }
        for &frontend in change.previous.iter().flat_map(|route| &route.conflicts) {
            if let Entry::Occupied(mut conflict) = self.conflicts.entry(frontend) {
                conflict.get_mut().losers -= 1;
                if conflict.get().losers == 0 {
                    conflict.remove();
                }
            }
        }
    }

    fn follow_winner(&mut self, frontend: Frontend, routing: &Routing) {
        if let Some(conflict) = self.conflicts.get_mut(&frontend)
            && let Some(PortId { service, .. }) = routing.owner(frontend)
            && conflict.winner.as_ref() != Some(service)
        {
            conflict.reason.set(format!("Service {service} has it"));
            if conflict.winner.replace(service.clone()).is_some() {
                info!("Service {service} now has {frontend}");
            }
        }
    }

    /// A sentence for each frontend that a port asks for and does not get.
    fn denied(&self, change: &PortChange) -> Vec<(String, Option<Reason>)> {
        let Some(route) = &change.route else {
            return Vec::new();
        };
        let service = &change.port.service;
        let mut denied = Vec::new();
        for frontend in &route.conflicts {
            let message = format!("Service {service} does not get {frontend}");
            denied.push((message, Some(self.conflicts[frontend].reason.clone())));
        }
        for (frontend, omission) in &route.omitted {
            // That is a problem of the node, and not of each Service.
            if *omission != Omission::NoNodePortAddress {
                let message = format!("Service {service} does not get {frontend}: {omission}");
                denied.push((message, None));
            }
        }
        denied
    }
}

fn asked_for(route: &Route) -> impl Iterator<Item = Frontend> {
    let served = route.frontends.iter().map(|&(frontend, _)| frontend);
    let omitted = route.omitted.iter().map(|&(frontend, _)| frontend);
    let others = route.localhost.iter().chain(&route.conflicts).copied();
    served.chain(omitted).chain(others)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::routing::fixtures::{Dice, ip, name, put_service, routing, service, settings};
    use crate::routing::{Change, Service, Update};

    #[test]
    fn a_new_winner_reroutes_no_loser_and_every_problem_names_it() {
        let board = Arc::default();
        let mut conflicts = Conflicts::new(&board);
        let mut routing = routing();
        let mut apply = |update| {
            let changes = routing.apply(update);
            conflicts.note(&changes, &routing);
            changes.len()
        };
        // Each is older than those before it.
        for number in (1..=50).rev() {
            let rival = Service {
                created: number,
                external_ips: vec![ip("203.0.113.1")],
                ..service(&format!("10.96.0.{number}"))
            };
            assert!(apply(put_service(&format!("s{number}"), rival)) <= 2);
        }
        for number in 1..50 {
            let winner = name(&format!("s{number}"));
            let problems = board.list();
            assert_eq!(problems.len(), 50 - number);
            for problem in problems {
                let ending = format!(": Service {winner} has it");
                assert!(problem.message.ends_with(&ending), "{problem:?}");
            }
            assert_eq!(apply(Update::Services(Change::Remove(winner))), 2);
        }
        assert_eq!(board.count(ProblemKind::Conflict), 0);
        assert!(conflicts.conflicts.is_empty());
    }

    #[test]
    fn any_history_has_the_problems_of_a_start_from_scratch() {
        let mut lost = 0;
        for seed in 0..100 {
            let board = Arc::default();
            let mut conflicts = Conflicts::new(&board);
            let mut dice = Dice(Rng::with_seed(seed));
            let mut routing = Routing::new(settings());
            for step in 0..60 {
                let changes = routing.apply(dice.update());
                conflicts.note(&changes, &routing);

                let expected = Arc::default();
                let mut fresh = Conflicts::new(&expected);
                fresh.note(&Vec::from_iter(routing.everything()), &routing);
                assert_eq!(board.list(), expected.list(), "seed {seed}, step {step}");
                lost += conflicts.conflicts.len();
            }
        }
        assert!(lost > 0);
    }
}
