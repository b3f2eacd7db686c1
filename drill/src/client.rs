//! The client pod: it takes orders from one plugin, and reports each request. It decides nothing.

mod exchange;
mod target;
mod traffic;

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use sluice_proto::drill::{Order, PORT, Report, SILENCE, VERSION};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::time::timeout;

use self::traffic::{Generator, Reports};

/// The plugin connects once it sees that the pod runs, which can take a sidecar's start.
const WAIT_FOR_PLUGIN: Duration = Duration::from_secs(300);

pub async fn run() -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await?;
    let accepted = timeout(WAIT_FOR_PLUGIN, listener.accept()).await;
    let (stream, _) = accepted.context("no plugin has connected")??;
    drop(listener);
    stream.set_nodelay(true)?;
    let (input, output) = stream.into_split();
    let (reports, queue) = mpsc::unbounded_channel();
    reports.send(Report::Hello { version: VERSION })?;
    tokio::select! {
        outcome = obey(input, reports) => outcome,
        outcome = write(output, queue) => outcome,
    }
}

async fn obey(input: OwnedReadHalf, reports: Reports) -> Result<()> {
    let mut lines = BufReader::new(input).lines();
    let mut generator = None;
    loop {
        let line = timeout(SILENCE, lines.next_line()).await;
        let Some(line) = line.context("the plugin has gone silent")?? else {
            return Ok(());
        };
        let order = serde_json::from_str(&line).context("cannot read an order")?;
        match (order, &mut generator) {
            (Order::Time, generator) => {
                let time = Timestamp::now();
                reports.send(Report::Time { time })?;
                generator.iter().for_each(Generator::report_progress);
            }
            (Order::Start { plan }, None) => match Generator::start(*plan, reports.clone()).await {
                Ok(started) => generator = Some(started),
                Err(error) => reports.send(Report::Failed {
                    why: format!("{error:#}"),
                })?,
            },
            (Order::Dial { line }, Some(generator)) => generator.dial(line),
            (Order::Hold { line }, Some(generator)) => generator.hold(line),
            (Order::HangUp { line }, Some(generator)) => generator.hang_up(line),
            (Order::Direct { addresses }, Some(generator)) => generator.aim_at(addresses),
            (Order::Finish, Some(generator)) => generator.finish(),
            // The plugin has been told why the plan failed, and is about to hang up.
            (_, None) | (Order::Start { .. }, Some(_)) => {}
        }
    }
}

async fn write(mut output: OwnedWriteHalf, mut queue: UnboundedReceiver<Report>) -> Result<()> {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, 256).await > 0 {
        let mut text = Vec::new();
        for report in batch.drain(..) {
            serde_json::to_writer(&mut text, &report)?;
            text.push(b'\n');
        }
        output.write_all(&text).await?;
    }
    Ok(())
}
