//! Times the waits of threads, and takes the stacks of a sample of them.

use std::{io::BufReader, time::Duration};

use anyhow::{Context, Result};
use libbpf_rs::{Iter, Link, MapCore, MapFlags, MapHandle, skel::OpenSkel};

use self::skel::types::{lasting_wait, wait, wait_state};
use crate::{
    Instance, Shared,
    arch::PAGE_BYTES,
    bells::Bells,
    instance::{iterate, put_map, read_record},
    kernel,
    mapped::read_global,
    raw_sample::RawSample,
    shared::{
        first_word,
        skel::types::{stack_cause, stack_record},
    },
    stack_ring::{StackRing, sample_of},
};

skeleton!("offcpu");

/// The most processes that are watched one by one.
pub const MAX_WATCHED: u32 = 64;
/// About the kernel memory for each thread.
pub const THREAD_BYTES: usize = size_of::<wait>() + 72;
const STATE_BITS: u32 = 3;
/// For each of `stacks_of_a_place`. A stack takes 8 bytes of its CPU's bell.
const BELL_BYTES: u32 = 512;

/// What to load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// Shorter waits are left out.
    pub min: Duration,
    /// About how many stacks one place in a program gives in a second, on each CPU.
    pub stacks_of_a_place: u32,
    pub max_threads: u32,
}

/// Why a thread left its CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Sleep,
    Io,
    Preempted,
    Stopped,
}

/// A wait, or the part of one since it was last reported. Times are in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub cause: Cause,
    /// When the whole wait began, and when this part ended.
    pub start: u64,
    pub end: u64,
    pub duration: u64,
    /// The end of this part, for which the thread could have run; and how much of that it was throttled.
    pub runnable: u64,
    pub throttled: u64,
}

impl Wait {
    /// From a stack's time, duration and details.
    pub fn of(end: u64, duration: u64, [start, runnable, rest]: [u64; 3]) -> Self {
        let cause = match wait_state((rest & ((1 << STATE_BITS) - 1)) as u32) {
            wait_state::WAIT_IO => Cause::Io,
            wait_state::WAIT_RUNNABLE => Cause::Preempted,
            wait_state::WAIT_STOPPED => Cause::Stopped,
            _ => Cause::Sleep,
        };
        Self { cause, start, end, duration, runnable, throttled: rest >> STATE_BITS }
    }
}

/// A wait that is in progress.
pub struct Lasting {
    pub tid: u32,
    pub wait: Wait,
    /// The first time that it is reported. The pages of its user stack are left to be copied. If this is an
    /// introduction, the wait is not reported yet.
    pub stack: Option<RawSample<'static>>,
    task: u64,
}

/// One pass over the threads.
pub struct LastingWaits(BufReader<Iter>);

impl LastingWaits {
    /// The next wait. Without `goes_on`, only those that the kernel has reported already are left.
    pub fn next(&mut self, goes_on: bool) -> Option<Lasting> {
        if !goes_on && self.0.buffer().is_empty() {
            return None;
        }
        // SAFETY: the header is made of integers.
        let lasting_wait { task, time, tid, has_stack } = unsafe { read_record(&mut self.0, usize::MAX) }?;
        let bytes = if has_stack == 0 { size_of::<stack_cause>() } else { usize::MAX };
        // SAFETY: so is the record.
        let record: stack_record = unsafe { read_record(&mut self.0, bytes) }?;
        let stack = (has_stack != 0).then(|| sample_of(&record, &[], &[]).to_owned());
        Some(Lasting { tid, wait: Wait::of(time, record.cause.duration, record.cause.detail), stack, task })
    }
}

/// The programs, attached. They watch nobody at first.
pub struct Waits {
    _hooks: [Link; 2],
    iterator: Link,
    instance: Instance<skel::OffcpuSkel<'static>>,
}

impl Waits {
    /// Loads and attaches the programs, which send to `ring` as `source`.
    pub fn start(shared: &Shared, ring: &mut StackRing, source: u32, options: Options) -> Result<Self> {
        let instance = Instance::load_alone(skel::OffcpuSkelBuilder::default(), |open| {
            let constants = open.maps.rodata_data.as_deref_mut().context("the program has no constants")?;
            (constants.source, constants.own_pid) = (source, std::process::id());
            constants.min_nanoseconds = options.min.as_nanos() as u64;
            constants.stacks_of_a_place = options.stacks_of_a_place;
            constants.unwinder_warns_of_return_probes = kernel::unwinder_warns_of_return_probes().into();
            open.maps.waits.set_max_entries(options.max_threads)?;
            open.maps.watched.set_max_entries(MAX_WATCHED)?;
            open.maps.bells.set_max_entries(kernel::possible_cpus() as u32)?;
            shared.lend_maps(open.open_object_mut(), |name| !name.starts_with("shared_ring"))
        })
        .context("cannot load the programs that time waits")?;
        put_map(&instance.maps.shared_ring, &*ring)?;
        let bytes = (options.stacks_of_a_place * BELL_BYTES).next_power_of_two().max(PAGE_BYTES as u32);
        ring.bells = Bells::fill(&MapHandle::try_from(&instance.maps.bells)?, bytes)?;
        let programs = &instance.progs;
        Ok(Self {
            _hooks: [programs.take_stack.attach()?, programs.switch_tasks.attach()?],
            iterator: programs.report_lasting.attach()?,
            instance,
        })
    }

    /// Watches all targets, or only those given to [`Self::watch`]. Waits that it has not seen begin count from `now`.
    pub fn watch_all(&mut self, all: bool, now: u64) {
        if let Some(globals) = self.instance.maps.bss_data.as_deref_mut() {
            (globals.watched_since, globals.watches_all) = (now, all.into());
        }
    }

    /// Watches a process too, if it is a target.
    pub fn watch(&self, pid: u32) -> Result<()> {
        Ok(self.instance.maps.watched.update(&pid.to_ne_bytes(), &[1], MapFlags::ANY)?)
    }

    /// Undoes that.
    pub fn unwatch(&self, pid: u32) {
        let _ = self.instance.maps.watched.delete(&pid.to_ne_bytes());
    }

    /// The waits in progress, each from where it was last reported. Threads are visited as this is read.
    /// New sleeps of less than `youngest_sleep` nanoseconds are left for later.
    pub fn lasting(&mut self, youngest_sleep: u64) -> Result<LastingWaits> {
        self.instance.maps.bss_data.iter_mut().for_each(|globals| globals.youngest_sleep = youngest_sleep);
        iterate(&self.iterator).map(LastingWaits)
    }

    /// Whether the thread has not run since.
    pub fn still_lasts(&self, lasting: &Lasting) -> bool {
        let now = self.instance.maps.waits.lookup(&lasting.task.to_ne_bytes(), MapFlags::ANY);
        now.is_ok_and(|now| now.is_some_and(|now| now.starts_with(&lasting.wait.start.to_ne_bytes())))
    }

    /// What was lost so far, by reason.
    pub fn lost(&self) -> [(&'static str, u64); 3] {
        let globals = self.instance.maps.bss_data.as_deref();
        [
            ("ring_full", first_word(&self.instance.maps.shared_ring_lost)),
            ("table_full", globals.map_or(0, |globals| read_global(&globals.table_full))),
            ("interrupt_missed", globals.map_or(0, |globals| read_global(&globals.interrupts_missed))),
        ]
    }
}
