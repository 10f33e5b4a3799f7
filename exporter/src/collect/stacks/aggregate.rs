//! The second thread: names stacks, adds them up into windows, and keeps those within the memory limit.

use std::{
    mem,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Receiver},
    time::{Duration, SystemTime},
};

use pilotlight_bpf::stack_ring::{Context, Origin};

use super::{
    Loss, Occurrence, SECOND, Settings, State,
    labels::Labeller,
    names::Namer,
    raw::{Batch, RawStack},
    slow::RecentSamples,
    tally::{Capture, Tally},
    wall_time,
};
use crate::{
    host::workloads::Workloads,
    model::{Frame, Labels, ProfileKind, Sample, Stack, Window},
    record::History,
};

/// The program itself, the kernel's symbols, and room to answer queries.
const FIXED_BYTES: usize = 26 << 20;
const LEAST_HISTORY_BYTES: usize = 2 << 20;
/// A wall clock that moves more than this against the monotonic one has been stepped.
const CLOCK_STEP: Duration = Duration::from_secs(1);
/// The functions that run softirqs. What lies beneath is the work they interrupted.
const SOFTIRQ_LOOPS: [&str; 2] = ["handle_softirqs", "__do_softirq"];
/// How the functions between a hook and pilotlight's program begin.
const HOOK_PLUMBING: [&str; 15] = [
    "bpf_prog_",
    "bpf_trace_run",
    "__bpf_trace_",
    "bpf_get_stack",
    "__bpf_get_stack",
    "bpf_trampoline",
    "__traceiter_",
    "perf_trace_",
    "trace_call_bpf",
    "kprobe_",
    "kretprobe_",
    "rethook_",
    "arch_rethook_",
    "perf_call_bpf",
    "[kernel]",
];

/// What the thread starts from.
pub(super) struct Setup {
    pub state: Arc<State>,
    pub workloads: Arc<Workloads>,
    pub history: Arc<History>,
    pub settings: Settings,
    pub start: u64,
    pub filtered: bool,
    pub knows_context: bool,
}

struct Aggregator {
    setup: Setup,
    namer: Namer,
    labeller: Labeller,
    recent: RecentSamples,
    open: [Tally; 4],
    /// When the open window began, by both clocks.
    opened: (u64, SystemTime),
    captures: Vec<Capture>,
    upkeep_at: u64,
    /// The memory that is left for stacks, and what the closed windows and captures take of it.
    room: usize,
    closed_bytes: usize,
    /// Set when evicting did not help, until the window closes.
    is_full: bool,
}

impl Setup {
    pub fn run(self, batches: &Receiver<Batch>) {
        let mut aggregator = Aggregator {
            opened: (self.start, wall_time(self.start)),
            namer: Namer::new(self.state.clone(), &self.settings),
            labeller: Labeller::new(self.state.clone(), self.workloads.clone(), &self.settings),
            recent: RecentSamples::default(),
            open: ProfileKind::ALL.map(Tally::new),
            captures: Vec::new(),
            upkeep_at: 0,
            room: self.settings.memory / 4,
            closed_bytes: 0,
            is_full: false,
            setup: self,
        };
        let mut until = aggregator.opened.0;
        for batch in batches {
            aggregator.take(&batch);
            aggregator.setup.state.queued_bytes.fetch_sub(batch.bytes(), Relaxed);
            until = batch.until;
        }
        aggregator.close_window(until);
        aggregator.finish_captures(until, |_| true);
    }
}

