//! Stacks, from the rings to the recorder. Every collector that takes stacks sends them this way.
//!
//! Three threads do the work. The first ([`drain`]) empties the rings. The second ([`unwinding`]) takes
//! small reads of files. The third ([`assemble`]) parses symbols, which can take long, and labels the stacks.

mod assemble;
mod counts;
mod drain;
mod labels;
mod marked;
mod process_logs;
mod recent;
#[cfg(test)]
mod replay;
mod shortcomings;
mod sources;
mod unwinding;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread::JoinHandle,
    time::Duration,
};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use pilotlight_bpf::{
    Shared, raw_sample::RawSample, recipe::Recipes, stack_ring::StackRing, wakeups::Wakeups,
};

pub use self::marked::Marked;
use self::{
    assemble::Assembler,
    counts::Counts,
    drain::{Drain, Request},
    sources::{Route, Sources},
};
pub use self::{
    shortcomings::shortcomings,
    sources::{Describe, FindPool, Named, Occurrence, Receive, Source, Trigger},
};
use super::Settings;
use crate::{
    config::plan::Shares,
    files,
    host::{Host, workloads::Workloads},
    model::{Metrics, ProfileKind, WindowPart, vitals},
    record::{Contributor, Recorder},
    symbols::Fetch,
    unwind::{Found, Unwinder},
};

/// The most processes, and the most time, for [`Stacks::meet_targets`].
const PROCESSES_TO_MEET: usize = 256;
const TIME_TO_MEET: Duration = Duration::from_secs(5);

/// What the threads and their owner share.
struct State {
    sources: Sources,
    counts: Counts,
    options: Mutex<Options>,
    marked: Marked,
    /// The memory of what waits for the second thread, and for the third.
    raw_bytes: AtomicUsize,
    queued_bytes: AtomicUsize,
    process_log_failure: Mutex<Option<String>>,
    /// The processes whose mappings are to be read before any stack of theirs.
    to_learn: Mutex<BTreeSet<u32>>,
    /// The runtimes that stacks were taken of. The unwinder bounds their number.
    runtimes: Mutex<Vec<Found>>,
}

#[derive(Clone)]
struct Options {
    settings: Arc<Settings>,
    shares: Shares,
    /// Whether a target filter is set.
    is_filtered: bool,
}

/// The way to the first thread.
struct Mailbox {
    /// The callers make a few at a reload, and one for each CPU that goes offline.
    requests: Mutex<Vec<Request>>,
    wakeups: Wakeups,
}

/// The stack pipeline.
pub struct Stacks {
    state: Arc<State>,
    mailbox: Arc<Mailbox>,
    bpf: Arc<Shared>,
    /// The ring of all programs but the sampler, and its size.
    ring: Mutex<Option<(RingReader, usize)>>,
    /// The first and the last.
    threads: Mutex<Option<(JoinHandle<u64>, JoinHandle<()>)>>,
}

/// A ring that is being read. Once this is dropped, the ring is emptied one last time.
pub struct RingReader {
    _wanted: Arc<()>,
}

/// New settings for the pipeline, with the ring that they need if that is another.
pub struct Change {
    settings: Arc<Settings>,
    ring: Option<(StackRing, usize)>,
}

/// What the pipeline is built from.
pub struct Parts {
    pub host: Host,
    pub workloads: Arc<Workloads>,
    pub recorder: Arc<Recorder>,
    /// How debug files are downloaded.
    pub fetch: Fetch,
}

impl State {
    fn new(settings: &Arc<Settings>) -> Arc<Self> {
        let options =
            Options { settings: settings.clone(), shares: settings.plan.shares(0), is_filtered: false };
        Arc::new(Self {
            sources: Sources::default(),
            counts: Counts::default(),
            options: Mutex::new(options),
            marked: Marked::default(),
            raw_bytes: AtomicUsize::new(0),
            queued_bytes: AtomicUsize::new(0),
            process_log_failure: Mutex::default(),
            to_learn: Mutex::default(),
            runtimes: Mutex::default(),
        })
    }
}

