//! One hook under the budget, as its collector, the governor and its cycle share it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    Hook,
    cycle::Cycle,
    meter::Meter,
    policy::{Demand, Setting},
};
use crate::model::{Clock, Labels, Metrics};

/// The governor waits no longer for a collector to let go of a hook, and leaves its work to that collector.
const PATIENCE: Duration = Duration::from_millis(20);

pub(super) struct Watched<H: ?Sized> {
    /// Its source and name, for the log.
    pub title: String,
    pub clock: Arc<dyn Clock>,
    pub published: Arc<Published>,
    /// Never held for long, and never while waiting for `meter`.
    pub control: Mutex<Control>,
    /// Tells the hook's cycle of a change of `control`.
    pub changed: Condvar,
    /// Whether the collector's last wait for `meter` was in vain.
    pub is_overdue: AtomicBool,
    /// Whether the governor's was.
    is_review_owed: AtomicBool,
    /// Held while attaching and detaching, which can take as long as any task stays in the kernel.
    pub meter: Mutex<Meter<H>>,
}

/// What has been decided for a hook.
pub(super) struct Control {
    pub demand: Demand,
    /// The decided setting, but while a cycle has yet to attach the hook for good.
    pub in_force: Setting,
    pub was_limited: bool,
    /// Why the hook could not be attached again.
    pub failure: Option<String>,
    /// A copy of [`Meter::spent`].
    pub spent: f64,
    /// Whether a [`Cycle`] has the hook.
    pub is_cycling: bool,
    pub is_closed: bool,
}

/// What scrapes see of a hook.
pub(super) struct Published {
    labels: Labels,
    clock: Arc<dyn Clock>,
    /// `None` once the hook is closed.
    figures: Mutex<Option<Figures>>,
}

#[derive(Clone, Copy)]
struct Figures {
    coverage: f64,
    spent: f64,
    /// The nanoseconds for which the coverage had been below 1 by `time`.
    estimated: u64,
    time: u64,
}

impl Figures {
    fn estimated_by(self, now: u64) -> u64 {
        self.estimated + if self.coverage < 1.0 { now.saturating_sub(self.time) } else { 0 }
    }
}

impl Published {
    /// For how long the hook's counts have been estimates.
    pub fn estimated(&self) -> Duration {
        Duration::from_nanos(self.figures.lock().map_or(0, |figures| figures.estimated_by(self.clock.now())))
    }

    pub fn metrics(&self, out: &mut Metrics) {
        let Some(Figures { coverage, spent, .. }) = *self.figures.lock() else { return };
        let help = "The share of calls observed: 1 while counts are exact, lower while they are estimates.";
        out.gauge("pilotlight_coverage_ratio", help, self.labels.clone(), coverage);
        let help = "The estimated CPU time that a hook has added to the code it observes.";
        out.counter("pilotlight_hook_cpu_seconds_total", help, self.labels.clone(), spent);
        let (help, time) = ("The time for which a hook's counts were estimates.", self.estimated());
        out.counter("pilotlight_estimated_seconds_total", help, self.labels.clone(), time.as_secs_f64());
    }

    pub fn is_withdrawn(&self) -> bool {
        self.figures.lock().is_none()
    }

    pub fn update(&self, control: &Control) {
        let mut figures = self.figures.lock();
        let time = self.clock.now();
        let estimated = figures.map_or(0, |before| before.estimated_by(time));
        let now = Figures { coverage: control.coverage(), spent: control.spent, estimated, time };
        *figures = (!control.is_closed).then_some(now);
    }
}

impl Control {
    pub fn coverage(&self) -> f64 {
        if self.failure.is_some() { 0.0 } else { self.in_force.coverage() }
    }

    /// The estimated cost now, in CPUs.
    pub fn cost(&self) -> f64 {
        let Self { demand, failure, .. } = self;
        if failure.is_some() { 0.0 } else { demand.total() * demand.setting.cost(demand.timing_share) }
    }
}

