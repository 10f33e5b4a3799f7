//! The program on the `kfree_skb` tracepoint, which counts drops by site.

mod reasons;

use std::{
    mem::{offset_of, size_of},
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
    },
};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle, libbpf_sys, skel::Skel};

pub use self::reasons::{Tracepoint, module_reasons};
use crate::{Instance, Shared, kernel, map_bytes, mapped::Mapped};

skeleton!("drops");
use skel::types::{cached_site, control, cpu_row, site_count, site_key, site_names};

/// Sites read by one system call.
const BATCH: u32 = 256;

/// One reason, at one place in the kernel's code, for one victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct SiteKey {
    location: u32,
    /// The kernel's number for the reason.
    pub reason: u32,
    /// The network namespace's cookie, which is never used again; 0 if there is none.
    pub netns: u32,
    ifindex: u32,
    cgroup: u32,
    path: u16,
    overflow: u16,
}

const _: () = assert!(size_of::<SiteKey>() == size_of::<site_key>());

impl SiteKey {
    /// The site of a stack, from its `detail`.
    pub fn of_stack(detail: [u64; 3]) -> Self {
        bytemuck::cast(detail)
    }

    /// Whether the packet looked received (`true`) or sent; `None` if its fields did not tell.
    pub fn looked_received(&self) -> Option<bool> {
        (self.path != 0).then_some(self.path == 1)
    }

    /// Whether the victim was left out because the table was nearly full.
    pub fn is_overflow(&self) -> bool {
        self.overflow != 0
    }
}

/// What the kernel noted at a site's first drop. Names end at their first NUL.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SiteNames {
    slot: u64,
    /// The socket's cgroup in the unified hierarchy; 0 if the drop names no socket.
    pub cgroup: u64,
    pub netns_inode: u64,
    pub interface: [u8; 16],
    /// The function that dropped the packet, followed by ` [module]` if it is in one.
    pub function: [u8; 64],
}

const _: () = assert!(size_of::<SiteNames>() == size_of::<site_names>());

/// Reads the names of sites, from any thread.
pub struct SiteDirectory(MapHandle);

impl SiteDirectory {
    /// A site's names; all empty if it has been removed.
    pub fn names(&self, key: &SiteKey) -> SiteNames {
        let value = self.0.lookup(bytemuck::bytes_of(key), MapFlags::ANY).ok().flatten();
        value.map_or_else(SiteNames::zeroed, |bytes| pod_read_unaligned(&bytes))
    }
}

/// The loaded program and its counts.
pub struct DropProgram {
    link: Option<Link>,
    instance: Instance<skel::DropsSkel<'static>>,
    cpus: Mapped,
    control: Mapped,
    counts: Mapped,
    /// How many sites there is room for.
    slots: usize,
    /// Slots of removed sites with their last counts, which a program under way may still add to.
    retired: Vec<(u64, u64)>,
    uncounted: u64,
}

impl DropProgram {
    /// Loads the program. Its stacks carry `stack_source`; with 0 it sends none.
    pub fn load(shared: &Shared, tracepoint: &Tracepoint, stack_source: u32) -> Result<Self> {
        let cpus = kernel::possible_cpus();
        let instance = Instance::load(skel::DropsSkelBuilder::default(), shared, |open| {
            let constants = open.maps.rodata_data.as_mut().context("the program has no constants")?;
            constants.has_rx_socket = tracepoint.names_socket;
            constants.stack_source = stack_source;
            open.maps.counts.set_max_entries(open.maps.sites.max_entries() * cpus as u32)?;
            Ok(open.maps.cpus.set_max_entries(cpus as u32)?)
        })?;
        let slots = instance.maps.sites.max_entries() as usize;
        let program = Self {
            link: None,
            counts: Mapped::array(instance.maps.counts.as_fd(), cpus * slots * size_of::<site_count>())?,
            slots,
            retired: Vec::new(),
            uncounted: 0,
            cpus: Mapped::array(instance.maps.cpus.as_fd(), cpus * size_of::<cpu_row>())?,
            control: Mapped::array(instance.maps.controls.as_fd(), size_of::<control>())?,
            instance,
        };
        program.set_stack_weight(1.0);
        Ok(program)
    }

    /// Starts counting.
    pub fn attach(&mut self) -> Result<()> {
        if self.link.is_none() {
            self.link = Some(self.instance.progs.count_drop.attach()?);
        }
        Ok(())
    }

    /// Stops counting, and keeps the counts.
    pub fn detach(&mut self) {
        self.link = None;
    }

    /// A reader of the sites' names.
    pub fn directory(&self) -> Result<SiteDirectory> {
        Ok(SiteDirectory(MapHandle::try_from(&self.instance.maps.sites)?))
    }

