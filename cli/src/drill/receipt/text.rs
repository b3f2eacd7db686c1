//! The receipt in a terminal.

use itertools::Itertools;

use super::format::{Receipt, Tally};
use super::rows::{DIRECT, RETIRED_HEADER, TALLY_HEADER};
use crate::summary::count;
use crate::terminal::{Page, Report, Span, Tone};

impl Report for Receipt {
    fn add_to(&self, page: &mut Page) {
        let tone = match (self.passed, self.inconclusive) {
            (true, _) => Tone::Good,
            (false, true) => Tone::Warning,
            (false, false) => Tone::Bad,
        };
        let verdict = tone.on(format!("{}: {}", self.verdict(), self.headline()));
        page.line(verdict.clone());
        pairs(page, &[self.results(), self.circumstances()].concat());

        let tallies = self.traffic.iter().map(Tally::cells).collect();
        table(page, &TALLY_HEADER, tallies);
        if self.settings.direct {
            page.line(Tone::Faint.on(DIRECT));
        }
        table(page, &RETIRED_HEADER, self.retired_rows());

        for (title, failures) in self.causes() {
            page.gap();
            page.line(Tone::Bad.on(format!("{title} ({})", count(failures.len(), "request"))));
            page.line(format!("  {}", self.describe(failures[0])));
            for evidence in &failures[0].evidence {
                page.line(format!("    {evidence}"));
            }
            page.more(failures.len() - 1);
            page.line(format!("  Next: {}", failures[0].next));
        }

        page.gap();
        page.line(Tone::Strong.on("Advice:"));
        pairs(page, &self.advice_rows());
        for note in &self.advice.notes {
            page.line(format!("  {note}"));
        }
        page.list(Tone::Warning.on("Caveats:"), &self.caveats);
        let heading = Tone::Strong.on("The clean-up's steps:");
        page.list(heading, &self.rollout.clean_up);
        page.gap();
        page.line(verdict);
    }
}

fn pairs(page: &mut Page, rows: &[(&str, String)]) {
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    for (name, value) in rows {
        page.line(format!("  {name:width$}  {value}"));
    }
}

fn table(page: &mut Page, header: &[&str], rows: Vec<Vec<String>>) {
    let header = header.iter().map(|title| title.to_uppercase());
    let rows = rows.iter().map(|row| row.iter().map(Span::from).collect());
    page.abridged_table(&header.collect_vec(), rows.collect(), Page::MOST_ITEMS);
}
