//! Log lines on stderr, as text or JSON.
//!
//! Only the thread `log` writes to stderr, so a reader that stalls holds up no other.

mod backlog;

use std::fmt::Write as _;
use std::io::{self, Write};

use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use backlog::Backlog;

static STDERR: Backlog = Backlog::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Logging {
    pub format: LogFormat,
    pub verbosity: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Starts the thread that writes. Call it once, before anything else here.
pub fn start() -> io::Result<()> {
    let thread = std::thread::Builder::new().name("log".to_owned());
    thread.spawn(|| STDERR.write_to(io::stderr()))?;
    Ok(())
}

/// Installs the process's logger. Call it once.
pub fn init(settings: &Logging) {
    subscriber(settings, || &STDERR).init();
}

/// Writes a plain line, for when there are no settings to [`init`] with.
pub fn print(line: &str) {
    STDERR.push(format!("{}\n", escape(line)).into_bytes());
}

/// Waits until every line is written, but not for a stderr that has stalled, and at most 2 s.
pub fn flush() {
    STDERR.wait_until_written();
}

/// The number of lines that stderr did not take.
pub fn dropped_lines() -> u64 {
    STDERR.dropped()
}

fn subscriber<W: Write + 'static>(
    settings: &Logging,
    output: impl Fn() -> W + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync + 'static {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(move || OneLine(output()))
        .with_target(false)
        // Reporting a closed stderr on stderr would panic.
        .log_internal_errors(false);
    let lines = match settings.format {
        LogFormat::Text => lines.with_ansi(false).boxed(),
        LogFormat::Json => lines
            .json()
            .flatten_event(true)
            .with_current_span(false)
            .with_span_list(false)
            .boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(filter(settings.verbosity))
}

/// Libraries are off by default: their failures come back as errors, which Sluice logs with context.
fn filter(verbosity: u32) -> Targets {
    let (own, libraries) = match verbosity {
        0..4 => (LevelFilter::INFO, LevelFilter::OFF),
        4..6 => (LevelFilter::DEBUG, LevelFilter::OFF),
        6.. => (LevelFilter::TRACE, LevelFilter::INFO),
    };
    Targets::new()
        .with_target("sluice", own)
        .with_default(libraries)
}

/// Keeps an event on one line of plain text, whatever the cluster put in it.
///
/// The formatter hands over each event in a single write.
struct OneLine<W>(W);

impl<W: Write> Write for OneLine<W> {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let line = escape(text.strip_suffix('\n').unwrap_or(&text)) + "\n";
        self.0.write_all(line.as_bytes())?;
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Spells out control codes, line breaks and the marks that reorder text, in a form that is valid in JSON too.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len() + 1);
    for c in text.chars() {
        let moves_text = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c == '\n' {
            escaped.push_str("\\n");
        } else if c.is_control() || moves_text {
            // Writing to a `String` cannot fail.
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const HOSTILE: &str = "web\n2026-01-01 INFO forged\r\u{1b}[2J\u{9b}\u{7f}\u{2028}\u{202e}é";

    fn capture(format: LogFormat, verbosity: u32, log: impl FnOnce()) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let handle = file.reopen().unwrap();
        let subscriber = subscriber(&Logging { format, verbosity }, move || {
            handle.try_clone().unwrap()
        });
        tracing::subscriber::with_default(subscriber, log);
        fs::read_to_string(file.path()).unwrap()
    }

    #[test]
    fn hostile_text_stays_on_one_plain_line() {
        for format in [LogFormat::Text, LogFormat::Json] {
            let output = capture(
                format,
                0,
                || tracing::warn!(service = %HOSTILE, "skipped {HOSTILE}"),
            );
            let line = output.strip_suffix('\n').unwrap();
            assert_eq!(line.matches("forged").count(), 2, "{line}");
            assert!(
                line.chars()
                    .all(|c| c == ' ' || c == 'é' || c.is_ascii_graphic()),
                "{line:?}"
            );
        }
    }

    #[test]
    fn json_keeps_the_exact_values() {
        let output = capture(LogFormat::Json, 0, || {
            tracing::info!(service = HOSTILE, ports = 2, "served")
        });
        let event: serde_json::Value = serde_json::from_str(&output).unwrap();
        assert_eq!(event["level"], "INFO");
        assert_eq!(event["message"], "served");
        assert_eq!(event["service"], HOSTILE);
        assert_eq!(event["ports"], 2);
    }

    #[test]
    fn verbosity_selects_the_lines() {
        for (verbosity, expected) in [
            (0, "info"),
            (3, "info"),
            (4, "info debug"),
            (6, "info debug library"),
        ] {
            let output = capture(LogFormat::Text, verbosity, || {
                tracing::info!("info");
                tracing::debug!("debug");
                tracing::warn!(target: "kube_client", "library");
            });
            let words: Vec<_> = output
                .lines()
                .filter_map(|line| line.rsplit(' ').next())
                .collect();
            assert_eq!(words.join(" "), expected, "verbosity {verbosity}");
        }
    }
}
