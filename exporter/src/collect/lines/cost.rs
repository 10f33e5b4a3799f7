//! What the probes themselves cost, measured where they are.
//!
//! Where only a few plain instructions lie between a probe and the next, the time between the two
//! is the probe's own.

use std::collections::BTreeMap;

use pilotlight_bpf::lines::{Gap, Site};

use super::Graph;
use crate::arch::Flow;

/// So few instructions take next to no time.
const MAX_PLAIN_INSTRUCTIONS: usize = 48;
/// A gap that is this many times the usual one holds real work, such as a page fault.
const MAX_SPREAD: u64 = 4;

/// What was measured at one probe.
struct Measurement {
    node: Option<u16>,
    gap: Gap,
    is_plain: bool,
    /// The kernel emulates some instructions, and steps over the rest at a higher price.
    is_emulated: bool,
}

/// The cost of each probe that was hit.
pub struct Costs {
    /// Its node, its hits, and the nanoseconds of each.
    sites: Vec<(Option<u16>, u64, u64)>,
}

impl Costs {
    /// Works out the costs from each probe's gap.
    pub fn measure(graph: &Graph, sites: &BTreeMap<usize, Site>, gap: impl Fn(&Site) -> Gap) -> Self {
        let measurement = |(&index, site): (&usize, &Site)| {
            let (is_plain, is_emulated) =
                (is_plain(graph, sites, index), graph.instructions()[index].is_emulated);
            Measurement { node: graph.labels[index], gap: gap(site), is_plain, is_emulated }
        };
        let measurements: Vec<_> =
            sites.iter().map(measurement).filter(|measurement| measurement.gap.hits > 0).collect();
        let median = |alike: &dyn Fn(&Measurement) -> bool| {
            let plain = measurements.iter().filter(|measurement| measurement.is_plain && alike(measurement));
            let mut gaps: Vec<_> = plain.map(|measurement| measurement.gap.typical).collect();
            gaps.sort_unstable();
            gaps.get(gaps.len().saturating_sub(1) / 2).copied()
        };
        let usual = [false, true].map(|kind| median(&|one| one.is_emulated == kind).or(median(&|_| true)));
        let cost = |measurement: &Measurement| {
            let most = usual[usize::from(measurement.is_emulated)]?
                * if measurement.is_plain { MAX_SPREAD } else { 1 };
            Some((measurement.node, measurement.gap.hits, measurement.gap.typical.min(most)))
        };
        Self { sites: measurements.iter().filter_map(cost).collect() }
    }

    /// The nanoseconds of an average hit; `None` until one has been measured.
    pub fn overall(&self) -> Option<u64> {
        self.average(|_| true)
    }

    /// The same within one node.
    pub fn in_node(&self, node: u16) -> u64 {
        self.average(|own| own == Some(node)).or(self.overall()).unwrap_or(0)
    }

    fn average(&self, counts: impl Fn(Option<u16>) -> bool) -> Option<u64> {
        let sites = self.sites.iter().filter(|(node, ..)| counts(*node));
        let (hits, time) =
            sites.fold((0, 0), |(all, time), (_, hits, each)| (all + hits, time + hits * each));
        time.checked_div(hits)
    }
}

/// Whether every way on from an instruction soon meets a probe, with no call or system call between.
fn is_plain(graph: &Graph, sites: &BTreeMap<usize, Site>, start: usize) -> bool {
    let instructions = graph.instructions();
    let mut pending = vec![start];
    for _ in 0..MAX_PLAIN_INSTRUCTIONS {
        let Some(one) = pending.pop().map(|index| &instructions[index]) else { return true };
        let is_slow = !one.probeable && !one.is_nop;
        if is_slow || !matches!(one.flow, Flow::Next | Flow::Jump(_) | Flow::Branch { .. }) {
            return false;
        }
        for next in one.flow.target().into_iter().chain(one.flow.falls_through().then(|| one.end())) {
            match instructions.binary_search_by_key(&next, |instruction| instruction.address) {
                Ok(index) if sites.contains_key(&index) => {}
                Ok(index) => pending.push(index),
                Err(_) => return false,
            }
        }
    }
    false
}
