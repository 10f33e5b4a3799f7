//! The third thread: names and labels stacks, and hands them to the recorder.

use std::{sync::Arc, time::Duration};

use pilotlight_bpf::raw_sample::{Context, Origin};

use super::{
    Named, Occurrence, Options, Parts, State, Trigger,
    counts::Loss,
    labels::Labeller,
    recent::RecentSamples,
    sources::{Registered, Route},
    unwinding::next_upkeep,
};
use crate::{
    model::{Clock, Frame, Labels, Line, Pooled, Sample, Stack},
    record::{Entry, Extent, Recorder},
    symbols::{Failures, Sources, Symbolizer},
    unwind::{Batch, Truncation, Unwound},
};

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

pub(super) struct Assembler {
    state: Arc<State>,
    options: Options,
    clock: Arc<dyn Clock>,
    recorder: Arc<Recorder>,
    symbolizer: Symbolizer,
    labeller: Labeller,
    recent: RecentSamples,
    /// The nanoseconds that the latest CPU sample stood for.
    period: u64,
    /// Whether the programs can tell interrupt work from a task's.
    knows_context: bool,
    upkeep_at: u64,
}

impl Assembler {
    pub fn new(state: Arc<State>, parts: Parts, knows_context: bool) -> Self {
        let Parts { host, workloads, recorder, fetch } = parts;
        let options = state.options.lock().clone();
        let mut assembler = Self {
            clock: host.clock.clone(),
            symbolizer: Symbolizer::new(host, recorder.frames.clone(), fetch),
            labeller: Labeller::new(workloads, recorder.clone()),
            recent: RecentSamples::default(),
            period: 0,
            upkeep_at: 0,
            state,
            options,
            recorder,
            knows_context,
        };
        assembler.follow_options(0);
        if assembler.options.settings.config.cpu.enabled {
            assembler.symbolizer.load_kernel();
        }
        assembler
    }

    pub fn take(&mut self, batch: &Batch) {
        self.follow_options(batch.runtime_bytes);
        self.symbolizer.begin(batch.until, &batch.kernel_code);
        for stack in &batch.stacks {
            let Some(source) = self.state.sources.get(stack.origin.source) else {
                self.state.counts.lose(Loss::StackSourceGone, 1);
                continue;
            };
            let addresses = batch.frames[stack.frames.clone()].iter();
            let mut frames =
                addresses.map(|at| self.symbolizer.frame(at, stack.process, stack.origin.pid)).collect();
            stack.folding.iter().for_each(|folding| folding.apply(&mut frames));
            self.add(&source, stack, frames);
        }
        let Failures { damaged_files, large_files, perf_map_names } = self.symbolizer.take_failures();
        self.state.counts.lose(Loss::FileUnreadable, damaged_files);
        self.state.counts.lose(Loss::FileTooLarge, large_files);
        self.state.counts.lose(Loss::PerfMapTooLarge, perf_map_names);
        if batch.until >= self.upkeep_at {
            self.upkeep_at = next_upkeep(batch.until);
            self.recorder.set_symbol_bytes(self.symbolizer.upkeep() + batch.runtime_bytes);
            self.state.sources.sweep(batch.until, self.clock.now());
        }
        self.recorder.stacks_complete(batch.until);
    }

    fn follow_options(&mut self, runtime_bytes: usize) {
        self.options = self.state.options.lock().clone();
        let Options { settings, shares, .. } = &self.options;
        let cpu = &settings.config.cpu;
        let sources = Sources {
            source_lines: cpu.source_lines,
            debug_dirs: cpu.debug_dirs.clone(),
            servers: cpu.debuginfod.clone(),
        };
        self.symbolizer.configure(sources, shares.symbols.saturating_sub(runtime_bytes));
        self.labeller.configure(&settings.node, settings.one_shot);
    }

