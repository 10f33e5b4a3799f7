//! Stacks, from the rings to the windows.
//!
//! Two threads do the work. The first ([`drain`]) empties the rings and unwinds, which takes only
//! small reads. The second ([`aggregate`]) parses symbols, which can take long, and fills the windows.

mod aggregate;
mod cache;
mod cpus;
mod downloads;
mod drain;
mod intern;
mod jit;
mod labels;
mod limits;
mod names;
mod raw;
mod slow;
mod symbols;
mod tally;
mod unwind;

use std::{
    io::{PipeWriter, Write},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use pilotlight_bpf::Shared;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

pub use self::limits::shortcomings;
use crate::{
    config::{Config, cpu::Cpu},
    host::workloads::Workloads,
    model::{Labels, Latency, Metrics, Profile, ProfileKind},
    record::History,
};

/// What a BPF program said of one stack, in its `struct stack_cause`.
#[derive(Clone, Copy, Debug)]
pub struct Occurrence {
    pub time: SystemTime,
    pub weight: u64,
    pub duration: Duration,
    pub detail: [u64; 3],
}

/// Adds a source's labels to those of the running task (`comm`, `context`, `service_name`, `pod`...).
/// It may also replace them, as for a drop, which belongs to its victim.
pub type Describe = Box<dyn Fn(&Occurrence, &mut Labels) + Send + Sync>;

/// A registered source of stacks. Once it is dropped, its stacks are no longer kept.
pub struct Source {
    id: u32,
    state: Weak<State>,
}

impl Source {
    /// The number for `stack_cause.source`.
    pub fn id(&self) -> u32 {
        self.id
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if let Some(state) = self.state.upgrade() {
            let removed = state.sources.write().remove(&self.id);
            drop(removed);
        }
    }
}

/// How the pipeline runs.
#[derive(Clone, Debug)]
pub struct Settings {
    pub cpu: Cpu,
    pub window: Duration,
    /// The value of the `node` label.
    pub node: String,
    /// `limits.memory`.
    pub memory: usize,
    /// The most distinct sets of labels.
    pub label_sets: usize,
    /// For a one-shot command: samples carry `pid`, and a filter leaves out interrupt work.
    pub one_shot: bool,
}

impl Settings {
    /// The settings that a config asks for.
    pub fn new(config: &Config, node: String, one_shot: bool) -> Self {
        let (memory, label_sets) = (config.limits.memory.0 as usize, config.limits.series.0 as usize);
        Self { cpu: config.cpu.clone(), window: config.window.0, node, memory, label_sets, one_shot }
    }

    fn period(&self) -> Duration {
        Duration::from_secs(1) / self.cpu.frequency.0
    }

    /// The share of the memory limit for mappings, and again for unwind rules and for the queue.
    fn small_share(&self) -> usize {
        self.memory / 24
    }

    /// The share for symbols, line tables and perf maps.
    fn names_share(&self) -> usize {
        self.memory / 4
    }
}

/// Why something was not delivered, as `source` and `reason`. The docs give the units.
#[derive(Clone, Copy)]
enum Loss {
    SampleRingFull,
    SampleSkipped,
    SampleQueueFull,
    StackRingFull,
    StackQueueFull,
    StackSourceGone,
    OverMemory,
    OverLabelSets,
    ProcessRecords,
    FileUnreadable,
    PerfMapTooLarge,
}

const LOSSES: [(Loss, &str, &str); 11] = [
    (Loss::SampleRingFull, "cpu", "ring_full"),
    (Loss::SampleSkipped, "cpu", "skipped"),
    (Loss::SampleQueueFull, "cpu", "queue_full"),
    (Loss::StackRingFull, "stacks", "ring_full"),
    (Loss::StackQueueFull, "stacks", "queue_full"),
    (Loss::StackSourceGone, "stacks", "source_gone"),
    (Loss::OverMemory, "stacks", "memory_limit"),
    (Loss::OverLabelSets, "stacks", "label_limit"),
    (Loss::ProcessRecords, "processes", "ring_full"),
    (Loss::FileUnreadable, "symbols", "unreadable"),
    (Loss::PerfMapTooLarge, "symbols", "perf_map_limit"),
];

type Latencies = Box<dyn Fn() -> Vec<Latency> + Send>;

/// What the two threads and their owner share.
#[derive(Default)]
struct State {
    sources: RwLock<FxHashMap<u32, (ProfileKind, Describe)>>,
    last_source: AtomicU32,
    captures: Mutex<Vec<tally::Capture>>,
    latencies: Mutex<Option<Latencies>>,
    /// The memory of the batches between the threads.
    queued_bytes: AtomicUsize,
    /// The kernel's memory for BPF maps, which the history has to leave room for.
    map_bytes: AtomicUsize,
    complete: AtomicU64,
    truncated: AtomicU64,
    lost: [AtomicU64; LOSSES.len()],
}

impl State {
    fn lose(&self, loss: Loss, count: u64) {
        self.lost[loss as usize].fetch_add(count, Relaxed);
    }

    fn set_lost(&self, loss: Loss, total: u64) {
        self.lost[loss as usize].fetch_max(total, Relaxed);
    }
}

/// The stack pipeline.
pub struct Stacks {
    state: Arc<State>,
    running: Mutex<Option<(PipeWriter, [JoinHandle<()>; 2])>>,
}

impl Stacks {
    /// Starts following processes and, if it is enabled, sampling.
    pub fn start(
        bpf: &Shared,
        workloads: Arc<Workloads>,
        history: Arc<History>,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        if settings.cpu.enabled {
            shortcomings(bpf).iter().for_each(|shortcoming| tracing::warn!("{shortcoming}"));
        }
        let state = Arc::<State>::default();
        let (stop_reader, stop) = std::io::pipe()?;
        let (batches, receiver) = mpsc::sync_channel(drain::MAX_BATCHES);
        let aggregator = aggregate::Setup {
            state: state.clone(),
            workloads,
            history,
            settings: settings.clone(),
            start: now(),
            filtered: bpf.is_filtered(),
            knows_context: bpf.knows_context(),
        };
        let drain = drain::Drain::open(bpf, state.clone(), &settings, stop_reader)?;
        let spawn = |name: &str| thread::Builder::new().name(name.into());
        let threads = [
            spawn("drain").spawn(move || drain.run(&batches))?,
            spawn("aggregate").spawn(move || aggregator.run(&receiver))?,
        ];
        Ok(Arc::new(Self { state, running: Mutex::new(Some((stop, threads))) }))
    }

    /// Routes the stacks of a BPF program into the profile of `kind`.
    pub fn register(&self, kind: ProfileKind, describe: Describe) -> Source {
        let id = self.state.last_source.fetch_add(1, Relaxed) + 1;
        self.state.sources.write().insert(id, (kind, describe));
        Source { id, state: Arc::downgrade(&self.state) }
    }

    /// Sets what each window's latencies are asked of, as it closes.
    pub fn take_latencies_from(&self, latencies: Latencies) {
        *self.state.latencies.lock() = Some(latencies);
    }

    /// The stacks of exactly the next `duration`. Dropping the receiver cancels it.
    pub fn capture(&self, kind: ProfileKind, duration: Duration) -> oneshot::Receiver<Profile> {
        let (capture, receiver) = tally::Capture::new(kind, now(), duration);
        self.state.captures.lock().push(capture);
        receiver
    }

    /// Tells the pipeline how much of the memory limit the BPF maps take.
    pub fn set_map_bytes(&self, bytes: usize) {
        self.state.map_bytes.store(bytes, Relaxed);
    }

    /// CPU samples so far: those that reached their root, and those cut short.
    pub fn samples(&self) -> (u64, u64) {
        (self.state.complete.load(Relaxed), self.state.truncated.load(Relaxed))
    }

    /// Samples and stacks that were taken and did not reach a window.
    pub fn undelivered(&self) -> u64 {
        let losses = [Loss::SampleRingFull, Loss::SampleQueueFull, Loss::StackRingFull, Loss::StackQueueFull];
        losses.iter().map(|&loss| self.state.lost[loss as usize].load(Relaxed)).sum()
    }

    /// Whether both threads are at work.
    pub fn is_running(&self) -> bool {
        self.running.lock().as_ref().is_some_and(|(_, threads)| !threads.iter().any(JoinHandle::is_finished))
    }

    /// Adds the counts of samples and losses.
    pub fn metrics(&self, out: &mut Metrics) {
        let (complete, truncated) = self.samples();
        for (stack, count) in [("complete", complete), ("truncated", truncated)] {
            let help = "CPU samples, by whether the stack reached its thread's root.";
            out.counter("pilotlight_cpu_samples_total", help, Labels::from([("stack", stack)]), count as f64);
        }
        for (loss, source, reason) in LOSSES {
            out.lost(source, reason, self.state.lost[loss as usize].load(Relaxed));
        }
    }

    /// Stops sampling, and returns once what was taken is in the history.
    pub fn stop(&self) {
        let running = self.running.lock().take();
        if let Some((mut stop, threads)) = running {
            let _ = stop.write(&[0]);
            for thread in threads.into_iter().filter(|thread| thread.thread().id() != thread::current().id())
            {
                let _ = thread.join();
            }
        }
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Nanoseconds of `CLOCK_MONOTONIC`, the clock of the kernel's records.
fn now() -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC);
    time.map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

/// A recent moment of [`now`]'s clock, by the wall clock as it is set now.
fn wall_time(time: u64) -> SystemTime {
    SystemTime::now() - Duration::from_nanos(now().saturating_sub(time))
}

const SECOND: u64 = 1_000_000_000;
