//! What is measured. Each collector owns its BPF programs and turns their counts into the model.

pub mod breakpoints;
pub mod budget;
pub mod cpu;
pub mod delays;
pub mod drops;
pub mod events;
pub mod hazards;
pub mod lines;
pub mod offcpu;
pub mod probes;
mod published;
pub mod stacks;
pub mod targets;
pub mod trace;
mod worker;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use pilotlight_bpf::Shared;

pub use self::worker::{Prepared, Registration, Running, register};
use crate::{
    config::{Config, plan::Plan},
    host::{Host, workloads::Workloads},
    model::{Health, Metrics, ProfileKind, WindowPart},
    record::Recorder,
};

/// Every collector. A reload changes them in this order, so the targets come first.
pub const ALL: &[Registration] = &[
    register::<targets::Targets>(),
    register::<cpu::Cpu>(),
    register::<offcpu::OffCpu>(),
    register::<delays::Delays>(),
    register::<probes::Probes>(),
    register::<drops::Drops>(),
    register::<events::Events>(),
];

/// Why a config records no stacks of a kind, if it does not.
pub fn why_off(kind: ProfileKind, config: &Config) -> Option<&'static str> {
    let (drops, has_slow) =
        (&config.drops, crate::config::probes::effective(config).iter().any(|probe| probe.slow.is_some()));
    let has_events = crate::config::events::effective(config).iter().any(|event| event.stacks);
    let reasons = [
        (cpu::PROFILE, config.cpu.enabled, "cpu.enabled is false"),
        (
            offcpu::PROFILE,
            config.offcpu.enabled,
            "offcpu.enabled is false, so only the owners of sockets that lose packets are watched",
        ),
        (probes::PROFILE, has_slow, "no probe has a slow: setting"),
        (drops::PROFILE, drops.enabled, "drops.enabled is false"),
        (drops::PROFILE, drops.stacks_per_second.0 > 0, "drops.stacks_per_second is 0"),
        (events::PROFILE, has_events, "no entry under events: has stacks: true"),
    ];
    reasons.into_iter().find(|&(own, is_on, _)| own == kind && !is_on).map(|(.., why)| why)
}

/// What all collectors share.
pub struct Context {
    pub host: Host,
    pub bpf: Arc<Shared>,
    pub workloads: Arc<Workloads>,
    pub stacks: stacks::Stacks,
    pub budget: Arc<budget::Budget>,
    pub recorder: Arc<Recorder>,
    pub breakpoints: breakpoints::Breakpoints,
    pub receiving: probes::receiving::Receiving,
    pub waiters: offcpu::Waiters,
}

/// A config, and what follows from it.
#[derive(Clone, Debug)]
pub struct Settings {
    pub config: Config,
    pub plan: Plan,
    /// The value of the `node` label.
    pub node: String,
    /// For a one-shot command: stacks carry `pid`, and a target filter leaves out interrupt work.
    pub one_shot: bool,
}

/// Keys of `/status`.
pub type Status = serde_json::Map<String, serde_json::Value>;

/// One source of measurements.
///
/// A thread of its own calls every method, so any may be slow and none needs a lock. Readers get copies
/// of what `metrics` and `status` gave. A collector lasts as long as the process.
pub trait Collector: Sized + 'static {
    /// The name of its thread.
    const NAME: &str;
    /// The kinds of profile that its stacks may feed.
    const PROFILES: &[ProfileKind] = &[];
    /// The counters whose increases it adds to windows.
    const COUNTERS: &[&str] = &[];
    /// A change that is ready to be committed. Dropping it leaves everything as it was.
    type Change;

    /// A collector with nothing attached yet.
    fn new(context: Arc<Context>) -> Self;

    /// Does what can fail of starting, or of a reload, without touching what runs. An error refuses the
    /// whole config; what merely cannot attach is shown in `status` instead.
    fn prepare(&self, settings: &Arc<Settings>) -> Result<Self::Change>;

    /// Applies a change. Counts go on from where they were.
    fn commit(&mut self, change: Self::Change);

    /// Does the retries and expiry that are due, and says how often to do so; `None` for never. It is
    /// also called after each commit.
    fn tick(&mut self) -> Option<Duration> {
        None
    }

    /// Reads the kernel's counts. It is called before `metrics` and `status`.
    fn refresh(&mut self) {}

    /// Reads them before `close_window`. What is costly to read may wait for a later window.
    fn refresh_for_window(&mut self) {
        self.refresh();
    }

    /// Adds the current values.
    fn metrics(&self, out: &mut Metrics);

    /// Adds this collector's keys to `/status`.
    fn status(&self, out: &mut Status);

    /// Adds what was measured since the last call, as a window closes.
    fn close_window(&mut self, _part: &mut WindowPart) {}

    /// Stops sending stacks, which would find their ring full from now on. Its counts are still read.
    fn stop(&mut self) {}

    /// Says how the settings would run on this kernel, by running them for a moment.
    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health>;
}
