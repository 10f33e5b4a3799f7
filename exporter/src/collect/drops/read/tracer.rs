//! Drops as the `kfree_skb` tracepoint reports them.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Result;
use pilotlight_bpf::drops::{DropProgram, Options, ReasonFacts, SiteKey, SiteTotals, Tracepoint};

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
            classify::{Cause, Classes, Direction, NETFILTER},
            reading::{Amount, Site, SiteCount, TracedCounts},
            renames,
        },
        stacks::Source,
    },
    model::SECOND,
};

/// A site that has dropped nothing for this long gives up its slot in the kernel's table.
const IDLE: u64 = 60 * SECOND;
/// One that drops again after this long has begun anew.
const PAUSE: u64 = 4 * SECOND;
/// The size of that table, and its size if drops are split further.
const SITES: [u32; 2] = [2048, 16384];

/// How much the program notes of each drop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Detail {
    pub stacks: bool,
    /// For every drop. A loss at a socket always has its port.
    pub ports: bool,
    pub peers: bool,
}

/// The program, loaded and not yet attached.
pub struct LoadedTracer {
    program: DropProgram,
    resolver: SiteResolver,
    detail: Detail,
    source: Option<Source>,
}

/// The program, attached under the budget.
pub struct Tracer {
    hook: Budgeted<Counting>,
    resolver: SiteResolver,
    pub detail: Detail,
    _source: Option<Source>,
    loaded: u64,
    /// Those of the kernel itself.
    pub reasons: Arc<BTreeSet<String>>,
    sites: HashMap<SiteKey, Followed>,
    last_id: u64,
    /// How many sites the kernel had added when they were last read.
    sites_added: u64,
    /// The program's calls at the last tick.
    calls: u64,
}

struct Counting {
    program: DropProgram,
    /// Empty until the budget steps in.
    tallies: HashMap<SiteKey, Tally>,
}

struct Followed {
    /// `None` if it has no drops of its own.
    count: Option<SiteCount>,
    /// The packets that were seen, and that were estimated.
    totals: (u64, f64),
    /// When it was first seen to grow after a pause, and when last.
    first_drop: u64,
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
        for site in self.program.sites().into_iter().flatten() {
            self.tallies.entry(site.key).or_default().settle(site.packets, scale);
        }
    }
}

fn describe(reason: &str) -> ReasonFacts {
    let cause = Cause::new(reason, "", Direction::Unknown, &Classes::new());
    ReasonFacts {
        is_socket_loss: cause.is_socket_loss(),
        is_received: cause.direction == Direction::Rx,
        is_netfilters: reason == NETFILTER,
        depends_on_device: renames::depends_on_device(reason),
    }
}

impl LoadedTracer {
    /// `None` if this kernel has no drop reasons.
    pub fn load(context: &Context, namespaces: &Arc<Namespaces>, detail: Detail) -> Result<Option<Self>> {
        let Some(tracepoint) = Tracepoint::discover()? else { return Ok(None) };
        let resolver = SiteResolver::new(tracepoint.reasons.clone(), namespaces.clone());
        let pools = resolver.pools.clone();
        let source =
            detail.stacks.then(|| context.stacks.register_pooled(Box::new(move |[slot, ..]| pools.of(slot))));
        let options = Options {
            sites: SITES[usize::from(detail.ports || detail.peers)],
            stack_source: source.as_ref().map_or(0, Source::id),
            by_port: detail.ports,
            by_peer: detail.peers,
            describe: &describe,
        };
        Ok(Some(Self {
            program: DropProgram::load(&context.bpf, &tracepoint, &options)?,
            resolver,
            detail,
            source,
        }))
    }

    pub fn attach(self, context: &Context, stacks_per_second: u32) -> Result<Tracer> {
        let Self { program, resolver, detail, source } = self;
        program.set_stacks_per_second(stacks_per_second);
        Ok(Tracer {
            hook: context.budget.add("drops", "kfree_skb", Counting { program, tallies: HashMap::new() })?,
            reasons: Arc::new(resolver.reasons.values().cloned().collect()),
            resolver,
            detail,
            _source: source,
            loaded: context.host.clock.now(),
            sites: HashMap::new(),
            last_id: 0,
            sites_added: 0,
            calls: 0,
        })
    }
}

impl Tracer {
    pub fn set_stacks_per_second(&self, stacks: u32) {
        self.hook.with(|hook, _| hook.program.set_stacks_per_second(stacks));
    }

    /// Whether a site has yet to be named.
    pub fn has_new_sites(&self) -> bool {
        self.hook.with(|hook, _| hook.program.sites_added()) != self.sites_added
    }

