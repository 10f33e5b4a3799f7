//! Divides the probes' part of the plan among them.

use pilotlight_bpf::{
    kernel::possible_cpus,
    probe::{Split, TABLE_BYTES, histogram::ROW_BYTES},
};

use crate::config::{
    plan::Plan,
    probes::{Key, Probe},
};

/// A histogram is scraped as its classic buckets, `+Inf`, its sum and its count.
const SERIES_PER_HISTOGRAM: u64 = 30;
/// A probe's constants, small maps and programs.
const FIXED_BYTES: u64 = 64 << 10;

/// What is left to share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    bytes: u64,
    histograms: u64,
}

impl Quota {
    /// The probes' part of the limits.
    pub fn of(plan: &Plan) -> Self {
        Self {
            bytes: (plan.probe_maps as u64).saturating_sub(TABLE_BYTES),
            histograms: plan.probe_series as u64 / SERIES_PER_HISTOGRAM,
        }
    }

    /// Takes what `probe` needs with this many series beside its first; false if it does not fit.
    pub fn take(&mut self, probe: &Probe, series: u32) -> bool {
        let Some(bytes) = self.bytes.checked_sub(bytes_of(probe, series)) else { return false };
        *self = Self { bytes, histograms: self.histograms.saturating_sub(u64::from(series) + 1) };
        true
    }

    /// Gives each probe its number of series: 0 if it is not split, `None` if it does not fit.
    /// Those that are not split come first, and the others divide the rest evenly.
    pub fn divide(mut self, probes: &[&Probe]) -> Vec<Option<u32>> {
        let wish = |probe: &Probe| match probe.by.as_slice() {
            [] => 0,
            [Key::Cpu] => probe.max_series.0.min(possible_cpus() as u32),
            _ => probe.max_series.0,
        };
        let mut order: Vec<usize> = (0..probes.len()).collect();
        order.sort_by_key(|&index| wish(probes[index]));
        let mut allotted = vec![None; probes.len()];
        for (served, &index) in order.iter().enumerate() {
            let (probe, waiting) = (probes[index], (probes.len() - served) as u64);
            let by_memory =
                (self.bytes / waiting).saturating_sub(bytes_of(probe, 0)) / bytes_per_series(probe);
            let by_series = (self.histograms / waiting).saturating_sub(1);
            let series = u64::from(wish(probe)).min(by_memory.min(by_series).max(1)) as u32;
            allotted[index] = self.take(probe, series).then_some(series);
        }
        allotted
    }
}

fn bytes_per_series(probe: &Probe) -> u64 {
    Split { cpu: probe.by.contains(&Key::Cpu), ..Split::default() }.bytes_per_series()
}

fn bytes_of(probe: &Probe, series: u32) -> u64 {
    let unsplit = (possible_cpus() * ROW_BYTES) as u64;
    FIXED_BYTES
        + if probe.by.is_empty() { unsplit } else { (u64::from(series) + 1) * bytes_per_series(probe) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::value::Count;

    fn split(max_series: u32) -> Probe {
        Probe { by: vec![Key::Comm], max_series: Count(max_series), ..Probe::of("f") }
    }

    #[test]
    fn a_modest_probe_gets_its_wish_and_greedy_ones_halve_the_rest() {
        let quota = Quota { bytes: 1 << 30, histograms: 108 };
        let allotted = quota.divide(&[&split(1000), &Probe::of("g"), &split(4), &split(1000)]);
        assert_eq!(allotted, [Some(50), Some(0), Some(4), Some(50)]);
    }

    #[test]
    fn memory_cuts_the_series_and_then_the_probe() {
        let allotted = Quota { bytes: 1 << 20, histograms: 100_000 }.divide(&[&split(10_000)])[0].unwrap();
        assert!(allotted > 1 && allotted as usize * ROW_BYTES < 1 << 20, "{allotted}");
        assert_eq!(Quota { bytes: 1000, histograms: 100 }.divide(&[&Probe::of("f")]), [None]);
    }
}
