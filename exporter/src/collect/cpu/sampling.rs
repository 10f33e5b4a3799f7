//! The sampling programs and the timer of each CPU, as CPUs go offline and come back.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context as _, Error, Result};
use pilotlight_bpf::{
    kernel::possible_cpus,
    sampler::{self, Sampler, Timer},
    stack_ring::StackRing,
};

use super::{
    PROFILE,
    ticks::{Progress, Ticks},
};
use crate::{
    collect::{
        Context, Settings,
        stacks::{RingReader, Source, Trigger},
    },
    host::{Host, privilege::perf_advice},
};

/// Writers to one ring take one lock, so a big machine has several.
const CPUS_PER_RING: usize = 16;
/// A sample's usual room in the ring.
const SAMPLE_BYTES: usize = 16 << 10;

/// What the programs and their rings are made for. Another layout takes new ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    period: Duration,
    rings: usize,
    ring_bytes: usize,
}

/// Programs and timers that have yet to start.
pub struct Prepared {
    layout: Layout,
    source: Source,
    samplers: Vec<(Sampler, StackRing)>,
    timers: Vec<(u32, Timer)>,
}

/// The running programs. Its fields are dropped in the order in which samples pass them.
pub struct Sampling {
    cpus: BTreeMap<u32, (sampler::Sampling, Ticks)>,
    samplers: Vec<(Sampler, RingReader)>,
    _source: Source,
    pub layout: Layout,
    skipped: u64,
    /// Why a CPU that is online is not sampled. It is tried again.
    pub failure: Option<Error>,
}

impl Layout {
    pub fn of(settings: &Settings, host: &Host) -> Self {
        let (cpu, rings) = (&settings.config.cpu, possible_cpus().div_ceil(CPUS_PER_RING));
        let per_second =
            host.online_cpus().len().min(CPUS_PER_RING) * cpu.frequency.0 as usize * SAMPLE_BYTES;
        let least = if settings.one_shot { 8 << 20 } else { 16 * cpu.stack_bytes.0 as usize };
        let ring_bytes =
            (per_second / 3).min(settings.plan.sample_rings / rings).max(least).next_power_of_two();
        Self { period: Duration::from_secs(1) / cpu.frequency.0, rings, ring_bytes }
    }

    fn open_timer(&self, host: &Host, cpu: u32) -> Result<Timer> {
        Timer::open(cpu, self.period).with_context(|| format!("cannot sample ({})", perf_advice(host)))
    }
}

impl Prepared {
    pub fn load(context: &Context, layout: Layout) -> Result<Self> {
        let source = context.stacks.register(PROFILE, Trigger::Timer(layout.period), None);
        let load = |_| {
            let ring = StackRing::new(layout.ring_bytes)?;
            Ok((Sampler::load(&context.bpf, &ring, source.id())?, ring))
        };
        let samplers = (0..layout.rings).map(load).collect::<Result<_>>()?;
        let open = |cpu| Ok((cpu, layout.open_timer(&context.host, cpu)?));
        let timers = context.host.online_cpus().into_iter().map(open).collect::<Result<_>>()?;
        context.stacks.require_process_records()?;
        Ok(Self { layout, source, samplers, timers })
    }

    pub fn start(self, context: &Context) -> Sampling {
        let samplers = self.samplers.into_iter().map(|(sampler, ring)| (sampler, context.stacks.read(ring)));
        let mut sampling = Sampling {
            cpus: BTreeMap::new(),
            samplers: samplers.collect(),
            _source: self.source,
            layout: self.layout,
            skipped: 0,
            failure: None,
        };
        sampling.attach(context, self.timers.into_iter().map(|(cpu, timer)| (cpu, Ok(timer))).collect());
        sampling
    }
}

impl Sampling {
    /// Counts skipped ticks, starts the CPUs that have come online, and lets go of those that have gone.
    pub fn follow_cpus(&mut self, context: &Context) {
        let (online, count, now) = (context.host.online_cpus(), self.tick_counts(), context.host.clock.now());
        self.cpus.retain(|&cpu, (_, ticks)| match ticks.advance(now, count(cpu)) {
            _ if !online.contains(&cpu) => false,
            Progress::Running(skipped) => {
                self.skipped += skipped;
                true
            }
            Progress::Stopped(skipped) => {
                self.skipped += skipped;
                false
            }
        });
        let missing = online.into_iter().filter(|cpu| !self.cpus.contains_key(cpu));
        let timers: Vec<_> = missing.map(|cpu| (cpu, self.layout.open_timer(&context.host, cpu))).collect();
        if !timers.is_empty() {
            timers
                .iter()
                .filter(|(_, timer)| timer.is_ok())
                .for_each(|(cpu, _)| context.stacks.reopen_cpu(*cpu));
            self.attach(context, timers);
        }
    }

    /// Ticks on which the kernel did not run the sampler.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// Samples that found their ring full.
    pub fn ring_full(&self) -> u64 {
        self.samplers.iter().map(|(sampler, _)| sampler.lost()).sum()
    }

    /// Stops sampling, and gives the final [`Self::ring_full`].
    pub fn stop(mut self) -> u64 {
        self.cpus.clear();
        self.ring_full()
    }

    fn attach(&mut self, context: &Context, timers: Vec<(u32, Result<Timer>)>) {
        let (had_failed, count) = (self.failure.take().is_some(), self.tick_counts());
        for (cpu, timer) in timers {
            match timer.and_then(|timer| self.samplers[cpu as usize / CPUS_PER_RING].0.attach(timer)) {
                Ok(sampling) => {
                    let ticks = Ticks::new(
                        self.layout.period.as_nanos() as u64,
                        context.host.clock.now(),
                        count(cpu),
                    );
                    self.cpus.insert(cpu, (sampling, ticks));
                }
                Err(error) => self.failure = Some(error),
            }
        }
        if let Some(error) = self.failure.as_ref().filter(|_| !had_failed) {
            tracing::warn!("{error:#}");
        }
    }

    /// The ticks so far, by CPU.
    fn tick_counts(&self) -> impl Fn(u32) -> u64 + use<> {
        let counts: Vec<_> = self.samplers.iter().map(|(sampler, _)| sampler.ticks()).collect();
        move |cpu| counts[cpu as usize / CPUS_PER_RING].get(cpu as usize).copied().unwrap_or(0)
    }
}
