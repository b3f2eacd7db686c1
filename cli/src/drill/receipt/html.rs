//! The receipt as one page, with no script and nothing to fetch.

use itertools::Itertools;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::format::{Pod, Receipt, Tally, Window};
use super::rows::{DIRECT, RETIRED_HEADER, TALLY_HEADER};
use super::{lanes, words};
use crate::clock::seconds;
use crate::summary::{count, duration, reason};
use crate::terminal::escape;

const STYLE: &str = include_str!("page.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";

/// The JSON has all.
const MOST_ROWS: usize = 500;

/// Maud escapes markup, and [`escape`] the characters that hide or reorder text.
pub fn render(receipt: &Receipt) -> String {
    let verdict = receipt.verdict();
    let headline = escape(&receipt.headline());
    let tallies = receipt.traffic.iter().map(Tally::cells).collect_vec();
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
                @for pod in &receipt.pods { (events(receipt, pod)) }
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

fn events(receipt: &Receipt, pod: &Pod) -> Markup {
    let exactly = |at| Window {
        earliest: at,
        latest: at,
    };
    let mut events = Vec::new();
    for (at, what) in [
        (pod.ready, "ready"),
        (pod.deleted, "deleted"),
        (pod.gone, "gone from the API"),
    ] {
        events.extend(at.map(|at| (exactly(at), what.to_owned())));
    }
    for listing in &pod.listings {
        let what = format!("slice: {}", words::listing(listing.conditions));
        events.push((exactly(listing.at), what));
    }
    for one in &pod.routing {
        let verb = if one.routed { "sends" } else { "stops sending" };
        let what = format!("{} {verb} to it ({})", one.node, reason(one.reason));
        events.push((one.at, what));
    }
    events.extend(pod.signal.map(|at| (at, "termination signal".to_owned())));
    for exit in &pod.exits {
        let how = if exit.forced { "is killed" } else { "exits" };
        let what = format!("{} {how} with code {}", exit.container, exit.code);
        events.push((exit.at, what));
    }
    events.sort_by_key(|(at, _)| at.middle());
    let row = |(at, what): (Window, String)| {
        let uncertainty = seconds(at.earliest, at.latest) / 2.0;
        let doubt = (uncertainty > 0.0).then(|| format!("± {}", duration(uncertainty)));
        vec![receipt.moment(at.middle()), doubt.unwrap_or_default(), what]
    };
    let rows = events.into_iter().map(row).collect_vec();
    let addresses = pod.addresses.iter().join(", ");
    let node = pod.node.as_deref().unwrap_or("no node");
    let about = format!("{addresses} on {node}, UID {}", pod.uid);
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