    /// Each site, with the packets dropped there since it was added.
    pub fn sites(&self) -> Result<Vec<(SiteKey, SiteNames, u64)>> {
        let sites = self.instance.maps.sites.lookup_batch(BATCH, MapFlags::ANY, MapFlags::ANY)?;
        let sites =
            sites.map(|(key, names)| (pod_read_unaligned(&key), pod_read_unaligned::<SiteNames>(&names)));
        Ok(sites.map(|(key, names)| (key, names, self.count(names.slot))).collect())
    }

    fn count(&self, slot: u64) -> u64 {
        self.on_each_cpu(slot).map(|count| count[offset_of!(site_count, packets) / 8].load(Relaxed)).sum()
    }

    fn on_each_cpu(&self, slot: u64) -> impl Iterator<Item = &[AtomicU64]> {
        self.counts.words().chunks(size_of::<site_count>() / 8).skip(slot as usize).step_by(self.slots)
    }

    /// Removes a site whose count was last read as `count`. A later drop adds it anew.
    pub fn remove(&mut self, key: &SiteKey, names: &SiteNames, count: u64) -> Result<()> {
        self.instance.maps.sites.delete(bytemuck::bytes_of(key)).context("cannot remove an idle site")?;
        self.retired.push((names.slot, count));
        self.clear_caches();
        Ok(())
    }

    /// Gives the slots of removed sites to new ones. Call it well after [`Self::remove`].
    pub fn recycle(&mut self) -> Result<()> {
        if !self.retired.is_empty() {
            self.clear_caches();
        }
        while let Some((slot, count)) = self.retired.pop() {
            self.uncounted += self.count(slot).saturating_sub(count);
            self.on_each_cpu(slot).flatten().for_each(|word| word.store(0, Relaxed));
            let freed = self.instance.maps.free_slots.update(&[], &slot.to_ne_bytes(), MapFlags::ANY);
            freed.context("cannot free an idle site's slot")?;
            self.control(offset_of!(control, sites_removed)).fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// A key's first word holds a code address, so with a zero there it matches no site.
    fn clear_caches(&self) {
        for entry in (offset_of!(cpu_row, cache)..size_of::<cpu_row>()).step_by(size_of::<cached_site>()) {
            self.column(entry).for_each(|first_word| first_word.store(0, Relaxed));
        }
    }

    /// How many sites have ever been added. It costs no system call.
    pub fn sites_added(&self) -> u64 {
        self.control(offset_of!(control, sites_added)).load(Relaxed)
    }

    /// Allows `stacks` in each second, this one included. An eighth of them is for sites that seldom drop.
    pub fn set_stacks_per_second(&self, stacks: u32) {
        let quiet = u64::from(stacks.div_ceil(8));
        self.control(offset_of!(control, quiet_per_second)).store(quiet, Relaxed);
        self.control(offset_of!(control, busy_per_second)).store((u64::from(stacks) - quiet).max(1), Relaxed);
        self.control(offset_of!(control, second)).store(0, Release);
    }

    /// Multiplies the weights of stacks, to make up for the time that the program is detached.
    pub fn set_stack_weight(&self, scale: f64) {
        self.control(offset_of!(control, weight_scale)).store((scale * 256.0) as u64, Relaxed);
    }

    /// The program's runs on each CPU.
    pub fn calls_by_cpu(&self) -> Vec<u64> {
        self.column(offset_of!(cpu_row, calls)).map(|calls| calls.load(Relaxed)).collect()
    }

    /// Packets for which the table of sites had no room, or whose site was just being removed.
    pub fn uncounted(&self) -> u64 {
        self.uncounted
            + self.column(offset_of!(cpu_row, uncounted)).map(|count| count.load(Relaxed)).sum::<u64>()
    }

    /// Drops that the kernel did not show to the program, because they interrupted it.
    pub fn skipped(&self) -> u64 {
        let mut info = libbpf_sys::bpf_prog_info::default();
        let mut length = size_of_val(&info) as u32;
        let program = self.instance.progs.count_drop.as_fd().as_raw_fd();
        // SAFETY: the kernel writes at most `length` bytes, and `info` asks for no arrays.
        unsafe { libbpf_sys::bpf_prog_get_info_by_fd(program, &mut info, &mut length) };
        info.recursion_misses
    }

    /// The kernel memory of the program's maps.
    pub fn map_bytes(&self) -> u64 {
        map_bytes(self.instance.object())
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        &self.control.words()[offset / 8]
    }

    fn column(&self, offset: usize) -> impl Iterator<Item = &AtomicU64> {
        self.cpus.words().chunks(size_of::<cpu_row>() / 8).map(move |row| &row[offset / 8])
    }
}
