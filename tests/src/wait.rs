//! Polling with a deadline, so that tests hold on a slow or busy machine.

use std::fmt::Display;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long the harness waits for anything that should happen promptly.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `attempt` succeeds and returns its value. Panics with the last error.
#[track_caller]
pub fn eventually_within<T, E: Display>(
    patience: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(10);
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed() > patience => {
                panic!("waited {patience:?} for {what}: {error}")
            }
            Err(_) => sleep(pause),
        }
        pause = (pause * 2).min(Duration::from_millis(400));
    }
}

/// Polls until `attempt` returns something, for at most [`PATIENCE`].
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    eventually_within(PATIENCE, what, || attempt().ok_or("it did not happen"))
}

/// Polls until `condition` holds, for at most [`PATIENCE`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}
