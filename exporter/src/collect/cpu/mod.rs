//! Samples of what each CPU is running.

mod sampling;
mod ticks;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde_json::json;

use self::sampling::{Layout, Prepared, Sampling};
use super::{Collector, Context, Settings, Status, stacks::shortcomings};
use crate::{
    model::{Health, Labels, Measure, Metrics, ProfileKind, Verdict},
    unwind::survey,
};

/// CPU time, by stack.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "profile",
    type_id: "process_cpu:cpu:nanoseconds:cpu:nanoseconds",
    counted: "samples",
    measure: Measure::SampledTime,
};

/// How soon a CPU that comes online is sampled.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(4);

/// The collector of the `cpu` section.
pub struct Cpu {
    context: Arc<Context>,
    frequency: u32,
    sampling: Option<Sampling>,
    /// What the samplers that a reload replaced had lost.
    ring_full: u64,
    skipped: u64,
}

/// What a reload does to the sampling.
pub enum Change {
    Keep,
    Stop,
    Start(Prepared),
}

impl Collector for Cpu {
    const NAME: &str = "cpu";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    type Change = (Change, u32);

    fn new(context: Arc<Context>) -> Self {
        Self { context, frequency: 0, sampling: None, ring_full: 0, skipped: 0 }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<Self::Change> {
        let (cpu, layout) = (&settings.config.cpu, Layout::of(settings, &self.context.host));
        let change = match &self.sampling {
            _ if !cpu.enabled => Change::Stop,
            Some(running) if running.layout == layout => Change::Keep,
            _ => Change::Start(Prepared::load(&self.context, layout)?),
        };
        Ok((change, cpu.frequency.0))
    }

    fn commit(&mut self, (change, frequency): Self::Change) {
        let was_sampling = self.sampling.is_some();
        if !matches!(change, Change::Keep) {
            self.stop();
        }
        let context = &self.context;
        if let Change::Start(prepared) = change {
            if !was_sampling {
                shortcomings(&context.host, &context.bpf).iter().for_each(|text| tracing::warn!("{text}"));
            }
            // A profile has one period.
            if self.frequency != 0 && self.frequency != frequency {
                context.recorder.end_window();
            }
            context.stacks.meet_targets();
            self.sampling = Some(prepared.start(context));
        }
        self.frequency = frequency;
    }

    fn tick(&mut self) -> Option<Duration> {
        self.sampling.as_mut()?.follow_cpus(&self.context);
        Some(FOLLOW_INTERVAL)
    }

    fn stop(&mut self) {
        if let Some(sampling) = self.sampling.take() {
            self.skipped += sampling.skipped();
            self.ring_full += sampling.stop();
        }
    }

    fn metrics(&self, out: &mut Metrics) {
        let (complete, truncated) = self.context.stacks.samples();
        for (stack, count) in [("complete", complete), ("truncated", truncated)] {
            let help = "CPU samples, by whether the stack reached its thread's root.";
            out.counter("pilotlight_cpu_samples_total", help, Labels::from([("stack", stack)]), count as f64);
        }
        out.lost("cpu", "ring_full", self.ring_full + self.sampling.as_ref().map_or(0, Sampling::ring_full));
        out.lost("cpu", "skipped", self.skipped + self.sampling.as_ref().map_or(0, Sampling::skipped));
    }

    fn status(&self, out: &mut Status) {
        let ((complete, truncated), enabled) = (self.context.stacks.samples(), self.sampling.is_some());
        let failure = self.sampling.as_ref().and_then(|sampling| sampling.failure.as_ref());
        let status = json!({
            "enabled": enabled,
            "frequency": self.frequency,
            "complete": complete,
            "truncated": truncated,
            "error": failure.map(|error| format!("{error:#}")),
        });
        out.insert("cpu".into(), status);
        out.insert("runtimes".into(), json!(self.context.stacks.runtimes()));
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let cpu = &settings.config.cpu;
        let sampling = cpu.enabled.then(|| {
            let loaded = Prepared::load(context, Layout::of(settings, &context.host));
            match loaded.map(|prepared| prepared.start(context).failure) {
                Ok(None) => {
                    Health::new(Verdict::Works, "CPU stacks", format!("{} Hz on every CPU", cpu.frequency.0))
                }
                Ok(Some(error)) | Err(error) => {
                    Health::new(Verdict::Fails, "CPU stacks", format!("{error:#}"))
                }
            }
        });
        let limits = shortcomings(&context.host, &context.bpf).into_iter();
        let runtimes =
            survey(&context.host).into_iter().filter(|found| cpu.runtimes.contains(&found.runtime));
        sampling
            .into_iter()
            .chain(limits.map(|detail| Health::new(Verdict::Limited, "stacks", detail)))
            .chain(runtimes.map(|found| {
                let verdict = if found.supported { Verdict::Works } else { Verdict::Limited };
                Health::new(verdict, "runtime", found.to_string())
            }))
            .collect()
    }
}
