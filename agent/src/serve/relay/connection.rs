//! Joins a client to a frontend, so that each side learns how the other has ended.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use rustix::io::Errno;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::WriteHalf;
use tokio::time::timeout;

/// For each direction, while bytes are on their way.
const BUFFER: usize = 32 << 10;
const DIAL: Duration = Duration::from_secs(30);
/// How long the last bytes of a side that has reset may take to reach the other.
const LAST_BYTES: Duration = Duration::from_secs(1);
/// Finds a peer that has gone in silence, which would hold descriptors for ever.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub fn configure(socket: &Socket) -> io::Result<()> {
    // Unless both sides finish, closing resets, also when the agent is killed.
    // Otherwise a transfer that was cut would look complete.
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))
}

/// After an error, both sides get a reset.
pub async fn relay(mut client: TcpStream, frontend: SocketAddr) -> io::Result<()> {
    let mut server = timeout(DIAL, dial(frontend)).await??;
    copy_both_ways(&mut client, &mut server).await?;
    // The kernel may still have bytes to deliver.
    SockRef::from(&client).set_linger(None)?;
    SockRef::from(&server).set_linger(None)
}

/// A refusal shows with the first read. `TcpSocket::connect` would also fail for a server that has
/// answered and reset before this task wakes, and lose that answer.
async fn dial(frontend: SocketAddr) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(frontend), Type::STREAM, None)?;
    configure(&socket)?;
    socket.set_nonblocking(true)?;
    match socket.connect(&frontend.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
        _ => {}
    }
    let stream = TcpStream::from_std(socket.into())?;
    stream.writable().await?;
    Ok(stream)
}

/// Why one direction has ended.
enum End {
    Finished,
    CannotRead(io::Error),
    CannotWrite(io::Error),
}

async fn copy_both_ways(client: &mut TcpStream, server: &mut TcpStream) -> io::Result<()> {
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let (client, server) = (from_client.as_ref(), from_server.as_ref());
    let up = pin!(copy(client, to_server));
    let down = pin!(copy(server, to_client));
    let (first, from, to, rest) = match select(up, down).await {
        Either::Left((end, down)) => (end, client, server, down),
        Either::Right((end, up)) => (end, server, client, up),
    };
    let written = match first {
        End::Finished => finish(to),
        End::CannotRead(error) => return Err(error),
        End::CannotWrite(error) => Err(error),
    };
    if written.is_err() {
        // A server may answer and reset while its client still sends, as it does with a 401.
        let _ = timeout(LAST_BYTES, rest).await;
        return written;
    }
    tokio::select! {
        biased;
        end = rest => match end {
            End::Finished => finish(from),
            End::CannotRead(error) | End::CannotWrite(error) => Err(error),
        },
        // Nothing reads from that side any more, so nothing else would see its reset.
        _ = from.ready(Interest::ERROR) => Err(ErrorKind::ConnectionReset.into()),
    }
}

fn finish(stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).shutdown(Shutdown::Write)
}

async fn copy(from: &TcpStream, mut to: WriteHalf<'_>) -> End {
    loop {
        let bytes = match read(from).await {
            Ok(bytes) if bytes.is_empty() => return End::Finished,
            Ok(bytes) => bytes,
            Err(error) => return End::CannotRead(error),
        };
        if let Err(error) = to.write_all(&bytes).await {
            return End::CannotWrite(error);
        }
    }
}

/// An idle connection holds no buffer.
async fn read(from: &TcpStream) -> io::Result<Vec<u8>> {
    loop {
        from.readable().await?;
        let mut bytes = Vec::with_capacity(BUFFER);
        match from.try_read_buf(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome.map(|_| bytes),
        }
    }
}
