//! What the events of a watch mean.

use bytes::Bytes;

use super::Watcher;
use super::messages::{Event, Output, Reading};
use crate::event::{Origin, Stamp};
use crate::routing::{Change, ObjectName};

impl<T> Watcher<T> {
    pub fn take_event(&mut self, event: Event<T>, stamp: Stamp) {
        // An earlier event in the same bytes may have ended the watch.
        let Some(watch) = &mut self.watch else { return };
        if let Some(list) = watch.list.take() {
            return self.take_initial_event(list, event, stamp.decoded);
        }
        match event {
            Event::Object(reading, encoded) => self.take_object(reading, encoded, stamp),
            Event::Deletion(name, version) => {
                self.objects.remove(&name);
                self.send_event(name, &version, None, stamp);
                self.advance(version);
            }
            Event::Bookmark(version) | Event::InitialEventsEnd(version) => self.advance(version),
        }
    }

    fn take_object(&mut self, reading: Reading<T>, encoded: Bytes, mut stamp: Stamp) {
        self.note_problems(&reading);
        // Otherwise the last version that made sense stays in force.
        if let Ok(object) = reading.object {
            stamp.trigger = reading.trigger.filter(|_| object.is_some());
            self.send_event(reading.name.clone(), &reading.version, object, stamp);
        }
        self.unhashed = Some((reading.name, encoded));
        self.advance(reading.version);
    }

    /// The watch has reached this version, which is all that a bookmark says.
    fn advance(&mut self, version: String) {
        let is_trusted = self.watch.as_ref().is_some_and(|w| w.trusted.is_none());
        if is_trusted || self.version.as_ref() != Some(&version) {
            self.note_current();
        }
        self.version = Some(version);
    }

    fn send_event(&mut self, name: ObjectName, version: &str, object: Option<T>, stamp: Stamp) {
        let origin = Origin {
            kind: self.kind.name,
            name: name.clone(),
            version: version.to_owned(),
            deleted: object.is_none(),
        };
        let change = match object {
            Some(object) => Change::Put(name, object),
            None => Change::Remove(name),
        };
        self.outputs
            .push_back(Output::Change(change, Some((origin, stamp))));
    }
}
