//! The thread that closes windows on time.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use super::Recorder;
use crate::model::vitals;

/// Closes a recorder's windows as they end, until it is dropped.
pub struct WindowTimer {
    recorder: Arc<Recorder>,
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl WindowTimer {
    /// Starts the thread.
    pub fn start(recorder: Arc<Recorder>) -> io::Result<Self> {
        let stopping = Arc::<AtomicBool>::default();
        let (own, stop) = (recorder.clone(), stopping.clone());
        let thread = vitals::spawn("windows", move || {
            while wait_until_due(&own, &stop) {
                vitals::expect_within(Duration::ZERO);
                own.advance(own.clock.now());
            }
        })?;
        Ok(Self { recorder, stopping, thread: Some(thread) })
    }
}

impl Drop for WindowTimer {
    fn drop(&mut self) {
        let schedule = self.recorder.schedule.lock();
        self.stopping.store(true, Relaxed);
        self.recorder.rescheduled.notify_all();
        drop(schedule);
        self.thread.take().map(JoinHandle::join);
    }
}

/// False if it is time to stop.
fn wait_until_due(recorder: &Recorder, stopping: &AtomicBool) -> bool {
    let mut schedule = recorder.schedule.lock();
    while !stopping.load(Relaxed) {
        match schedule.next_due().saturating_sub(recorder.clock.now()) {
            0 => return true,
            left => {
                vitals::expect_within(Duration::from_nanos(left));
                recorder.rescheduled.wait_for(&mut schedule, Duration::from_nanos(left));
            }
        }
    }
    false
}
