//! The page's picture: a lane for each pod, and a mark for each failure.

use itertools::Itertools;
use jiff::Timestamp;
use maud::{Markup, html};
use sluice_proto::drill::{Outcome, Traffic};

use super::format::{Operation, Pod, Receipt, Role, Window};
use super::words;
use crate::clock::seconds;
use crate::summary::reason;
use crate::terminal::escape;

const WIDTH: f64 = 1120.0;
const LEFT: f64 = 230.0;
const RIGHT: f64 = 14.0;
const TOP: f64 = 26.0;
const HEIGHT: f64 = 50.0;
const LONGEST_NAME: usize = 30;

struct Scale<'a> {
    receipt: &'a Receipt,
    span: f64,
}

pub fn draw(receipt: &Receipt) -> Markup {
    let span = seconds(receipt.started, receipt.ended).max(1.0);
    let scale = Scale { receipt, span };
    let operations = receipt.operations.iter();
    let by_pod = operations.into_group_map_by(|o| o.pod.as_deref());
    let pods = receipt.pods.iter().sorted_by_key(|pod| {
        let is_old = pod.role == Role::Old;
        let deleted = pod.deleted.filter(|_| is_old);
        (!is_old, deleted.unwrap_or(Timestamp::MAX), pod.addressed)
    });
    let mut rows = pods.map(Some).collect_vec();
    if by_pod.contains_key(&None) {
        rows.push(None);
    }
    let bottom = TOP + HEIGHT * rows.len() as f64;
    html! {
        svg.timeline role="img" aria-label="A lane for each pod, and a mark for each failure"
            viewBox={ "0 0 " (WIDTH) " " (bottom) } {
            (scale.axis(bottom))
            @for (row, pod) in rows.iter().enumerate() {
                @let uid = pod.map(|pod| &*pod.uid);
                g.lane transform={ "translate(0 " (TOP + HEIGHT * row as f64) ")" } {
                    line.rule x1="0" x2=(WIDTH) {}
                    (label(*pod))
                    @if let Some(pod) = pod { (scale.life(pod)) }
                    (scale.requests(by_pod.get(&uid).map_or(&[], Vec::as_slice)))
                    (scale.failures(uid))
                }
            }
        }
    }
}

pub fn legend() -> Markup {
    let bar = |class| html! { rect class=(class) y="3" width="18" height="10" {} };
    let entries = [
        (bar("ready"), "ready in the slices"),
        (bar("draining"), "terminating, and serving"),
        (bar("unusable"), "not serving"),
        (
            html! { path.accepted d="M3 4v8M7 4v8M11 4v8M15 4v8" {} },
            "accepted requests",
        ),
        (html! { path.slow d="M0 8h18" {} }, "a slow request"),
        (html! { path.deleted d="M9 0v16" {} }, "deletion"),
        (
            html! { path.routing d=(triangle(9.0, 12.0)) {} },
            "a node's routing changes",
        ),
        (html! { circle.signal cx="9" cy="8" r="4" {} }, "signal"),
        (bar("exit"), "exit"),
        (bar("exit forced"), "forced exit"),
        (html! { path.failure d=(cross(9.0, 8.0)) {} }, "failure"),
    ];
    html! {
        p.legend {
            @for (mark, name) in entries { span { svg viewBox="0 0 18 16" aria-hidden="true" { (mark) } (name) } }
        }
    }
}

fn label(pod: Option<&Pod>) -> Markup {
    let Some(pod) = pod else {
        return html! { text y="22" { "pod unknown" } };
    };
    let role = match pod.role {
        Role::Old => "old",
        Role::New => "new",
        Role::Other => "other",
    };
    let address = pod.addresses.first().map(ToString::to_string);
    let parts = [Some(role.to_owned()), address, pod.node.clone()];
    let about = parts.into_iter().flatten().join(" · ");
    html! {
        text y="22" { title { (escape(&pod.name)) } (shorten(&pod.name)) }
        text.faint y="38" { (shorten(&about)) }
    }
}

/// Pods' names differ at the end.
fn shorten(text: &str) -> String {
    let letters = escape(text).chars().collect_vec();
    match letters.len().checked_sub(LONGEST_NAME) {
        None | Some(0) => letters.iter().collect(),
        Some(excess) => ['…'].iter().chain(&letters[excess + 1..]).collect(),
    }
}

