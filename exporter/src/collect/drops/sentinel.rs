//! Notices, between readings, the losses that the tracepoint does not see.

use std::collections::BTreeMap;

use super::{
    counters::{COUNTED, Counted},
    read::{
        namespace::{Namespace, NetFiles},
        namespaces::Namespaces,
    },
    reading::Protocol,
};
use crate::host::Host;

/// The namespaces that one look takes, for each CPU and at least.
const NAMESPACES_OF_A_CPU: usize = 2;
const LEAST_NAMESPACES: usize = 8;

/// Reads a few counters of each network namespace in turn.
#[derive(Default)]
pub struct Sentinel {
    /// By inode.
    seen: BTreeMap<u64, Seen>,
    /// The inode at which the next look begins.
    next: u64,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    sum: u64,
    /// The last look at which it had not grown; 0 before the first.
    calm_at: u64,
    is_growing: bool,
}

impl Sentinel {
    /// Whether a counter has begun to grow. If every drop `is_traced`, only those of full listeners are read.
    pub fn look(&mut self, host: &Host, namespaces: &Namespaces, is_traced: bool, now: u64) -> bool {
        let scan = namespaces.current();
        let most = (NAMESPACES_OF_A_CPU * pilotlight_bpf::kernel::possible_cpus()).max(LEAST_NAMESPACES);
        // A namespace without a process has no reader.
        let others = scan.found.range(self.next..).chain(scan.found.range(..self.next));
        let mut others = others.map(|(_, namespace)| namespace).filter(|namespace| namespace.is_inhabited());
        let mut has_begun = false;
        for namespace in others.by_ref().take(most).chain([&namespaces.node]) {
            let Some(sum) = losses_in(host, namespace, is_traced) else { continue };
            let seen = self.seen.entry(namespace.inode).or_default();
            let is_growing = sum > seen.sum;
            has_begun |= is_growing && !seen.is_growing;
            *seen = Seen { sum, calm_at: if is_growing { seen.calm_at } else { now }, is_growing };
        }
        self.next = others.next().map_or(0, |namespace| namespace.inode);
        self.seen.retain(|inode, _| *inode == namespaces.node.inode || scan.found.contains_key(inode));
        has_begun
    }

    /// Whether a namespace's counters stood still at the look at `time`.
    pub fn was_calm(&self, inode: u64, time: u64) -> bool {
        self.seen.get(&inode).is_some_and(|seen| seen.calm_at >= time)
    }
}

fn losses_in(host: &Host, namespace: &Namespace, is_traced: bool) -> Option<u64> {
    let is_wanted = |own: &&Counted| !own.is_traced || (!is_traced && own.socket == Some(Protocol::Udp));
    let read = |files: NetFiles| {
        let (mut texts, mut sum) = (BTreeMap::new(), 0);
        for counted in COUNTED.iter().filter(is_wanted) {
            for &name in counted.files {
                sum += counted
                    .total_in(texts.entry(name).or_insert_with(|| files.read(name).unwrap_or_default()));
            }
        }
        sum
    };
    namespace.visit(host, read).ok()
}
