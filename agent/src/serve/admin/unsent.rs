//! Bounds the memory of the large answers that their clients have not read yet.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{sleep, timeout};

use super::text::{MOST_BYTES, Text};

const CHUNK_BYTES: usize = 16 << 10;
/// How long a client may read nothing.
const PATIENCE: Duration = Duration::from_secs(10);
/// The same while another answer waits for room.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);
const WAIT_FOR_ROOM: Duration = Duration::from_secs(3);

/// It has room for the largest answer, or for several smaller ones.
pub struct Unsent {
    room: Arc<Semaphore>,
    room_is_wanted: watch::Sender<bool>,
}

/// A text that counts against the room until it is dropped.
pub struct Answer {
    text: Text,
    _room: OwnedSemaphorePermit,
    room_is_wanted: watch::Receiver<bool>,
}

impl Unsent {
    pub fn new() -> Self {
        Self {
            room: Arc::new(Semaphore::new(MOST_BYTES)),
            room_is_wanted: watch::Sender::new(false),
        }
    }

    /// `None` if clients that keep reading take too long to make room.
    pub async fn admit(&mut self, text: Text) -> Option<Answer> {
        let bytes = u32::try_from(text.bytes().len()).expect("a text is far below 4 GiB");
        let is_full = self.room.available_permits() < text.bytes().len();
        self.room_is_wanted.send_replace(is_full);
        let room = timeout(WAIT_FOR_ROOM, self.room.clone().acquire_many_owned(bytes)).await;
        self.room_is_wanted.send_replace(false);
        Some(Answer {
            text,
            _room: room.ok()?.expect("the semaphore is never closed"),
            room_is_wanted: self.room_is_wanted.subscribe(),
        })
    }
}

impl Answer {
    pub fn length(&self) -> usize {
        self.text.bytes().len()
    }

    /// The stream ends early if it is left unread for too long.
    pub fn into_chunks(self) -> impl Stream<Item = Bytes> + Send {
        let (sender, mut chunks) = mpsc::channel(1);
        // A connection whose client does not read is not polled, and so could not give up.
        tokio::spawn(self.send(sender));
        stream::poll_fn(move |context| chunks.poll_recv(context))
    }

    async fn send(mut self, sender: mpsc::Sender<Bytes>) {
        for chunk in self.text.bytes().chunks(CHUNK_BYTES) {
            tokio::select! {
                biased;
                place = sender.reserve() => match place {
                    Ok(place) => place.send(Bytes::copy_from_slice(chunk)),
                    Err(_hung_up) => return,
                },
                () = lose_patience(&mut self.room_is_wanted) => return,
            }
        }
    }
}

async fn lose_patience(room_is_wanted: &mut watch::Receiver<bool>) {
    sleep(SHORT_PATIENCE).await;
    let wanted = room_is_wanted.wait_for(|&wanted| wanted);
    let _ = timeout(PATIENCE - SHORT_PATIENCE, wanted).await;
}
