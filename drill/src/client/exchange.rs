//! One HTTP/1.1 connection, and what becomes of a request on it.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::iter;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, response};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use sluice_proto::drill::{Outcome, Traffic};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

/// Closes when it is dropped.
pub struct Link {
    sender: SendRequest<Empty<Bytes>>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

#[derive(Debug, PartialEq)]
pub struct Fault {
    pub outcome: Outcome,
    pub message: String,
    /// A reset, which is how a kernel answers data that no process has read.
    unread: bool,
}

impl Link {
    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Self, Fault> {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        Ok(Self {
            sender,
            _connection,
        })
    }

    /// Waits until it can take another request, or has ended.
    pub async fn is_open(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    /// Reads the response to its end. `head` keeps what had come before a fault or a timeout.
    pub async fn get(
        &mut self,
        request: Request<Empty<Bytes>>,
        head: &mut Option<response::Parts>,
    ) -> Result<(), Fault> {
        let (parts, mut body) = self.sender.send_request(request).await?.into_parts();
        *head = Some(parts);
        while body.frame().await.transpose()?.is_some() {}
        Ok(())
    }
}

impl Fault {
    pub fn timeout(patience: Duration) -> Self {
        Self {
            outcome: Outcome::Timeout,
            message: format!("no answer within {patience:?}"),
            unread: false,
        }
    }

    /// For a request on a kept-alive connection that got no byte back: whether the server's closing
    /// of the idle connection crossed it. A slow request that lasted longer was in the server's hands.
    pub fn crossed_a_close(&self, traffic: Traffic, lasted: Duration) -> bool {
        let crossing = Duration::from_millis(if self.unread { 1000 } else { 100 });
        self.outcome == Outcome::Reset && (traffic == Traffic::Persistent || lasted < crossing)
    }

    fn of(error: &(dyn Error + 'static), otherwise: Outcome) -> Self {
        let causes = || iter::successors(Some(error), |&cause| cause.source());
        let kind = causes().find_map(|cause| cause.downcast_ref().map(io::Error::kind));
        let unread = matches!(
            kind,
            Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
        );
        let outcome = match kind {
            _ if unread => Outcome::Reset,
            Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionAborted) => Outcome::Reset,
            Some(ErrorKind::ConnectionRefused) => Outcome::Refused,
            Some(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable) => {
                Outcome::Unreachable
            }
            Some(ErrorKind::TimedOut) => Outcome::Timeout,
            _ => otherwise,
        };
        Self {
            outcome,
            message: causes().last().unwrap_or(error).to_string(),
            unread,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::of(&error, Outcome::Invalid)
    }
}

impl From<hyper::Error> for Fault {
    fn from(error: hyper::Error) -> Self {
        let ended = error.is_incomplete_message() || error.is_canceled() || error.is_closed();
        match ended {
            true => Self::of(&error, Outcome::Reset),
            false => Self::of(&error, Outcome::Invalid),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_response_counts_only_when_it_is_whole() {
        for (reply, expected) in [
            (
                "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
                (None, true),
            ),
            ("HTTP/1.0 200 OK\r\n\r\nuntil the end", (None, true)),
            (
                "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok",
                (Some(Outcome::Reset), true),
            ),
            (
                "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n",
                (Some(Outcome::Reset), true),
            ),
            ("", (Some(Outcome::Reset), false)),
            ("SSH-2.0-server\r\n", (Some(Outcome::Invalid), false)),
        ] {
            let (ours, mut theirs) = tokio::io::duplex(1024);
            tokio::spawn(async move {
                theirs.read_u8().await?;
                theirs.write_all(reply.as_bytes()).await
            });
            let mut link = Link::over(ours).await.unwrap();
            let mut head = None;
            let fault = link.get(Request::default(), &mut head).await.err();
            assert_eq!(
                (fault.map(|f| f.outcome), head.is_some()),
                expected,
                "{reply}"
            );
        }
    }

    #[test]
    fn only_a_request_that_the_server_never_had_is_sent_again() {
        for (kind, traffic, millis, expected) in [
            (ErrorKind::UnexpectedEof, Traffic::Slow, 5, true),
            (ErrorKind::UnexpectedEof, Traffic::Slow, 500, false),
            (ErrorKind::ConnectionReset, Traffic::Slow, 500, true),
            (ErrorKind::ConnectionReset, Traffic::Slow, 1500, false),
            (ErrorKind::UnexpectedEof, Traffic::Persistent, 1500, true),
            (ErrorKind::TimedOut, Traffic::Persistent, 5, false),
        ] {
            let fault = Fault::from(io::Error::from(kind));
            let crossed = fault.crossed_a_close(traffic, Duration::from_millis(millis));
            assert_eq!(crossed, expected, "{kind} {traffic:?} {millis}");
        }
    }
}
