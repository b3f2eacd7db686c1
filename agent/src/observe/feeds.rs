//! How current the agent's copy of each kind of object is.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use prometheus::IntCounter;

use super::registry::Registry;

/// The state of contact about one resource.
#[derive(Clone, Copy)]
struct Contact {
    /// When the API server last spoke. `None` if it has no such resource.
    heard: Option<Instant>,
    lost: bool,
}

type Heard = Arc<Mutex<Contact>>;

pub struct Feeds {
    registry: Registry,
    heard: Mutex<Vec<(&'static str, Heard)>>,
}

impl Feeds {
    pub(super) fn new(registry: &Registry) -> Self {
        Self {
            registry: registry.clone(),
            heard: Mutex::default(),
        }
    }

    /// Call it once for each resource.
    pub fn feed(&self, resource: &'static str) -> Feed {
        let registry = self.registry.with("resource", resource);
        let feed = Feed {
            errors: registry.counter("sluice_api_errors_total", "Lists and watches that failed."),
            lists: registry.counter("sluice_api_lists_total", "Lists that were begun."),
            heard: Arc::new(Mutex::new(Contact {
                heard: Some(Instant::now()),
                lost: true,
            })),
        };
        let mut feeds = self.heard.lock().unwrap();
        feeds.push((resource, feed.heard.clone()));
        feed
    }

    /// In seconds, by resource.
    pub fn data_ages(&self) -> BTreeMap<String, f64> {
        let age = |contact: &Heard| {
            let heard = contact.lock().unwrap().heard;
            heard.map_or(0.0, |at| at.elapsed().as_secs_f64())
        };
        let feeds = self.heard.lock().unwrap();
        feeds
            .iter()
            .map(|(resource, heard)| ((*resource).to_owned(), age(heard)))
            .collect()
    }

    /// The resources whose list or watch has failed, and has not been resumed.
    pub fn unwatched(&self) -> Vec<String> {
        let feeds = self.heard.lock().unwrap();
        let lost = feeds
            .iter()
            .filter(|(_, contact)| contact.lock().unwrap().lost);
        lost.map(|(resource, _)| (*resource).to_owned()).collect()
    }

    pub(super) fn copy_ages(&self, copies: &Registry) {
        let help = "Time since a list or a watch showed the data to be current. Under 150 s on a quiet watch.";
        for (resource, age) in self.data_ages() {
            let copies = copies.with("resource", &resource);
            copies.seconds("sluice_data_age_seconds", help).set(age);
        }
    }
}

/// The metrics of one resource's lists and watches.
pub struct Feed {
    errors: IntCounter,
    pub lists: IntCounter,
    heard: Heard,
}

impl Feed {
    pub fn heard(&self) {
        *self.heard.lock().unwrap() = Contact {
            heard: Some(Instant::now()),
            lost: false,
        };
    }

    pub fn failed(&self) {
        self.errors.inc();
        self.heard.lock().unwrap().lost = true;
    }

    /// The cluster lacks the resource, so there is no data to grow old.
    pub fn give_up(&self) {
        *self.heard.lock().unwrap() = Contact {
            heard: None,
            lost: false,
        };
    }
}
