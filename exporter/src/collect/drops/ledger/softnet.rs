//! What `softnet_stat` has gained between readings.

use std::collections::BTreeMap;

use crate::{
    collect::drops::reading::SoftnetCounts,
    model::{Labels, Metrics, WindowPart},
};

pub const SQUEEZES: &str = "pilotlight_net_rx_squeezes_total";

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
