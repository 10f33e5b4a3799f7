//! The profile of drops. The ledger gives it its counts and labels, and the program on `kfree_skb` its stacks.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::{PROFILE, dropped::Dropped};
use crate::model::{Counted, StackPool};

/// The stacks of each site, by its slot in the kernel's table. The thread that names stacks fills them.
#[derive(Default)]
pub struct SitePools(Mutex<HashMap<u64, Arc<StackPool>>>);

impl SitePools {
    pub fn of(&self, slot: u64) -> Arc<StackPool> {
        self.0.lock().entry(slot).or_default().clone()
    }

    pub fn forget(&self, slot: u64) {
        self.0.lock().remove(&slot);
    }
}

/// A drop belongs to its victim, and not to the task that it interrupted.
pub fn counted(dropped: &Dropped, node: &str) -> Counted {
    let workload = dropped.victim.as_ref().map(|victim| victim.workload.clone()).unwrap_or_default();
    // The pod is that of the metric, whoever holds the socket.
    let mut labels = workload.labels(if workload.pod.is_empty() { "kernel" } else { &workload.pod });
    labels.extend([("namespace", ""), ("pod", "")].into_iter().chain(dropped.labels().iter()));
    labels.extend([("node", node), ("overflow", if dropped.is_overflow { "true" } else { "" })]);
    let socket = dropped.socket.as_ref().map(|socket| {
        let port = socket.port.map(|port| format!(":{port}")).unwrap_or_default();
        format!("[{}]", format!("{}{port} {}", socket.protocol.name(), labels.get("comm")).trim_end())
    });
    Counted {
        kind: PROFILE,
        count: dropped.packets,
        headings: socket.into_iter().chain([format!("[{}]", dropped.cause.reason)]).collect(),
        function: dropped.site.function.clone(),
        stacks: dropped.site.stacks.clone(),
        labels,
    }
}
