//! What is measured. Each collector owns its BPF programs and turns their counts into the model.

pub mod budget;
pub mod drops;
pub mod events;
pub mod lines;
pub mod probes;
pub mod stacks;

use std::sync::Arc;

use pilotlight_bpf::Shared;

use crate::{
    config::Config,
    host::workloads::Workloads,
    model::{Latency, Metrics},
    record::History,
};

/// What all collectors share.
pub struct Context {
    pub bpf: Arc<Shared>,
    pub workloads: Arc<Workloads>,
    pub stacks: Arc<stacks::Stacks>,
    pub budget: Arc<budget::Budget>,
    pub history: Arc<History>,
}

/// One source of metrics in `pilotlight serve`.
///
/// `apply` and `tick` run on one thread, and may be slow. The other methods run on other threads at
/// the same time, and should not wait for them long. Dropping a collector detaches its programs.
pub trait Collector: Send + Sync {
    /// Starts, or after a reload changes, what the config asks for. What cannot run is logged and
    /// shown in `status`; it never stops the exporter.
    fn apply(&self, config: &Config);

    /// Called about once a second, for retries and expiry.
    fn tick(&self) {}

    /// Adds the current values.
    fn metrics(&self, out: &mut Metrics);

    /// Adds this collector's keys to `/status`.
    fn status(&self, out: &mut serde_json::Map<String, serde_json::Value>);

    /// The calls timed since this was last called; asked as each window closes.
    fn latencies(&self) -> Vec<Latency> {
        Vec::new()
    }
}

/// Every collector, with nothing attached yet.
pub fn all(context: &Arc<Context>) -> Vec<Box<dyn Collector>> {
    vec![
        Box::new(probes::Probes::new(context.clone())),
        Box::new(drops::Drops::new(context.clone())),
        Box::new(events::Events::new(context.clone())),
    ]
}

/// Says how each collector would run the config.
pub fn check(context: &Arc<Context>, config: &Config) -> Vec<Health> {
    [probes::check, drops::check, events::check].iter().flat_map(|check| check(context, config)).collect()
}

/// One line of `pilotlight check`.
#[derive(Clone, Debug)]
pub struct Health {
    pub verdict: Verdict,
    /// What was checked, such as `probe net_rx_action`.
    pub subject: String,
    /// How it would run; or what is missing, and the fix.
    pub detail: String,
}

/// The outcome of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Works,
    /// It runs, with a shortcoming.
    Limited,
    Fails,
}

impl Health {
    /// A finding about `subject`.
    pub fn new(verdict: Verdict, subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { verdict, subject: subject.into(), detail: detail.into() }
    }
}
