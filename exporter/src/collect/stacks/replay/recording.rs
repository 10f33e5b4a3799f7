//! A recording of what the kernel hands the stack pipeline, as gzipped JSON. `examples/record-stacks.rs`
//! writes it; pilotlight itself has no code that stores the bytes of a stack.

use std::{borrow::Cow, collections::BTreeMap};

use pilotlight_bpf::{
    process_log::{Change, Region},
    raw_sample::{Context, Origin, RawSample, RuntimeFrames, Task, UserStack},
};
use serde::{Deserialize, Serialize};

/// Times are in nanoseconds from the start.
#[derive(Default, Serialize, Deserialize)]
pub struct Recording {
    /// The programs, by their paths.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The lines of `/proc/kallsyms` that the samples need.
    pub kallsyms: String,
    pub changes: Vec<(u64, ProcessRecord)>,
    pub samples: Vec<Sample>,
}

#[derive(Serialize, Deserialize)]
pub struct ProcessRecord(#[serde(with = "ChangeFields")] pub Change);

#[derive(Serialize, Deserialize)]
pub struct Sample {
    #[serde(with = "OriginFields")]
    pub origin: Origin,
    pub kernel: Vec<u64>,
    pub user: Option<User>,
}

#[derive(Serialize, Deserialize)]
pub struct User(#[serde(with = "UserFields")] pub UserStack<'static>);

impl From<Sample> for RawSample<'static> {
    fn from(Sample { origin, kernel, user }: Sample) -> Self {
        let user = user.map(|user| user.0);
        Self { origin, kernel: kernel.into(), kernel_is_cut: false, was_interrupted: true, user }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Change")]
enum ChangeFields {
    Fork {
        pid: u32,
        parent: u32,
    },
    Exec {
        pid: u32,
    },
    Exit {
        pid: u32,
    },
    Map {
        pid: u32,
        #[serde(with = "RegionFields")]
        region: Region,
    },
    KernelCode {
        address: u64,
        size: u64,
        name: Option<String>,
    },
    Lost(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Region")]
struct RegionFields {
    start: u64,
    end: u64,
    offset: u64,
    device: (u32, u32),
    inode: u64,
    path: Box<[u8]>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Context")]
enum ContextFields {
    Task,
    Softirq,
    Irq,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Origin")]
struct OriginFields {
    source: u32,
    #[serde(with = "ContextFields")]
    context: Context,
    weight: u64,
    duration: u64,
    detail: [u64; 3],
    time: u64,
    cgroup: u64,
    pid: u32,
    tid: u32,
    cpu: u32,
    comm: [u8; 16],
    process_comm: [u8; 16],
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "UserStack")]
struct UserFields<'a> {
    registers: Cow<'a, [u64]>,
    start: u64,
    end: u64,
    is_whole: bool,
    in_exec: bool,
    pages: Cow<'a, [u8]>,
    missing_pages: u64,
    chain: Cow<'a, [[u64; 3]]>,
    #[serde(skip)]
    root: Cow<'a, [(u64, Vec<u64>)]>,
    #[serde(skip)]
    task: Task,
    #[serde(skip)]
    runtime: RuntimeFrames<'a>,
}
