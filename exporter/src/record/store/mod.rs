//! The data folder. A thread follows the history as a sink does, so no fault of the disk holds up the measuring.

mod archive;
mod bundle;
mod format;
#[cfg(test)]
mod tests;
mod upkeep;
mod window_file;
mod writer;

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use parking_lot::{Condvar, Mutex};
use serde_json::{Value, json};

pub use self::bundle::{Recording, files_of};
use self::writer::{Busy, Writer, reason_of};
pub(super) use self::{
    archive::{Archive, Contents, Lease},
    format::{Position, WindowFile},
};
use super::History;
use crate::model::{Labels, Metrics};

/// A start or a reload waits this long for the folder to be read.
const OPENING: Duration = Duration::from_secs(2);
/// The lock of a process that has just been killed is free a moment later.
const LOCK_RETRY: Duration = Duration::from_millis(100);
/// After a failure nothing is tried for this long, and without any change a pass is made this often.
const RETRY: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(10);
const REASONS: [&str; 6] = ["full", "read_only", "hung", "in_use", "newer_format", "other"];

/// Where and how much to store.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// An absolute path.
    pub folder: PathBuf,
    pub max_size: u64,
    pub retention: Duration,
    /// Windows are not thinned for their age before this.
    pub whole_for: Duration,
    /// What the stacks of a thinned window may take in memory.
    pub memory: usize,
    pub node: String,
    pub kernel: String,
}

/// The thread that stores a history. It lasts as long as the process.
pub struct Store {
    history: Arc<History>,
    shared: Mutex<Shared>,
    passed: Condvar,
}

#[derive(Default)]
struct Shared {
    /// `None` for no data folder.
    settings: Option<Settings>,
    is_running: bool,
    /// The last wish for a pass that has been made, and the last that a whole pass has followed.
    wished: u64,
    done: u64,
    error: Option<String>,
    failures: BTreeMap<&'static str, u64>,
    archive: Option<Arc<Archive>>,
    figures: Figures,
}

#[derive(Clone, Copy, Default)]
struct Figures {
    bytes: u64,
    written_bytes: u64,
    evicted: u64,
    too_large: u64,
}

impl Store {
    /// One without a data folder.
    pub fn new(history: Arc<History>) -> Arc<Self> {
        Arc::new(Self { history, shared: Mutex::default(), passed: Condvar::new() })
    }

    /// Applies settings, and waits a moment for a new folder to be read.
    pub fn configure(self: &Arc<Self>, settings: Option<Settings>) -> io::Result<()> {
        let mut shared = self.shared.lock();
        if shared.settings == settings {
            return Ok(());
        }
        shared.settings = settings;
        if !shared.is_running {
            let own = self.clone();
            thread::Builder::new().name("store".into()).spawn(move || own.work())?;
            shared.is_running = true;
        }
        drop(shared);
        self.flush(OPENING);
        Ok(())
    }

    /// Waits until all that the history has now is stored or has failed to be; false if `patience` runs out.
    pub fn flush(&self, patience: Duration) -> bool {
        let mut shared = self.shared.lock();
        shared.wished += 1;
        let wished = shared.wished;
        self.history.announce_change();
        !self
            .passed
            .wait_while_for(&mut shared, |own| own.is_running && own.done < wished, patience)
            .timed_out()
    }

    /// Adds the metrics of the data folder, if there is one.
    pub fn metrics(&self, out: &mut Metrics) {
        let shared = self.shared.lock();
        let Some(settings) = &shared.settings else { return };
        let mut gauge = |name, help, value| out.gauge(name, help, Labels::new(), value);
        let help = "1 while windows are being stored; else 0, with the cause at /status.";
        gauge("pilotlight_storage_up", help, shared.error.is_none().into());
        gauge("pilotlight_storage_bytes", "The disk space of the data folder.", shared.figures.bytes as f64);
        gauge("pilotlight_storage_limit_bytes", "storage.max_size.", settings.max_size as f64);
        let help = "The bytes of the files that were written to the data folder.";
        out.counter(
            "pilotlight_storage_written_bytes_total",
            help,
            Labels::new(),
            shared.figures.written_bytes as f64,
        );
        for reason in REASONS {
            let (help, count) =
                ("Attempts to store that failed.", shared.failures.get(reason).copied().unwrap_or(0));
            out.counter(
                "pilotlight_storage_failures_total",
                help,
                Labels::from([("reason", reason)]),
                count as f64,
            );
        }
        out.lost("storage", "evicted", shared.figures.evicted);
        out.lost("storage", "too_large", shared.figures.too_large);
        out.lost("storage", "damaged", shared.archive.as_ref().map_or(0, |archive| archive.damaged()));
    }

    /// `storage` at `/status`.
    pub fn status(&self) -> Value {
        let shared = self.shared.lock();
        let unreadable = shared
            .archive
            .as_ref()
            .and_then(|own| own.trouble(SystemTime::UNIX_EPOCH, SystemTime::now(), true));
        json!({
            "dir": shared.settings.as_ref().map(|settings| settings.folder.to_string_lossy()),
            "bytes": shared.figures.bytes,
            "error": shared.error,
            "warning": unreadable,
        })
    }

    fn work(&self) {
        let (mut writer, mut opened_at) = (None::<Writer>, Instant::now());
        loop {
            let seen = self.history.changes();
            let (settings, wished) = {
                let shared = self.shared.lock();
                (shared.settings.clone(), shared.wished)
            };
            if writer.take_if(|own| settings.as_ref().is_none_or(|new| new.folder != own.path)).is_some() {
                self.history.forget_archive();
            }
            let outcome = settings.as_ref().map(|settings| {
                let new = || {
                    opened_at = Instant::now();
                    Writer::new(settings.folder.clone(), &self.history)
                };
                writer.get_or_insert_with(new).pass(settings, SystemTime::now())
            });
            match &outcome {
                Some(Err(error)) if error.is::<Busy>() && opened_at.elapsed() < OPENING / 2 => {
                    thread::sleep(LOCK_RETRY)
                }
                Some(Ok(true)) => self.publish(writer.as_ref(), None, 0),
                Some(Err(error)) => {
                    self.publish(writer.as_ref(), Some(error), wished);
                    thread::sleep(RETRY);
                    self.history.wait_for_change(seen, IDLE);
                }
                _ => {
                    self.publish(writer.as_ref(), None, wished);
                    self.history.wait_for_change(seen, IDLE);
                }
            }
        }
    }

    /// The log hears of a failure once, and of its end.
    fn publish(&self, writer: Option<&Writer>, error: Option<&anyhow::Error>, done: u64) {
        let figures = writer.map(|own| Figures {
            bytes: own.bytes(),
            written_bytes: own.written_bytes,
            evicted: own.cursor.missed(),
            too_large: own.too_large,
        });
        let (shared, path) = (&mut *self.shared.lock(), writer.map(|own| own.path.display()));
        let message = error.zip(path.as_ref()).map(|(error, path)| format!("{path}: {error:#}"));
        match (&shared.error, &message, path) {
            (None, Some(message), _) => {
                tracing::warn!("storage: {message}; measuring goes on, in memory only")
            }
            (Some(_), None, Some(path)) => tracing::info!("storage: writing to {path} again"),
            _ => {}
        }
        error.inspect(|error| *shared.failures.entry(reason_of(error)).or_default() += 1);
        (shared.error, shared.done) = (message, shared.done.max(done));
        (shared.archive, shared.figures) =
            (writer.map(|own| own.archive.clone()), figures.unwrap_or_default());
        self.passed.notify_all();
    }
}
