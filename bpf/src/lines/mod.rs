//! Times the source lines or basic blocks, here called nodes, of one function.

mod unused_mapping;

use std::{collections::BTreeMap, os::fd::OwnedFd, process, thread, time::Duration};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use libbpf_rs::{Link, MapCore};

use self::unused_mapping::UnusedMapping;
use crate::{
    Instance, Shared,
    events::{per_cpu, total},
    probe::{
        attach::{self, KernelSite},
        scope::{HAS_UPROBE_MULTI, Scope, has_ended},
    },
};

skeleton!("lines");

/// The most calls that can be in progress at once, recursive ones included.
const MAX_FRAMES: u32 = 32_768;
const EDGES_PER_NODE: u32 = 8;
const NO_NODE: u16 = 0xffff;
const ALWAYS: u8 = 0xff;
/// How many milliseconds the calls in progress get to end before the probes go.
const DRAIN_MILLISECONDS: u32 = 20;

/// Where a function is.
pub enum Location {
    Kernel,
    /// A program or library; `goroutines` if it is Go code.
    File {
        file: OwnedFd,
        goroutines: bool,
    },
}

/// One probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    /// The address in the kernel, or the offset in the file.
    pub address: u64,
    /// The number of its instruction.
    pub index: u16,
    /// The node that runs from here on; `None` if the current one goes on.
    pub node: Option<u16>,
    /// Whether calls start here. The stack pointer must still be the caller's.
    pub is_entry: bool,
    /// Whether the instruction can leave the function.
    pub is_exit: bool,
    /// For an exit that is a conditional branch, what `regs_jump_is_taken` in `arch.h` takes.
    pub condition: Option<u8>,
    /// Whether a new visit starts even if the node is the current one.
    pub revisits: bool,
    /// Whether the instruction can jump back to the entry.
    pub loops_to_entry: bool,
}

impl Site {
    fn uprobe(&self) -> attach::Uprobe {
        attach::Uprobe { offset: self.address, semaphore: 0, cookie: self.cookie() }
    }

    fn cookie(&self) -> u64 {
        let flags = [self.is_entry, self.is_exit, self.revisits, self.loops_to_entry];
        let flags = flags.into_iter().rev().fold(0, |bits, flag| bits << 1 | u8::from(flag));
        let tail = u16::from_ne_bytes([flags, self.condition.unwrap_or(ALWAYS)]);
        bytemuck::cast([self.index, self.node.unwrap_or(NO_NODE), tail, 0])
    }
}

/// What one CPU has seen.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    /// Probes hit, by any task.
    pub hits: u64,
    pub calls: u64,
    pub returns: u64,
    /// Calls and edges that did not fit in their tables.
    pub lost: u64,
}

/// The finished visits of a node. The times include the probes' own.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct NodeTime {
    pub visits: u64,
    pub nanoseconds: u64,
    /// The probes hit during them.
    pub hits: u64,
    pub longest: u64,
    pub hits_in_longest: u64,
}

/// The time from a probe to the next one.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Gap {
    pub hits: u64,
    /// About the median, in nanoseconds.
    pub typical: u64,
}

/// The probes in one part of the scope.
#[derive(Default)]
struct Placed {
    batch: Option<Link>,
    singles: BTreeMap<Site, Link>,
    /// What they are all of.
    sites: Vec<Site>,
}

/// The probes of one function, and what they have counted.
pub struct Tracer {
    placed: BTreeMap<Option<u32>, Placed>,
    instance: Instance<skel::LinesSkel<'static>>,
    location: Location,
    _mapping: Option<UnusedMapping>,
}

impl Tracer {
    /// Loads the program for a function of so many instructions and nodes.
    pub fn load(shared: &Shared, location: Location, instructions: u16, nodes: u16) -> Result<Self> {
        let instance = Instance::load(skel::LinesSkelBuilder::default(), shared, |open| {
            let constants = open.maps.rodata_data.as_deref_mut().context("the program has no constants")?;
            constants.in_kernel = matches!(location, Location::Kernel);
            constants.in_goroutines = matches!(location, Location::File { goroutines: true, .. });
            open.progs.on_probes.set_autoload(!constants.in_kernel && *HAS_UPROBE_MULTI);
            open.maps.frames.set_max_entries(MAX_FRAMES)?;
            open.maps.site_gaps.set_max_entries(instructions.into())?;
            open.maps.node_times.set_max_entries(nodes.into())?;
            Ok(open.maps.edges.set_max_entries(u32::from(nodes) * EDGES_PER_NODE)?)
        })
        .context("cannot load the program that times lines")?;
        let mapping = match &location {
            Location::File { file, .. } => UnusedMapping::map(file)
                .inspect_err(|error| {
                    tracing::warn!(
                        "cannot map the file, so a probe that the kernel refuses may go unnoticed: {error}"
                    )
                })
                .ok(),
            Location::Kernel => None,
        };
        Ok(Self { placed: BTreeMap::new(), instance, location, _mapping: mapping })
    }

