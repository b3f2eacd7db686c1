//! The one way into the loop.

use sluice_engine::event::{Origin, Stamp};
use sluice_engine::routing::Update;
use sluice_engine::sync::{Engine, Event};
use tokio::sync::{mpsc, oneshot};

/// A full queue makes the watches wait, which bounds memory under any burst.
pub const LENGTH: usize = 256;

#[expect(clippy::large_enum_variant, reason = "nearly all are events")]
pub enum Message {
    Event(Event),
    /// Runs after the commit of the events that came before it.
    Read(Box<dyn FnOnce(&Engine) + Send>),
    /// Another proxy serves: delete the tables, and exit.
    Retire,
}

#[derive(Clone)]
pub struct Queue(mpsc::Sender<Message>);

const NEVER_ENDS: &str = "the loop never ends";

impl Queue {
    pub fn new() -> (Self, mpsc::Receiver<Message>) {
        let (sender, receiver) = mpsc::channel(LENGTH);
        (Self(sender), receiver)
    }

    pub async fn send(&self, message: Message) {
        self.0.send(message).await.expect(NEVER_ENDS);
    }

    pub async fn update(&self, update: Update, source: Option<(Origin, Stamp)>) {
        self.send(Message::Event(Event::Update(update, source)))
            .await;
    }

    /// For a thread without a runtime.
    pub fn send_blocking(&self, event: Event) {
        let sent = self.0.blocking_send(Message::Event(event));
        sent.expect(NEVER_ENDS);
    }

    /// Has the loop run `read`, which holds up every change meanwhile. For a thread without a runtime.
    pub fn read_blocking<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> T {
        let (sender, answer) = oneshot::channel();
        let message = Message::Read(Box::new(|engine| drop(sender.send(read(engine)))));
        self.0.blocking_send(message).expect(NEVER_ENDS);
        answer.blocking_recv().expect(NEVER_ENDS)
    }
}
