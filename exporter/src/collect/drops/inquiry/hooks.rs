//! What is attached while sockets are watched: the counting of their reads, and their holders' off-CPU
//! profile. Both are under the budget. A thread of their own attaches them, which can take a second.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use parking_lot::Mutex;
use pilotlight_bpf::readers::ReadHook;

use crate::{
    collect::{
        Context,
        budget::{Hook, Trap},
        offcpu,
    },
    host::Host,
};

/// How soon the off-CPU profile ends once the budget has refused it.
const REFUSAL_INTERVAL: Duration = Duration::from_millis(500);

/// The hooks, until this is dropped.
pub struct Hooks {
    shared: Arc<Shared>,
    changed: SyncSender<()>,
}

#[derive(Default)]
struct Shared {
    /// The processes whose waits are wanted.
    processes: Mutex<BTreeSet<u32>>,
    /// Odd while reads are counted.
    attachments: AtomicU64,
    are_waits_refused: AtomicBool,
}

struct Reads(ReadHook, Arc<Shared>);

/// The off-CPU profile cannot be attached part-time, so it ends where another hook would be.
struct Waits(Host, Arc<Shared>);

impl Hooks {
    /// Returns at once. The hooks follow.
    pub fn start(context: &Arc<Context>, hook: ReadHook) -> Result<Self> {
        let (shared, (changed, changes)) = (Arc::<Shared>::default(), mpsc::sync_channel(1));
        let (context, own) = (context.clone(), shared.clone());
        thread::Builder::new().name("evidence".into()).spawn(move || keep(&context, hook, &own, &changes))?;
        Ok(Self { shared, changed })
    }

    /// Profiles the waits of these processes.
    pub fn watch(&self, processes: BTreeSet<u32>) {
        *self.shared.processes.lock() = processes;
        let _ = self.changed.try_send(());
    }

    /// A number that stays the same for as long as every read is counted; `None` while none is.
    pub fn counting(&self) -> Option<u64> {
        Some(self.shared.attachments.load(Relaxed)).filter(|count| count % 2 == 1)
    }
}

fn keep(context: &Arc<Context>, hook: ReadHook, shared: &Arc<Shared>, changes: &Receiver<()>) {
    let _reads = (context.budget.add("drops", "readers", Reads(hook, shared.clone())))
        .inspect_err(|error| tracing::warn!("drops: cannot see who reads a socket: {error:#}"));
    let (mut watched, mut cost) = (BTreeMap::new(), None);
    while changes.recv_timeout(REFUSAL_INTERVAL) != Err(RecvTimeoutError::Disconnected) {
        let mut wanted = shared.processes.lock().clone();
        wanted.retain(|_| !shared.are_waits_refused.load(Relaxed));
        watched.retain(|pid, _| wanted.contains(pid));
        for pid in wanted {
            watched.entry(pid).or_insert_with(|| {
                let waits = offcpu::watch_process(context, pid);
                waits.inspect_err(|error| tracing::debug!("drops: no waits of {pid}: {error:#}")).ok()
            });
        }
        // If the config has the profile on, watching a process costs nothing more.
        if watched.values().all(Option::is_none) || context.waiters.watches_all() {
            let was_refused = shared.are_waits_refused.load(Relaxed);
            cost = None;
            shared.are_waits_refused.store(was_refused, Relaxed);
        } else if cost.is_none() {
            cost = context.budget.add("drops", "waits", Waits(context.host.clone(), shared.clone())).ok();
        }
    }
}

impl Hook for Reads {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.0.calls_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.0.attach()?;
        self.1.attachments.fetch_or(1, Relaxed);
        Ok(())
    }

    fn detach(&mut self) {
        self.1.attachments.store(self.1.attachments.load(Relaxed).next_multiple_of(2), Relaxed);
        self.0.detach();
    }

    fn settle(&mut self, _scale: f64) {}
}

impl Hook for Waits {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    /// The kernel gives only the whole machine's context switches.
    fn calls_by_cpu(&self) -> Vec<u64> {
        let counts = self.0.scheduler_counts();
        vec![counts.switches / counts.idle.len().max(1) as u64; counts.idle.len()]
    }

    fn attach(&mut self) -> Result<()> {
        Ok(())
    }

    fn detach(&mut self) {
        self.1.are_waits_refused.store(true, Relaxed);
    }

    fn settle(&mut self, _scale: f64) {}
}
