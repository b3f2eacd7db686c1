//! Control planes take seconds to start, so tests take turns with them.
//!
//! A proxy sees every Service of its cluster. Tests that shared a control plane
//! at the same time would show in each other's tables and metrics.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use serde_json::json;

use super::control_plane::ControlPlane;
use crate::api::Resource;
use crate::wait::eventually;

static IDLE: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

/// The sole use of a control plane that holds only what a new one holds.
pub struct Lease {
    plane: Option<ControlPlane>,
    reusable: bool,
}

impl Lease {
    /// For tests that write nothing but the kinds of [`Resource`].
    pub fn pooled() -> Self {
        let idle = IDLE.lock().expect("a sound pool").pop();
        Self {
            plane: Some(
                idle.inspect(wipe)
                    .unwrap_or_else(|| ControlPlane::start(&[])),
            ),
            reusable: true,
        }
    }

    /// For tests that reconfigure, stop, damage or fill the control plane.
    pub fn private(api_server_flags: &[&str]) -> Self {
        Self {
            plane: Some(ControlPlane::start(api_server_flags)),
            reusable: false,
        }
    }
}

fn wipe(plane: &ControlPlane) {
    // The link to the last bed goes when the kernel has dismantled that bed's LAN.
    eventually("the last bed to be gone", || {
        !plane.netns.ip("link show").contains("eth0")
    });
    for resource in Resource::ALL {
        for object in plane.api.list(resource) {
            let (path, metadata) = (resource.path_of(&object), &object["metadata"]);
            if metadata["name"] == "kubernetes" {
                continue;
            }
            plane.api.delete(&path);
            if metadata["finalizers"].is_array() {
                plane
                    .api
                    .patch(&path, &json!({"metadata": {"finalizers": null}}));
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(plane) = self.plane.take() else {
            return;
        };
        let running = plane.api_server.exit_status().is_none();
        if self.reusable && running {
            IDLE.lock().expect("a sound pool").push(plane);
        }
    }
}

impl Deref for Lease {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        self.plane.as_ref().expect("held until the drop")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut ControlPlane {
        self.plane.as_mut().expect("held until the drop")
    }
}
