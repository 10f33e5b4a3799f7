//! One run of the probes, under the budget.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use pilotlight_bpf::{
    lines::{Location, Site, Tracer},
    probe::Scope,
};

use super::{Graph, cost::Costs, function::ProgramFile, sites};
use crate::{
    binary::FileId,
    collect::{
        Context,
        breakpoints::{Guard, Leased, guard_interval},
        budget::{Budgeted, Hook, Trap},
    },
    model::lines::{Edge, Refusal, Report},
};

/// The kernel's own code for an instruction that uprobes do not support.
const ENOTSUPP: i32 = 524;

/// A function whose lines are being timed. Dropping it removes the probes.
pub struct Session {
    probes: Budgeted<Probes>,
    context: Arc<Context>,
    /// That of a program or library, for as long as it has breakpoints.
    guard: Option<Guard>,
    /// The guard's warnings that have been logged.
    warned: Vec<String>,
}

struct Probes {
    tracer: Tracer,
    graph: Graph,
    sites: BTreeMap<usize, Site>,
    scope: Scope,
    /// By instruction, why the kernel would put no probe there.
    refused: BTreeMap<usize, String>,
    started: Instant,
    is_attached: bool,
    /// Once it is set, the budget may not attach again.
    finished: bool,
}

impl Session {
    /// Attaches the probes.
    pub fn start(context: &Arc<Context>, graph: Graph) -> Result<Self> {
        let function = &graph.function;
        let mut guard = function.file.as_ref().map(|file| guard(context, file)).transpose()?;
        let scope = guard.as_mut().map_or(Scope::Everywhere, |guard| guard.scope(context));
        let location = match &guard {
            Some(guard) => Location::File {
                file: guard.file.descriptor()?,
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
            scope,
            is_attached: false,
            refused: BTreeMap::new(),
            started,
            finished: false,
        };
        let probes = context.budget.add("lines", &name, probes)?;
        Ok(Self { probes, context: context.clone(), guard, warned: Vec::new() })
    }

    /// Keeps the breakpoints where they are wanted and harmless, and says how soon to do so again.
    pub fn tick(&mut self) -> Option<Duration> {
        let guard = self.guard.as_mut()?;
        let offsets: Vec<_> =
            self.probes.with(|probes, _| probes.sites.values().map(|site| site.address).collect());
        let rewritten = guard
            .file
            .intact()
            .is_none()
            .then(|| "the file is being rewritten or does not answer, so timing stops".into());
        let harm = guard.casualty(&self.context, &offsets).or(rewritten).or_else(|| {
            let scope = guard.scope(&self.context);
            self.probes.with(|probes, _| probes.set_scope(scope)).err().map(|error| format!("{error:#}"))
        });
        for warning in guard.warnings() {
            if !self.warned.contains(&warning) {
                tracing::warn!("{warning}");
                self.warned.push(warning);
            }
        }
        let Some(cause) = harm else { return Some(guard_interval(true)) };
        self.probes.with(|probes, _| {
            probes.finished = true;
            probes.detach();
        });
        tracing::error!("{cause}");
        self.guard = None;
        None
    }

    /// The number of probes.
    pub fn probes(&self) -> usize {
        self.probes.with(|probes, _| probes.sites.len())
    }

    /// Stops counting, and reports the lines that ran.
    pub fn finish(&self) -> Report {
        let report = self.probes.with(|probes, _| {
            probes.finished = true;
            probes.tracer.stop();
            probes.report()
        });
        Report { limited: self.probes.was_limited(), ..report }
    }
}

fn guard(context: &Context, file: &ProgramFile) -> Result<Guard> {
    let leased = Leased::take(&file.located)
        .context("cannot keep writers away from the file; is it being written?")?;
    let is_same = leased.intact().is_some_and(|now| Some(FileId::from(&now)) == file.elf.source.id());
    ensure!(is_same, "the file has changed since it was read; try again");
    Guard::new(context, leased, &file.elf, file.copies_its_code)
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
    fn set_scope(&mut self, scope: Scope) -> Result<()> {
        let is_new = std::mem::replace(&mut self.scope, scope) != self.scope;
        if is_new && self.is_attached { self.attach() } else { Ok(()) }
    }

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
        self.is_attached = true;
        while !self.finished {
            let chosen = sites::choose(&self.graph, &self.refused.keys().copied().collect());
            self.sites = chosen.map_err(|error| match self.refused.values().next() {
                Some(cause) => anyhow::anyhow!("{error}: {cause}"),
                None => error,
            })?;
            let refused = self.tracer.attach(&self.sites.values().copied().collect::<Vec<_>>(), &self.scope);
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
        self.is_attached = false;
    }

    /// The counts are reported as they were seen, so that they balance.
    fn settle(&mut self, _scale: f64) {}
}
