//! Each event with its fields, and each system call with its arguments, result and duration.

mod calls;
mod consumers;
mod decode;
mod plan;

use std::sync::Arc;

use anyhow::{Result, bail};
use pilotlight_bpf::events::trace::{Output, Settings, Tracer};

pub use self::plan::Wish;
use self::{calls::Calls, decode::Decoder, plan::Plan};
use super::{
    Context,
    budget::{Budgeted, Hook, Trap},
    events::{Catalog, some_of},
};
use crate::model::Traced;

/// The programs, as the budget sees them.
struct Tracing(Tracer);

impl Hook for Tracing {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.0.runs_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.0.attach().inspect_err(|_| self.0.detach())
    }

    fn detach(&mut self) {
        self.0.detach();
    }

    fn settle(&mut self, _scale: f64) {}
}

/// One run of tracing. Dropping it detaches.
pub struct Trace {
    hook: Option<Budgeted<Tracing>>,
    output: Output,
    decoder: Decoder,
    calls: Calls,
    /// What the user should know about events that are left out.
    pub notes: Vec<String>,
}

impl Trace {
    /// Loads and attaches the programs. `held` is a command that has yet to be started. With `spares_readers`,
    /// the processes that take pilotlight's output are left out, as pilotlight itself is.
    pub fn start(
        context: &Arc<Context>,
        wish: &Wish,
        held: Option<u32>,
        spares_readers: bool,
    ) -> Result<Self> {
        let Plan { hooks, layouts, globs, mut notes } = Plan::of(wish, &Catalog::open()?, &context.host)?;
        let readers = if spares_readers { consumers::of_output(&context.host) } else { Vec::new() };
        if !readers.is_empty() {
            let names: Vec<_> = readers.iter().map(|(pid, name)| format!("{name} ({pid})")).collect();
            notes.push(format!("left out, since they carry this output: {}", some_of(&names)));
        }
        let settings = Settings {
            hooks,
            globs,
            is_on: wish.start.is_none(),
            left_out: readers.iter().map(|(pid, _)| *pid).chain([std::process::id()]).collect(),
            held: held.and_then(|pid| Some((pid, context.host.stack_start_of(pid)?))),
        };
        let (tracer, output, refused) = Tracer::load(&context.bpf, &settings)?;
        if let Some((_, cause)) = refused.first() {
            let events: Vec<_> = refused.iter().map(|(index, _)| layouts[*index].event.to_string()).collect();
            let note = format!("the kernel refused {}: {cause}", some_of(&events));
            if refused.len() == layouts.len() {
                bail!(note);
            }
            notes.push(note);
        }
        let (hook, decoder) =
            (context.budget.add("events", "trace", Tracing(tracer))?, Decoder::new(&context.host, layouts));
        Ok(Self { hook: Some(hook), output, decoder, calls: Calls::default(), notes })
    }

    /// The next event that is complete; `None` if there is none for now.
    pub fn next(&mut self) -> Option<Traced> {
        loop {
            let (task, side, traced) = self.output.take(|raw| self.decoder.decode(&raw))?;
            if let Some(complete) = self.calls.pair(task, side, traced) {
                return Some(complete);
            }
        }
    }

    /// Detaches. Returns what was lost, by reason, and whether the budget had the programs detached for a
    /// part of the time. What is left comes from [`Self::next`], and then from [`Self::unfinished`].
    pub fn stop(&mut self) -> ([(&'static str, u64); 3], bool) {
        let Some(hook) = self.hook.take() else { return Default::default() };
        let lost = hook.with(|tracing, _| tracing.0.lost());
        if lost.iter().any(|&(reason, count)| reason == "ring_full" && count > 0) {
            self.calls.note_lost_exits(hook.with(|tracing, _| tracing.0.in_progress()));
        }
        (lost, hook.was_limited())
    }

    /// The system calls that have not returned, the oldest first.
    pub fn unfinished(&mut self) -> Vec<Traced> {
        self.calls.unfinished()
    }

    /// Whether an event has turned tracing off.
    pub fn has_stopped(&self) -> bool {
        self.hook
            .as_ref()
            .and_then(|hook| hook.try_with(|tracing, _| tracing.0.has_stopped()))
            .unwrap_or(false)
    }
}
