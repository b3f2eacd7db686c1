//! Failover's newest suspensions, for the threads that report them.

use std::sync::Mutex;

use sluice_engine::failover::Suspension;

#[derive(Debug, Default)]
pub struct Suspensions(Mutex<Vec<Suspension>>);

impl Suspensions {
    pub fn set(&self, newest: Vec<Suspension>) {
        *self.0.lock().unwrap() = newest;
    }

    pub fn list(&self) -> Vec<Suspension> {
        self.0.lock().unwrap().clone()
    }
}
