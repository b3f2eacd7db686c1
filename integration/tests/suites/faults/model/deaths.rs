//! Endpoints that die and return, of which the API hears nothing.

use fastrand::Rng;
use sluice_integration::Pod;

pub struct Deaths<'a> {
    /// With the names of their nodes. Each node has two.
    pods: &'a [(Pod, String)],
    dead: Option<&'a Pod>,
}

impl<'a> Deaths<'a> {
    pub fn new(pods: &'a [(Pod, String)]) -> Self {
        Self { pods, dead: None }
    }

    /// The last one returns first.
    pub fn kill(&mut self, rng: &mut Rng) -> (&'a Pod, String) {
        self.revive();
        let (pod, _) = &self.pods[rng.usize(..self.pods.len())];
        self.dead = Some(pod);
        let how = if rng.bool() {
            pod.stop_listening();
            "refuses"
        } else {
            pod.fall_silent();
            "is silent"
        };
        (pod, format!("the endpoint {} {how}", pod.ips.v4))
    }

    pub fn revive(&mut self) {
        if let Some(pod) = self.dead.take() {
            pod.recover();
        }
    }
}
