//! One run of the probes, under the budget.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use anyhow::Result;
use pilotlight_bpf::lines::{Location, Site, Tracer};

use super::{Graph, cost::Costs, sites};
use crate::{
    collect::{
        Context,
        budget::{Budgeted, Hook, Trap},
    },
    model::lines::{Edge, Refusal, Report},
};

/// The kernel's own code for an instruction that uprobes do not support.
const ENOTSUPP: i32 = 524;

/// A function whose lines are being timed. Dropping it removes the probes.
pub struct Session(Budgeted<Probes>);

struct Probes {
    tracer: Tracer,
    graph: Graph,
    sites: BTreeMap<usize, Site>,
    /// By instruction, why the kernel would put no probe there.
    refused: BTreeMap<usize, String>,
    started: Instant,
    /// Once it is set, the budget may not attach again.
    finished: bool,
}

impl Session {
    /// Attaches the probes.
    pub fn start(context: &Context, graph: Graph) -> Result<Self> {
        let function = &graph.function;
        let location = match &function.file {
            Some((file, _)) => Location::File {
                file: file.try_clone()?,
                goroutines: function.entry() != function.code.entry(),
            },
            None => Location::Kernel,
        };
        let tracer =
            Tracer::load(&context.bpf, location, graph.instructions().len() as u16, graph.node_count())?;
        let (name, started) = (function.name(), Instant::now());
        let probes = Probes {
            tracer,
            graph,
            sites: BTreeMap::new(),
            refused: BTreeMap::new(),
            started,
            finished: false,
        };
        Ok(Self(context.budget.add("lines", &name, probes)?))
    }

    /// The number of probes.
    pub fn probes(&self) -> usize {
        self.0.with(|probes, _| probes.sites.len())
    }

    /// Stops counting, and reports the lines that ran.
    pub fn finish(&self) -> Report {
        let report = self.0.with(|probes, _| {
            probes.finished = true;
            probes.tracer.stop();
            probes.report()
        });
        Report { limited: self.0.was_limited(), ..report }
    }
}

fn cause(error: &anyhow::Error) -> String {
    match error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) {
        Some(libc::EINVAL) => "the kernel patches or protects this code".into(),
        Some(libc::EILSEQ) => "the running code has no instruction there".into(),
        Some(ENOTSUPP | libc::EOPNOTSUPP) => "the kernel cannot step over this instruction".into(),
        _ => format!("{error:#}"),
    }
}

impl Probes {
    fn costs(&self) -> Costs {
        Costs::measure(&self.graph, &self.sites, |site| self.tracer.gap(site))
    }

    fn report(&self) -> Report {
        let (mut report, costs, cpus) = (self.graph.outline(), self.costs(), self.tracer.totals());
        for line in &mut report.lines {
            let (time, cost) = (self.tracer.node_time(line.id as u16), costs.in_node(line.id as u16));
            line.count = time.visits;
            line.avg_ns = time.nanoseconds.saturating_sub(time.hits * cost) / time.visits.max(1);
            line.max_ns = time.longest.saturating_sub(time.hits_in_longest * cost).max(line.avg_ns);
        }
        let edge = |(from, to, count): (u16, Option<u16>, u64)| Edge {
            from: from.into(),
            to: to.map(u32::from),
            count,
        };
        report.edges = self.tracer.edges().into_iter().map(edge).collect();
        report.edges.sort_by_key(|edge| (edge.from, edge.to.is_none(), edge.to));
        report
            .lines
            .retain(|line| line.count > 0 || report.edges.iter().any(|edge| edge.to == Some(line.id)));
        if let Some(costliest) = report.lines.iter_mut().max_by_key(|line| line.total_ns()) {
            costliest.costliest = true;
        }
        report.calls = cpus.iter().map(|cpu| cpu.calls).sum();
        report.unfinished = report.calls.saturating_sub(cpus.iter().map(|cpu| cpu.returns).sum());
        report.lost = cpus.iter().map(|cpu| cpu.lost).sum();
        report.probe_cost_ns = costs.overall().unwrap_or(0);
        let most_hits = cpus.iter().map(|cpu| cpu.hits).max().unwrap_or(0);
        report.cpu_share =
            (most_hits * report.probe_cost_ns) as f64 / self.started.elapsed().as_nanos() as f64;
        report.refused = self.refused.iter().map(|(&index, cause)| self.refusal(index, cause)).collect();
        report
    }

    fn refusal(&self, index: usize, cause: &str) -> Refusal {
        let graph = &self.graph;
        let place = |index: usize| graph.function.offset_text(graph.instructions()[index].address);
        let block = graph.blocks.iter().find(|block| block.contains(&index)).cloned().unwrap_or_default();
        let stands_in = |(other, site): &(&usize, &Site)| {
            site.node.is_some() && site.node == graph.labels[index] && (**other > index || site.is_entry)
        };
        let moved_to = self.sites.range(block).find(stands_in).map(|(&other, _)| place(other));
        Refusal { place: place(index), cause: cause.to_owned(), moved_to }
    }
}

impl Hook for Probes {
    fn traps(&self) -> (Trap, u32) {
        (if self.graph.function.file.is_some() { Trap::Uprobe } else { Trap::KprobeInside }, 1)
    }

    fn measured_cost(&self) -> Option<Duration> {
        self.costs().overall().map(Duration::from_nanos)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.tracer.totals().iter().map(|cpu| cpu.hits).collect()
    }

    /// A probe that is refused moves on to the next instruction of its line, until all are taken.
    fn attach(&mut self) -> Result<()> {
        while !self.finished {
            let chosen = sites::choose(&self.graph, &self.refused.keys().copied().collect());
            self.sites = chosen.map_err(|error| match self.refused.values().next() {
                Some(cause) => anyhow::anyhow!("{error}: {cause}"),
                None => error,
            })?;
            let refused = self.tracer.attach(&self.sites.values().copied().collect::<Vec<_>>());
            if refused.is_empty() {
                self.tracer.start();
                break;
            }
            self.refused.extend(refused.iter().map(|(site, error)| (site.index.into(), cause(error))));
        }
        Ok(())
    }

    fn detach(&mut self) {
        self.tracer.stop();
        self.tracer.detach();
    }

    /// The counts are reported as they were seen, so that they balance.
    fn settle(&mut self, _scale: f64) {}
}
