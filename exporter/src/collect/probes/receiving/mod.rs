//! Lets one set of programs on the softirq tracepoints serve both a probe on NET_RX and the drops collector,
//! which wants that softirq's wait and busy time. Either may come and go, on a thread of its own.

mod alone;
mod times;

use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use pilotlight_bpf::probe::Timer;

use self::alone::Alone;
pub(super) use self::times::ReceiveTally;
pub use self::times::ReceiveTimes;
use super::hook::Timed;
use crate::collect::{Context, budget::Budgeted};

type Carrier = Arc<Budgeted<Timed>>;

/// Where the two meet. Its lock is taken before any hook's.
#[derive(Default)]
pub struct Receiving(Mutex<State>);

#[derive(Default)]
struct State {
    /// The probes whose programs could do the timing. The first does.
    offered: Vec<Carrier>,
    wanted: Option<Wanted>,
}

struct Wanted {
    hook: Budgeted<Alone>,
    carrier: Option<Carrier>,
    /// What the programs before the present ones measured.
    earlier: ReceiveTimes,
    leaves_out_threads: bool,
}

/// While this lives, a probe's programs may be asked to time NET_RX.
pub(super) struct Offer {
    context: Arc<Context>,
    probe: Carrier,
}

impl Offer {
    pub fn new(context: &Arc<Context>, probe: Carrier) -> Self {
        let mut state = context.receiving.0.lock();
        state.offered.push(probe.clone());
        state.arrange_or_warn(context);
        Self { context: context.clone(), probe }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let mut state = self.context.receiving.0.lock();
        state.offered.retain(|probe| !Arc::ptr_eq(probe, &self.probe));
        state.arrange_or_warn(&self.context);
    }
}

/// While this lives, NET_RX is timed. There is one at most.
pub struct ReceiveTiming(Arc<Context>);

impl ReceiveTiming {
    /// Starts from zero.
    pub fn start(context: &Arc<Context>) -> Result<Self> {
        let hook = context.budget.add("drops", "net_rx", Alone::default())?;
        context.receiving.0.lock().wanted =
            Some(Wanted { hook, carrier: None, earlier: ReceiveTimes::default(), leaves_out_threads: false });
        let timing = Self(context.clone());
        timing.resume().map(|()| timing)
    }

    /// Tries again, if no programs could be had when a probe came or went.
    pub fn resume(&self) -> Result<()> {
        self.0.receiving.0.lock().arrange(&self.0)
    }

    /// All that has been measured. This costs no system call.
    pub fn read(&self) -> ReceiveTimes {
        self.ask(|wanted| {
            let mut times = wanted.with(|timer, tally, scale| tally.read(timer, scale));
            times.add(&wanted.earlier);
            times
        })
    }

    /// See [`Timer::leave_out_napi_threads`].
    pub fn leave_out_napi_threads(&self, leave_out: bool) {
        self.ask(|wanted| {
            if std::mem::replace(&mut wanted.leaves_out_threads, leave_out) != leave_out {
                wanted.with(|timer, _, _| timer.leave_out_napi_threads(leave_out));
            }
        });
    }

    /// The kernel memory of the maps that are not a probe's.
    pub fn map_bytes(&self) -> u64 {
        self.ask(|wanted| {
            wanted.hook.with(|alone, _| alone.programs().map_or(0, |(timer, _)| timer.map_bytes()))
        })
    }

    fn ask<T: Default>(&self, question: impl FnOnce(&mut Wanted) -> T) -> T {
        self.0.receiving.0.lock().wanted.as_mut().map(question).unwrap_or_default()
    }
}

impl Drop for ReceiveTiming {
    fn drop(&mut self) {
        let mut state = self.0.receiving.0.lock();
        state.wanted.take().iter_mut().for_each(|wanted| wanted.leave_carrier(&self.0));
    }
}

impl State {
    /// Gives the timing to the first probe, or else to programs of its own. No run is timed by both.
    fn arrange(&mut self, context: &Context) -> Result<()> {
        let (Some(wanted), first) = (&mut self.wanted, self.offered.first()) else { return Ok(()) };
        if wanted.carrier.as_ref().map(Arc::as_ptr) != first.map(Arc::as_ptr) {
            wanted.leave_carrier(context);
            first.map_or(Ok(()), |probe| wanted.join(probe, context))?;
        }
        if wanted.carrier.is_none() {
            wanted.hook.with(|alone, _| alone.load(&context.bpf))?;
        }
        wanted.with(|timer, _, _| timer.leave_out_napi_threads(wanted.leaves_out_threads));
        Ok(())
    }

    fn arrange_or_warn(&mut self, context: &Context) {
        if let Err(error) = self.arrange(context) {
            tracing::warn!("NET_RX timing: cannot move to other programs: {error:#}");
        }
    }
}

impl Wanted {
    fn join(&mut self, probe: &Carrier, context: &Context) -> Result<()> {
        self.earlier.add(&self.hook.with(Alone::unload));
        probe.with(|timed, _| {
            let tally = ReceiveTally::starting_now(&timed.timer);
            timed.timer.time_receiving().map(|()| timed.receiving = Some(tally))
        })?;
        context.budget.ride(&self.hook, probe);
        self.carrier = Some(probe.clone());
        Ok(())
    }

    fn leave_carrier(&mut self, context: &Context) {
        let Some(probe) = self.carrier.take() else { return };
        let last = probe.with(|timed, scale| {
            timed.timer.stop_timing_receiving();
            timed.receiving.take().map(|tally| tally.read(&timed.timer, scale))
        });
        self.earlier.add(&last.unwrap_or_default());
        context.budget.alight(&self.hook);
    }

    /// Gives the programs that do the timing now, with their scale.
    fn with<T: Default>(&self, read: impl FnOnce(&Timer, &ReceiveTally, f64) -> T) -> T {
        let result = match &self.carrier {
            Some(probe) => {
                probe.with(|timed, scale| Some(read(&timed.timer, timed.receiving.as_ref()?, scale)))
            }
            None => self
                .hook
                .with(|alone, scale| alone.programs().map(|(timer, tally)| read(timer, tally, scale))),
        };
        result.unwrap_or_default()
    }
}
