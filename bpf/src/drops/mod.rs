//! The program on the `kfree_skb` tracepoint, which counts drops by site.

mod owners;
mod reasons;

use std::{
    mem::{offset_of, size_of},
    net::{IpAddr, Ipv6Addr},
    os::fd::{AsFd, AsRawFd},
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
    },
};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use libbpf_rs::{Link, MapCore, MapFlags, ProgramInput, libbpf_sys, skel::Skel};

pub use self::{
    owners::{OwnerSearch, SocketRecord},
    reasons::{Tracepoint, module_reasons},
};
use crate::{Instance, Shared, kernel, map_bytes, mapped::Mapped};

skeleton!("drops");
use skel::types::{cached_site, control, cpu_row, reason_flag, site_count, site_flag, site_key, site_names};

/// What the program is to do besides counting.
pub struct Options<'a> {
    /// How many sites there is room for.
    pub sites: u32,
    /// The number that its stacks carry; with 0 it sends none.
    pub stack_source: u32,
    /// Whether every drop is split by its destination port, and not only a loss at a socket.
    pub by_port: bool,
    pub by_peer: bool,
    /// What is known of a reason, by its name.
    pub describe: &'a dyn Fn(&str) -> ReasonFacts,
}

/// What decides which of a packet's fields are worth noting.
pub struct ReasonFacts {
    pub is_socket_loss: bool,
    pub is_received: bool,
    pub is_netfilters: bool,
    pub depends_on_device: bool,
}

impl ReasonFacts {
    fn flags(&self) -> u8 {
        let flag = |is_set, flag: reason_flag| if is_set { flag.0 as u8 } else { 0 };
        flag(self.is_socket_loss, reason_flag::REASON_AT_SOCKET)
            | flag(self.is_received, reason_flag::REASON_RECEIVED)
            | flag(self.is_netfilters, reason_flag::REASON_NETFILTER)
            | flag(self.depends_on_device, reason_flag::REASON_BY_DEVICE)
    }
}

/// One reason, at one place in the kernel's code, for one victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct SiteKey {
    location: u32,
    /// The kernel's number for the reason.
    pub reason: u32,
    /// The network namespace's cookie, which is never used again; 0 if there is none.
    pub netns: u32,
    pub ifindex: u32,
    cgroup: u32,
    /// The socket's port, or that to which the packet was sent; 0 if it was not noted.
    pub port: u16,
    /// The IP protocol; 0 unless drops are split by port.
    pub protocol: u8,
    flags: u8,
    peer: u64,
}

const _: () = assert!(size_of::<SiteKey>() == size_of::<site_key>());

impl SiteKey {
    /// Whether the packet looked received (`true`) or sent; `None` if its fields did not tell.
    pub fn looked_received(&self) -> Option<bool> {
        let is_received = self.has(site_flag::SITE_RECEIVED);
        (is_received || self.has(site_flag::SITE_SENT)).then_some(is_received)
    }

    /// Whether the victim was left out because the table was nearly full.
    pub fn is_overflow(&self) -> bool {
        self.has(site_flag::SITE_OVERFLOW)
    }

    /// Whether netfilter dropped a packet that had no conntrack entry.
    pub fn is_untracked(&self) -> bool {
        self.has(site_flag::SITE_UNTRACKED)
    }

    /// Whether the packet's interface was down or had no carrier.
    pub fn is_device_down(&self) -> bool {
        self.has(site_flag::SITE_DEVICE_DOWN)
    }

    /// Whether the packet was multicast, or not IP.
    pub fn is_not_unicast(&self) -> bool {
        self.has(site_flag::SITE_NOT_UNICAST)
    }

    fn has(&self, flag: site_flag) -> bool {
        u32::from(self.flags) & flag.0 != 0
    }
}

/// What the kernel noted at a site's first drop. Names end at their first NUL.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SiteNames {
    /// Its stacks carry this as their first `detail`. A later site may have it again.
    pub slot: u64,
    /// The socket's cgroup in the unified hierarchy; 0 if the drop names no socket.
    pub cgroup: u64,
    net: u64,
    net_has_ended: u64,
    pub netns_inode: u32,
    port_is_in_ephemeral_range: u32,
    peer: [u8; 16],
    /// Its latest name.
    pub interface: [u8; 16],
    /// The function that dropped the packet, followed by ` [module]` if it is in one.
    pub function: [u8; 64],
}

const _: () = assert!(size_of::<SiteNames>() == size_of::<site_names>());

impl SiteNames {
    /// Whether its network namespace had ended when the sites were last renamed. Another may have its inode.
    pub fn netns_has_ended(&self) -> bool {
        self.net_has_ended != 0
    }

    /// False if the namespace gives the site's port only to a socket that asks for it.
    pub fn port_may_be_ephemeral(&self) -> bool {
        self.port_is_in_ephemeral_range != 0
    }

