//! All output passes through here, where text from the cluster is kept from acting on the terminal.

mod escape;
mod page;

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

pub use self::escape::{escape, harden};
pub use self::page::{Page, Span, Tone};
use crate::error::{Error, Result};
use crate::options::Format;

const ERASE_LINE: &str = "\r\x1b[K";
const CLEAR: &str = "\x1b[H\x1b[2J";

/// What a command prints: JSON by its fields, and text by `add_to`.
pub trait Report: Serialize {
    fn add_to(&self, page: &mut Page);

    fn page(&self) -> Page {
        let mut page = Page::default();
        self.add_to(&mut page);
        page
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Terminal(pub Format);

impl Terminal {
    /// Prints a command's one answer.
    pub fn print(self, report: &impl Report) -> Result<()> {
        self.write(report, serde_json::to_string_pretty)
    }

    /// Prints one of a series. In JSON that is one line.
    pub fn stream(self, report: &impl Report) -> Result<()> {
        self.write(report, serde_json::to_string)
    }

    /// Prints one of a series, which on a terminal replaces the last.
    pub fn redraw(self, report: &impl Report) -> Result<()> {
        if self.0 == Format::Text {
            let before = if is_smart(&io::stdout()) { CLEAR } else { "\n" };
            let mut output = anstream::AutoStream::always(io::stdout());
            write!(output, "{before}").map_err(Error::Output)?;
        }
        self.stream(report)
    }

    fn write<R: Report>(
        self,
        report: &R,
        json: fn(&R) -> serde_json::Result<String>,
    ) -> Result<()> {
        let text = match self.0 {
            Format::Text => report.page().coloured(),
            Format::Json => harden(&json(report).expect("reports are plain data")) + "\n",
        };
        // This stream drops the colours unless it is a terminal that wants them.
        let mut output = anstream::stdout().lock();
        let written = output.write_all(text.as_bytes());
        written.and_then(|()| output.flush()).map_err(Error::Output)
    }
}

/// Whether it is a terminal that can move its cursor.
fn is_smart(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Prints a remark on standard error.
pub fn note(span: impl Into<Span>) {
    let mut page = Page::default();
    page.line(span);
    // There is nowhere left to report a failure.
    let _ = anstream::stderr().write_all(page.coloured().as_bytes());
}

/// Says on standard error what a command is about to do.
pub fn note_steps(heading: &str, steps: &[String]) {
    note(Tone::Strong.on(heading));
    for step in steps {
        note(format!("  {step}"));
    }
}

pub fn complain(error: &Error) {
    // A reader such as `head` has simply had enough.
    if !matches!(error, Error::Output(error) if error.kind() == io::ErrorKind::BrokenPipe) {
        note(Tone::Bad.on(format!("error: {error}")));
    }
}

/// A line on standard error that rewrites itself and goes when dropped. Only a terminal gets it.
pub struct Progress {
    /// `None` where it is never shown.
    due: Cell<Option<Instant>>,
    shown: Cell<bool>,
}

impl Progress {
    const PACE: Duration = Duration::from_millis(200);
    /// A line that wraps cannot be erased.
    const WIDTH: usize = 72;

    pub fn start() -> Self {
        let wanted = is_smart(&io::stderr());
        Self {
            due: wanted.then(|| Instant::now() + Self::PACE).into(),
            shown: false.into(),
        }
    }

    pub fn show(&self, text: &str) {
        if self.due.get().is_some_and(|due| due <= Instant::now()) {
            let mut text = escape(text);
            while text.width() > Self::WIDTH {
                text.pop();
            }
            Self::replace_line(&text);
            self.due.set(Some(Instant::now() + Self::PACE));
            self.shown.set(true);
        }
    }

    fn replace_line(text: &str) {
        let mut output = anstream::AutoStream::always(io::stderr());
        let _ = write!(output, "{ERASE_LINE}{text}");
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown.get() {
            Self::replace_line("");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\r\n\x07\x7f\u{9b}\u{202e}é";

    #[test]
    fn text_from_the_cluster_stays_text() {
        let mut page = Page::default();
        page.line(HOSTILE);
        let expected = r"a\u{1b}[2J\r\n\u{7}\u{7f}\u{9b}\u{202e}é";
        assert_eq!(page.coloured(), format!("{expected}\n"));
    }

    #[test]
    fn columns_line_up_by_their_width_on_screen() {
        let row = |first: &str| vec![first.into(), "x".into()];
        let mut page = Page::default();
        page.table(&["A", "B"], [row("日本"), row("e\u{301}")]);
        assert_eq!(page.to_string(), "A     B\n日本  x\ne\u{301}     x\n");
    }

    #[test]
    fn json_has_no_control_codes_and_means_the_same() {
        let json = harden(&serde_json::to_string(HOSTILE).unwrap());
        assert_eq!(json, r#""a\u001b[2J\r\n\u0007\u007f\u009b\u202eé""#);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }
}
