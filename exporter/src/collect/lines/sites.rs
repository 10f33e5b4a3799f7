//! Where the probes go.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use anyhow::{Context, Result, ensure};
use pilotlight_bpf::lines::Site;

use super::Graph;
use crate::arch::Flow;

const MAX_SITES: usize = 2000;

/// The probes, by the number of their instruction, given the instructions that the kernel refused.
pub fn choose(graph: &Graph, refused: &BTreeSet<usize>) -> Result<BTreeMap<usize, Site>> {
    let (function, instructions) = (&graph.function, graph.instructions());
    let is_open = |index: &usize| function.takes_probe(&instructions[*index]) && !refused.contains(index);
    let (entry, entry_block) = entry_site(graph, refused)?;
    let mut sites = BTreeMap::from([(entry, Site { is_entry: true, ..Site::default() })]);

    let (arrivals, by_block) = (lines_on_arrival(graph), !graph.has_lines());
    for block in &graph.blocks {
        let mut current = arrivals.get(&instructions[block.start].address).copied().flatten();
        for index in block.clone().filter(|index| *index == entry || is_open(index)) {
            let label = graph.labels[index];
            if label.is_some() && (label != current || index == entry) {
                let site = sites.entry(index).or_default();
                (site.node, site.revisits, current) = (label, by_block, label);
            }
        }
    }
    let exits: BTreeSet<_> = function.code.exits().map(|exit| exit.address).collect();
    for index in graph.blocks.iter().map(|block| block.end - 1).filter(is_open) {
        let instruction = &instructions[index];
        if exits.contains(&instruction.address) {
            let site = sites.entry(index).or_default();
            site.is_exit = true;
            site.condition = instruction.flow.condition();
        } else if instruction.flow.target() == Some(function.entry()) {
            sites.entry(index).or_default().loops_to_entry = true;
        }
    }
    // Two probes with next to nothing between them show what a probe costs.
    if let Some(second) = (entry + 1..entry_block.end).find(is_open) {
        sites.entry(second).or_default();
    }
    ensure!(
        sites.len() <= MAX_SITES,
        "{} needs {} probes, and the most is {MAX_SITES}",
        function.name(),
        sites.len()
    );
    for (&index, site) in &mut sites {
        let address = instructions[index].address;
        let location = function.file.as_ref().map_or(Some(address), |file| file.elf.offset_of_code(address));
        (site.index, site.address) =
            (index as u16, location.context("the symbol does not lie in the file's code")?);
    }
    Ok(sites)
}

/// The instruction at which calls are seen to start, and its block. Nothing before it may move the
/// stack pointer.
fn entry_site(graph: &Graph, refused: &BTreeSet<usize>) -> Result<(usize, Range<usize>)> {
    let (function, instructions) = (&graph.function, graph.instructions());
    let block = graph.blocks.iter().find(|block| instructions[block.start].address == function.entry());
    let block = block.context("the function has no entry")?.clone();
    let first_real = block.clone().find(|&index| function.takes_probe(&instructions[index]));
    let very_first =
        Some(block.start).filter(|&index| function.file.is_none() || instructions[index].probeable);
    let usable = |index: &usize| !refused.contains(index) && graph.labels[*index].is_some();
    let entry = first_real.filter(usable).or(very_first.filter(usable));
    Ok((entry.with_context(|| format!("the start of {} cannot be probed", function.name()))?, block))
}

/// By address, the line that every known way into a block comes from, if there is one such line.
/// A block that goes on with that line needs no probe, so a loop within one line runs at full speed.
fn lines_on_arrival(graph: &Graph) -> BTreeMap<u64, Option<u16>> {
    let (instructions, mut arrivals) = (graph.instructions(), BTreeMap::new());
    if !graph.has_lines()
        || instructions.iter().any(|one| matches!(one.flow, Flow::Switch | Flow::IndirectJump))
    {
        return arrivals;
    }
    for block in &graph.blocks {
        let (last, label) = (&instructions[block.end - 1], graph.labels[block.end - 1]);
        for next in last.flow.target().into_iter().chain(last.flow.falls_through().then(|| last.end())) {
            arrivals.entry(next).and_modify(|line| *line = label.filter(|_| *line == label)).or_insert(label);
        }
    }
    arrivals
}