impl Mailbox {
    fn post(&self, request: Request) {
        self.requests.lock().push(request);
        self.wakeups.wake();
    }
}

impl Stacks {
    /// Starts following processes. No stack arrives before the first [`Self::commit`].
    pub fn start(bpf: &Arc<Shared>, parts: Parts, settings: &Arc<Settings>) -> Result<Self> {
        let state = State::new(settings);
        let mailbox = Arc::new(Mailbox { requests: Mutex::default(), wakeups: Wakeups::new()? });
        parts.recorder.add_contributor(mailbox.clone());
        let drain = Drain::new(parts.host.clone(), state.clone(), mailbox.clone());
        let ((passes, drained), (batches, received)) =
            (mpsc::channel(), mpsc::sync_channel(unwinding::MAX_BATCHES));
        let (host, frames, shared, recipes) =
            (parts.host.clone(), parts.recorder.frames.clone(), state.clone(), Recipes::of(bpf)?);
        vitals::spawn("unwind", move || {
            let unwinder = Unwinder::new(&host, frames, shared.options.lock().shares);
            unwinding::run(unwinder, recipes, &shared, &drained, &batches);
        })?;
        let (shared, knows_context) = (state.clone(), bpf.knows_context());
        let assemble = move || {
            let mut assembler = Assembler::new(shared.clone(), parts, knows_context);
            for batch in received {
                vitals::progress();
                assembler.take(&batch);
                shared.queued_bytes.fetch_sub(batch.bytes(), Relaxed);
            }
        };
        let threads =
            (vitals::spawn("drain", move || drain.run(&passes))?, vitals::spawn("symbolize", assemble)?);
        Ok(Self {
            state,
            mailbox,
            bpf: bpf.clone(),
            ring: Mutex::default(),
            threads: Mutex::new(Some(threads)),
        })
    }

    /// Makes the ring that the settings need, unless it is in use already.
    pub fn prepare(&self, settings: &Arc<Settings>) -> Result<Change> {
        let stack_bytes = settings.config.cpu.stack_bytes.0 as usize;
        let size =
            if settings.one_shot { 4 << 20 } else { (8 * stack_bytes).max(512 << 10).next_power_of_two() };
        let is_in_use = self.ring.lock().as_ref().is_some_and(|(_, current)| *current == size);
        let ring = if is_in_use { None } else { Some((StackRing::new(size)?, size)) };
        Ok(Change { settings: settings.clone(), ring })
    }

    /// Applies a change.
    pub fn commit(&self, Change { settings, ring }: Change) {
        let switch = |(ring, size)| {
            self.bpf.use_ring(&ring)?;
            *self.ring.lock() = Some((self.read(ring), size));
            Ok(())
        };
        let stack_bytes = settings.config.cpu.stack_bytes.0 as u32;
        if let Err(error) = ring.map_or(Ok(()), switch).and_then(|()| self.bpf.set_stack_bytes(stack_bytes)) {
            tracing::error!("cannot apply cpu.stack_bytes: {error:#}");
        }
        if let Err(error) = self.bpf.follow_runtimes(!settings.config.cpu.runtimes.is_empty()) {
            tracing::error!("cannot apply cpu.runtimes: {error:#}");
        }
        let mut options = self.state.options.lock();
        (options.is_filtered, options.settings) = (!settings.config.targets.is_empty(), settings);
    }

    /// Sets the memory of the caches and the queue.
    pub fn set_shares(&self, shares: Shares) {
        self.state.options.lock().shares = shares;
    }

    pub fn marked(&self) -> &Marked {
        &self.state.marked
    }

    /// Routes the stacks of a BPF program into the profile of `kind`.
    pub fn register(&self, kind: ProfileKind, trigger: Trigger, describe: Option<Describe>) -> Source {
        self.state.sources.register(trigger, Route::Profile(kind, describe))
    }

