//! Puts names to the sites of drops, for the metrics and for the stacks alike.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pilotlight_bpf::drops::{SiteDirectory, SiteKey, module_reasons};

use super::{
    classify::{Cause, Direction},
    namespaces::{DropLocation, Namespaces},
};
use crate::{
    collect::stacks::Occurrence,
    config::drops::Class,
    model::{Labels, text::printable},
};

/// Reading the modules' BTF is slow, so a reason that it does not name asks again only this often.
const REREAD_MODULES: Duration = Duration::from_secs(600);

/// One place in the kernel's code at which one victim's packets are dropped.
#[derive(Clone, Debug)]
pub struct Site {
    pub cause: Cause,
    pub function: String,
    /// `None` if the kernel's table was too full to tell victims apart.
    pub location: Option<DropLocation>,
}

/// The running kernel's reasons, and the configured classes.
struct Reasons {
    names: BTreeMap<u32, String>,
    classes: BTreeMap<String, Class>,
    modules_read: Option<Instant>,
}

/// Turns the kernel's keys into [`Site`]s.
pub struct Namer {
    reasons: Mutex<Reasons>,
    namespaces: Arc<Mutex<Namespaces>>,
    /// Set once the program is loaded, which is after its stacks have been given a source.
    pub directory: OnceLock<SiteDirectory>,
}

impl Reasons {
    fn name(&mut self, number: u32) -> String {
        if !self.names.contains_key(&number)
            && self.modules_read.is_none_or(|read| read.elapsed() > REREAD_MODULES)
        {
            self.names.extend(module_reasons());
            self.modules_read = Some(Instant::now());
        }
        self.names.get(&number).cloned().unwrap_or_else(|| format!("UNKNOWN_{number}"))
    }
}

impl Namer {
    /// A namer with the default classes.
    pub fn new(names: BTreeMap<u32, String>, namespaces: Arc<Mutex<Namespaces>>) -> Self {
        let reasons = Reasons { names, classes: BTreeMap::new(), modules_read: None };
        Self { reasons: Mutex::new(reasons), namespaces, directory: OnceLock::new() }
    }

    /// Replaces the classes that override the defaults.
    pub fn set_classes(&self, classes: &BTreeMap<String, Class>) {
        self.reasons.lock().classes.clone_from(classes);
    }

    /// The names of the reasons that this kernel gives.
    pub fn reasons(&self) -> Vec<String> {
        self.reasons.lock().names.values().cloned().collect()
    }

    /// Names a site that existed at `dropped_by`; `None` until the program is loaded.
    pub fn site(&self, key: &SiteKey, dropped_by: Instant) -> Option<Site> {
        let names = self.directory.get()?.names(key);
        // Leave out the module, and what the compiler appends, such as `.isra.0`.
        let function = printable(&names.function).split([' ', '.']).next().unwrap_or_default().to_owned();
        // For code without a symbol the kernel prints its address, which must not be shown.
        let function = if function.starts_with("0x") { String::new() } else { function };
        let seen = match key.looked_received() {
            Some(true) => Direction::Rx,
            Some(false) => Direction::Tx,
            None => Direction::Unknown,
        };
        let mut reasons = self.reasons.lock();
        let cause = Cause::new(&reasons.name(key.reason), &function, seen, &reasons.classes);
        drop(reasons);
        let location = (!key.is_overflow()).then(|| {
            let victim =
                self.namespaces.lock().victim(names.netns_inode, key.netns, names.cgroup, dropped_by);
            victim.at(&printable(&names.interface))
        });
        Some(Site { cause, function, location })
    }

    /// Labels a drop's stack with its reason and victim, in place of the task that it interrupted.
    pub fn describe(&self, occurrence: &Occurrence, labels: &mut Labels) {
        let now = Instant::now();
        let dropped = occurrence.time.elapsed().ok().and_then(|age| now.checked_sub(age)).unwrap_or(now);
        let Some(Site { cause, location, .. }) = self.site(&SiteKey::of_stack(occurrence.detail), dropped)
        else {
            return;
        };
        let location = location.unwrap_or_default();
        let own = cause.labels();
        let kept = Labels::from([
            ("node", labels.get("node")),
            ("context", labels.get("context")),
            ("service_name", if location.pod.is_empty() { "kernel" } else { &location.pod }),
            // The root of a flame graph.
            ("comm", &format!("[{}]", cause.reason)),
            ("reason", &cause.reason),
            ("class", own.get("class")),
            ("direction", own.get("direction")),
            ("namespace", &location.namespace),
            ("pod", &location.pod),
        ]);
        *labels = kept;
    }
}
