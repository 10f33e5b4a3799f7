//! The thread that closes windows on time.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use super::Recorder;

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
        let thread = thread::Builder::new().name("windows".into()).spawn(move || {
            while wait_until_due(&own, &stop) {
                own.advance(own.clock.now());
            }
        })?;
        Ok(Self { recorder, stopping, thread: Some(thread) })
    }

    /// Whether its thread is at work.
    pub fn is_alive(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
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
            left => drop(recorder.rescheduled.wait_for(&mut schedule, Duration::from_nanos(left))),
        }
    }
    false
}
