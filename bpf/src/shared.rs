//! The maps that every program shares: settings, targets, and the ring for stacks other than samples.

use std::{
    os::fd::AsFd,
    slice,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore, MapFlags, OpenObject, skel::Skel};

use crate::{
    Instance,
    instance::{iterate, put_map, read_record},
    kernel,
    mapped::read_global,
    raw_sample::RawSample,
    stack_ring::{StackRing, sample_of},
    targets::TargetSet,
};

skeleton!("shared");
use skel::types::{settings, stack_record};

/// The owner of the shared maps. Every other program is loaded with a reference to it.
pub struct Shared {
    pub(crate) instance: Instance<skel::SharedSkel<'static>>,
    /// A copy of what the programs read.
    settings: Mutex<settings>,
    knows_context: bool,
}

// SAFETY: after loading, the object is only read; map operations are system calls.
unsafe impl Sync for Shared {}

/// While this lives, the children of target processes become targets.
pub struct Adoption {
    _link: Link,
}

impl Shared {
    /// Creates the maps, with no target filter and no ring yet. `cgroup_controller` is the v1 controller
    /// that tells containers apart, or `None` for the unified hierarchy.
    pub fn load(cgroup_controller: Option<&str>) -> Result<Self> {
        let btf = kernel::btf()?;
        let preempt_count = kernel::PreemptCount::locate(&btf);
        let controller = cgroup_controller.and_then(|name| kernel::controller_index(&btf, name));
        drop(btf);

        let values = settings {
            preempt_count_from_rq: preempt_count.as_ref().map_or(0, |count| count.from_run_queue),
            hardirq_shift: preempt_count.as_ref().map_or(0, |count| count.hardirq_shift),
            pid_namespace: kernel::nested_pid_namespace().unwrap_or(0),
            cgroup_controller: controller.unwrap_or(-1),
            target_kinds: 0,
            stack_bytes: 0,
            careful_user_reads: kernel::user_reads_can_lock_up().into(),
            follows_runtimes: 0,
        };
        let shared = Self {
            instance: Instance::load_alone(skel::SharedSkelBuilder::default(), |_| Ok(()))?,
            settings: Mutex::new(values),
            knows_context: preempt_count.is_some(),
        };
        shared.change_settings(|_| {})?;
        Ok(shared)
    }

    /// Whether any target filter is set now. If not, a hot program can leave the check out.
    pub fn is_filtered(&self) -> bool {
        self.settings.lock().unwrap_or_else(PoisonError::into_inner).target_kinds != 0
    }

    /// Whether the programs can tell interrupt work from a task's own on this kernel.
    pub fn knows_context(&self) -> bool {
        self.knows_context
    }

    /// Replaces the targets; with `None`, every task is one. In between, a task has to pass the old
    /// kinds of filter and the new, so none is a target that neither config names.
    pub fn use_targets(&self, targets: Option<&TargetSet>) -> Result<()> {
        let (slot, kinds) = (&self.instance.maps.shared_targets, targets.map_or(0, |set| set.kinds));
        let was_filtered = self.is_filtered();
        self.change_settings(|settings| settings.target_kinds |= kinds)?;
        targets.map(|set| put_map(slot, &set.map)).transpose()?;
        self.change_settings(|settings| settings.target_kinds = kinds)?;
        if was_filtered && targets.is_none() {
            slot.delete(&[0; 4])?;
        }
        Ok(())
    }

    /// Starts following forks.
    pub fn adopt_children(&self) -> Result<Adoption> {
        let link = self.instance.progs.adopt_child.attach();
        Ok(Adoption { _link: link.context("cannot follow the children of target processes")? })
    }

    /// An introduction of each target thread whose program has no recipe, in order of time.
    pub fn introduce_targets(&self) -> Result<impl Iterator<Item = RawSample<'static>> + use<>> {
        let mut output = iterate(&self.instance.progs.introduce_targets.attach()?)?;
        Ok(std::iter::from_fn(move || {
            // SAFETY: a record is made of integers.
            let record: stack_record = unsafe { read_record(&mut output, usize::MAX) }?;
            Some(sample_of(&record, &[], &[]).to_owned())
        }))
    }

    /// Children of target processes that could not be listed.
    pub fn targets_lost(&self) -> u64 {
        self.instance.maps.bss_data.as_deref().map_or(0, |globals| read_global(&globals.targets_lost))
    }

    /// Sets the most of a user stack to copy: whole pages, up to 256 KiB.
    pub fn set_stack_bytes(&self, bytes: u32) -> Result<()> {
        self.change_settings(|settings| settings.stack_bytes = bytes)
    }

    /// Sets whether recipes are followed, and whether code that is new wakes the reader.
    pub fn follow_runtimes(&self, follows: bool) -> Result<()> {
        self.change_settings(|settings| settings.follows_runtimes = follows.into())
    }

    /// Sends the stacks of slow calls, drops and events to `ring`. Once this returns, no program
    /// writes to the former ring.
    pub fn use_ring(&self, ring: &StackRing) -> Result<()> {
        put_map(&self.instance.maps.shared_ring, ring)
    }

    /// Stacks that found those rings full.
    pub fn stacks_lost(&self) -> u64 {
        first_word(&self.instance.maps.shared_ring_lost)
    }

    fn change_settings(&self, change: impl FnOnce(&mut settings)) -> Result<()> {
        let mut values = self.settings.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut values);
        // SAFETY: `settings` is made of integers, with no padding.
        let bytes = unsafe { slice::from_raw_parts((&raw const *values).cast(), size_of::<settings>()) };
        Ok(self.instance.maps.shared_settings.update(&[0; 4], bytes, MapFlags::ANY)?)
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

/// The counter that an array of one element holds.
pub(crate) fn first_word(map: &impl MapCore) -> u64 {
    let value = map.lookup(&[0; 4], MapFlags::ANY).ok().flatten().unwrap_or_default();
    value.get(..8).map_or(0, bytemuck::pod_read_unaligned)
}