impl Scale<'_> {
    fn x(&self, at: Timestamp) -> f64 {
        self.at_second(seconds(self.receipt.started, at))
    }

    fn at_second(&self, second: f64) -> f64 {
        let x = LEFT + (second / self.span).clamp(0.0, 1.0) * (WIDTH - LEFT - RIGHT);
        (x * 10.0).round() / 10.0
    }

    fn axis(&self, bottom: f64) -> Markup {
        let decade = 10_f64.powf((self.span / 10.0).log10().floor()).max(1.0);
        let steps = [1.0, 2.0, 5.0, 10.0].map(|factor| factor * decade);
        let step = steps.into_iter().find(|step| self.span / step <= 12.0);
        let step = step.unwrap_or(self.span);
        let zero = seconds(self.receipt.started, self.receipt.rollout.began);
        let ticks = (0..=12).map(|n| f64::from(n) * step);
        let ticks = ticks.filter(|tick| zero + tick <= self.span);
        html! {
            @for tick in ticks {
                @let x = self.at_second(zero + tick);
                line.rule x1=(x) x2=(x) y1=(TOP - 6.0) y2=(bottom) {}
                text.faint x=(x) y="14" text-anchor="middle" {
                    @if tick == 0.0 { "roll" } @else { (tick) " s" }
                }
            }
        }
    }

    fn bar(&self, class: &str, at: Window, y: f64, about: &str) -> Markup {
        let x = self.x(at.earliest);
        let end = self.x(at.latest);
        html! {
            rect class=(class) x=(x) y=(y) width=(format!("{:.1}", (end - x).max(3.0))) height="10" {
                (self.title(at.earliest, about))
            }
        }
    }

    fn title(&self, at: Timestamp, about: &str) -> Markup {
        html! { title { (self.receipt.moment(at)) ": " (escape(about)) } }
    }

    fn life(&self, pod: &Pod) -> Markup {
        let changes = pod.listings.iter().skip(1).map(|next| next.at);
        let ends = changes.chain([self.receipt.ended]);
        // Of a thousand nodes, those that share a spot get one mark.
        let spot = |at: Window| self.x(at.middle()).round().to_bits();
        let routing = pod.routing.iter().unique_by(|one| spot(one.at));
        html! {
            @for (listing, latest) in pod.listings.iter().zip(ends) {
                @if let Some(conditions) = listing.conditions {
                    @let class = match (conditions.ready, conditions.serving && conditions.terminating) {
                        (true, _) => "ready",
                        (false, true) => "draining",
                        (false, false) => "unusable",
                    };
                    (self.bar(class, Window { earliest: listing.at, latest }, 14.0, &words::listing(listing.conditions)))
                }
            }
            @for exit in &pod.exits {
                @let class = if exit.forced { "exit forced" } else { "exit" };
                (self.bar(class, exit.at, 14.0, &format!("{} ends with code {}", exit.container, exit.code)))
            }
            @if let Some(at) = pod.deleted {
                path.deleted d={ "M" (self.x(at)) " 4v42" } { (self.title(at, "deleted")) }
            }
            @for one in routing {
                path.routing d=(triangle(self.x(one.at.middle()), 13.0)) {
                    (self.title(one.at.middle(), &format!("{}: {}", one.node, reason(one.reason))))
                }
            }
            @if let Some(at) = pod.signal.map(Window::middle) {
                circle.signal cx=(self.x(at)) cy="19" r="4" { (self.title(at, "termination signal")) }
            }
        }
    }

    fn requests(&self, operations: &[&Operation]) -> Markup {
        let (slow, quick): (Vec<&Operation>, Vec<_>) =
            operations.iter().partition(|o| o.traffic == Traffic::Slow);
        let routed = quick.iter().filter(|o| o.traffic != Traffic::Direct);
        let accepted = routed.filter(|o| o.outcome == Outcome::Accepted);
        let ticks = accepted.map(|o| format!("M{:.0} 27v8", self.x(o.ended)));
        let ticks = ticks.unique().join("");
        let stretch = |o: &&Operation| {
            let from = self.x(o.started);
            let to = self.x(o.ended);
            format!("M{from} 41H{:.1}", (to - 2.0).max(from + 1.0))
        };
        html! {
            path.accepted d=(ticks) {}
            path.slow d=(slow.iter().map(stretch).join("")) {}
        }
    }

    fn failures(&self, uid: Option<&str>) -> Markup {
        let failures = self.receipt.failures.iter();
        let own = failures.filter(|f| f.operation.pod.as_deref() == uid);
        html! {
            @for failure in own {
                @let operation = &failure.operation;
                // A slow one fails at its end, and any other when it was sent.
                @let (at, y) = match operation.traffic {
                    Traffic::Slow => (operation.ended, 41.0),
                    _ => (operation.started, 31.0),
                };
                a href={ "#operation-" (operation.id) } {
                    path.failure.direct[!operation.counts_as_failure()] d=(cross(self.x(at), y)) {
                        title { (escape(&self.receipt.describe(failure))) }
                    }
                }
            }
        }
    }
}

fn triangle(x: f64, y: f64) -> String {
    format!("M{x} {y}l-4 -8h8z")
}

fn cross(x: f64, y: f64) -> String {
    format!("M{x} {y}m-4 -4l8 8m0 -8l-8 8")
}
