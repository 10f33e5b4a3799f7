//! The programs while they run, and the reading of the waits that are in progress.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use pilotlight_bpf::{
    arch::PAGE_BYTES,
    kernel::possible_cpus,
    offcpu::{Options, THREAD_BYTES, Waits},
    raw_sample::UserStack,
    stack_ring::StackRing,
};

use super::{idle::LONG_SLEEP, ledger::Ledger};
use crate::{
    collect::{
        Context, Settings,
        stacks::{RingReader, Source},
    },
    files::Opened,
    host::Host,
};

/// A reading waits for the stacks that it has copied once they take this much.
const BATCH_BYTES: usize = 512 << 10;

/// What the programs and their ring are made for. Another layout takes new ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    options: Options,
    ring_bytes: usize,
}

impl Layout {
    pub fn of(settings: &Settings) -> Self {
        let (stacks_of_a_place, ring_bytes) = match settings.one_shot {
            true => (64, 16 << 20),
            false => (8, (possible_cpus() << 18).min(settings.plan.sample_rings / 4).max(1 << 20)),
        };
        let max_threads = (settings.plan.thread_table / THREAD_BYTES).min(1 << 17) as u32;
        let options = Options { min: settings.config.offcpu.min.0, stacks_of_a_place, max_threads };
        Self { options, ring_bytes: ring_bytes.next_power_of_two() }
    }
}

/// Its fields are dropped in the order in which stacks pass them.
pub struct Watch {
    waits: Waits,
    _ring: RingReader,
    _ended: Source,
    lasting: Source,
    ledger: Arc<Ledger>,
    processes: BTreeSet<u32>,
    /// When it was last told whom to watch.
    pub chosen_at: u64,
    pub layout: Layout,
}

impl Watch {
    /// Attaches the programs, which watch nobody yet.
    pub fn start(context: &Context, layout: Layout) -> Result<Self> {
        let ledger = Arc::new(Ledger::new(
            context.recorder.clone(),
            layout.options.min,
            context.stacks.marked().clone(),
        ));
        let (of_ended, of_lasting) = (ledger.clone(), ledger.clone());
        let ended = context.stacks.register_waits(Box::new(move |named| of_ended.add_ended(named)));
        let lasting = context.stacks.register_waits(Box::new(move |named| of_lasting.add_stack(named)));
        let mut ring = StackRing::new(layout.ring_bytes)?;
        Ok(Self {
            waits: Waits::start(&context.bpf, &mut ring, ended.id(), layout.options)?,
            _ring: context.stacks.read(ring),
            _ended: ended,
            lasting,
            ledger,
            processes: BTreeSet::new(),
            chosen_at: 0,
            layout,
        })
    }

    /// Watches these processes, and with `all` every other target too.
    pub fn choose(&mut self, context: &Context, all: bool, processes: BTreeSet<u32>) -> Result<()> {
        self.processes.difference(&processes).for_each(|&pid| self.waits.unwatch(pid));
        self.ledger.show_pids(&processes);
        (self.processes, self.chosen_at) = (processes, context.host.clock.now());
        self.waits.watch_all(all, self.chosen_at);
        self.processes.iter().try_for_each(|&pid| self.waits.watch(pid))
    }

    /// Counts the waits in progress up to now. The threads that it has no time for keep theirs for later.
    pub fn read(&mut self, context: &Context, patience: Duration, is_last: bool) -> Result<()> {
        // Until it is known where threads are idle, a pool that has just gone to sleep would count in full.
        let is_early = !is_last && context.host.clock.now() < self.chosen_at + LONG_SLEEP / 2;
        let (deadline, mut batch, mut bytes) = (Instant::now() + patience, Vec::new(), 0);
        let (mut memory, mut all) = (
            Memory { host: &context.host, open: None },
            self.waits.lasting(if is_early { LONG_SLEEP } else { 0 })?,
        );
        // The kernel takes what it has put in the buffer for reported, so that is read to its end.
        while let Some(mut lasting) = all.next(Instant::now() < deadline) {
            let Some(mut sample) = lasting.stack.take() else {
                self.ledger.add_lasting(lasting.tid, lasting.wait);
                continue;
            };
            if sample.is_introduction() {
                batch.push(sample);
                continue;
            }
            if let Some(user) = &mut sample.user {
                let copied = memory.copy(sample.origin.pid, lasting.tid, user);
                user.set_pages(copied.filter(|_| self.waits.still_lasts(&lasting)).unwrap_or_default());
            }
            sample.origin.source = self.lasting.id();
            self.ledger.expect_stack(lasting.tid, lasting.wait);
            bytes += sample.bytes();
            batch.push(sample);
            if bytes > BATCH_BYTES {
                context.stacks.submit(std::mem::take(&mut batch));
                self.ledger.await_stacks(deadline);
                bytes = 0;
            }
        }
        if !batch.is_empty() {
            context.stacks.submit(batch);
            self.ledger.await_stacks(deadline);
        }
        if Instant::now() < deadline {
            self.ledger.end_reading();
        }
        Ok(())
    }

    /// Counts no time after this.
    pub fn end_at(&self, time: u64) {
        self.ledger.end_at(time);
    }

    /// What was lost so far, by reason.
    pub fn lost(&self) -> [(&'static str, u64); 3] {
        self.waits.lost()
    }
}

/// The memory of the process whose threads are being read. The reader process does the reading, since
/// it waits for as long as the process holds its memory's lock.
struct Memory<'a> {
    host: &'a Host,
    open: Option<(u32, Option<Opened>)>,
}

impl Memory<'_> {
    /// The used part of a stack, from the start of its first page.
    fn copy(&mut self, pid: u32, tid: u32, stack: &UserStack<'_>) -> Option<Vec<u8>> {
        self.open.take_if(|(open, _)| *open != pid);
        let open = || (pid, Opened::of_process(self.host.proc(format_args!("{tid}/mem"))).ok());
        let file = self.open.get_or_insert_with(open).1.as_ref()?;
        let mut pages = vec![0; stack.start as usize % PAGE_BYTES];
        pages.extend(file.read_at(stack.start, stack.end.checked_sub(stack.start)? as usize).ok()?);
        Some(pages)
    }
}
