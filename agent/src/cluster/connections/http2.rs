//! One HTTP/2 connection, with pings.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sluice_client::connect::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::ping;

/// The most that waits in memory for a watch that is held back. It lets a list come at 10 MB/s
/// over a round trip of 100 ms.
const STREAM_WINDOW: u32 = 1 << 20;

/// More than all streams can take, so that those which are held back starve no other.
const CONNECTION_WINDOW: u32 = 64 * STREAM_WINDOW;

const BYTES_PER_TURN: usize = 32 << 10;

pub type Sender = SendRequest<Full<Bytes>>;

pub async fn start(stream: Stream) -> hyper::Result<Sender> {
    let (sender, connection) = Builder::new(TokioExecutor::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .timer(ping::Timer)
        .keep_alive_interval(ping::INTERVAL)
        .keep_alive_timeout(ping::TIMEOUT)
        .keep_alive_while_idle(true)
        .handshake(TokioIo::new(Paced { stream, read: 0 }))
        .await?;
    // Its error reaches every request and body.
    tokio::spawn(connection);
    Ok(sender)
}

/// Lets the other tasks decode what has been read. Otherwise each list would first fill its
/// window, and the heap would stay that large.
struct Paced {
    stream: Stream,
    /// Since the last turn of the others.
    read: usize,
}

impl AsyncRead for Paced {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.read >= BYTES_PER_TURN {
            self.read = 0;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let before = buffer.filled().len();
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        self.read = match outcome {
            Poll::Ready(_) => self.read + buffer.filled().len() - before,
            Poll::Pending => 0,
        };
        outcome
    }
}

impl AsyncWrite for Paced {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests;
