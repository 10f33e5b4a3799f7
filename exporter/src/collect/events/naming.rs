//! Turns the kernel's keys into labels.

use std::sync::Arc;

use pilotlight_bpf::events::{KEY_BYTES, Key, Storage};

use super::compile::{ambient_key, key_field};
use crate::{
    host::workloads::Workloads,
    model::{Labels, text::printable},
};

/// What it takes to read the keys of one entry.
pub struct Naming {
    pub events: Arc<[String]>,
    pub by: Vec<String>,
    /// By event, how each key is stored.
    pub storage: Vec<Vec<Storage>>,
    pub workloads: Arc<Workloads>,
}

/// The labels that a key of `by` makes.
pub fn label_names(key: &str) -> Vec<String> {
    match ambient_key(key) {
        Some(Storage::Cgroup) => vec!["namespace".into(), "pod".into()],
        Some(_) => vec![key.into()],
        None => vec![format!("field_{}", key_field(key))],
    }
}

impl Naming {
    pub fn labels(&self, key: &Key) -> Labels {
        let mut labels = Labels::from([("event", &self.events[key.event])]);
        if key.parts.len() < self.by.len() {
            labels.set("overflow", "true");
        }
        for ((name, &storage), part) in self.by.iter().zip(&self.storage[key.event]).zip(&key.parts) {
            labels.extend(label_names(name).into_iter().zip(self.values(storage, part)));
        }
        labels
    }

    fn values(&self, storage: Storage, part: &[u8; KEY_BYTES]) -> Vec<String> {
        let number = u64::from_ne_bytes(part.as_chunks().0[0]);
        match storage {
            Storage::Cgroup if number == 0 => Vec::new(),
            Storage::Cgroup => {
                let workload = self.workloads.of_cgroup(number);
                vec![workload.namespace.clone(), workload.pod.clone()]
            }
            Storage::Comm if part[KEY_BYTES - 1] != 0 => vec!["[interrupt]".into()],
            Storage::Comm if part[0] == 0 => vec!["[unnamed]".into()],
            Storage::Signed => vec![(number as i64).to_string()],
            _ if storage.is_text() => vec![printable(part)],
            _ => vec![number.to_string()],
        }
    }
}
