//! Attaches and detaches fentry and kprobes, on a thread that nothing waits for without end.
//!
//! Each change to the kernel's code waits until every task has slept or left the kernel. A task may stay in
//! there for good, as in a `sendfile` that never blocks.

use std::{
    sync::{
        LazyLock,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// Nobody waits any more once one job has taken this long.
const PATIENCE: Duration = Duration::from_secs(5);

type Work = Box<dyn FnOnce() + Send>;

/// When the job in progress began.
static BEGAN: Mutex<Option<Instant>> = Mutex::new(None);
/// No probe is loaded while a job is overdue, so there is at most one job or two for each that is loaded.
static QUEUE: LazyLock<Sender<Work>> = LazyLock::new(|| {
    let (queue, jobs) = mpsc::channel::<Work>();
    let work = move || {
        for job in jobs {
            *BEGAN.lock() = Some(Instant::now());
            job();
            *BEGAN.lock() = None;
        }
    };
    // Without the thread, each job is done by whoever submits it.
    let _ = thread::Builder::new().name("patching".into()).spawn(work);
    queue
});

/// Work that is queued. Jobs are done in order.
pub struct Job<T>(Receiver<T>);

impl<T: Send + 'static> Job<T> {
    /// Queues `work`.
    pub fn submit(work: impl FnOnce() -> T + Send + 'static) -> Self {
        let (done, result) = mpsc::sync_channel(1);
        if let Err(unsent) = QUEUE.send(Box::new(move || drop(done.send(work())))) {
            unsent.0();
        }
        Self(result)
    }

    /// Its result; `None` if it, or a job before it, is overdue.
    pub fn wait(&self) -> Option<T> {
        loop {
            match self.0.recv_timeout(if is_overdue() { Duration::ZERO } else { PATIENCE / 50 }) {
                Err(RecvTimeoutError::Timeout) if !is_overdue() => crate::model::vitals::progress(),
                result => return result.ok(),
            }
        }
    }
}

/// Whether the kernel is keeping a job waiting.
pub fn is_overdue() -> bool {
    BEGAN.lock().is_some_and(|began| began.elapsed() > PATIENCE)
}
