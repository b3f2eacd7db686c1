//! The node's conntrack entries: those that exist, or those that are made from now on.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use sluice_proto::admin::{self as api, FlowLine};
use sluice_proto::conntrack::{Flow, State};
use sluice_proto::netlink::Family;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::query::FlowQuery;
use super::view;
use crate::kernel::Error;
use crate::kernel::flows::Conntrack;
use crate::kernel::new_flows::{Heard, NewFlows};

const MOST_FLOWS: usize = 10_000;
const HEARTBEAT: Duration = Duration::from_secs(1);

pub fn list(conntrack: &mut Conntrack, query: FlowQuery) -> Result<api::Flows, Error> {
    let FlowQuery { endpoint, source } = query;
    let family = endpoint.or(source).map_or(Family::Ip, Family::of);
    let mut open = Vec::new();
    let mut closed = Vec::new();
    let mut matching = 0;
    conntrack.list(family, |flow| {
        let fits = |wanted: Option<_>, at: SocketAddr| wanted.is_none_or(|ip| at.ip() == ip);
        if !fits(endpoint, flow.reply_source) || !fits(source, flow.source) {
            return;
        }
        matching += 1;
        let list = match flow.state {
            State::Open => &mut open,
            _ => &mut closed,
        };
        if list.len() < MOST_FLOWS {
            list.push(to_api(flow));
        }
    })?;
    closed.truncate(MOST_FLOWS - open.len());
    open.append(&mut closed);
    Ok(api::Flows {
        omitted: matching - open.len() as u64,
        flows: open,
    })
}

/// The first lines come once the kernel reports. The stream ends if the socket fails.
///
/// The socket outlives a reader that hangs up by up to a heartbeat, and keeps its `place` as long.
pub fn follow(
    source: IpAddr,
    place: OwnedSemaphorePermit,
) -> Result<impl Stream<Item = Vec<FlowLine>> + Send, Error> {
    let mut socket = NewFlows::from_source(source, HEARTBEAT)?;
    let (sender, mut rounds) = mpsc::channel(1);
    let listen = move || {
        while let Ok(lines) = next(&mut socket) {
            if sender.blocking_send(lines).is_err() {
                break;
            }
        }
        drop(socket);
        drop(place);
    };
    let thread = std::thread::Builder::new().name("flows".to_owned());
    thread.spawn(listen)?;
    let rounds = stream::poll_fn(move |context| rounds.poll_recv(context));
    Ok(stream::iter([vec![listening()]]).chain(rounds))
}

fn next(socket: &mut NewFlows) -> Result<Vec<FlowLine>, Error> {
    let mut lines = Vec::new();
    let heard = socket.read(|flow| {
        let (time, flow) = (Timestamp::now(), to_api(flow));
        lines.push(FlowLine::Flow { time, flow });
    });
    match heard? {
        Heard::Flows => {}
        Heard::Overrun => lines.push(FlowLine::Missed),
        Heard::Nothing => lines.push(listening()),
    }
    Ok(lines)
}

fn listening() -> FlowLine {
    let time = Timestamp::now();
    FlowLine::Listening { time }
}

fn to_api(flow: &Flow<'_>) -> api::Flow {
    api::Flow {
        protocol: view::protocol(flow.protocol),
        source: flow.source,
        destination: flow.destination,
        endpoint: flow.reply_source,
        replied: flow.replied,
        masqueraded_as: Some(flow.reply_destination).filter(|seen| *seen != flow.source),
        closing: matches!(flow.state, State::ClosedByClient | State::Closing),
        closed: flow.state == State::Closed,
    }
}
