//! Latency histograms of kernel and user functions.

mod arguments;
mod binaries;
pub mod callers;
mod condition;
mod format;
mod hook;
mod in_kernel;
mod kernel;
mod patching;
mod placed;
pub mod points;
mod probe;
mod programs;
mod quota;
pub mod receiving;
mod returns;
pub mod roots;
pub mod sites;
mod slots;
mod slow;
mod span;
mod totals;
mod user_values;

use std::{sync::Arc, time::Duration};

use anyhow::Result;

pub use self::probe::Probe;
use self::{
    condition::Down,
    probe::{FOLLOW_INTERVAL, Lookups},
    quota::Quota,
    totals::Lost,
};
use super::{Collector, Context, Settings, Status, breakpoints::guard_interval};
use crate::{
    config::probes::{Probe as Entry, effective},
    model::{Health, Measure, Metrics, ProfileKind, WindowPart},
};

/// The time of slow calls, by stack.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "slow",
    type_id: "slow:delay:nanoseconds:slow:count",
    counted: "calls",
    measure: Measure::ElapsedTime,
};

/// The probes collector.
pub struct Probes {
    context: Arc<Context>,
    /// In the order of the config.
    probes: Vec<Probe>,
    /// What the probes' series were last divided from.
    quota: Option<Quota>,
    /// The kernel's modules when the probes that are down were last tried.
    modules: Option<Vec<String>>,
    /// The time of the last tick, by the host's clock.
    ticked: u64,
    /// See [`Change`].
    planning_room: usize,
    one_shot: bool,
    /// What the probes that a reload removed had lost, and what no window has of them yet.
    removed_lost: Lost,
    removed_part: WindowPart,
}

/// The probes that are to run.
pub struct Change {
    quota: Quota,
    /// The memory for finding a function in one file.
    planning_room: usize,
    one_shot: bool,
    /// Each with its number of series; see [`Quota::divide`].
    entries: Vec<(Entry, Option<u32>)>,
}

impl Probes {
    /// [`Collector::commit`], which tells `announce` of each probe that starts or changes.
    pub fn apply(&mut self, change: Change, announce: impl Fn(&Probe)) {
        let is_wanted = |probe: &Probe| change.entries.iter().any(|(entry, _)| entry == probe.entry());
        let (mut kept, removed): (Vec<_>, Vec<_>) = self.probes.drain(..).partition(is_wanted);
        for mut probe in removed {
            probe.stop();
            probe.close_window(&mut self.removed_part);
            self.removed_lost.add(&probe.totals().lost);
        }
        (self.planning_room, self.one_shot) = (change.planning_room, change.one_shot);
        let lookups = Lookups::new(&self.context.host, self.planning_room);
        (self.quota, self.modules) = (Some(change.quota), Some(self.context.host.live_modules()));
        for (entry, max_series) in change.entries {
            let (mut probe, is_new) = match kept.iter().position(|probe| *probe.entry() == entry) {
                Some(index) => (kept.swap_remove(index), false),
                None => (Probe::new(&self.context, entry), true),
            };
            probe.set_max_series(max_series);
            if probe.follow(&lookups, true) || is_new {
                announce(&probe);
            }
            if self.one_shot {
                probe.await_attachment(&lookups);
            }
            self.probes.push(probe);
        }
    }

    /// The probes, in the order of the config.
    pub fn probes(&mut self) -> &mut [Probe] {
        &mut self.probes
    }

    /// Keeps up with modules and binaries.
    fn follow(&mut self) {
        let modules = self.probes.iter().any(Probe::awaits_module).then(|| self.context.host.live_modules());
        let lookups = Lookups::new(&self.context.host, self.planning_room);
        let retry = modules.is_some() && modules != self.modules;
        self.modules = modules;
        for probe in &mut self.probes {
            if probe.follow(&lookups, retry) {
                log(probe);
            }
            probe.refresh_if_due();
        }
    }

    /// Divides the limits. While they stay the same, a probe that runs keeps its series, and so stays attached.
    fn plan(&self, settings: &Settings) -> Change {
        let (wanted, quota) = (effective(&settings.config), Quota::of(&settings.plan));
        let mut left = quota;
        let mut keep = |entry: &Entry| {
            let probe =
                self.probes.iter().find(|probe| probe.entry() == entry && self.quota == Some(quota))?;
            probe.max_series().filter(|&series| left.take(entry, series))
        };
        let mut entries: Vec<_> = wanted.into_iter().map(|entry| (keep(&entry), entry)).collect();
        let (slots, new): (Vec<_>, Vec<_>) = entries
            .iter_mut()
            .filter(|(kept, _)| kept.is_none())
            .map(|(slot, entry)| (slot, &*entry))
            .unzip();
        slots.into_iter().zip(left.divide(&new)).for_each(|(slot, series)| *slot = series);
        Change {
            quota,
            planning_room: settings.plan.probe_planning,
            one_shot: settings.one_shot,
            entries: entries.into_iter().map(|(series, entry)| (entry, series)).collect(),
        }
    }
}

fn log(probe: &Probe) {
    let (name, condition) = (probe.entry().name(), probe.condition());
    match &condition.symbols {
        Ok(_) => tracing::info!("probe {name}: {}", condition.describe(&probe.entry().subject())),
        Err(down) => tracing::warn!("probe {name}: {down}"),
    }
}

impl Collector for Probes {
    const NAME: &str = "probes";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    const COUNTERS: &[&str] = &[totals::CALLS];
    type Change = Change;

    fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            probes: Vec::new(),
            quota: None,
            modules: None,
            ticked: 0,
            planning_room: 0,
            one_shot: false,
            removed_lost: Lost::default(),
            removed_part: WindowPart::default(),
        }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<Change> {
        Ok(self.plan(settings))
    }

    fn commit(&mut self, change: Change) {
        self.apply(change, log);
    }

    fn tick(&mut self) -> Option<Duration> {
        let (now, interval) = (self.context.host.clock.now(), FOLLOW_INTERVAL.as_nanos() as u64);
        if std::mem::replace(&mut self.ticked, now) / interval != now / interval {
            self.follow();
        }
        for probe in &mut self.probes {
            if probe.guard() {
                log(probe);
            }
        }
        let guarding = self.probes.iter().any(Probe::has_breakpoints).then(|| guard_interval(self.one_shot));
        guarding.or_else(|| self.probes.iter().filter_map(Probe::tick_interval).min())
    }

    fn refresh(&mut self) {
        self.probes.iter_mut().for_each(Probe::refresh);
    }

    fn metrics(&self, out: &mut Metrics) {
        let mut lost = self.removed_lost;
        for probe in &self.probes {
            probe.metrics(out);
            lost.add(&probe.totals().lost);
        }
        lost.by_reason().into_iter().for_each(|(reason, count)| out.lost("probes", reason, count));
    }

    fn status(&self, out: &mut Status) {
        out.insert("probes".into(), self.probes.iter().map(Probe::status).collect());
    }

    fn close_window(&mut self, part: &mut WindowPart) {
        part.absorb(std::mem::take(&mut self.removed_part));
        self.probes.iter_mut().for_each(|probe| probe.close_window(part));
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let lookups = Lookups::new(&context.host, settings.plan.probe_planning);
        let check = |(entry, max_series)| {
            let mut probe = Probe::new(context, entry);
            probe.set_max_series(max_series);
            probe.follow(&lookups, true);
            probe.await_attachment(&lookups);
            probe.condition().health(probe.entry())
        };
        Self::new(context.clone()).plan(settings).entries.into_iter().map(check).collect()
    }
}
