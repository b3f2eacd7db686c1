//! The node's conntrack entries: those that exist, or those that are made from now on.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use sluice_proto::admin::{self as api, FlowLine};
use sluice_proto::conntrack::Flow;
use sluice_proto::netlink::Family;

use super::query::FlowQuery;
use super::view;
use crate::kernel::Error;
use crate::kernel::flows::Conntrack;
use crate::kernel::new_flows::{Heard, NewFlows};

const MOST_FLOWS: usize = 10_000;
const HEARTBEAT: Duration = Duration::from_secs(1);

pub fn list(FlowQuery { endpoint, source }: FlowQuery) -> Result<api::Flows, Error> {
    let family = endpoint.or(source).map_or(Family::Ip, Family::of);
    let (mut open, mut closed, mut matching) = (Vec::new(), Vec::new(), 0);
    Conntrack::open()?.list(family, |flow| {
        let fits = |wanted: Option<_>, at: SocketAddr| wanted.is_none_or(|ip| at.ip() == ip);
        if !fits(endpoint, flow.reply_source) || !fits(source, flow.source) {
            return;
        }
        matching += 1;
        let list = if flow.closed { &mut closed } else { &mut open };
        list.extend((list.len() < MOST_FLOWS).then(|| to_api(flow)));
    })?;
    let flows: Vec<_> = open.into_iter().chain(closed).take(MOST_FLOWS).collect();
    Ok(api::Flows {
        omitted: matching - flows.len() as u64,
        flows,
    })
}

/// The first line comes once the kernel reports. The stream ends if the socket fails.
pub fn follow(source: IpAddr) -> Result<impl Stream<Item = FlowLine> + Send, Error> {
    let socket = NewFlows::from_source(source, HEARTBEAT)?;
    let rounds = stream::unfold(socket, |mut socket| async move {
        let round = move || Some((stream::iter(next(&mut socket).ok()?), socket));
        tokio::task::spawn_blocking(round).await.ok()?
    });
    Ok(stream::iter([listening()]).chain(rounds.flatten()))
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
        closed: flow.closed,
    }
}
