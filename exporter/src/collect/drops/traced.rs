//! Drops as the `kfree_skb` tracepoint reports them.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use pilotlight_bpf::drops::{DropTracer, SiteKey, Tracepoint};

use super::{
    namespaces::Namespaces,
    sites::{Namer, Site},
};
use crate::{
    collect::{
        Context,
        budget::{Budgeted, Hook, Tally, Trap},
        stacks::{Source, Trigger},
    },
    model::Metrics,
};

/// A site that has dropped nothing for this long gives up its room in the kernel's table.
const IDLE: Duration = Duration::from_secs(60);

/// The program, attached under the budget.
pub struct Traced {
    hook: Budgeted<Counting>,
    _stacks: Option<Source>,
    pub namer: Arc<Namer>,
    sites_read: u64,
}

struct Counting {
    tracer: DropTracer,
    sites: HashMap<SiteKey, Progress>,
}

struct Progress {
    tally: Tally,
    /// The part of the estimate that has been passed on.
    reported: f64,
    last_drop: Instant,
    site: Option<Site>,
}

impl Default for Progress {
    fn default() -> Self {
        Self { tally: Tally::default(), reported: 0.0, last_drop: Instant::now(), site: None }
    }
}

impl Hook for Counting {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.tracer.calls_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.tracer.attach()
    }

    fn detach(&mut self) {
        self.tracer.detach();
    }

    fn settle(&mut self, scale: f64) {
        for (key, raw) in self.tracer.counts() {
            self.sites.entry(key).or_default().tally.settle(raw, scale);
        }
    }
}

impl Counting {
    fn take_new(&mut self, scale: f64, namer: &Namer) -> Vec<(Site, f64)> {
        self.tracer.recycle();
        let (counts, read) = (self.tracer.counts(), Instant::now());
        let mut new = Vec::new();
        for (key, raw) in counts {
            let progress = self.sites.entry(key).or_default();
            let packets = progress.tally.read(raw, scale) - progress.reported;
            if packets > 0.0 {
                (progress.reported, progress.last_drop) = (progress.reported + packets, read);
                progress.rename(namer.site(&key, read));
                new.extend(progress.site.clone().map(|site| (site, packets)));
            } else if progress.last_drop.elapsed() > IDLE {
                self.tracer.remove(&key, raw);
                self.sites.remove(&key);
            }
        }
        new
    }
}

impl Progress {
    /// A class may be reloaded and a pod's name found late, but a victim that is gone keeps its names.
    fn rename(&mut self, site: Option<Site>) {
        let has_pod = |site: &Site| site.location.as_ref().is_some_and(|location| !location.pod.is_empty());
        self.site = match (self.site.take(), site) {
            (Some(old), Some(new)) if has_pod(&old) || !has_pod(&new) => {
                Some(Site { location: old.location, ..new })
            }
            (old, new) => new.or(old),
        };
    }
}

impl Traced {
    /// Loads and attaches the program; `None` if this kernel has no drop reasons.
    pub fn start(
        context: &Context,
        namespaces: &Arc<Mutex<Namespaces>>,
        with_stacks: bool,
    ) -> Result<Option<Self>> {
        let Some(tracepoint) = Tracepoint::discover()? else { return Ok(None) };
        let namer = Arc::new(Namer::new(tracepoint.reasons.clone(), Arc::clone(namespaces)));
        let stacks = with_stacks.then(|| {
            let namer = Arc::clone(&namer);
            context.stacks.register(
                super::PROFILE,
                Trigger::Event,
                Some(Box::new(move |drop, labels| namer.describe(drop, labels))),
            )
        });
        let host = namespaces.lock().host.inode as u32;
        let tracer =
            DropTracer::load(&context.bpf, &tracepoint, host, stacks.as_ref().map_or(0, Source::id))?;
        let directory = tracer.directory()?;
        namer.directory.get_or_init(|| directory);
        let hook = context.budget.add("drops", "kfree_skb", Counting { tracer, sites: HashMap::new() })?;
        Ok(Some(Self { hook, _stacks: stacks, namer, sites_read: 0 }))
    }

    /// The packets dropped at each site since the last call.
    pub fn take_new(&mut self) -> Vec<(Site, f64)> {
        self.hook.with(|hook, scale| {
            self.sites_read = hook.tracer.sites_added();
            hook.take_new(scale, &self.namer)
        })
    }

    /// Whether a site has appeared since the last [`Self::take_new`].
    pub fn has_new_sites(&self) -> bool {
        self.hook.with(|hook, _| hook.tracer.sites_added()) != self.sites_read
    }

    /// Allows the next second's stacks.
    pub fn renew_stack_quota(&self, stacks: u32) {
        let coverage = self.coverage();
        let scale = if coverage > 0.0 { 1.0 / coverage } else { 1.0 };
        self.hook.with(|hook, _| hook.tracer.renew_stack_quota(stacks, scale));
    }

    /// The share of drops that are seen now.
    pub fn coverage(&self) -> f64 {
        self.hook.coverage()
    }

    /// Adds what could not be counted.
    pub fn losses(&self, out: &mut Metrics) {
        let (uncounted, skipped) = self.hook.with(|hook, _| (hook.tracer.uncounted(), hook.tracer.skipped()));
        out.lost("drops", "table_full", uncounted);
        out.lost("drops", "nested", skipped);
    }

    /// The kernel memory of its maps.
    pub fn map_bytes(&self) -> u64 {
        self.hook.with(|hook, _| hook.tracer.map_bytes())
    }
}
