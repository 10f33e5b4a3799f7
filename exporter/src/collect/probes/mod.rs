//! Latency histograms of kernel and user functions.

mod arguments;
mod binaries;
mod hook;
mod kernel;
mod probe;
mod room;
mod series;
mod sites;
mod slow;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pilotlight_bpf::probe::TABLE_BYTES;
use serde::Serialize;

pub use self::probe::{Condition, Probe};
use self::room::Room;
use super::{Collector, Context, Settings, Status};
use crate::model::{Health, Measure, ProfileKind, Verdict};
use crate::{
    config::{Config, probes::effective},
    model::{Histogram, Labels, Latency, Metrics},
};

/// The time of slow calls, by stack.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "slow",
    type_id: "slow:delay:nanoseconds:slow:count",
    counted: "calls",
    measure: Measure::ElapsedTime,
};

/// Reading a probe tidies it too; this is for one that nothing reads.
const TIDY_INTERVAL: Duration = Duration::from_secs(3);

/// Why a probe is not attached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Down {
    /// The cause, and the fix.
    pub cause: String,
    /// It only waits for its module or binary.
    pub is_waiting: bool,
}

impl Down {
    fn failed(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), is_waiting: false }
    }

    fn waiting(cause: String) -> Self {
        Self { cause, is_waiting: true }
    }
}

/// Calls that are in no histogram, by reason.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Lost {
    pub never_returned: u64,
    pub return_missed: u64,
    pub table_full: u64,
    pub recursion: u64,
    pub detached: u64,
}

impl Lost {
    /// Each reason with its count.
    pub fn by_reason(&self) -> [(&'static str, u64); 5] {
        [
            ("never_returned", self.never_returned),
            ("return_missed", self.return_missed),
            ("table_full", self.table_full),
            ("recursion", self.recursion),
            ("detached", self.detached),
        ]
    }

    fn add(&mut self, other: &Self) {
        self.never_returned += other.never_returned;
        self.return_missed += other.return_missed;
        self.table_full += other.table_full;
        self.recursion += other.recursion;
        self.detached += other.detached;
    }
}

/// A probe's counts since it started.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// Calls, timed or not.
    pub calls: u64,
    /// The histograms, by their `by` labels.
    pub series: BTreeMap<Labels, Histogram>,
    /// All of them together, those that have expired included.
    pub total: Histogram,
    /// The longest call of each series.
    pub longest: BTreeMap<Labels, Duration>,
    pub in_progress: u64,
    pub lost: Lost,
    /// Whether the budget has ever made these estimates.
    pub estimated: bool,
}

/// What is slow to find out about the machine, for one batch of probes.
pub struct Survey {
    kernel: kernel::KernelFunctions,
    roots: binaries::Roots,
}

impl Survey {
    fn new(host: &crate::host::Host) -> Self {
        Self { kernel: kernel::KernelFunctions::new(host), roots: binaries::Roots::new(host) }
    }
}

/// The probes collector.
pub struct Probes {
    context: Arc<Context>,
    list: Mutex<List>,
    upkeep: Mutex<Upkeep>,
    /// Each probe's total as the last window closed.
    reported: Mutex<BTreeMap<String, Histogram>>,
}

#[derive(Clone, Default)]
struct List {
    probes: Vec<Arc<Probe>>,
    /// What the probes that a reload removed had lost.
    lost: Lost,
}

struct Upkeep {
    room: Option<Room>,
    /// The modules when the kernel probes that are down were last tried.
    modules: Option<Vec<String>>,
    tidied: Instant,
}

impl Probes {
    /// The probes, in the order of the config.
    pub fn probes(&self) -> Vec<Arc<Probe>> {
        self.list.lock().probes.clone()
    }

    /// The kernel memory of all probes' maps.
    pub fn map_bytes(&self) -> u64 {
        let memory: Vec<_> = self.probes().iter().map(|probe| probe.memory()).collect();
        let table = if memory.iter().any(|(_, uses_table)| *uses_table) { TABLE_BYTES } else { 0 };
        table + memory.iter().map(|(bytes, _)| bytes).sum::<u64>()
    }

    /// [`Collector::apply`], which tells `announce` of each probe that starts or changes.
    pub fn apply_with(&self, config: &Config, announce: impl Fn(&Probe)) {
        let (wanted, survey) = (effective(config), Survey::new(&self.context.host));
        let mut room = Room::within(&config.limits);
        let has_new_limits = self.upkeep.lock().room.replace(room) != Some(room);
        self.upkeep.lock().modules = Some(self.context.host.live_modules());
        // Other limits may change how many series a probe gets, and its maps are sized by that.
        let fresh = room.divide(&wanted.iter().collect::<Vec<_>>());
        for probe in self.probes() {
            let place = wanted.iter().position(|settings| *settings == probe.settings);
            let is_unchanged = place.is_some_and(|place| !has_new_limits || fresh[place] == probe.series);
            match probe.series {
                Some(series) if is_unchanged && room.take(&probe.settings, series) => {
                    probe.follow(&survey, true).then(|| announce(&probe));
                }
                _ => self.remove(&probe),
            }
        }
        let kept = self.probes();
        let new: Vec<_> =
            wanted.iter().filter(|settings| !kept.iter().any(|probe| probe.settings == **settings)).collect();
        for (settings, series) in new.iter().zip(room.divide(&new)) {
            let probe = Probe::start(&self.context, (*settings).clone(), series, &survey);
            announce(&probe);
            self.list.lock().probes.push(Arc::new(probe));
        }
        let place =
            |probe: &Arc<Probe>| wanted.iter().position(|settings| settings.name() == probe.settings.name());
        self.list.lock().probes.sort_by_cached_key(place);
    }

