//! How busy each CPU was receiving, at the moments when packets were lost.

use std::collections::BTreeMap;

use super::{
    reader::share,
    words::{duration, percent},
};
use crate::model::{CpuLoad, Evidence};

/// Means in which each reading weighs as much as the packets that were lost in it.
#[derive(Clone, Debug, Default)]
pub struct Receiving {
    cpus: BTreeMap<u32, Cpu>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Cpu {
    busy: Mean,
    idle: Mean,
    nanoseconds: u64,
    packets: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

/// The CPU that spent most time receiving.
#[derive(Clone, Copy, Debug)]
pub struct Busiest {
    pub cpu: u32,
    /// The share of its time, and its share of the receive time of all CPUs.
    pub busy: f64,
    pub of_all: f64,
    pub nanoseconds_per_packet: u64,
    pub other_cpus: usize,
}

impl Mean {
    fn add(&mut self, more: Self) {
        *self = Self { sum: self.sum + more.sum, weight: self.weight + more.weight };
    }

    fn of(value: f64, weight: u64) -> Self {
        Self { sum: value * weight as f64, weight: weight as f64 }
    }

    fn value(self) -> Option<f64> {
        (self.weight > 0.0).then(|| (self.sum / self.weight).min(1.0))
    }
}

impl Receiving {
    pub fn add(&mut self, loads: &[CpuLoad], lost: u64) {
        for &CpuLoad { cpu, elapsed, receiving, packets, idle } in loads {
            let (busy, idle) =
                (Mean::of(share(receiving, elapsed), lost), idle.map(|idle| Mean::of(idle, lost)));
            self.add_to(cpu, Cpu { busy, idle: idle.unwrap_or_default(), nanoseconds: receiving, packets });
        }
    }

    pub fn absorb(&mut self, other: &Self) {
        other.cpus.iter().for_each(|(&cpu, &more)| self.add_to(cpu, more));
    }

    fn add_to(&mut self, cpu: u32, more: Cpu) {
        let own = self.cpus.entry(cpu).or_default();
        own.busy.add(more.busy);
        own.idle.add(more.idle);
        (own.nanoseconds, own.packets) = (own.nanoseconds + more.nanoseconds, own.packets + more.packets);
    }

    /// The share of one CPU's time.
    pub fn busy(&self, cpu: u32) -> f64 {
        self.cpus.get(&cpu).and_then(|own| own.busy.value()).unwrap_or(0.0)
    }

    /// `None` if receiving was not timed.
    pub fn busiest(&self) -> Option<Busiest> {
        let (&cpu, own) =
            self.cpus.iter().max_by(|left, right| self.busy(*left.0).total_cmp(&self.busy(*right.0)))?;
        let (busy, all) = (self.busy(cpu), self.cpus.keys().map(|&cpu| self.busy(cpu)).sum::<f64>());
        Some(Busiest {
            cpu,
            busy,
            of_all: if all > 0.0 { busy / all } else { 0.0 },
            nanoseconds_per_packet: own.nanoseconds / own.packets.max(1),
            other_cpus: self.cpus.len() - 1,
        })
    }

    /// The busiest CPU, and the others.
    pub fn evidence(&self) -> Option<Evidence> {
        let Busiest { cpu, busy, nanoseconds_per_packet, other_cpus, .. } = self.busiest()?;
        let others = || self.cpus.iter().filter(|(own, _)| **own != cpu).map(|(_, own)| own);
        let next = others().filter_map(|own| own.busy.value()).fold(0.0, f64::max);
        let idle: Option<f64> = others().map(|own| own.idle.value()).sum();
        let mut text = format!(
            "CPU {cpu} spent {} of its time receiving, {} for each packet.",
            percent(busy),
            duration(nanoseconds_per_packet)
        );
        if other_cpus > 0 {
            text += &format!(" No other CPU spent more than {}", percent(next));
            text += &idle.map_or(".".into(), |idle| {
                format!(", and they were {} idle.", percent(idle / other_cpus as f64))
            });
        }
        let rounded = (busy * 100.0).round() / 100.0;
        Some(
            Evidence::new(text)
                .with("cpu", cpu)
                .with("busy", rounded)
                .with("nanoseconds_per_packet", nanoseconds_per_packet),
        )
    }
}