    /// Names new sites, while their namespaces are likely to exist. Returns the sites that have begun to drop
    /// packets since the last call or reading: new ones, and those that had paused.
    pub fn tick(&mut self, now: u64, failures: &mut Failures) -> Vec<Arc<Site>> {
        let calls = self.hook.with(|hook, _| hook.program.calls_by_cpu()).iter().sum();
        if std::mem::replace(&mut self.calls, calls) == calls {
            return Vec::new();
        }
        self.follow(now, None, failures);
        let begun = self.sites.values().filter(|followed| followed.first_drop == now);
        begun.filter_map(|followed| Some(followed.count.as_ref()?.site.clone())).collect()
    }

    /// The counts so far. A site is in at least one reading after its last drop.
    pub fn read(&mut self, now: u64, failures: &mut Failures) -> TracedCounts {
        let sites = self.follow(now, Some(IDLE), failures);
        let (table_full, nested) =
            self.hook.with(|hook, _| (hook.program.uncounted(), hook.program.skipped()));
        let (loaded, reasons, coverage) = (self.loaded, self.reasons.clone(), self.hook.coverage());
        let estimated = self.hook.estimated().as_nanos() as u64;
        TracedCounts { loaded, reasons, coverage, estimated, sites, table_full, nested }
    }

    /// Whether a site, and those like it, dropped nothing just before `time`.
    pub fn has_begun_after(&self, site: &Site, time: u64) -> bool {
        let is_like =
            |own: &Site| (&own.function, own.inode(), own.port) == (&site.function, site.inode(), site.port);
        let mut alike =
            self.sites.values().filter(|own| own.count.as_ref().is_some_and(|count| is_like(&count.site)));
        alike.all(|own| own.first_drop > time || own.last_drop + PAUSE < time)
    }

    /// Whether it is attached all the time now.
    pub fn sees_all(&self) -> bool {
        self.hook.coverage() >= 1.0
    }

    pub fn was_limited(&self) -> bool {
        self.hook.was_limited()
    }

    /// The kernel memory of its maps.
    pub fn map_bytes(&self) -> u64 {
        self.hook.with(|hook, _| hook.program.map_bytes())
    }

    /// Brings the sites up to date and returns them, those that it removes after `idle` included.
    fn follow(&mut self, now: u64, idle: Option<u64>, failures: &mut Failures) -> Vec<SiteCount> {
        let (mut grown, mut removed) = (Vec::<(SiteTotals, f64)>::new(), Vec::new());
        self.hook.with(|hook, scale| {
            self.sites_added = hook.program.sites_added();
            failures.check(Failure::Sites, hook.program.recycle());
            let sites = hook.program.rename_sites().and_then(|()| hook.program.sites());
            for site in failures.check(Failure::Sites, sites).unwrap_or_default() {
                let estimate =
                    hook.tallies.get(&site.key).copied().unwrap_or_default().read(site.packets, scale);
                let known = self.sites.get_mut(&site.key).and_then(|known| known.count.as_mut());
                if let Some(count) = known.filter(|own| own.site.has_ended != site.names.netns_has_ended()) {
                    Arc::make_mut(&mut count.site).has_ended = site.names.netns_has_ended();
                }
                let has_stood_still =
                    |known: &&Followed| site.packets == known.totals.0 && estimate <= known.totals.1;
                match self.sites.get(&site.key).filter(has_stood_still) {
                    None => grown.push((site, estimate)),
                    Some(known) if idle.is_some_and(|idle| now - known.last_drop > idle) => {
                        if failures.check(Failure::Sites, hook.program.remove(&site)).is_some() {
                            hook.tallies.remove(&site.key);
                            self.resolver.pools.forget(site.names.slot);
                            removed.extend(self.sites.remove(&site.key).and_then(|known| known.count));
                        }
                    }
                    Some(_) => {}
                }
            }
        });
        // Naming may scan /proc or load BTF, which the budget must not have to wait for.
        for (totals, estimate) in grown {
            let known = self.sites.remove(&totals.key);
            let unpaused = known.as_ref().filter(|known| now - known.last_drop <= PAUSE);
            let (first_drop, known) =
                (unpaused.map_or(now, |known| known.first_drop), known.and_then(|known| known.count));
            self.last_id += u64::from(known.is_none());
            let id = known.as_ref().map_or(self.last_id, |known| known.id);
            let site = self.resolver.site(&totals, known.as_ref().map(|known| &*known.site), now);
            let seen = Amount { packets: totals.packets, buffers: totals.buffers };
            let count = site.map(|site| SiteCount { id, site: Arc::new(site), seen, estimate });
            self.sites.insert(
                totals.key,
                Followed { count, totals: (seen.packets, estimate), first_drop, last_drop: now },
            );
        }
        let mut sites: Vec<_> =
            self.sites.values().filter_map(|followed| followed.count.clone()).chain(removed).collect();
        sites.sort_unstable_by_key(|count| count.id);
        sites
    }
}
