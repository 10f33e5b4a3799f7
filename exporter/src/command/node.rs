//! The running exporter: its collectors, and the thread that starts and reloads them.

use std::{
    fs,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::sync::oneshot;

use super::{engine::Engine, serve::Args};
use crate::{
    collect::{self, Collector},
    config::Config,
    model::{Labels, Metrics, Profile, ProfileKind},
    net::Node,
    record::History,
};

const TICK: Duration = Duration::from_secs(1);
/// Every this many ticks, memory is weighed and what is free is returned.
const TICKS_PER_WEIGHING: u64 = 30;

type Reply = SyncSender<Result<(), String>>;

pub struct Exporter {
    args: Args,
    /// The config at the start. Of a reloaded one, only the collectors' keys are applied.
    config: Config,
    engine: Engine,
    collectors: Arc<Vec<Box<dyn Collector>>>,
    reloads: SyncSender<Option<Reply>>,
    started: SystemTime,
    ready: AtomicBool,
    /// When a config was last applied, and why the last attempt failed if it did.
    loaded: Mutex<(SystemTime, Option<String>)>,
    map_bytes: AtomicU64,
    kernel: OnceLock<String>,
}

impl Exporter {
    /// Starts sampling, and attaches the collectors in the background.
    pub fn start(args: Args, config: &Config) -> Result<Arc<Self>> {
        let engine = Engine::start(config, false)?;
        let collectors = Arc::new(collect::all(&engine.context));
        let timed = Arc::downgrade(&collectors);
        engine.context.stacks.take_latencies_from(Box::new(move || {
            timed
                .upgrade()
                .map_or(Vec::new(), |all| all.iter().flat_map(|collector| collector.latencies()).collect())
        }));
        let (reloads, requests) = mpsc::sync_channel(1);
        let exporter = Arc::new(Self {
            args,
            config: config.clone(),
            engine,
            collectors,
            reloads,
            started: SystemTime::now(),
            ready: AtomicBool::new(false),
            loaded: Mutex::new((SystemTime::now(), None)),
            map_bytes: AtomicU64::new(0),
            kernel: OnceLock::new(),
        });
        let control = exporter.clone();
        thread::Builder::new().name("control".into()).spawn(move || control.control(&requests))?;
        Ok(exporter)
    }

    /// Asks for a reload, unless one is waiting already.
    pub fn reload_soon(&self) {
        let _ = self.reloads.try_send(None);
    }

    /// Stops sampling, and returns once the open window is in the history.
    pub fn close_last_window(&self) {
        self.engine.context.stacks.stop();
    }

    fn control(&self, requests: &Receiver<Option<Reply>>) {
        let mut content = self.watched_content();
        self.apply(&self.config);
        self.ready.store(true, Relaxed);
        let (mut ticks, mut next_tick) = (0, Instant::now() + TICK);
        loop {
            match requests.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
                Ok(reply) => {
                    let outcome = self.reload_now();
                    reply.map(|reply| reply.send(outcome));
                }
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {}
            }
            if Instant::now() < next_tick {
                continue;
            }
            self.collectors.iter().for_each(|collector| collector.tick());
            if let Some(now) = self.watched_content().filter(|now| content.as_ref() != Some(now)) {
                content = Some(now);
                let _ = self.reload_now();
            }
            (ticks, next_tick) = (ticks + 1, Instant::now() + TICK);
            if ticks == 3 || ticks % TICKS_PER_WEIGHING == 0 {
                self.weigh();
            }
        }
    }

    /// An empty file is taken for one that is being written.
    fn watched_content(&self) -> Option<Vec<u8>> {
        let path = self.args.config.as_ref().filter(|_| self.args.watch_config)?;
        let size = fs::metadata(path).ok().filter(|file| file.is_file() && file.len() > 0)?.len();
        if size > 2 << 20 { Some(size.to_le_bytes().into()) } else { fs::read(path).ok() }
    }

    fn apply(&self, config: &Config) {
        self.engine.context.budget.set_limits(&config.limits);
        self.collectors.iter().for_each(|collector| collector.apply(config));
        self.weigh();
    }

    fn weigh(&self) {
        let bytes = pilotlight_bpf::all_map_bytes();
        self.map_bytes.store(bytes, Relaxed);
        self.engine.context.stacks.set_map_bytes(bytes as usize);
        pilotlight_bpf::allocator::release();
    }

    fn reload_now(&self) -> Result<(), String> {
        let config = self.args.load().map_err(|error| format!("{error:#}")).inspect_err(|error| {
            tracing::error!("the config was not reloaded, and the old one still runs: {error}");
            self.loaded.lock().1 = Some(error.clone());
        })?;
        let waiting = keys_needing_restart(&self.config, &config);
        if !waiting.is_empty() {
            tracing::warn!("a change of {} takes effect only at a restart", waiting.join(", "));
        }
        self.apply(&config);
        *self.loaded.lock() = (SystemTime::now(), None);
        tracing::info!("reloaded the config");
        Ok(())
    }
}

