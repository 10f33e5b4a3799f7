//! Drops as the `kfree_skb` tracepoint reports them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use pilotlight_bpf::drops::{DropProgram, SiteKey, SiteNames, Tracepoint};

use super::{
    failures::{Failure, Failures},
    namespaces::Namespaces,
    sites::SiteResolver,
};
use crate::{
    collect::{
        Context,
        budget::{Budgeted, Hook, Tally, Trap},
        drops::{
            classify::Classes,
            location::DropLocation,
            reading::{Site, SiteCount, TracedCounts},
            stacks::DropStacks,
        },
    },
    model::SECOND,
};

/// A site that has dropped nothing for this long gives up its slot in the kernel's table.
const IDLE: u64 = 60 * SECOND;
/// A new site is named within this time, while its namespace is likely to exist.
const NAMING: Duration = Duration::from_secs(2);
/// How often the budget may change the coverage, which the weights of stacks have to follow.
const REWEIGHING: Duration = Duration::from_secs(1);

/// The program, loaded and not yet attached.
pub struct LoadedTracer {
    program: DropProgram,
    resolver: Arc<SiteResolver>,
    stacks: Option<DropStacks>,
}

/// The program, attached under the budget.
pub struct Tracer {
    hook: Budgeted<Counting>,
    pub resolver: Arc<SiteResolver>,
    stacks: Option<DropStacks>,
    loaded: u64,
    reasons: Arc<BTreeSet<String>>,
    sites: HashMap<SiteKey, Followed>,
    last_id: u64,
    /// How many sites the kernel had added when they were last read.
    sites_added: u64,
}

struct Counting {
    program: DropProgram,
    /// Empty until the budget steps in.
    tallies: HashMap<SiteKey, Tally>,
}

struct Followed {
    count: SiteCount,
    last_drop: u64,
}

impl Hook for Counting {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.program.calls_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.program.attach()
    }

    fn detach(&mut self) {
        self.program.detach();
    }

    fn settle(&mut self, scale: f64) {
        // If the sites cannot be listed, the next reading reports that.
        for (key, _, packets) in self.program.sites().into_iter().flatten() {
            self.tallies.entry(key).or_default().settle(packets, scale);
        }
    }
}

impl Counting {
    /// Each site's packets, scaled up for the time that the program was detached.
    fn estimates(&self, scale: f64) -> Result<Vec<(SiteKey, SiteNames, u64, f64)>> {
        let tally = |key: &SiteKey| self.tallies.get(key).copied().unwrap_or_default();
        let sites = self.program.sites()?.into_iter();
        Ok(sites.map(|(key, names, seen)| (key, names, seen, tally(&key).read(seen, scale))).collect())
    }
}

impl LoadedTracer {
    /// `None` if this kernel has no drop reasons.
    pub fn load(context: &Context, namespaces: &Arc<Namespaces>, with_stacks: bool) -> Result<Option<Self>> {
        let Some(tracepoint) = Tracepoint::discover()? else { return Ok(None) };
        let resolver = Arc::new(SiteResolver::new(tracepoint.reasons.clone(), namespaces.clone()));
        let stacks = with_stacks.then(|| DropStacks::register(context, resolver.clone()));
        let program =
            DropProgram::load(&context.bpf, &tracepoint, stacks.as_ref().map_or(0, DropStacks::id))?;
        if let Some(stacks) = &stacks {
            stacks.set_directory(program.directory()?);
        }
        Ok(Some(Self { program, resolver, stacks }))
    }

    pub fn attach(self, context: &Context) -> Result<Tracer> {
        let Self { program, resolver, stacks } = self;
        Ok(Tracer {
            hook: context.budget.add("drops", "kfree_skb", Counting { program, tallies: HashMap::new() })?,
            reasons: Arc::new(resolver.reasons().into_iter().collect()),
            resolver,
            stacks,
            loaded: context.host.clock.now(),
            sites: HashMap::new(),
            last_id: 0,
            sites_added: 0,
        })
    }
}

