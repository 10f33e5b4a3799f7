//! Turns the kernel's keys into labels.

use std::sync::Arc;

use pilotlight_bpf::events::{Field, KEY_BYTES, Key, Storage};

use super::{
    compile::{ambient_key, key_field},
    meaning::Meaning,
};
use crate::{
    host::workloads::Workloads,
    model::{Labels, text::printable},
    symbols::CodeNames,
};

/// What it takes to read the keys of one entry.
pub struct Naming {
    pub events: Arc<[String]>,
    pub by: Vec<String>,
    /// By event, how each key is stored, and what it stands for.
    pub keys: Vec<Vec<(Field, Meaning)>>,
    pub code: CodeNames,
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
    /// A number that has a name keeps its label, and gets one more that ends in `_name`.
    pub fn labels(&mut self, key: &Key) -> Labels {
        let mut labels = Labels::from([("event", &self.events[key.event])]);
        if key.parts.len() < self.by.len() {
            labels.set("overflow", "true");
        }
        for ((name, (field, meaning)), part) in self.by.iter().zip(&self.keys[key.event]).zip(&key.parts) {
            let (names, number) = (label_names(name), i64::from_ne_bytes(part.as_chunks().0[0]));
            let spelled = match meaning {
                Meaning::Code => self.code.name(number as u64),
                _ => meaning.name(number, &part[..KEY_BYTES.min(field.size as usize)]),
            };
            let suffix = if field.storage == Storage::Bytes { "" } else { "_name" };
            labels.extend(names.iter().zip(self.values(field.storage, part)));
            labels.extend(spelled.map(|spelled| (format!("{}{suffix}", names[0]), spelled)));
        }
        labels
    }

    fn values(&self, storage: Storage, part: &[u8; KEY_BYTES]) -> Vec<String> {
        let number = u64::from_ne_bytes(part.as_chunks().0[0]);
        match storage {
            Storage::Bytes => Vec::new(),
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