    /// Follows binaries and modules.
    pub fn follow(&self) {
        let (probes, survey, now) = (self.probes(), Survey::new(&self.context.host), Instant::now());
        let mut upkeep = self.upkeep.lock();
        let is_waiting =
            |probe: &Arc<Probe>| probe.settings.binary.is_none() && probe.condition().symbols.is_err();
        let modules = probes.iter().any(is_waiting).then(|| self.context.host.live_modules());
        let retry = modules != upkeep.modules;
        upkeep.modules = modules;
        probes.iter().filter(|probe| probe.follow(&survey, retry)).for_each(|probe| log(probe));
        if now - upkeep.tidied > TIDY_INTERVAL {
            upkeep.tidied = now;
            probes.iter().for_each(|probe| probe.tidy(now));
        }
    }

    fn remove(&self, probe: &Arc<Probe>) {
        probe.stop();
        let lost = probe.read().lost;
        let mut list = self.list.lock();
        list.probes.retain(|other| !Arc::ptr_eq(other, probe));
        list.lost.add(&lost);
        drop(list);
        self.reported.lock().remove(probe.settings.name());
    }
}

fn log(probe: &Probe) {
    let (name, condition) = (probe.settings.name(), probe.condition());
    match &condition.symbols {
        Ok(_) => tracing::info!("probe {name}: {}", describe(probe, &condition)),
        Err(down) => tracing::warn!("probe {name}: {}", down.cause),
    }
}

/// How a probe that is up is attached.
fn describe(probe: &Probe, condition: &Condition) -> String {
    let mut text = format!("attached by {}", condition.mechanism);
    if let Ok(symbols) = &condition.symbols
        && *symbols != [probe.settings.function.as_str()]
    {
        text += &format!(" to {}", symbols[..symbols.len().min(4)].join(", "));
    }
    if !condition.refusals.is_empty() {
        text += &format!(" ({})", condition.refusals.join("; "));
    }
    condition.warnings.iter().fold(text, |text, warning| format!("{text}; {warning}"))
}

impl Collector for Probes {
    const NAME: &str = "probes";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    type Change = Arc<Settings>;

    fn new(context: Arc<Context>) -> Self {
        let upkeep = Upkeep { room: None, modules: None, tidied: Instant::now() };
        Self { context, list: Mutex::default(), upkeep: Mutex::new(upkeep), reported: Mutex::default() }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> anyhow::Result<Self::Change> {
        Ok(settings.clone())
    }

    fn commit(&mut self, settings: Self::Change) {
        let config = &settings.config;
        self.apply_with(config, log);
    }

    fn tick(&mut self) -> Option<Duration> {
        self.follow();
        Some(Duration::from_secs(1))
    }

    fn metrics(&self, out: &mut Metrics) {
        let List { probes, mut lost } = self.list.lock().clone();
        for probe in probes {
            let (name, condition, reading) = (probe.settings.name(), probe.condition(), probe.read());
            let labels = Labels::from([("probe", name)]);
            let (help, up) = ("Whether the probe is attached.", f64::from(condition.symbols.is_ok()));
            out.gauge("pilotlight_probe_up", help, labels.clone().with("mechanism", condition.mechanism), up);
            let help = "Calls of the probed function, timed or not.";
            out.counter("pilotlight_probe_calls_total", help, labels, reading.calls as f64);
            for (labels, histogram) in reading.series {
                let help = "The time from a function's entry to its return.";
                out.histogram(
                    "pilotlight_probe_duration_seconds",
                    help,
                    labels.with("probe", name),
                    histogram,
                );
            }
            lost.add(&reading.lost);
        }
        lost.by_reason().into_iter().for_each(|(reason, count)| out.lost("probes", reason, count));
    }

    fn status(&self, out: &mut Status) {
        out.insert("probes".into(), self.probes().iter().map(|probe| probe.status()).collect());
    }

    fn close_window(&mut self, part: &mut crate::model::WindowPart) {
        let mut reported = self.reported.lock();
        let since_last = |probe: &Arc<Probe>| {
            let (name, total) = (probe.settings.name(), probe.read().total);
            let before = reported.insert(name.to_owned(), total.clone()).unwrap_or_default();
            Latency::between(name.into(), &before, &total)
        };
        self.probes().iter().map(since_last).for_each(|latency| part.add_latency(latency));
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let config = &settings.config;
        let (wanted, survey) = (effective(config), Survey::new(&context.host));
        let allotted = Room::within(&config.limits).divide(&wanted.iter().collect::<Vec<_>>());
        let check = |(settings, series)| {
            let probe = Probe::start(context, settings, series, &survey);
            let condition = probe.condition();
            let (verdict, detail) = match &condition.symbols {
                Ok(_) if condition.warnings.is_empty() => (Verdict::Works, describe(&probe, &condition)),
                Ok(_) => (Verdict::Limited, describe(&probe, &condition)),
                Err(down) => {
                    (if down.is_waiting { Verdict::Limited } else { Verdict::Fails }, down.cause.clone())
                }
            };
            Health::new(verdict, format!("probe {}", probe.settings.name()), detail)
        };
        wanted.into_iter().zip(allotted).map(check).collect()
    }
}
