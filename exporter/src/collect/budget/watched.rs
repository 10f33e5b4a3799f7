//! One hook under the budget: its rate of calls, and the cycle of attaching and detaching it.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::{
    Hook,
    policy::{Demand, Setting},
};

/// The mean length of a cycle. Each differs, so that none keeps step with a periodic workload.
const CYCLE: Duration = Duration::from_secs(1);
const SHORTEST_ATTACHMENT: Duration = Duration::from_millis(2);
const LONGEST_REST: Duration = Duration::from_secs(60);
/// The part of its estimate that a cycling hook's cost keeps when a cycle sees less.
const MEMORY: f64 = 0.25;

pub struct Watched<H: ?Sized> {
    pub source: &'static str,
    pub name: String,
    /// Never held for long, and never while waiting for `metered`.
    pub control: Mutex<Control>,
    changed: Condvar,
    /// Held while attaching and detaching, which can take seconds.
    pub metered: Mutex<Metered<H>>,
}

pub struct Control {
    pub demand: Demand,
    pub was_limited: bool,
    /// Why the hook could not be attached again.
    pub failure: Option<String>,
    /// The estimated CPU seconds that the hook has cost.
    pub spent: f64,
    cycling: bool,
    closed: bool,
}

pub struct Metered<H: ?Sized> {
    /// Where the current period began; while exact, where the rate was last taken.
    mark: Reading,
    /// Once the hook is detached, the seconds for which it counted in this period.
    counted_for: Option<f64>,
    attached: bool,
    thinning: u32,
    pub hook: H,
}

struct Reading {
    time: Instant,
    calls: Vec<u64>,
    entries: Option<u64>,
}

impl Reading {
    fn of<H: Hook + ?Sized>(hook: &H) -> Self {
        Self { calls: hook.calls_by_cpu(), entries: hook.entries(), time: Instant::now() }
    }

    fn seconds_since(&self, earlier: &Self) -> f64 {
        (self.time - earlier.time).as_secs_f64().max(1e-6)
    }

    fn total(&self) -> u64 {
        self.calls.iter().sum()
    }

    fn calls_since(&self, earlier: &Self) -> impl Iterator<Item = u64> {
        let before = earlier.calls.iter().chain(std::iter::repeat(&0));
        self.calls.iter().zip(before).map(|(now, before)| now.saturating_sub(*before))
    }
}

impl<H: Hook + ?Sized> Metered<H> {
    /// It grows while the hook is detached, so that counters go on at the rate last seen.
    pub fn scale(&self) -> f64 {
        self.counted_for.map_or(1.0, |counted| (self.mark.time.elapsed().as_secs_f64() / counted).max(1.0))
    }

    /// The hook's cost on each CPU between two readings.
    fn cost(&self, earlier: &Reading, later: &Reading) -> Vec<f64> {
        let (trap, programs) = self.hook.traps();
        let measured = self.hook.measured_cost().map(|cost| cost.as_secs_f64());
        let each = measured.unwrap_or_else(|| trap.seconds() * f64::from(programs));
        let seconds = later.seconds_since(earlier);
        later.calls_since(earlier).map(|calls| (calls as f64 * each / seconds).min(1.0)).collect()
    }

    fn thin(&mut self, thinning: u32) {
        if std::mem::replace(&mut self.thinning, thinning) != thinning {
            self.hook.thin(thinning);
        }
    }

    fn begin_period(&mut self) -> anyhow::Result<()> {
        let scale = self.scale();
        (self.mark, self.counted_for) = (Reading::of(&self.hook), None);
        self.hook.settle(scale);
        if !self.attached {
            self.hook.attach().inspect_err(|_| self.hook.detach())?;
            self.attached = true;
        }
        Ok(())
    }

    /// Detaches. Returns the cost since `opened`, and the seconds for which it was paid.
    ///
    /// A hook starts counting at some moment of a slow attach, and stops at some moment of a slow
    /// detach. The calls counted in those, at the rate seen between them, tell for how long.
    fn rest(&mut self, opened: &Reading) -> (Vec<f64>, f64) {
        let closed = Reading::of(&self.hook);
        self.hook.detach();
        let end = Reading::of(&self.hook);
        let (least, most) = (closed.seconds_since(opened), end.seconds_since(&self.mark));
        let seconds_of = |count: fn(&Reading) -> u64| match count(&closed).saturating_sub(count(opened)) {
            0 => most,
            calls => least * count(&end).saturating_sub(count(&self.mark)) as f64 / calls as f64,
        };
        let counted = seconds_of(|reading| reading.entries.unwrap_or_else(|| reading.total()));
        let paid = seconds_of(Reading::total).min(most);
        (self.attached, self.counted_for) = (false, Some(counted));
        (self.cost(opened, &closed), paid)
    }
}

impl<H: Hook> Watched<H> {
    /// Takes over a hook that is attached.
    pub fn new(source: &'static str, name: &str, mut hook: H) -> Self {
        let thinnable = if hook.thin(1) { hook.traps().0.thinnable() } else { 0.0 };
        let demand = Demand { by_cpu: Vec::new(), thinnable, setting: Setting::EXACT, debt: 0.0 };
        let control =
            Control { demand, was_limited: false, failure: None, spent: 0.0, cycling: false, closed: false };
        let metered =
            Metered { mark: Reading::of(&hook), counted_for: None, attached: true, thinning: 1, hook };
        Self {
            source,
            name: name.to_owned(),
            control: Mutex::new(control),
            changed: Condvar::new(),
            metered: Mutex::new(metered),
        }
    }

