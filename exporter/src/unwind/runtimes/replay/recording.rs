//! What a runtime has read of one process, as gzipped JSON.

use std::{collections::BTreeMap, ops::Range};

use pilotlight_bpf::{
    arch::PAGE_BYTES,
    raw_sample::{Task, UserStack},
};
use serde::{Deserialize, Serialize};

use crate::unwind::place::CodeIn;

/// Bytes by their address.
pub type Memory = BTreeMap<u64, Vec<u8>>;

#[derive(Default, Serialize, Deserialize)]
pub struct Recording {
    /// The workload as it was.
    pub source: String,
    pub symbols: BTreeMap<String, Range<u64>>,
    pub functions: BTreeMap<u64, Vec<Range<u64>>>,
    /// What attaching has read.
    pub at_start: Memory,
    pub snapshots: Vec<Snapshot>,
}

/// A thread while it was stopped.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub registers: Vec<u64>,
    pub thread_pointer: u64,
    pub code_start: u64,
    /// The address of the stack's copy, and its bytes.
    pub stack: (u64, Vec<u8>),
    /// The executable mappings, each with whether it is a file's.
    pub code: Vec<(Range<u64>, bool)>,
    /// What naming it has read.
    pub memory: Memory,
}

impl Snapshot {
    pub fn stack(&self) -> UserStack<'_> {
        let (start, bytes) = &self.stack;
        UserStack {
            registers: self.registers[..].into(),
            start: *start,
            end: start + bytes.len() as u64,
            pages: [&vec![0; *start as usize % PAGE_BYTES][..], bytes].concat().into(),
            task: Task {
                thread_pointer: self.thread_pointer,
                code_start: self.code_start,
                ..Task::default()
            },
            ..UserStack::default()
        }
    }

    pub fn code_at(&self, address: u64) -> Option<CodeIn> {
        let (_, is_file) = self.code.iter().find(|(range, _)| range.contains(&address))?;
        Some(if *is_file { CodeIn::File } else { CodeIn::PrivateMemory })
    }
}
