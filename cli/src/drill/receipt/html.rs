//! The receipt as one page, with no script and nothing to fetch.

use itertools::Itertools;
use jiff::Timestamp;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::format::{Lane, Receipt};
use super::rows::{DIRECT, RETIRED_HEADER, TALLY_HEADER};
use super::{lanes, words};
use crate::clock::Window;
use crate::summary::{count, duration, reason};
use crate::terminal::escape;

const STYLE: &str = include_str!("page.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// The JSON has all.
const MOST_ROWS: usize = 500;

/// Maud escapes markup, and [`escape`] the characters that hide or reorder text.
pub fn render(receipt: &Receipt) -> String {
    let (verdict, headline) = (receipt.verdict(), escape(&receipt.headline()));
    let tallies = receipt
        .traffic
        .iter()
        .map(|tally| tally.cells())
        .collect_vec();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (verdict) ": " (headline) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                p.faint { "Sluice drill receipt" }
                h1 { span.verdict.passed[receipt.passed].inconclusive[receipt.inconclusive] { (verdict) } " " (headline) }
                (pairs(&receipt.results()))
                h2 { "Timeline" }
                div.wide { (lanes::draw(receipt)) }
                (lanes::legend())
                h2 { "Advice" }
                (pairs(&receipt.advice_rows()))
                (list(&receipt.advice.notes))
                (failures(receipt))
                h2 { "Requests" }
                (table(&TALLY_HEADER, &tallies))
                @if receipt.settings.direct { p.faint { (DIRECT) } }
                h2 { "Pods" }
                (table(&RETIRED_HEADER, &receipt.retired_rows()))
                p.faint { "The times after a deletion count from it." }
                @for lane in &receipt.pods { (events(receipt, lane)) }
                h2 { "Circumstances" }
                (pairs(&receipt.circumstances()))
                (list(&receipt.caveats))
                h2 { "The clean-up's steps" }
                (list(&receipt.rollout.clean_up))
            }
        }
    };
    page.into_string()
}

fn failures(receipt: &Receipt) -> Markup {
    html! {
        @if !receipt.failures.is_empty() { h2 { "Failures" } }
        @for (title, failures) in receipt.causes() {
            h3 { (title) " " span.faint { (count(failures.len(), "request")) } }
            p { b { "Next: " } (escape(&failures[0].next)) }
            ul.failures {
                @for failure in &failures {
                    li id={ "operation-" (failure.operation.id) } {
                        (escape(&receipt.describe(failure)))
                        div.faint { (escape(&failure.evidence.join("; "))) }
                    }
                }
            }
        }
    }
}

fn events(receipt: &Receipt, lane: &Lane) -> Markup {
    let moments = [
        (lane.ready, "ready"),
        (lane.deleted, "deleted"),
        (lane.gone, "gone from the API"),
    ];
    let exactly = |at: Timestamp, what: String| (Window::exactly(at), what);
    let moments = moments
        .into_iter()
        .filter_map(|(at, what)| Some(exactly(at?, what.to_owned())));
    let listings = lane
        .listings
        .iter()
        .map(|one| exactly(one.at, format!("slice: {}", words::listing(one.conditions))));
    let routing = lane.routing.iter().map(|one| {
        let verb = if one.routed { "sends" } else { "stops sending" };
        (
            one.at,
            format!("{} {verb} to it ({})", one.node, reason(one.reason)),
        )
    });
    let signal = lane.signal.map(|at| (at, "termination signal".to_owned()));
    let exits = lane.exits.iter().map(|exit| {
        let how = if exit.forced { "is killed" } else { "exits" };
        (
            exit.at,
            format!("{} {how} with code {}", exit.container, exit.code),
        )
    });
    let all = itertools::chain!(moments, listings, routing, signal, exits);
    let row = |(at, what): (Window, String)| {
        let doubt = (at.earliest < at.latest).then(|| format!("± {}", duration(at.uncertainty())));
        vec![receipt.moment(at.middle()), doubt.unwrap_or_default(), what]
    };
    let rows = all
        .sorted_by_key(|(at, _)| at.middle())
        .map(row)
        .collect_vec();
    let pod = &lane.pod;
    let about = format!(
        "{} on {}, UID {}",
        pod.addresses.iter().join(", "),
        pod.node.as_deref().unwrap_or("no node"),
        pod.uid
    );
    html! {
        details {
            summary { (escape(&pod.name)) " " span.faint { (escape(&about)) } }
            (table(&["Time", "", "Event"], &rows))
        }
    }
}

fn pairs(rows: &[(&str, String)]) -> Markup {
    html! { dl { @for (name, value) in rows { dt { (name) } dd { (escape(value)) } } } }
}

fn list(items: &[String]) -> Markup {
    html! { @if !items.is_empty() { ul { @for item in items { li { (escape(item)) } } } } }
}

fn table(header: &[&str], rows: &[Vec<String>]) -> Markup {
    html! {
        div.wide {
            table {
                tr { @for title in header { th scope="col" { (title) } } }
                @for row in rows.iter().take(MOST_ROWS) { tr { @for cell in row { td { (escape(cell)) } } } }
            }
        }
        @if rows.len() > MOST_ROWS { p.faint { "and " (rows.len() - MOST_ROWS) " more, which the JSON has" } }
    }
}
