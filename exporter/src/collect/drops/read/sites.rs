//! Puts names to the sites of drops.

use std::{collections::BTreeMap, sync::Arc};

use pilotlight_bpf::drops::{SiteTotals, module_reasons};

use super::namespaces::{Namespaces, VictimIds};
use crate::{
    collect::drops::{
        classify::Direction,
        location::Victim,
        reading::{Protocol, Site},
        renames::{Hints, rename},
        stacks::SitePools,
    },
    model::{SECOND, text::printable},
};

/// Reading the modules' BTF is slow, so a reason that it does not name asks again only this often.
const REREAD_MODULES: u64 = 600 * SECOND;

/// Turns the kernel's keys into [`Site`]s.
pub struct SiteResolver {
    namespaces: Arc<Namespaces>,
    pub pools: Arc<SitePools>,
    /// By number.
    pub reasons: BTreeMap<u32, String>,
    modules_due: u64,
}

impl SiteResolver {
    /// `reasons` are those of the kernel itself.
    pub fn new(reasons: BTreeMap<u32, String>, namespaces: Arc<Namespaces>) -> Self {
        Self { namespaces, pools: Arc::default(), reasons, modules_due: 0 }
    }

    /// A site that exists `now`; `None` if it has no drops of its own. `known` is what it was last time.
    pub fn site(&mut self, totals: &SiteTotals, known: Option<&Site>, now: u64) -> Option<Site> {
        let SiteTotals { key, names, .. } = totals;
        // Leave out the module, and what the compiler appends, such as `.isra.0`.
        let function = printable(&names.function).split([' ', '.']).next().unwrap_or_default().to_owned();
        // For code without a symbol the kernel prints its address, which must not be shown.
        let function = if function.starts_with("0x") { String::new() } else { function };
        let hints = Hints { is_device_down: key.is_device_down(), is_not_unicast: key.is_not_unicast() };
        Some(Site {
            reason: rename(&self.reason(key.reason, now), &function, hints)?.to_owned(),
            direction: match key.looked_received() {
                Some(true) => Direction::Rx,
                Some(false) => Direction::Tx,
                None => Direction::Unknown,
            },
            is_untracked: key.is_untracked(),
            victim: (!key.is_overflow())
                .then(|| self.victim(totals, known.and_then(|known| known.victim.as_ref()), now)),
            netns_cookie: key.netns,
            has_ended: names.netns_has_ended(),
            interface: key.ifindex,
            protocol: Protocol::of_function(&function).or(Protocol::numbered(key.protocol.into())),
            port: key.port,
            port_is_fixed: key.port != 0 && !names.port_may_be_ephemeral(),
            peer: names.peer(),
            stacks: Some(self.pools.of(names.slot)),
            function,
        })
    }

    /// A pod's name may be found late, but a victim that is gone keeps its names.
    fn victim(&self, SiteTotals { key, names, .. }: &SiteTotals, known: Option<&Victim>, now: u64) -> Victim {
        let ids = VictimIds {
            netns_inode: names.netns_inode.into(),
            netns_cookie: key.netns,
            netns_has_ended: names.netns_has_ended(),
            socket_cgroup: names.cgroup,
        };
        let found = self.namespaces.victim(ids, now);
        let is_better = |known: &Victim| {
            let (pod, found_pod) = (&known.location.pod, &found.location.pod);
            !found_pod.is_empty() && (pod.is_empty() || pod == found_pod)
        };
        known.filter(|known| !is_better(known)).unwrap_or(&found).at(&printable(&names.interface))
    }

    fn reason(&mut self, number: u32, now: u64) -> String {
        if !self.reasons.contains_key(&number) && self.modules_due <= now {
            self.reasons.extend(module_reasons());
            self.modules_due = now + REREAD_MODULES;
        }
        self.reasons.get(&number).cloned().unwrap_or_else(|| format!("UNKNOWN_{number}"))
    }
}
