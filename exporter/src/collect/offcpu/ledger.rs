//! Turns waits into entries of the profile. A wait that outlasts a window is reported in pieces, of which
//! only the first comes with a stack.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use pilotlight_bpf::offcpu::Wait;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    PROFILE,
    idle::{LONG_SLEEP, may_be_idle, pool_name},
    parts::parts,
};
use crate::{
    collect::stacks::{Marked, Named},
    model::{Labels, Sample, Stack},
    record::{Entry, Extent, Recorder},
};

/// The pieces of one wait that may be kept while its stack is on its way.
const MAX_OWED: usize = 8;

pub struct Ledger {
    recorder: Arc<Recorder>,
    min: u64,
    marked: Marked,
    state: Mutex<State>,
    all_arrived: Condvar,
}

#[derive(Default)]
struct State {
    /// By thread. The kernel's table bounds it.
    lasting: FxHashMap<u32, Lasting>,
    /// The stacks that are on their way.
    awaited: usize,
    /// Where threads were idle at the last reading, and at this one.
    idle_at: [FxHashSet<Stack>; 2],
    shown_pids: BTreeSet<u32>,
    readings: u64,
    /// No time after this counts.
    end: Option<u64>,
}

struct Lasting {
    start: u64,
    /// The reading that last saw it.
    seen: u64,
    /// Until its stack has arrived, the pieces so far.
    place: Result<Place, Vec<Wait>>,
}

/// Where a thread waits, and whose it is.
#[derive(Clone)]
struct Place {
    stack: Stack,
    labels: Arc<Labels>,
    pid: u32,
    tid: u32,
    may_be_idle: bool,
}

impl From<Named<'_>> for Place {
    fn from(Named { origin, stack, labels }: Named<'_>) -> Self {
        Self { may_be_idle: may_be_idle(&stack), stack, labels, pid: origin.pid, tid: origin.tid }
    }
}

impl Ledger {
    pub fn new(recorder: Arc<Recorder>, min: Duration, marked: Marked) -> Self {
        Self {
            recorder,
            marked,
            min: min.as_nanos() as u64,
            state: Mutex::default(),
            all_arrived: Condvar::new(),
        }
    }

    /// Gives the stacks of these processes the label `pid`.
    pub fn show_pids(&self, pids: &BTreeSet<u32>) {
        self.state.lock().shown_pids.clone_from(pids);
    }

    /// Ends the run. Waits go on arriving while the last stacks are named, which can take seconds.
    pub fn end_at(&self, time: u64) {
        self.state.lock().end = Some(time);
    }

    /// Adds a wait that has ended, or the last piece of one.
    pub fn add_ended(&self, named: Named<'_>) {
        let origin = *named.origin;
        let (wait, mut state) = (Wait::of(origin.time, origin.duration, origin.detail), self.state.lock());
        let earlier = state.lasting.get(&origin.tid).filter(|lasting| lasting.start == wait.start);
        let count = if earlier.is_some() { 0 } else { origin.weight };
        let place = earlier.and_then(|lasting| lasting.place.clone().ok()).unwrap_or_else(|| named.into());
        let is_idle = place.may_be_idle && has_slept_long(&wait);
        if is_idle {
            state.idle_at[1].insert(place.stack.clone());
        }
        self.record(&state, &place, &wait, is_idle, (origin.weight, count));
    }

    /// Takes the first piece of a wait in progress, whose stack will come to [`Self::add_stack`].
    pub fn expect_stack(&self, tid: u32, wait: Wait) {
        let mut state = self.state.lock();
        let lasting = Lasting { start: wait.start, seen: state.readings, place: Err(vec![wait]) };
        state.lasting.insert(tid, lasting);
        state.awaited += 1;
    }