    /// Attaches these probes, in place of any before. Returns those that the kernel refuses, each with
    /// the cause.
    pub fn attach(&mut self, sites: &[Site], scope: &Scope) -> Vec<(Site, anyhow::Error)> {
        let mut parts = scope.parts();
        if *scope != Scope::Everywhere {
            // For the sake of the unused mapping.
            parts.insert(0, Some(process::id()));
        }
        self.placed.retain(|part, _| parts.contains(part));
        for part in parts {
            let mut placed = self.placed.remove(&part).unwrap_or_default();
            let refused =
                if placed.sites == sites { Vec::new() } else { self.place(&mut placed, part, sites) };
            self.placed.insert(part, placed);
            if !refused.is_empty() {
                return refused;
            }
        }
        Vec::new()
    }

    fn place(&self, placed: &mut Placed, part: Option<u32>, sites: &[Site]) -> Vec<(Site, anyhow::Error)> {
        let programs = &self.instance.progs;
        (placed.batch, placed.sites) = (None, sites.to_vec());
        if let (Location::File { file, .. }, true) = (&self.location, *HAS_UPROBE_MULTI) {
            let all: Vec<_> = sites.iter().map(|site| site.uprobe()).collect();
            // One by one they are slower to attach, but show which one is refused.
            placed.batch = attach::uprobes(&programs.on_probes, file, part, &all)
                .inspect_err(|error| tracing::debug!("attaching the uprobes one by one: {error:#}"))
                .ok();
        }
        let mut singly = if placed.batch.is_some() { Vec::new() } else { sites.to_vec() };
        placed.singles.retain(|site, _| singly.contains(site));
        // No call is to be seen to start before all its lines can be.
        singly.sort_by_key(|site| site.is_entry);
        let mut refused = Vec::new();
        for site in singly {
            let link = match &self.location {
                _ if placed.singles.contains_key(&site) => continue,
                Location::Kernel => {
                    attach::kprobe(&programs.on_probe, &KernelSite::Address(site.address), site.cookie())
                }
                Location::File { file, .. } => attach::uprobe(&programs.on_probe, file, part, site.uprobe()),
            };
            match link {
                Ok(link) => drop(placed.singles.insert(site, link)),
                Err(error) if has_ended(part, &error) => return Vec::new(),
                Err(error) => refused.push((site, error)),
            }
        }
        refused
    }

    /// Follows the calls that start from now on. All probes must be attached.
    pub fn start(&mut self) {
        if let Some(state) = self.instance.maps.bss_data.as_deref_mut() {
            state.admitting = true;
        }
    }

    /// Gives the calls in progress a moment to end, and follows none after that.
    pub fn stop(&mut self) {
        let Some(state) = self.instance.maps.bss_data.as_deref_mut().filter(|state| state.admitting) else {
            return;
        };
        state.admitting = false;
        for _ in 0..DRAIN_MILLISECONDS {
            thread::sleep(Duration::from_millis(1));
            if self.instance.maps.frames.keys().next().is_none() {
                break;
            }
        }
        if let Some(state) = self.instance.maps.bss_data.as_deref_mut() {
            state.epoch += 1;
        }
    }

    /// Removes all probes, and keeps the counts.
    pub fn detach(&mut self) {
        attach::close_together(std::mem::take(&mut self.placed));
    }

    /// The totals of each CPU.
    pub fn totals(&self) -> Vec<Totals> {
        per_cpu(&self.instance.maps.totals, &[0; 4])
    }

    /// The time of a node on all CPUs.
    pub fn node_time(&self, node: u16) -> NodeTime {
        let cpus = per_cpu(&self.instance.maps.node_times, &u32::from(node).to_ne_bytes());
        cpus.into_iter().fold(NodeTime::default(), |sum, cpu: NodeTime| NodeTime {
            visits: sum.visits + cpu.visits,
            nanoseconds: sum.nanoseconds + cpu.nanoseconds,
            hits: sum.hits + cpu.hits,
            ..if cpu.longest > sum.longest { cpu } else { sum }
        })
    }

    /// The gap after a probe, as the CPU that hit it most has seen it.
    pub fn gap(&self, site: &Site) -> Gap {
        let cpus: Vec<Gap> = per_cpu(&self.instance.maps.site_gaps, &u32::from(site.index).to_ne_bytes());
        let typical = cpus.iter().max_by_key(|cpu| cpu.hits).map_or(0, |cpu| cpu.typical);
        Gap { hits: cpus.iter().map(|cpu| cpu.hits).sum(), typical }
    }

    /// How often each node was followed by each other, or by a return.
    pub fn edges(&self) -> Vec<(u16, Option<u16>, u64)> {
        let edges = &self.instance.maps.edges;
        let edge = |key: Vec<u8>| {
            let pair: u32 = bytemuck::pod_read_unaligned(&key);
            ((pair >> 16) as u16, Some(pair as u16).filter(|&to| to != NO_NODE), total(edges, &key))
        };
        edges.keys().map(edge).collect()
    }
}
