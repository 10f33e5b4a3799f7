//! The maps that every program shares: settings, targets, and the ring for stacks other than samples.

use std::{mem::size_of, os::fd::AsFd, slice};

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore, MapFlags, OpenObject, skel::Skel};

use crate::{Instance, kernel, stack_ring::StackRing};

skeleton!("shared");
use skel::types::{settings, target_kind};

const MAX_TARGETS: u32 = 16_384;

/// What the programs are told once, at the start.
#[derive(Debug, Default)]
pub struct Settings {
    /// The filters that a task must pass. With none, every task is a target.
    pub filters: Vec<Filter>,
    /// The cgroup v1 controller that tells containers apart; `None` for the unified hierarchy.
    pub cgroup_controller: Option<String>,
    /// The most of a user stack to copy: whole pages, up to 256 KiB.
    pub stack_bytes: u32,
    /// The size of the ring for slow calls, drops and events: a power of two.
    pub ring_bytes: u32,
}

/// A kind of target filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Pid,
    Comm,
    Cgroup,
    Workload,
}

impl Filter {
    fn bit(self) -> u32 {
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

/// The owner of the shared maps. Every other program is loaded with a reference to it.
pub struct Shared {
    _adoption: Option<Link>,
    pub(crate) instance: Instance<skel::SharedSkel<'static>>,
    filtered: bool,
    knows_context: bool,
}

// SAFETY: after loading, the object is only read; map operations are system calls.
unsafe impl Sync for Shared {}

impl Shared {
    /// Creates the maps and, for a PID filter, starts following forks.
    pub fn load(wanted: &Settings) -> Result<Self> {
        let btf = kernel::btf()?;
        let preempt_count = kernel::PreemptCount::locate(&btf);
        let controller =
            wanted.cgroup_controller.as_deref().and_then(|name| kernel::controller_index(&btf, name));
        drop(btf);

        let by_pid = wanted.filters.contains(&Filter::Pid);
        let instance = Instance::load_alone(skel::SharedSkelBuilder::default(), |open| {
            let entries = match wanted.filters.as_slice() {
                [] => 1,
                [Filter::Comm] => 1024,
                _ => MAX_TARGETS,
            };
            open.maps.shared_targets.set_max_entries(entries)?;
            open.maps.shared_ring.set_max_entries(wanted.ring_bytes)?;
            open.progs.adopt_child.set_autoload(by_pid);
            Ok(())
        })?;
        let values = settings {
            preempt_count_from_rq: preempt_count.as_ref().map_or(0, |count| count.from_run_queue),
            hardirq_shift: preempt_count.as_ref().map_or(0, |count| count.hardirq_shift),
            pid_namespace: kernel::nested_pid_namespace().unwrap_or(0),
            cgroup_controller: controller.unwrap_or(-1),
            target_kinds: wanted.filters.iter().fold(0, |bits, filter| bits | filter.bit()),
            stack_bytes: wanted.stack_bytes,
            careful_user_reads: kernel::user_reads_can_lock_up().into(),
            targets_lost: 0,
        };
        // SAFETY: `settings` is made of integers, with no padding.
        let bytes = unsafe { slice::from_raw_parts((&raw const values).cast(), size_of::<settings>()) };
        instance.maps.shared_settings.update(&[0; 4], bytes, MapFlags::ANY)?;
        let adoption = by_pid.then(|| instance.progs.adopt_child.attach()).transpose();
        Ok(Self {
            _adoption: adoption.context("cannot follow the children of target processes")?,
            instance,
            filtered: !wanted.filters.is_empty(),
            knows_context: preempt_count.is_some(),
        })
    }

    /// Whether any target filter is set. If not, a hot program can leave the check out.
    pub fn is_filtered(&self) -> bool {
        self.filtered
    }

    /// Whether the programs can tell interrupt work from a task's own on this kernel.
    pub fn knows_context(&self) -> bool {
        self.knows_context
    }

    /// Adds a value to its filter.
    pub fn add_target(&self, target: Target) -> Result<()> {
        let added =
            self.instance.maps.shared_targets.update(bytemuck::bytes_of(&target.key()), &[1], MapFlags::ANY);
        added.context("too many targets")
    }

    /// Takes a value off its filter, if it is there.
    pub fn remove_target(&self, target: Target) {
        let _ = self.instance.maps.shared_targets.delete(bytemuck::bytes_of(&target.key()));
    }

    /// The processes that are listed now, those that have ended included.
    pub fn target_pids(&self) -> Vec<u32> {
        let keys = self.instance.maps.shared_targets.keys().take(MAX_TARGETS as usize);
        keys.map(|key| bytemuck::pod_read_unaligned::<[u64; 3]>(&key))
            .filter(|key| key[0] == u64::from(Filter::Pid.bit()))
            .map(|key| key[1] as u32)
            .collect()
    }

    /// Children of target processes that could not be listed.
    pub fn targets_lost(&self) -> u64 {
        word_of(&self.instance.maps.shared_settings, std::mem::offset_of!(settings, targets_lost))
    }

    /// The reader of the ring for slow calls, drops and events. There must be only one.
    pub fn stack_ring(&self) -> Result<StackRing> {
        StackRing::new(&self.instance.maps.shared_ring, &self.instance.maps.shared_ring_lost)
    }

    /// Points the object's `shared_*` maps that `wanted` accepts at ours.
    pub(crate) fn lend_maps(&self, object: &mut OpenObject, wanted: impl Fn(&str) -> bool) -> Result<()> {
        for mut map in object.maps_mut() {
            let name = map.name().to_string_lossy().into_owned();
            if name.starts_with("shared_")
                && wanted(&name)
                && let Some(ours) = self.instance.object().maps().find(|ours| ours.name() == name.as_str())
            {
                map.reuse_fd(ours.as_fd())?;
            }
        }
        Ok(())
    }
}

/// A counter in the first element of an array.
pub(crate) fn word_of(map: &impl MapCore, offset: usize) -> u64 {
    let value = map.lookup(&[0; 4], MapFlags::ANY).ok().flatten().unwrap_or_default();
    value.get(offset..offset + 8).map_or(0, bytemuck::pod_read_unaligned)
}