    /// The address of the other end, if drops are split by it.
    pub fn peer(&self) -> Option<IpAddr> {
        (self.peer != [0; 16]).then(|| Ipv6Addr::from(self.peer).to_canonical())
    }
}

/// A site, and what has been dropped there since it was added.
pub struct SiteTotals {
    pub key: SiteKey,
    pub names: SiteNames,
    pub packets: u64,
    /// Fewer than the packets, where GRO or GSO had joined some.
    pub buffers: u64,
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
    /// Loads the program.
    pub fn load(shared: &Shared, tracepoint: &Tracepoint, options: &Options) -> Result<Self> {
        let cpus = kernel::possible_cpus();
        let instance = Instance::load(skel::DropsSkelBuilder::default(), shared, |open| {
            let constants = open.maps.rodata_data.as_mut().context("the program has no constants")?;
            (constants.has_rx_socket, constants.stack_source) =
                (tracepoint.names_socket, options.stack_source);
            (constants.by_port, constants.by_peer) = (options.by_port, options.by_peer);
            constants.max_sites = options.sites;
            for (number, flags) in (0..).zip(&mut constants.reason_flags) {
                *flags = tracepoint.reasons.get(&number).map_or(0, |name| (options.describe)(name).flags());
            }
            open.maps.sites.set_max_entries(options.sites)?;
            open.maps.free_slots.set_max_entries(options.sites)?;
            open.maps.counts.set_max_entries(options.sites * cpus as u32)?;
            Ok(open.maps.cpus.set_max_entries(cpus as u32)?)
        })?;
        let slots = instance.maps.sites.max_entries() as usize;
        Ok(Self {
            link: None,
            counts: Mapped::array(instance.maps.counts.as_fd(), cpus * slots * size_of::<site_count>())?,
            slots,
            retired: Vec::new(),
            uncounted: 0,
            cpus: Mapped::array(instance.maps.cpus.as_fd(), cpus * size_of::<cpu_row>())?,
            control: Mapped::array(instance.maps.controls.as_fd(), size_of::<control>())?,
            instance,
        })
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

    /// Gives each site the name that its interface has now, and notes the namespaces that have ended.
    pub fn rename_sites(&self) -> Result<()> {
        self.instance.progs.rename_sites.test_run(ProgramInput::default())?;
        Ok(())
    }

    /// Every site.
    pub fn sites(&self) -> Result<Vec<SiteTotals>> {
        // In one batch, since libbpf-rs takes a short one for the last, and the kernel ends one at a bucket.
        let sites = self.instance.maps.sites.lookup_batch(self.slots as u32, MapFlags::ANY, MapFlags::ANY)?;
        let totals = |(key, names): (Vec<u8>, Vec<u8>)| {
            let names: SiteNames = pod_read_unaligned(&names);
            let joined = self.sum(names.slot, offset_of!(site_count, joined));
            let packets = self.sum(names.slot, offset_of!(site_count, packets));
            SiteTotals {
                key: pod_read_unaligned(&key),
                names,
                packets,
                buffers: packets.saturating_sub(joined),
            }
        };
        Ok(sites.map(totals).collect())
    }

    fn sum(&self, slot: u64, offset: usize) -> u64 {
        self.on_each_cpu(slot).map(|count| count[offset / 8].load(Relaxed)).sum()
    }

    fn on_each_cpu(&self, slot: u64) -> impl Iterator<Item = &[AtomicU64]> {
        self.counts.words().chunks(size_of::<site_count>() / 8).skip(slot as usize).step_by(self.slots)
    }

    /// Removes a site, as it was last read. A later drop adds it anew.
    pub fn remove(&mut self, site: &SiteTotals) -> Result<()> {
        self.instance
            .maps
            .sites
            .delete(bytemuck::bytes_of(&site.key))
            .context("cannot remove an idle site")?;
        self.retired.push((site.names.slot, site.packets));
        self.clear_caches();
        Ok(())
    }

    /// Gives the slots of removed sites to new ones. Call it well after [`Self::remove`].
    pub fn recycle(&mut self) -> Result<()> {
        if !self.retired.is_empty() {
            self.clear_caches();
        }
        while let Some((slot, count)) = self.retired.pop() {
            self.uncounted += self.sum(slot, offset_of!(site_count, packets)).saturating_sub(count);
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

    /// Allows `stacks` in each second, this one included. An eighth of them is for sites that seldom drop.
    pub fn set_stacks_per_second(&self, stacks: u32) {
        let quiet = u64::from(stacks.div_ceil(8));
        self.control(offset_of!(control, quiet_per_second)).store(quiet, Relaxed);
        self.control(offset_of!(control, busy_per_second)).store((u64::from(stacks) - quiet).max(1), Relaxed);
        self.control(offset_of!(control, second)).store(0, Release);
    }

    /// How many sites have ever been added. It costs no system call.
    pub fn sites_added(&self) -> u64 {
        self.control(offset_of!(control, sites_added)).load(Relaxed)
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