    /// Routes the stacks of a BPF program into pools, from which [`crate::model::Counted`] draws.
    pub fn register_pooled(&self, find: FindPool) -> Source {
        self.state.sources.register(Trigger::Event, Route::Pool(find))
    }

    /// Hands the stacks of waits back to whoever has taken them.
    pub fn register_waits(&self, receive: Receive) -> Source {
        self.state.sources.register(Trigger::Wait, Route::Owner(receive))
    }

    /// Takes stacks that came through no ring, in order of time. The caller bounds what is on its way.
    pub fn submit(&self, samples: Vec<RawSample<'static>>) {
        self.mailbox.post(Request::Take(samples));
    }

    /// In a one-shot command whose targets are already running, returns once the kernel has the recipes of their runtimes.
    /// Otherwise a recipe is made from a program's first stack, which is too late for that one and the next.
    pub fn meet_targets(&self) {
        let Options { settings, is_filtered, .. } = self.state.options.lock().clone();
        let config = &settings.config;
        if !settings.one_shot
            || !is_filtered
            || config.targets.command.is_some()
            || config.cpu.runtimes.is_empty()
        {
            return;
        }
        let mut met = BTreeSet::new();
        let is_new = |sample: &RawSample<'_>| met.insert(sample.origin.pid);
        match self.bpf.introduce_targets() {
            Ok(all) => self.submit(all.filter(is_new).take(PROCESSES_TO_MEET).collect()),
            Err(error) => return tracing::debug!("cannot list the targets: {error:#}"),
        }
        let (receipt, confirmed) = mpsc::channel();
        self.mailbox.post(Request::Confirm(receipt));
        let _ = confirmed.recv_timeout(TIME_TO_MEET);
    }

    /// Reads the mappings of these processes soon, and keeps them as if they had been sampled.
    pub fn learn_mappings(&self, pids: BTreeSet<u32>) {
        *self.state.to_learn.lock() = pids;
        self.mailbox.wakeups.wake();
    }

    /// Reads one more ring.
    pub fn read(&self, ring: StackRing) -> RingReader {
        let wanted = Arc::new(());
        self.mailbox.post(Request::Read(ring, Arc::downgrade(&wanted)));
        RingReader { _wanted: wanted }
    }

    /// Fails unless forks, execs and mappings are followed on every CPU. Samples need that; the
    /// other stacks make do with `/proc`.
    pub fn require_process_records(&self) -> Result<()> {
        self.state.process_log_failure.lock().clone().map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }

    /// Opens a CPU's process records again, because it has been offline.
    pub fn reopen_cpu(&self, cpu: u32) {
        self.mailbox.post(Request::Reopen(cpu));
    }

    /// CPU samples so far: those that reached their root, and those cut short.
    pub fn samples(&self) -> (u64, u64) {
        self.state.counts.samples()
    }

    /// The runtimes that stacks were taken of.
    pub fn runtimes(&self) -> Vec<Found> {
        self.state.runtimes.lock().clone()
    }

    /// Adds the counts of losses and of truncated stacks.
    pub fn metrics(&self, out: &mut Metrics) {
        self.state.counts.metrics(out);
        out.lost("stacks", "ring_full", self.bpf.stacks_lost());
        out.lost("symbols", "timeout", files::timeouts());
    }

    /// Empties the rings for the last time. Once those stacks are with the recorder, says when that was.
    pub fn stop(&self) -> Option<u64> {
        let (first, last) = self.threads.lock().take()?;
        self.mailbox.post(Request::Stop);
        let until = first.join().ok();
        last.join().ok().and(until)
    }
}

/// The stacks reach the recorder by themselves. A pass at a window's end brings its last ones at once.
impl Contributor for Mailbox {
    fn announce_end(&self) {
        self.wakeups.wake();
    }

    fn contribute(&self, _end: u64) -> WindowPart {
        WindowPart::default()
    }
}