impl Aggregator {
    fn take(&mut self, batch: &Batch) {
        self.captures.append(&mut self.setup.state.captures.lock());
        self.namer.begin(batch.until, &batch.kernel_code);
        for raw in &batch.stacks {
            self.close_windows_before(raw.origin.time);
            let frames = batch.frames[raw.frames.clone()].iter().map(|frame| self.namer.frame(frame, raw));
            let frames = frames.collect();
            self.add(raw, frames);
        }
        self.close_windows_before(batch.until);
        self.finish_captures(batch.until, |capture| capture.is_over(batch.until));
        if batch.until >= self.upkeep_at {
            self.upkeep_at = batch.until + SECOND;
            let Setup { settings, state, .. } = &self.setup;
            let taken = FIXED_BYTES
                + state.map_bytes.load(Relaxed)
                + 2 * settings.small_share()
                + self.namer.upkeep();
            self.room = settings.memory.saturating_sub(taken).max(LEAST_HISTORY_BYTES);
        }
    }

    fn add(&mut self, raw: &RawStack, mut frames: Vec<Arc<Frame>>) {
        let mut origin = raw.origin;
        let softirq_loop =
            frames.iter().position(|frame| frame.is_kernel() && SOFTIRQ_LOOPS.contains(&name(frame)));
        if !self.setup.knows_context && softirq_loop.is_some() {
            origin.context = Context::Softirq;
        }
        let is_kernel = frames.iter().all(|frame| frame.is_kernel());
        if origin.source == 0
            && origin.context == Context::Task
            && origin.comm.starts_with(b"swapper/")
            && is_kernel
        {
            return;
        }
        let mut labels = self.labeller.of(&origin, is_kernel);
        let Some(kind) = self.describe(&origin, &mut labels) else {
            return self.setup.state.lose(Loss::StackSourceGone, 1);
        };

        let mut complete = raw.complete && !frames.is_empty();
        if let (Some(index), Context::Softirq, ProfileKind::Cpu | ProfileKind::Slow) =
            (softirq_loop, origin.context, kind)
        {
            frames.truncate(index + 1);
            complete = true;
        }
        if kind != ProfileKind::Cpu {
            self.trim_hook(&mut frames, labels.get("probe"));
        }
        if !complete {
            frames.push(self.namer.interner.marker(Frame::TRUNCATED));
        }
        let stack = self.share(Stack(frames.into()));

        let (mut value, mut inside) = (origin.weight, Vec::new());
        match kind {
            ProfileKind::Cpu => {
                self.recent.push(&origin, &stack);
                if origin.context != Context::Task && self.setup.filtered && self.setup.settings.one_shot {
                    return;
                }
                let state = &self.setup.state;
                if complete { &state.complete } else { &state.truncated }.fetch_add(1, Relaxed);
                value = self.period();
            }
            ProfileKind::Slow => {
                (value, inside) = (origin.weight.saturating_mul(origin.duration), self.recent.within(&origin))
            }
            ProfileKind::Drops | ProfileKind::Events => {}
        }
        let sample = Sample { stack, labels, count: origin.weight, value };
        self.open[kind as usize].add(&sample, &inside);
        self.captures.iter_mut().for_each(|capture| capture.offer(kind, origin.time, &sample, &inside));
    }

    /// Lets the stack's source add its labels, and says which profile it feeds.
    fn describe(&mut self, origin: &Origin, labels: &mut Arc<Labels>) -> Option<ProfileKind> {
        if origin.source == 0 {
            return Some(ProfileKind::Cpu);
        }
        let sources = self.setup.state.sources.read();
        let (kind, describe) = sources.get(&origin.source)?;
        let (time, duration) = (wall_time(origin.time), Duration::from_nanos(origin.duration));
        let mut described = Labels::clone(labels);
        describe(
            &Occurrence { time, weight: origin.weight, duration, detail: origin.detail },
            &mut described,
        );
        *labels = self.labeller.share(described);
        Some(*kind)
    }

