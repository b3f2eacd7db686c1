//! Lines and tables. A span can only be made by escaping its text.

use std::fmt::{self, Display, Write};

use anstyle::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

use super::escape::escape;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    Good,
    Warning,
    Bad,
}

impl Tone {
    pub fn on(self, text: impl Display) -> Span {
        Span {
            tone: self,
            text: escape(&text.to_string()),
        }
    }

    fn style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Strong => Style::new().bold(),
            Self::Faint => Style::new().dimmed(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default().bold(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Span {
    tone: Tone,
    text: String,
}

impl<T: AsRef<str>> From<T> for Span {
    fn from(text: T) -> Self {
        Tone::Plain.on(text.as_ref())
    }
}

/// It displays without colour.
#[derive(Clone, Debug, Default)]
pub struct Page(Vec<Vec<Span>>);

impl Page {
    /// Longer lists end in a count. JSON has all.
    pub const MOST_ITEMS: usize = 20;

    pub fn line(&mut self, span: impl Into<Span>) {
        self.0.push(vec![span.into()]);
    }

    /// An empty line, except at the top.
    pub fn gap(&mut self) {
        if self.0.last().is_some_and(|line| !line.is_empty()) {
            self.0.push(Vec::new());
        }
    }

    /// A paragraph with a heading and an item on each line, or nothing if there are no items.
    pub fn list(&mut self, heading: Span, items: &[impl Display]) {
        if items.is_empty() {
            return;
        }
        self.gap();
        self.line(heading);
        for item in items.iter().take(Self::MOST_ITEMS) {
            self.line(format!("  {item}"));
        }
        self.more(items.len().saturating_sub(Self::MOST_ITEMS));
    }

    /// Says how many lines were left out, if any were.
    pub fn more(&mut self, count: usize) {
        if count > 0 {
            self.line(Tone::Faint.on(format!("  and {count} more; -o json has all")));
        }
    }

    /// A paragraph with a table of the first `most` rows, or nothing if there are no rows.
    pub fn abridged_table(&mut self, header: &[impl Display], rows: Vec<Vec<Span>>, most: usize) {
        if rows.is_empty() {
            return;
        }
        let left_out = rows.len().saturating_sub(most);
        self.gap();
        self.table(header, rows.into_iter().take(most));
        self.more(left_out);
    }

    /// The last cell of a row may run over the columns after it.
    pub fn table(&mut self, header: &[impl Display], rows: impl IntoIterator<Item = Vec<Span>>) {
        let header = header.iter().map(|title| Tone::Faint.on(title)).collect();
        let mut rows: Vec<Vec<Span>> = [header].into_iter().chain(rows).collect();
        for row in &mut rows {
            let last = row.iter().rposition(|cell| !cell.text.is_empty());
            row.truncate(last.map_or(0, |last| last + 1));
        }
        let widest = |column: usize| {
            let padded = rows.iter().filter(|row| column + 1 < row.len());
            let widths = padded.map(|row| row[column].text.width());
            widths.max().unwrap_or(0)
        };
        let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns).map(widest).collect();
        for mut row in rows {
            let padded = row.len().saturating_sub(1);
            for (cell, room) in row.iter_mut().zip(&widths).take(padded) {
                cell.text += &" ".repeat(room + 2 - cell.text.width());
            }
            self.0.push(row);
        }
    }

    pub(super) fn coloured(&self) -> String {
        let mut output = String::new();
        for line in &self.0 {
            for Span { tone, text } in line {
                let style = tone.style();
                write!(output, "{style}{text}{style:#}").expect("a string has room");
            }
            output.push('\n');
        }
        output
    }
}

impl Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", anstream::adapter::strip_str(&self.coloured()))
    }
}
