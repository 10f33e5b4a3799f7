//! The clocks and process records of each CPU, as CPUs go offline and come back.

use std::{collections::BTreeMap, fs, time::Duration};

use anyhow::{Context, Result};
use pilotlight_bpf::{
    Shared,
    kernel::possible_cpus,
    process_log::ProcessLog,
    sampler::{Clock, Sampler},
    stack_ring::StackRing,
};

use super::{SECOND, Settings};
use crate::host::privilege::perf_advice;

/// Writers to one ring take one lock, so a big machine has several.
const CPUS_PER_RING: usize = 16;
/// A sample's usual room in the ring.
const SAMPLE_BYTES: usize = 16 << 10;
/// A clock that has been silent this long was stopped by its CPU going offline between two looks.
const SILENCE: u64 = 3 * SECOND;

struct Cpu {
    log: Option<ProcessLog>,
    _clock: Option<Clock>,
    /// When the clock was last seen to tick, and its count then.
    last: (u64, u64),
    /// Ticks that were due and have not been seen, in nanoseconds; timers are a little late or early.
    owed: i64,
}

pub(super) struct Cpus {
    samplers: Vec<Sampler>,
    period: Duration,
    online: BTreeMap<u32, Cpu>,
    log_bytes: usize,
    /// Ticks on which the kernel did not run the sampler.
    pub skipped: u64,
}

impl Cpus {
    /// Loads the samplers, if sampling is enabled, and gives their rings.
    pub fn load(bpf: &Shared, settings: &Settings) -> Result<(Self, Vec<StackRing>)> {
        let count = if settings.cpu.enabled { possible_cpus().div_ceil(CPUS_PER_RING) } else { 0 };
        let per_second = online().len().min(CPUS_PER_RING) * settings.cpu.frequency.0 as usize * SAMPLE_BYTES;
        let least = if settings.one_shot { 8 << 20 } else { 16 * settings.cpu.stack_bytes.0 as usize };
        let ring_bytes =
            (per_second / 3).min(settings.memory / 8 / count.max(1)).max(least).next_power_of_two();
        let samplers: Vec<_> =
            (0..count).map(|_| Sampler::load(bpf, ring_bytes as u32)).collect::<Result<_>>()?;
        let rings = samplers.iter().map(Sampler::stack_ring).collect::<Result<_>>()?;
        let log_bytes = if possible_cpus() <= CPUS_PER_RING { 256 << 10 } else { 64 << 10 };
        Ok((
            Self { samplers, period: settings.period(), online: BTreeMap::new(), log_bytes, skipped: 0 },
            rings,
        ))
    }

    pub fn logs(&mut self) -> impl Iterator<Item = &mut ProcessLog> {
        self.online.values_mut().filter_map(|cpu| cpu.log.as_mut())
    }

    /// Opens the CPUs that have come online and closes those that have gone. True if any was opened.
    pub fn follow(&mut self, now: u64) -> Result<bool> {
        let online = online();
        let ticks: Vec<_> = self.samplers.iter().map(Sampler::ticks).collect();
        let ticks_of = |cpu: u32| ticks.get(cpu as usize / CPUS_PER_RING)?.get(cpu as usize).copied();
        let period = self.period.as_nanos() as i64;
        self.online.retain(|number, cpu| {
            let Some(ticks) = ticks_of(*number) else { return online.contains(number) };
            let (elapsed, seen) = (now - cpu.last.0, ticks - cpu.last.1);
            if seen > 0 {
                cpu.owed = (cpu.owed + elapsed as i64 - seen as i64 * period).max(-period);
                let skipped = (cpu.owed / period - 1).max(0);
                cpu.owed -= skipped * period;
                self.skipped += skipped as u64;
                cpu.last = (now, ticks);
            } else if elapsed >= SILENCE && online.contains(number) {
                self.skipped += elapsed / period as u64;
            }
            online.contains(number) && (seen > 0 || elapsed < SILENCE)
        });
        let missing: Vec<_> = online.into_iter().filter(|cpu| !self.online.contains_key(cpu)).collect();
        for &number in &missing {
            let cpu = self.open(number, ticks_of(number).unwrap_or(0));
            self.online.insert(number, cpu.with_context(|| format!("cannot sample ({})", perf_advice()))?);
        }
        Ok(!missing.is_empty())
    }

    fn open(&self, number: u32, ticks: u64) -> Result<Cpu> {
        let sampler = self.samplers.get(number as usize / CPUS_PER_RING);
        // Without CPU samples, the other stacks can do with what /proc says.
        let log = match ProcessLog::open(number, self.log_bytes) {
            Err(_) if sampler.is_none() => None,
            log => Some(log.with_context(|| format!("cannot follow the processes of CPU {number}"))?),
        };
        let clock = sampler.map(|sampler| sampler.attach(number, self.period)).transpose()?;
        Ok(Cpu { log, _clock: clock, last: (super::now(), ticks), owed: 0 })
    }
}

/// The kernel's list, such as `0-3,5`.
fn online() -> Vec<u32> {
    let Ok(list) = fs::read_to_string("/sys/devices/system/cpu/online") else {
        return (0..possible_cpus() as u32).collect();
    };
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}