impl<H: Hook> Watched<H> {
    /// Takes over a hook that is attached.
    pub fn new(source: &'static str, name: &str, hook: H, clock: Arc<dyn Clock>) -> Self {
        let meter = Meter::new(hook, clock.clone());
        let timing_share = meter.timing_share;
        let control = Control {
            demand: Demand { by_cpu: Vec::new(), timing_share, setting: Setting::EXACT, debt: 0.0 },
            in_force: Setting::EXACT,
            was_limited: false,
            failure: None,
            spent: 0.0,
            is_cycling: false,
            is_closed: false,
        };
        let labels = Labels::from([("source", source), ("name", name)]);
        let published = Arc::new(Published { labels, clock: clock.clone(), figures: Mutex::default() });
        published.update(&control);
        Self {
            title: format!("{source} {name}"),
            clock,
            published,
            control: Mutex::new(control),
            changed: Condvar::new(),
            is_overdue: AtomicBool::new(false),
            is_review_owed: AtomicBool::new(false),
            meter: Mutex::new(meter),
        }
    }

    /// Lends the hook to its collector, which then makes up for any review that it kept out. Both wake on
    /// whole seconds, so a slow reading could keep out every one.
    pub fn lend<T>(&self, meter: &mut Meter<H>, read: impl FnOnce(&mut H, f64) -> T) -> T {
        let result = meter.lend(read);
        if self.is_review_owed.swap(false, Relaxed) && !self.control.lock().is_cycling {
            self.measure(meter);
            let sample_period = self.control.lock().demand.setting.sample_period;
            meter.sample_one_in(sample_period);
        }
        result
    }

    /// Detaches for good.
    pub fn close(&self) {
        let mut control = self.control.lock();
        control.is_closed = true;
        self.published.update(&control);
        drop(control);
        self.changed.notify_all();
        self.meter.lock().detach();
    }
}

impl<H: Hook + ?Sized> Watched<H> {
    fn measure(&self, meter: &mut Meter<H>) {
        let by_cpu = meter.take_demand();
        let mut control = self.control.lock();
        (control.demand.by_cpu, control.spent) = (by_cpu, meter.spent);
    }
}

impl Watched<dyn Hook> {
    fn meter_for_review(&self) -> Option<MutexGuard<'_, Meter<dyn Hook>>> {
        let meter = self.meter.try_lock_for(PATIENCE);
        self.is_review_owed.fetch_or(meter.is_none(), Relaxed);
        meter
    }

    /// What the hook asks for now; `None` if it does not run. While it cycles, the cycle takes the rate.
    pub fn demand(&self) -> Option<Demand> {
        let is_cycling = self.control.lock().is_cycling;
        if !is_cycling && let Some(mut meter) = self.meter_for_review() {
            self.measure(&mut meter);
        }
        let control = self.control.lock();
        (control.failure.is_none() && !control.is_closed).then(|| control.demand.clone())
    }

    /// Puts a decision into effect. Returns a cycle if the hook now needs one.
    pub fn apply(self: &Arc<Self>, decided: &Demand) -> Option<Cycle> {
        let mut control = self.control.lock();
        let (setting, was_cycling) = (decided.setting, control.is_cycling);
        (control.demand.setting, control.demand.debt) = (setting, decided.debt);
        control.was_limited |= setting != Setting::EXACT;
        control.is_cycling |= setting.duty < 1.0;
        drop(control);
        if !was_cycling || setting.duty < 1.0 {
            self.announce(setting);
        }
        if was_cycling {
            self.changed.notify_all();
        } else if setting.duty < 1.0 {
            return Some(Cycle::of(self.clone()));
        } else if let Some(mut meter) = self.meter_for_review() {
            meter.sample_one_in(setting.sample_period);
        }
        None
    }

    /// Publishes and logs the setting that the hook now runs by.
    pub fn announce(&self, setting: Setting) {
        let mut control = self.control.lock();
        let (before, demand) = (std::mem::replace(&mut control.in_force, setting), control.demand.total());
        self.published.update(&control);
        drop(control);
        let title = &self.title;
        match (before == Setting::EXACT, setting == Setting::EXACT) {
            (true, false) => tracing::warn!(
                "{title}: over the CPU budget at {:.1}% of a CPU; observing {:.2}% of calls, so its counts are estimates",
                demand * 100.0,
                setting.coverage() * 100.0,
            ),
            (false, true) => tracing::info!("{title}: within the CPU budget; its counts are exact again"),
            _ => {}
        }
    }
}