    fn add(&mut self, source: &Registered, unwound: &Unwound, mut frames: Vec<Arc<Frame>>) {
        let (mut origin, is_sample) = (unwound.origin, matches!(source.trigger, Trigger::Timer(_)));
        let softirq_loop =
            frames.iter().position(|frame| frame.is_kernel() && SOFTIRQ_LOOPS.contains(&name(frame)));
        if !self.knows_context && softirq_loop.is_some() && source.trigger != Trigger::Wait {
            origin.context = Context::Softirq;
        }
        let is_kernel = frames.iter().all(|frame| frame.is_kernel());
        if is_sample && is_kernel && origin.context == Context::Task && origin.comm.starts_with(b"swapper/") {
            return;
        }
        let labels = self.labels(source, &origin, is_kernel);

        let mut truncation = unwound.truncation.or(frames.is_empty().then_some(Truncation::NoFrames));
        // Time spent in a softirq is none of the interrupted task's.
        if let (Some(index), Context::Softirq, Trigger::Timer(_) | Trigger::Return) =
            (softirq_loop, origin.context, source.trigger)
        {
            frames.truncate(index + 1);
            truncation = None;
        }
        match source.trigger {
            Trigger::Timer(_) => {}
            Trigger::Wait => trim_switch(&mut frames),
            Trigger::Return | Trigger::Event => self.trim_hook(&mut frames, labels.get("probe")),
        }
        frames.extend(truncation.map(|_| self.recorder.frames.marker(Frame::TRUNCATED)));
        let stack = self.recorder.share_stack(Stack(frames.into()), || self.symbolizer.forget_frames());

        let (value, extent) = match source.trigger {
            Trigger::Timer(period) => {
                self.recent.push(&origin, &stack);
                self.period = period.as_nanos() as u64;
                (self.period, Extent::Moment)
            }
            Trigger::Return => {
                (origin.weight.saturating_mul(origin.duration), Extent::Call(self.recent.within(&origin)))
            }
            Trigger::Event | Trigger::Wait => (origin.weight, Extent::Moment),
        };
        let wants_tasks_only = self.options.is_filtered && self.options.settings.one_shot;
        if is_sample && wants_tasks_only && origin.context != Context::Task {
            return;
        }
        self.state.counts.record(is_sample, truncation);
        match source.route {
            Route::Profile(kind, _) => {
                let sample = Sample { stack, labels, count: origin.weight, value };
                self.recorder.add(&Entry { kind, time: origin.time, sample, extent, period: self.period });
            }
            Route::Pool(ref find) => {
                let context = labels.get("context").to_owned();
                find(origin.detail).add(Pooled { stack, context, weight: origin.weight });
            }
            Route::Owner(ref receive) => receive(Named { origin: &origin, stack, labels }),
        }
    }

    /// The labels of the running task, and those that the stack's source adds.
    fn labels(&mut self, source: &Registered, origin: &Origin, is_kernel: bool) -> Arc<Labels> {
        let labels = self.labeller.of(origin, is_kernel, self.state.marked.has(origin.tid, origin.time));
        let Route::Profile(_, Some(describe)) = &source.route else { return labels };
        let (time, duration) = (self.clock.wall_at(origin.time), Duration::from_nanos(origin.duration));
        let mut described = Labels::clone(&labels);
        describe(&Occurrence { time, duration, detail: origin.detail }, &mut described);
        self.labeller.share(described)
    }

    /// Takes pilotlight's own frames off the leaf. A slow kernel call has returned by the time its
    /// stack is taken, so its probe is put there instead.
    fn trim_hook(&self, frames: &mut Vec<Arc<Frame>>, probe: &str) {
        let is_plumbing = |frame: &&Arc<Frame>| {
            frame.is_kernel() && HOOK_PLUMBING.iter().any(|start| name(frame).starts_with(start))
        };
        let plumbing = frames.iter().take_while(is_plumbing).count();
        frames.drain(..plumbing.min(frames.len().saturating_sub(1)));
        if let Some(leaf) =
            frames.first().filter(|leaf| !probe.is_empty() && leaf.is_kernel() && name(leaf) != probe)
        {
            let frame = self.recorder.frames.named(&leaf.module, 0, vec![Line::of(probe)]);
            frames.insert(0, frame);
        }
    }
}

/// Takes off the leaf all that ran once the thread had its CPU back: the switch, and the interrupt that took the stack.
fn trim_switch(frames: &mut Vec<Arc<Frame>>) {
    let is_switch = |frame: &Arc<Frame>| frame.is_kernel() && name(frame) == "__schedule";
    frames.drain(..frames.iter().position(is_switch).map_or(0, |index| index + 1));
}

fn name(frame: &Frame) -> &str {
    &frame.lines[0].function
}
