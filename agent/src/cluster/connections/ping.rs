//! The times of pings. A relay that hangs still acknowledges, so TCP alone would never notice.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// With [`TIMEOUT`] and twice the grace, a hang is found within 12 s.
pub const INTERVAL: Duration = Duration::from_secs(5);
pub const TIMEOUT: Duration = Duration::from_secs(6);

const GRACE: Duration = Duration::from_millis(500);

/// If this thread was busy or stopped when the time ran out, an answer may be waiting unread.
/// So the grace counts from when the thread runs again.
pub async fn sleep_until(deadline: Instant) {
    tokio::time::sleep_until(deadline.into()).await;
    tokio::time::sleep(GRACE).await;
}

/// [`sleep_until`] for hyper, which looks at the clock before it reads.
pub struct Timer;

struct Sleep(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl hyper::rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(Sleep(Box::pin(sleep_until(deadline))))
    }
}

impl hyper::rt::Sleep for Sleep {}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}