    /// Takes pilotlight's own frames off the leaf. A slow kernel call has returned by the time its
    /// stack is taken, so its probe is put there instead.
    fn trim_hook(&mut self, frames: &mut Vec<Arc<Frame>>, probe: &str) {
        let is_plumbing = |frame: &&Arc<Frame>| {
            frame.is_kernel() && HOOK_PLUMBING.iter().any(|start| name(frame).starts_with(start))
        };
        let plumbing = frames.iter().take_while(is_plumbing).count();
        frames.drain(..plumbing.min(frames.len().saturating_sub(1)));
        if let Some(leaf) =
            frames.first().filter(|leaf| !probe.is_empty() && leaf.is_kernel() && name(leaf) != probe)
        {
            let frame = self.namer.interner.named(&leaf.module, 0, vec![crate::model::Line::of(probe)]);
            frames.insert(0, frame);
        }
    }

    /// The shared copy of a stack; or, with no memory for a new one, a remark that keeps its weight.
    fn share(&mut self, stack: Stack) -> Stack {
        if let Some(known) = self.namer.interner.known(&stack) {
            return known;
        }
        if !self.is_full && self.bytes() > self.room {
            self.is_full = !self.make_room();
        }
        if self.is_full {
            self.setup.state.lose(Loss::OverMemory, 1);
            let remark = self.namer.interner.marker("[over the memory limit]");
            return self.namer.interner.stack(Stack([remark].into()));
        }
        self.namer.interner.stack(stack)
    }

    fn bytes(&self) -> usize {
        let open = self.open.iter().map(Tally::bytes).chain(self.captures.iter().map(Capture::bytes));
        self.closed_bytes + self.namer.interner.bytes() + self.labeller.bytes() + open.sum::<usize>()
    }

    /// Gives up old windows until a tenth of the room is free. False if that cannot be had.
    fn make_room(&mut self) -> bool {
        let history = self.setup.history.clone();
        let mut exhausted = false;
        loop {
            self.sweep();
            if self.bytes() <= self.room / 10 * 9 || exhausted {
                return self.bytes() <= self.room / 10 * 9;
            }
            // Merging saves a window's own entries; only eviction frees stacks.
            let merge = self.closed_bytes > self.namer.interner.bytes() / 2;
            let target = self.closed_bytes / 16 * 15;
            while !exhausted && history.bytes() > target {
                exhausted = !history.shrink(merge);
            }
            exhausted |= self.closed_bytes == 0;
            if exhausted {
                self.namer.forget_frames();
            }
        }
    }

    fn sweep(&mut self) {
        self.namer.interner.sweep();
        self.labeller.sweep();
        self.closed_bytes = self.setup.history.bytes();
    }

    fn close_windows_before(&mut self, time: u64) {
        while let end = self.opened.0.saturating_add(self.setup.settings.window.as_nanos() as u64)
            && end <= time
        {
            self.close_window(end);
        }
    }

    fn close_window(&mut self, at: u64) {
        let length = Duration::from_nanos(at.saturating_sub(self.opened.0));
        let (mut start, end) = (self.opened.1, wall_time(at));
        let expected = start + length;
        if end.duration_since(expected).unwrap_or_else(|early| early.duration()) > CLOCK_STEP || end <= start
        {
            start = end - length;
        }
        self.opened = (at, end);
        let tallies = mem::replace(&mut self.open, ProfileKind::ALL.map(Tally::new));
        let profiles = tallies.into_iter().map(|tally| tally.finish(start, end, self.period()));
        let profiles = profiles.filter(|profile| !profile.samples.is_empty()).collect();
        let latencies =
            self.setup.state.latencies.lock().as_ref().map(|latencies| latencies()).unwrap_or_default();
        self.setup.history.push(Window { start, end, profiles, latencies });
        self.namer.follow_modules();
        self.is_full = false;
        self.sweep();
        if self.bytes() > self.room {
            self.make_room();
        }
    }

    fn finish_captures(&mut self, now: u64, is_over: impl Fn(&Capture) -> bool) {
        let period = self.period();
        self.captures
            .extract_if(.., |capture| is_over(capture))
            .for_each(|capture| capture.finish(now, period));
    }

    fn period(&self) -> u64 {
        self.setup.settings.period().as_nanos() as u64
    }
}

fn name(frame: &Frame) -> &str {
    &frame.lines[0].function
}
