//! The running exporter, and the thread that starts and reloads it.

use std::{
    env, fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::oneshot;

use super::{
    engine::{self, Change, Engine},
    log,
    serve::Args,
};
use crate::{
    collect::{self, Settings, Status, offcpu},
    explain::Tracker,
    model::{Labels, Metrics, Profile, ProfileKind, time::unix_seconds, vitals},
    net::{Net, Node},
    record::{
        History,
        store::{self, Store},
    },
};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Memory is divided anew this long after a start, which leaves much of it free, and then this often.
const FIRST_WEIGHING: Duration = Duration::from_secs(3);
const WEIGHING_INTERVAL: Duration = Duration::from_secs(60);
const LAST_WRITE_PATIENCE: Duration = Duration::from_secs(3);

type Reply = SyncSender<Result<(), String>>;

pub struct Exporter {
    args: Args,
    engine: Engine,
    store: Arc<Store>,
    tracker: Mutex<Option<Tracker>>,
    net: Arc<Net>,
    reloads: SyncSender<Option<Reply>>,
    started: SystemTime,
    ready: AtomicBool,
    /// When a config was last applied, and why the last attempt failed if it did.
    loaded: Mutex<(SystemTime, Option<String>)>,
}

impl Exporter {
    /// Starts serving, and attaches the collectors in the background.
    pub fn start(args: Args, settings: &Arc<Settings>, net: Arc<Net>) -> Result<Arc<Self>> {
        let serving = net.prepare(&settings.config, &settings.node)?;
        let (engine, change) = Engine::prepare_start(settings, collect::ALL)?;
        let history = &engine.context.recorder.history;
        let (store, tracker) =
            (Store::new(history.clone()), Tracker::start(history, settings.plan.thinning / 2)?);
        store.configure(storing(settings, &engine))?;
        let (reloads, requests) = mpsc::sync_channel(1);
        let exporter = Arc::new(Self {
            args,
            engine,
            store,
            tracker: Mutex::new(Some(tracker)),
            net,
            reloads,
            started: SystemTime::now(),
            ready: AtomicBool::new(false),
            loaded: Mutex::new((SystemTime::now(), None)),
        });
        exporter.net.commit(serving, exporter.clone());
        let control = exporter.clone();
        vitals::spawn("control", move || control.control(change, &requests))?;
        Ok(exporter)
    }

    /// Asks for a reload, unless one is waiting already.
    pub fn reload_soon(&self) {
        let _ = self.reloads.try_send(None);
    }

    /// Stops recording, and returns once the open window is in the history.
    pub fn close_last_window(&self) {
        self.ready.store(false, Relaxed);
        self.engine.finish();
        self.tracker.lock().take().into_iter().for_each(Tracker::finish);
    }

    /// Waits a moment until the history and the sinks' places in it are stored.
    pub fn flush_store(&self) {
        if !self.store.flush(LAST_WRITE_PATIENCE) {
            tracing::warn!(
                "storage: the disk has not answered for {LAST_WRITE_PATIENCE:?}, so the last windows may be lost"
            );
        }
    }

    fn control(self: &Arc<Self>, start: Change, requests: &Receiver<Option<Reply>>) {
        let mut content = self.watched_content();
        self.engine.commit(start);
        self.engine.warn_of_shortfall();
        self.ready.store(true, Relaxed);
        let mut weigh_at = Instant::now() + FIRST_WEIGHING;
        loop {
            let wait = weigh_at.saturating_duration_since(Instant::now());
            let wait = if self.args.watch_config { wait.min(WATCH_INTERVAL) } else { wait };
            vitals::expect_within(wait);
            match requests.recv_timeout(wait) {
                Ok(reply) => {
                    let outcome = self.reload_now();
                    reply.map(|reply| reply.send(outcome));
                }
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(now) = self.watched_content().filter(|now| content.as_ref() != Some(now)) {
                content = Some(now);
                let _ = self.reload_now();
            }
            if Instant::now() >= weigh_at {
                self.engine.divide_memory();
                self.engine.warn_of_shortfall();
                weigh_at = Instant::now() + WEIGHING_INTERVAL;
            }
        }
    }

    /// An empty file is taken for one that is being written.
    fn watched_content(&self) -> Option<Vec<u8>> {
        let path = self.args.config.as_ref().filter(|_| self.args.watch_config)?;
        let size = fs::metadata(path).ok().filter(|file| file.is_file() && file.len() > 0)?.len();
        if size > 2 << 20 { Some(size.to_le_bytes().into()) } else { fs::read(path).ok() }
    }

    fn reload_now(self: &Arc<Self>) -> Result<(), String> {
        self.apply_file().map_err(|error| format!("{error:#}")).inspect_err(|error| {
            tracing::error!("the config was not reloaded, and the old one still runs: {error}");
            self.loaded.lock().1 = Some(error.clone());
        })?;
        *self.loaded.lock() = (SystemTime::now(), None);
        tracing::info!("reloaded the config");
        Ok(())
    }

    /// Nothing changes until every part has prepared.
    fn apply_file(self: &Arc<Self>) -> Result<()> {
        let settings = engine::settings(self.args.load()?, false);
        let mut removed = self.engine.settings().config.safeguards();
        removed.retain(|safeguard| !settings.config.safeguards().contains(safeguard));
        // A full disk or a failed template leaves such a file.
        ensure!(
            removed.is_empty() || !self.args.config.as_deref().is_some_and(is_blank_file),
            "the file is empty, which would turn off {}; restore it, or write {{}} to get the defaults",
            removed.join(" and ")
        );
        let measuring = self.engine.prepare(&settings)?;
        // Last, since clients of a new address wait from here on.
        let serving = self.net.prepare(&settings.config, &settings.node)?;
        self.net.commit(serving, self.clone());
        self.engine.commit(measuring);
        if let Err(error) = self.store.configure(storing(&settings, &self.engine)) {
            tracing::error!("storage: cannot start its thread: {error}");
        }
        self.engine.warn_of_shortfall();
        removed.iter().for_each(|safeguard| tracing::warn!("the new config turns off {safeguard}"));
        Ok(())
    }
}

fn is_blank_file(path: &Path) -> bool {
    path.is_file() && fs::read(path).is_ok_and(|bytes| bytes.trim_ascii().is_empty())
}

fn kernel_of(engine: &Engine) -> String {
    engine.context.host.sysctl("kernel/osrelease").unwrap_or_default()
}

fn storing(settings: &Settings, engine: &Engine) -> Option<store::Settings> {
    let (config, storage) = (&settings.config, &settings.config.storage);
    Some(store::Settings {
        folder: storage.folder(env::var_os("STATE_DIRECTORY"))?,
        max_size: storage.max_size.0,
        retention: storage.retention.0,
        whole_for: config.history.0,
        memory: settings.plan.thinning,
        node: settings.node.clone(),
        kernel: kernel_of(engine),
    })
}

/// The keys of `/status` that describe a history. The page opens with the last `recent` of it.
pub fn history_status(history: &History, window: Duration, recent: Duration) -> Status {
    let snapshots = history.snapshots().into_iter().map(|kept| {
        let [at, from, until] = [kept.at, kept.from, kept.until].map(unix_seconds);
        json!({"name": kept.name, "at": at, "from": from, "until": until})
    });
    let reach = history.reach();
    let own = json!({
        "window_seconds": window.as_secs_f64(),
        "recent_seconds": recent.as_secs_f64(),
        "from": reach.map(|(from, _)| unix_seconds(from)),
        "until": reach.map(|(_, until)| unix_seconds(until)),
    });
    Status::from_iter([("history".to_owned(), own), ("snapshots".to_owned(), snapshots.collect())])
}

impl Node for Exporter {
    fn metrics(&self) -> Metrics {
        let mut out = self.engine.metrics();
        log::metrics(&mut out);
        self.store.metrics(&mut out);
        let (loaded_at, error) = self.loaded.lock().clone();
        let mut gauge = |name, help, value| out.gauge(name, help, Labels::new(), value);
        gauge(
            "pilotlight_config_last_reload_successful",
            "1 unless the last reload was refused.",
            error.is_none().into(),
        );
        gauge(
            "pilotlight_config_last_reload_success_timestamp_seconds",
            "When a config was last applied.",
            unix_seconds(loaded_at),
        );
        out
    }

    fn status(&self) -> Status {
        let settings = self.engine.settings();
        let file = self.args.config.as_ref().map(|path| path.to_string_lossy());
        let own = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "node": settings.node,
            "kernel": kernel_of(&self.engine),
            "started": unix_seconds(self.started),
            "ready": self.is_ready(),
            "config": {"file": file, "error": self.loaded.lock().1},
            "failures": self.failures(),
            "memory": {"warning": self.engine.shortfall()},
            "storage": self.store.status(),
        });
        let mut status = own.as_object().cloned().unwrap_or_default();
        status.extend(history_status(self.history(), settings.config.window.0, settings.config.history.0));
        status.extend(self.engine.status());
        status
    }

    fn history(&self) -> &Arc<History> {
        &self.engine.context.recorder.history
    }

    fn capture(&self, kind: ProfileKind, duration: Duration) -> oneshot::Receiver<Profile> {
        self.engine.context.recorder.capture(kind, duration)
    }

    fn watch_process(&self, kind: ProfileKind, pid: u32) -> Result<Box<dyn Send>, String> {
        if kind != offcpu::PROFILE {
            return Err(format!(
                "only /debug/pprof/{} takes pid; select by comm or pod",
                offcpu::PROFILE.route
            ));
        }
        let watched =
            offcpu::watch_process(&self.engine.context, pid).map_err(|error| format!("{error:#}"))?;
        match offcpu::is_target(&self.engine.context, pid) {
            Ok(false) => Err(format!("the process {pid} is not among this exporter's targets")),
            _ => Ok(Box::new(watched)),
        }
    }

    fn why_no_stacks(&self, kind: ProfileKind) -> Option<String> {
        (kind == offcpu::PROFILE).then(|| self.engine.context.waiters.why_none())?
    }

    fn why_off(&self, kind: ProfileKind) -> Option<String> {
        collect::why_off(kind, &self.engine.settings().config).map(str::to_owned)
    }

    fn is_live_since(&self, time: SystemTime) -> bool {
        time > self.started
    }

    fn is_ready(&self) -> bool {
        self.ready.load(Relaxed) && self.failures().is_empty()
    }

    fn failures(&self) -> Vec<String> {
        vitals::failures(Instant::now())
    }

    fn spare_memory(&self) -> usize {
        self.engine.spare_memory()
    }

    fn reload(&self) -> Result<(), String> {
        let (reply, outcome) = mpsc::sync_channel(1);
        let outcome = self.reloads.send(Some(reply)).ok().and_then(|()| outcome.recv().ok());
        outcome.unwrap_or_else(|| Err("the control thread has failed; restart pilotlight".into()))
    }
}
