//! An answer of the admin API that goes on, a line of JSON at a time.

use std::fmt;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::admin::{Admin, broken};
use crate::error::{Error, Result};

/// Three of the journal's heartbeats.
const SILENCE: Duration = Duration::from_secs(15);
const LONGEST_LINE: usize = 1 << 20;

pub struct Lines {
    subject: &'static str,
    body: Incoming,
    buffer: Vec<u8>,
    /// Kept here, because [`Self::next`] may be cancelled.
    heard: Instant,
    _admin: Admin,
}

impl Lines {
    pub async fn open(mut admin: Admin, path: &str, subject: &'static str) -> Result<Self> {
        Ok(Self {
            subject,
            body: admin.stream(path).await?,
            buffer: Vec::new(),
            heard: Instant::now(),
            _admin: admin,
        })
    }

    /// Cancelling this loses no line.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        let subject = self.subject;
        let unreadable =
            |why: &dyn fmt::Display| Error::Agent(format!("cannot read {subject}: {why}"));
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let line = serde_json::from_slice(&self.buffer[..end]);
                self.buffer.drain(..=end);
                return line.map_err(|error| unreadable(&error));
            }
            if self.buffer.len() > LONGEST_LINE {
                return Err(unreadable(&"a line has no end"));
            }
            let frame = tokio::time::timeout_at(self.heard + SILENCE, self.body.frame()).await;
            let frame = frame.map_err(|_| Error::Silent(SILENCE))?;
            self.heard = Instant::now();
            let frame = frame.ok_or_else(|| unreadable(&"it has ended"))?;
            let data = frame.map_err(|error| broken(&error))?.into_data();
            self.buffer.extend_from_slice(&data.unwrap_or_default());
        }
    }
}
