//! The values that the programs' target filters compare a task with.

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle, MapType};

use crate::{instance::create_map, shared::skel::types::target_kind};

const MAX_TARGETS: u32 = 16_384;
const MAX_NAMES: u32 = 1024;

/// A kind of target filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Pid,
    Comm,
    Cgroup,
    Workload,
}

impl Filter {
    pub(crate) fn bit(self) -> u32 {
        match self {
            Self::Pid => target_kind::TARGET_PID,
            Self::Comm => target_kind::TARGET_COMM,
            Self::Cgroup => target_kind::TARGET_CGROUP,
            Self::Workload => target_kind::TARGET_WORKLOAD,
        }
        .0
    }
}

/// One value of a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// A process, and from now on its children.
    Pid(u32),
    /// A thread's or process's name, padded with zeros.
    Comm([u8; 16]),
    /// A cgroup and those below it; `v1` if it is of the v1 controller in use.
    Cgroup { id: u64, v1: bool },
    /// The cgroup of a pod or container, and those below it.
    Workload { id: u64, v1: bool },
}

impl Target {
    fn key(self) -> [u64; 3] {
        let (filter, value) = match self {
            Self::Pid(pid) => (Filter::Pid, [pid.into(), 0]),
            Self::Comm(name) => (Filter::Comm, bytemuck::cast(name)),
            Self::Cgroup { id, v1 } => (Filter::Cgroup, [id, v1.into()]),
            Self::Workload { id, v1 } => (Filter::Workload, [id, v1.into()]),
        };
        [filter.bit().into(), value[0], value[1]]
    }
}

/// One set of targets. It takes effect through [`crate::Shared::use_targets`].
pub struct TargetSet {
    pub(crate) map: MapHandle,
    pub(crate) kinds: u32,
}

impl TargetSet {
    /// An empty set for a task to pass each of `filters`.
    pub fn new(filters: &[Filter]) -> Result<Self> {
        let entries = if filters == [Filter::Comm] { MAX_NAMES } else { MAX_TARGETS };
        let map = create_map(MapType::Hash, "shared_listed", size_of::<[u64; 3]>() as u32, 1, entries)?;
        Ok(Self { map, kinds: filters.iter().fold(0, |bits, filter| bits | filter.bit()) })
    }

    /// Adds a value to its filter.
    pub fn add(&self, target: Target) -> Result<()> {
        self.map.update(bytemuck::bytes_of(&target.key()), &[1], MapFlags::ANY).context("too many targets")
    }

    /// Takes a value off its filter, if it is there.
    pub fn remove(&self, target: Target) {
        let _ = self.map.delete(bytemuck::bytes_of(&target.key()));
    }

    /// The processes that are listed now, those that have ended included.
    pub fn pids(&self) -> Vec<u32> {
        let keys = self.map.keys().take(MAX_TARGETS as usize);
        keys.map(|key| bytemuck::pod_read_unaligned::<[u64; 3]>(&key))
            .filter(|key| key[0] == u64::from(Filter::Pid.bit()))
            .map(|key| key[1] as u32)
            .collect()
    }
}