    /// Detaches for good.
    pub fn close(&self) {
        self.control.lock().closed = true;
        self.changed.notify_all();
        self.metered.lock().hook.detach();
    }
}

impl Control {
    pub fn coverage(&self) -> f64 {
        if self.failure.is_some() { 0.0 } else { self.demand.setting.coverage() }
    }

    /// The estimated cost now, in CPUs.
    pub fn cost(&self) -> f64 {
        self.demand.total() * self.demand.setting.cost(self.demand.thinnable)
    }
}

/// Leaves the rate as it was rather than wait long for a hook that a reader holds.
const PATIENCE: Duration = Duration::from_millis(20);

impl Watched<dyn Hook> {
    /// What the hook asks for now. While it cycles, its own thread takes the rate.
    pub fn demand(&self) -> Demand {
        if !self.control.lock().cycling
            && let Some(mut metered) = self.metered.try_lock_for(PATIENCE)
        {
            let now = Reading::of(&metered.hook);
            self.control.lock().demand.by_cpu = metered.cost(&metered.mark, &now);
            metered.mark = now;
        }
        self.control.lock().demand.clone()
    }

    /// Puts a decision into effect, `seconds` after the last.
    pub fn obey(self: &Arc<Self>, decided: &Demand, seconds: f64) {
        let mut control = self.control.lock();
        control.spent += control.cost() * seconds;
        let (before, setting) = (control.demand.setting, decided.setting);
        (control.demand.setting, control.demand.debt) = (setting, decided.debt);
        control.was_limited |= setting != Setting::EXACT;
        if control.cycling {
            self.changed.notify_all();
        } else if setting.duty < 1.0 {
            let watched = Arc::clone(self);
            control.cycling =
                thread::Builder::new().name("cycle".into()).spawn(move || watched.cycle()).is_ok();
        }
        let cycling = control.cycling;
        drop(control);
        if !cycling && let Some(mut metered) = self.metered.try_lock_for(PATIENCE) {
            metered.thin(setting.thinning);
        }
        self.log(before, decided);
    }

    fn log(&self, before: Setting, now: &Demand) {
        let Self { source, name, .. } = self;
        match (before == Setting::EXACT, now.setting == Setting::EXACT) {
            (true, false) => tracing::warn!(
                "{source} {name}: over the CPU budget at {:.1}% of a CPU; observing {:.2}% of calls, so its counts are estimates",
                now.total() * 100.0,
                now.setting.coverage() * 100.0,
            ),
            (false, true) => {
                tracing::info!("{source} {name}: within the CPU budget; its counts are exact again")
            }
            _ => {}
        }
    }

    /// Runs on a thread of its own, since attaching can be slow, until the hook may stay attached.
    fn cycle(&self) {
        loop {
            let mut metered = self.metered.lock();
            let control = self.control.lock();
            let (closed, setting) = (control.closed, control.demand.setting);
            drop(control);
            if closed {
                return;
            }
            metered.thin(setting.thinning);
            let failure = metered.begin_period().err().map(|error| format!("{error:#}"));
            let opened = Reading::of(&metered.hook);
            drop(metered);
            if self.note(failure) {
                self.wait(opened.time, |_| CYCLE * 5);
            } else if setting.duty < 1.0 {
                self.finish_period(&opened);
            } else {
                self.control.lock().cycling = false;
                return;
            }
        }
    }

    fn finish_period(&self, opened: &Reading) {
        let cycle = CYCLE.mul_f64(0.5 + fastrand::f64());
        self.wait(opened.time, |duty| cycle.mul_f64(duty).max(SHORTEST_ATTACHMENT));
        let mut metered = self.metered.lock();
        let (mut seen, paid) = metered.rest(opened);
        let began = metered.mark.time;
        drop(metered);

        let mut control = self.control.lock();
        for (seen, before) in seen.iter_mut().zip(&control.demand.by_cpu) {
            *seen += (before - *seen).max(0.0) * MEMORY;
        }
        control.demand.by_cpu = seen;
        drop(control);
        self.wait(began, |duty| Duration::from_secs_f64((paid / duty).min(LONGEST_REST.as_secs_f64())));
    }

    /// Waits from `start` for a time that depends on the duty, which may change meanwhile.
    fn wait(&self, start: Instant, length: impl Fn(f64) -> Duration) {
        let mut control = self.control.lock();
        while !control.closed {
            let end = start + length(control.demand.setting.duty);
            if self.changed.wait_until(&mut control, end).timed_out() {
                break;
            }
        }
    }

    /// Records the outcome of attaching; true if it failed.
    fn note(&self, failure: Option<String>) -> bool {
        let mut control = self.control.lock();
        if let (Some(error), None) = (&failure, &control.failure) {
            tracing::warn!("{} {}: cannot attach again: {error}", self.source, self.name);
        }
        control.failure = failure;
        control.failure.is_some()
    }
}
