//! What every step of one turn works with.

use std::time::Instant;

use super::desired::Desired;
use super::output::Output;
use super::state::State;
use crate::kernel::Kernel;

pub struct Turn<'a> {
    pub began: Instant,
    pub desired: &'a mut Desired,
    pub state: &'a mut State,
    pub kernel: &'a mut dyn Kernel,
    pub output: &'a mut dyn FnMut(Output),
}

impl Turn<'_> {
    pub fn emit(&mut self, output: Output) {
        (self.output)(output);
    }

    pub fn publish_state(&mut self) {
        self.state.leaving = self.desired.routing.is_leaving();
        self.state.node_ports_closed = self.desired.node_ports_closed();
        self.state.has_closed_node_ports = self.desired.has_closed_node_ports();
        self.emit(Output::State(*self.state));
    }

    /// A standby that is ready relays too, through the writer's table, so that a hand-over refuses nobody.
    pub fn publish_relays(&mut self) {
        if !self.state.ready {
            return;
        }
        let updates = self.desired.relay_updates();
        if !updates.is_empty() {
            self.emit(Output::Relays(updates));
        }
    }

    /// Says that there is work for the kernel, in case that work never ends.
    pub fn begin_waiting(&mut self) {
        self.state.waiting_since.get_or_insert(self.began);
        self.publish_state();
    }
}