fn keys_needing_restart(old: &Config, new: &Config) -> Vec<&'static str> {
    let changes = [
        ("listen", old.listen != new.listen),
        ("window", old.window != new.window),
        ("history", old.history != new.history),
        ("labels", old.labels != new.labels),
        ("node", old.node != new.node),
        ("targets", old.targets != new.targets),
        ("cpu", old.cpu != new.cpu),
        ("limits.memory", old.limits.memory != new.limits.memory),
        ("export", old.export != new.export),
        ("server", old.server != new.server),
    ];
    changes.into_iter().filter_map(|(key, changed)| changed.then_some(key)).collect()
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as f64 / 1e3
}

impl Node for Exporter {
    fn name(&self) -> &str {
        &self.engine.node
    }

    fn metrics(&self) -> Metrics {
        let (context, mut out) = (&self.engine.context, Metrics::default());
        self.collectors.iter().for_each(|collector| collector.metrics(&mut out));
        context.stacks.metrics(&mut out);
        context.budget.metrics(&mut out);
        context.history.metrics(&mut out);
        out.lost("targets", "map_full", context.bpf.targets_lost());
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
        gauge(
            "pilotlight_bpf_map_bytes",
            "The kernel's memory for pilotlight's BPF maps.",
            self.map_bytes.load(Relaxed) as f64,
        );
        gauge("pilotlight_memory_limit_bytes", "limits.memory.", self.config.limits.memory.0 as f64);
        out
    }

    fn status(&self) -> Map<String, Value> {
        let (context, config) = (&self.engine.context, &self.config);
        let (complete, truncated) = context.stacks.samples();
        let reach = context.history.reach();
        let snapshots = context.history.snapshots().into_iter().map(|kept| {
            json!({"name": kept.name, "at": unix_seconds(kept.at), "from": unix_seconds(kept.from), "until": unix_seconds(kept.until)})
        });
        let release =
            || fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().to_owned();
        let status = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "node": self.name(),
            "kernel": self.kernel.get_or_init(release),
            "started": unix_seconds(self.started),
            "ready": self.is_ready(),
            "config": {"file": self.args.config.as_ref().map(|path| path.to_string_lossy()), "error": self.loaded.lock().1},
            "cpu": {"enabled": config.cpu.enabled, "frequency": config.cpu.frequency.0, "complete": complete, "truncated": truncated},
            "history": {
                "window_seconds": config.window.0.as_secs_f64(),
                "from": reach.map(|(from, _)| unix_seconds(from)),
                "until": reach.map(|(_, until)| unix_seconds(until)),
            },
            "snapshots": snapshots.collect::<Vec<_>>(),
        });
        let mut status = status.as_object().cloned().unwrap_or_default();
        self.collectors.iter().for_each(|collector| collector.status(&mut status));
        status
    }

    fn history(&self) -> &Arc<History> {
        &self.engine.context.history
    }

    fn capture(&self, kind: ProfileKind, duration: Duration) -> oneshot::Receiver<Profile> {
        self.engine.context.stacks.capture(kind, duration)
    }

    fn is_ready(&self) -> bool {
        self.ready.load(Relaxed) && self.engine.context.stacks.is_running()
    }

    fn reload(&self) -> Result<(), String> {
        let (reply, outcome) = mpsc::sync_channel(1);
        let outcome = self.reloads.send(Some(reply)).ok().and_then(|()| outcome.recv().ok());
        outcome.unwrap_or_else(|| Err("the control thread has failed; restart pilotlight".into()))
    }
}
