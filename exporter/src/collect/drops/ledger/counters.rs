//! What the kernel's own counters have gained between readings.

use std::collections::{BTreeMap, HashMap};

use crate::{
    collect::drops::{
        counters::COUNTED,
        location::DropLocation,
        reading::{NetworkReading, SoftnetCounts, is_traced},
    },
    model::{Labels, Metrics, WindowPart},
};

pub const SQUEEZES: &str = "pilotlight_net_rx_squeezes_total";

/// The value from which each of [`COUNTED`] counts; `None` if that is the next one read.
type Baseline = [Option<u64>; COUNTED.len()];

/// Follows each namespace's counters, for the reasons that are not traced.
#[derive(Default)]
pub struct NamespaceCounters {
    /// By inode.
    baselines: HashMap<u64, Baseline>,
    /// For a namespace that appears: 0 for each reason that was being counted at the last reading.
    newcomer: Baseline,
}

impl NamespaceCounters {
    /// The packets dropped since the last reading, by reason and namespace.
    pub fn advance<'a>(&mut self, reading: &'a NetworkReading) -> Vec<(&'static str, &'a DropLocation, u64)> {
        let zeros = COUNTED.map(|counted| (!is_traced(reading.traced.as_ref(), counted.reason)).then_some(0));
        let (before, mut new) = (std::mem::take(&mut self.baselines), Vec::new());
        for namespace in &reading.namespaces {
            let last = before.get(&namespace.inode).unwrap_or(&self.newcomer);
            let mut baseline: Baseline = std::array::from_fn(|index| zeros[index].and(last[index]));
            if let Some(totals) = namespace.counters {
                // A count that has fallen is that of a new namespace with an old one's inode.
                let is_another = baseline.iter().zip(totals).any(|(last, total)| *last > Some(total));
                for (index, total) in totals.into_iter().enumerate() {
                    let packets =
                        baseline[index].map_or(0, |last| if is_another { total } else { total - last });
                    new.extend((packets > 0).then_some((
                        COUNTED[index].reason,
                        &namespace.location,
                        packets,
                    )));
                    baseline[index] = zeros[index].and(Some(total));
                }
            }
            self.baselines.insert(namespace.inode, baseline);
        }
        self.newcomer = zeros;
        new
    }
}

/// Follows backlog drops and squeezes.
#[derive(Default)]
pub struct Softnet {
    /// By CPU: its last line, and its squeezes since the first.
    cpus: BTreeMap<usize, (SoftnetCounts, u64)>,
}

impl Softnet {
    /// The machine's backlog drops since the last reading.
    pub fn advance(&mut self, lines: &[SoftnetCounts], increases: &mut WindowPart) -> u64 {
        let mut dropped = 0;
        for &line in lines {
            let (last, squeezes) = self.cpus.entry(line.cpu).or_insert((line, 0));
            dropped += u64::from(line.dropped.wrapping_sub(last.dropped));
            let squeezed = line.squeezed.wrapping_sub(last.squeezed);
            (*last, *squeezes) = (line, *squeezes + u64::from(squeezed));
            if squeezed > 0 {
                increases.add_increase(SQUEEZES, labels(line.cpu), squeezed.into());
            }
        }
        dropped
    }

    pub fn has_seen(&self, cpu: usize) -> bool {
        self.cpus.contains_key(&cpu)
    }

    /// Adds the squeezes.
    pub fn metrics(&self, out: &mut Metrics) {
        for (&cpu, &(_, squeezes)) in &self.cpus {
            let help = "Times that the NET_RX softirq ran out of budget with work left.";
            out.counter(SQUEEZES, help, labels(cpu), squeezes as f64);
        }
    }
}

fn labels(cpu: usize) -> Labels {
    Labels::from([("cpu", cpu.to_string())])
}
