//! Puts names to the sites of drops, for the metrics and for the stacks alike.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use pilotlight_bpf::drops::{SiteKey, SiteNames, module_reasons};

use super::namespaces::{Namespaces, VictimIds};
use crate::{
    collect::drops::{classify::Direction, location::DropLocation, reading::Site},
    model::{SECOND, Workload, text::printable},
};

/// Reading the modules' BTF is slow, so a reason that it does not name asks again only this often.
const REREAD_MODULES: u64 = 600 * SECOND;

/// Turns the kernel's keys into [`Site`]s, on any thread.
pub struct SiteResolver {
    namespaces: Arc<Namespaces>,
    /// By number. It is locked only to look one up or to add some.
    reasons: Mutex<BTreeMap<u32, String>>,
    modules_due: AtomicU64,
}

impl SiteResolver {
    /// `reasons` are those of the kernel itself.
    pub fn new(reasons: BTreeMap<u32, String>, namespaces: Arc<Namespaces>) -> Self {
        Self { namespaces, reasons: Mutex::new(reasons), modules_due: AtomicU64::new(0) }
    }

    /// The names of the reasons known so far.
    pub fn reasons(&self) -> Vec<String> {
        self.reasons.lock().values().cloned().collect()
    }

    /// A site that existed at `dropped_by`, without its location.
    pub fn site(&self, key: &SiteKey, names: &SiteNames, dropped_by: u64) -> Site {
        // Leave out the module, and what the compiler appends, such as `.isra.0`.
        let function = printable(&names.function).split([' ', '.']).next().unwrap_or_default().to_owned();
        // For code without a symbol the kernel prints its address, which must not be shown.
        let function = if function.starts_with("0x") { String::new() } else { function };
        let direction = match key.looked_received() {
            Some(true) => Direction::Rx,
            Some(false) => Direction::Tx,
            None => Direction::Unknown,
        };
        Site { reason: self.reason(key.reason, dropped_by), function, direction, location: None }
    }

    /// Its location and its victim; `None` if the kernel's table was too full to note them.
    pub fn victim(
        &self,
        key: &SiteKey,
        names: &SiteNames,
        dropped_by: u64,
    ) -> Option<(DropLocation, Arc<Workload>)> {
        let ids = VictimIds {
            netns_inode: names.netns_inode,
            netns_cookie: key.netns,
            socket_cgroup: names.cgroup,
        };
        let (location, workload) = (!key.is_overflow()).then(|| self.namespaces.victim(ids, dropped_by))?;
        Some((location.at(&printable(&names.interface)), workload))
    }

    fn reason(&self, number: u32, now: u64) -> String {
        let known = || self.reasons.lock().get(&number).cloned();
        let name = known().or_else(|| {
            if self.modules_due.load(Relaxed) <= now {
                let of_modules = module_reasons();
                self.reasons.lock().extend(of_modules);
                self.modules_due.store(now + REREAD_MODULES, Relaxed);
            }
            known()
        });
        name.unwrap_or_else(|| format!("UNKNOWN_{number}"))
    }
}