    /// Takes the stack of a wait in progress.
    pub fn add_stack(&self, named: Named<'_>) {
        let (origin, mut state) = (*named.origin, self.state.lock());
        let place = Place::from(named);
        let lasting = state.lasting.get_mut(&origin.tid).filter(|lasting| lasting.start == origin.detail[0]);
        let owed = lasting.and_then(|lasting| std::mem::replace(&mut lasting.place, Ok(place.clone())).err());
        for (index, wait) in owed.iter().flatten().enumerate() {
            self.record_lasting(&mut state, &place, wait, u64::from(index == 0));
        }
        state.awaited = state.awaited.saturating_sub(1);
        if state.awaited == 0 {
            self.all_arrived.notify_all();
        }
    }

    /// Adds a later piece of a wait in progress.
    pub fn add_lasting(&self, tid: u32, wait: Wait) {
        let mut state = self.state.lock();
        let reading = state.readings;
        let place = match state.lasting.get_mut(&tid).filter(|lasting| lasting.start == wait.start) {
            Some(Lasting { seen, place: Ok(place), .. }) => {
                *seen = reading;
                place.clone()
            }
            Some(Lasting { seen, place: Err(owed), .. }) if owed.len() < MAX_OWED => {
                *seen = reading;
                return owed.push(wait);
            }
            // The pipeline has lost its stack, and counted that.
            _ => {
                let stack = self
                    .recorder
                    .share_stack(Stack::from_iter([self.recorder.frames.marker("[no stack]")]), || {});
                Place { stack, labels: Arc::new(Labels::new().folded()), pid: 0, tid: 0, may_be_idle: true }
            }
        };
        self.record_lasting(&mut state, &place, &wait, 0);
    }

    /// Waits until the stacks that were expected have come.
    pub fn await_stacks(&self, deadline: Instant) {
        let mut state = self.state.lock();
        self.all_arrived.wait_while_until(&mut state, |state| state.awaited > 0, deadline);
        state.awaited = 0;
    }

    /// Says that all waits in progress have been added. Those that ended before the last reading are forgotten.
    pub fn end_reading(&self) {
        let State { lasting, idle_at, readings, .. } = &mut *self.state.lock();
        lasting.retain(|_, lasting| lasting.seen + 1 >= *readings);
        idle_at[0] = std::mem::take(&mut idle_at[1]);
        *readings += 1;
    }

    /// A sleep that has only just begun is taken to be like those of its neighbours in the pool.
    fn record_lasting(&self, state: &mut State, place: &Place, wait: &Wait, count: u64) {
        if place.may_be_idle && has_slept_long(wait) {
            state.idle_at[1].insert(place.stack.clone());
        }
        let is_idle = state.idle_at.iter().any(|stacks| stacks.contains(&place.stack));
        self.record(state, place, wait, is_idle, (1, count));
    }

    fn record(&self, state: &State, place: &Place, wait: &Wait, is_idle: bool, (weight, count): (u64, u64)) {
        for part in parts(wait, self.min).filter_map(|part| part.before(state.end.unwrap_or(u64::MAX))) {
            let mut labels = Labels::clone(&place.labels).with("state", part.state);
            let is_idle = is_idle && part.state == "sleep";
            if is_idle {
                labels.set("comm", pool_name(labels.get("comm")));
                labels.set("idle", "true");
            }
            // A long wait may have got its labels before its thread was marked, or while it still was.
            let is_marked = self.marked.has(place.tid, part.end.saturating_sub(part.length / 2));
            labels.set("tid", if is_marked { place.tid.to_string() } else { String::new() });
            if is_marked || state.shown_pids.contains(&place.pid) {
                labels.set("pid", place.pid.to_string());
            }
            let (stack, labels) = (place.stack.clone(), self.recorder.share_labels(labels));
            let sample = Sample { stack, labels, count, value: part.length.saturating_mul(weight) };
            let extent = Extent::Wait { length: part.length, counts_once: is_idle };
            self.recorder.add(&Entry { kind: PROFILE, time: part.end, sample, extent, period: 1 });
        }
    }
}

fn has_slept_long(wait: &Wait) -> bool {
    wait.end.saturating_sub(wait.start).saturating_sub(wait.runnable) >= LONG_SLEEP
}
