//! The programs that time the NET_RX softirq.

use std::{
    mem::{offset_of, size_of},
    os::fd::AsFd,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use libbpf_rs::{Link, skel::Skel};

use crate::{
    Instance, kernel, map_bytes,
    mapped::Mapped,
    probe::histogram::{self, Counts, Rows},
};

skeleton!("net_rx");
use skel::types::net_rx_cpu;

/// The loaded programs and their counts.
pub struct NetRxTimer {
    links: Vec<Link>,
    instance: Instance<skel::NetRxSkel<'static>>,
    cpus: Mapped,
    waits: Rows,
}

impl NetRxTimer {
    /// Loads the programs.
    pub fn load() -> Result<Self> {
        let cpus = kernel::possible_cpus();
        let instance = Instance::load_alone(skel::NetRxSkelBuilder::default(), |open| {
            let constants = open.maps.rodata_data.as_mut().context("the programs have no constants")?;
            constants.bucket_bounds = histogram::bounds();
            open.maps.cpus.set_max_entries(cpus as u32)?;
            Ok(open.maps.waits.set_max_entries(cpus as u32)?)
        })?;
        Ok(Self {
            links: Vec::new(),
            cpus: Mapped::array(instance.maps.cpus.as_fd(), cpus * size_of::<net_rx_cpu>())?,
            waits: Rows::map(instance.maps.waits.as_fd(), cpus)?,
            instance,
        })
    }

    /// Starts timing. No start is noted until its end will be, nor is one kept from before.
    pub fn attach(&mut self) -> Result<()> {
        self.detach();
        let starts = [offset_of!(net_rx_cpu, raised), offset_of!(net_rx_cpu, entered)];
        starts.into_iter().flat_map(|offset| self.column(offset)).for_each(|start| start.store(0, Relaxed));
        let programs = &self.instance.progs;
        for program in [&programs.net_rx_left, &programs.net_rx_entered, &programs.net_rx_raised] {
            self.links.push(program.attach()?);
        }
        Ok(())
    }

    /// Stops timing, and keeps the counts.
    pub fn detach(&mut self) {
        while self.links.pop().is_some() {}
    }

    /// The waits between raising NET_RX and running it.
    pub fn waits(&self) -> Counts {
        self.waits.sum(0..kernel::possible_cpus())
    }

    /// Each CPU's nanoseconds in NET_RX.
    pub fn busy_by_cpu(&self) -> Vec<u64> {
        self.column(offset_of!(net_rx_cpu, busy_nanoseconds)).map(|word| word.load(Relaxed)).collect()
    }

    /// The softirqs of any vector that each CPU has run.
    pub fn softirqs_by_cpu(&self) -> Vec<u64> {
        self.column(offset_of!(net_rx_cpu, softirqs)).map(|word| word.load(Relaxed)).collect()
    }

    /// The kernel memory of the programs' maps.
    pub fn map_bytes(&self) -> u64 {
        map_bytes(self.instance.object())
    }

    fn column(&self, offset: usize) -> impl Iterator<Item = &AtomicU64> {
        self.cpus.words().chunks(size_of::<net_rx_cpu>() / 8).map(move |row| &row[offset / 8])
    }
}
