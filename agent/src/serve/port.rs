//! A port that the agent shares with kube-proxy, and can leave free for it.

use tokio::sync::watch;

#[derive(Clone, Debug, Default)]
pub struct SharedPorts {
    pub health: Port,
    pub metrics: Port,
}

#[derive(Clone, Debug, Default)]
pub struct Port(watch::Sender<bool>);

impl Port {
    pub fn set_free(&self, free: bool) {
        self.0.send_replace(free);
    }

    /// Returns once the port is to be left free, or to be listened on, as `free` says.
    pub(super) async fn until(&self, free: bool) {
        let mut receiver = self.0.subscribe();
        let reached = receiver.wait_for(|now| *now == free).await;
        reached.expect("the sender outlives this call");
    }
}