impl Tracer {
    pub fn has_stacks(&self) -> bool {
        self.stacks.is_some()
    }

    /// Sets how many stacks are taken, and the classes that label them.
    pub fn configure_stacks(&self, per_second: u32, classes: &Classes) {
        if let Some(stacks) = &self.stacks {
            stacks.set_classes(classes);
            self.hook.with(|hook, _| hook.program.set_stacks_per_second(per_second));
        }
    }

    /// Names new sites and keeps the weights of stacks true. Says how soon to do so again.
    pub fn tick(&mut self, now: u64, failures: &mut Failures) -> Duration {
        let coverage = self.hook.coverage();
        let sites_added = self.hook.with(|hook, _| {
            hook.program.set_stack_weight(if coverage > 0.0 { 1.0 / coverage } else { 1.0 });
            hook.program.sites_added()
        });
        if sites_added != self.sites_added {
            self.follow(now, None, failures);
        }
        if coverage < 1.0 && self.has_stacks() { REWEIGHING } else { NAMING }
    }

    /// The counts so far. A site is in at least one reading after its last drop.
    pub fn read(&mut self, now: u64, failures: &mut Failures) -> TracedCounts {
        let sites = self.follow(now, Some(IDLE), failures);
        let (table_full, nested) =
            self.hook.with(|hook, _| (hook.program.uncounted(), hook.program.skipped()));
        let (loaded, reasons, coverage) = (self.loaded, self.reasons.clone(), self.hook.coverage());
        TracedCounts { loaded, reasons, coverage, sites, table_full, nested }
    }

    /// The kernel memory of its maps.
    pub fn map_bytes(&self) -> u64 {
        self.hook.with(|hook, _| hook.program.map_bytes())
    }

    /// Brings the sites up to date and returns them, those that it removes after `idle` included.
    fn follow(&mut self, now: u64, idle: Option<u64>, failures: &mut Failures) -> Vec<SiteCount> {
        let (mut grown, mut removed) = (Vec::new(), Vec::new());
        self.hook.with(|hook, scale| {
            failures.check(Failure::Sites, hook.program.recycle());
            self.sites_added = hook.program.sites_added();
            let estimates = failures.check(Failure::Sites, hook.estimates(scale));
            for (key, names, seen, packets) in estimates.unwrap_or_default() {
                match self.sites.get(&key).filter(|known| packets <= known.count.packets) {
                    None => grown.push((key, names, packets)),
                    Some(known) if idle.is_some_and(|idle| now - known.last_drop > idle) => {
                        if failures.check(Failure::Sites, hook.program.remove(&key, &names, seen)).is_some() {
                            hook.tallies.remove(&key);
                            removed.extend(self.sites.remove(&key).map(|known| known.count));
                        }
                    }
                    Some(_) => {}
                }
            }
        });
        // Naming may scan /proc or load BTF, which the budget must not have to wait for.
        for (key, names, packets) in grown {
            let known = self.sites.remove(&key).map(|known| known.count);
            self.last_id += u64::from(known.is_none());
            let id = known.as_ref().map_or(self.last_id, |known| known.id);
            let location =
                self.locate(&key, &names, known.and_then(|known| known.site.location.clone()), now);
            let site = Arc::new(Site { location, ..self.resolver.site(&key, &names, now) });
            self.sites.insert(key, Followed { count: SiteCount { id, site, packets }, last_drop: now });
        }
        self.sites.values().map(|followed| followed.count.clone()).chain(removed).collect()
    }

    /// A pod's name may be found late, but a victim that is gone keeps its names.
    fn locate(
        &self,
        key: &SiteKey,
        names: &SiteNames,
        known: Option<DropLocation>,
        now: u64,
    ) -> Option<DropLocation> {
        let find = || self.resolver.victim(key, names, now).map(|(location, _)| location);
        match known {
            Some(known) if known.pod.is_empty() => find().filter(|new| !new.pod.is_empty()).or(Some(known)),
            known => known.or_else(find),
        }
    }
}
