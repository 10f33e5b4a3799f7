//! The programs that time the receive work of busy polling.

use std::{
    mem::offset_of,
    os::fd::AsFd,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use anyhow::Result;
use libbpf_rs::{Link, skel::Skel};

use crate::{Instance, Shared, kernel, map_bytes, mapped::Mapped};

skeleton!("busy_poll");
use skel::types::poll_cpu;

/// The loaded programs and their counts.
pub struct BusyPollTimer {
    links: Vec<Link>,
    instance: Instance<skel::BusyPollSkel<'static>>,
    cpus: Mapped,
}

impl BusyPollTimer {
    /// Loads the programs.
    pub fn load(shared: &Shared) -> Result<Self> {
        let cpus = kernel::possible_cpus();
        let instance = Instance::load(skel::BusyPollSkelBuilder::default(), shared, |open| {
            Ok(open.maps.cpus.set_max_entries(cpus as u32)?)
        })?;
        let cpus = Mapped::array(instance.maps.cpus.as_fd(), cpus * size_of::<poll_cpu>())?;
        Ok(Self { links: Vec::new(), instance, cpus })
    }

    /// Starts timing. No start is noted until its end will be, nor is one kept from before.
    pub fn attach(&mut self) -> Result<()> {
        self.detach();
        let starts = [offset_of!(poll_cpu, polled.time), offset_of!(poll_cpu, first_packet.time)];
        starts.into_iter().flat_map(|offset| self.column(offset)).for_each(|start| start.store(0, Relaxed));
        let programs = &self.instance.progs;
        for program in [&programs.poll_deferred, &programs.poll_ended, &programs.poll_received] {
            self.links.push(program.attach()?);
        }
        Ok(())
    }

    /// Stops timing, and keeps the counts.
    pub fn detach(&mut self) {
        while self.links.pop().is_some() {}
    }

    /// Each CPU's nanoseconds in polls that received packets.
    pub fn busy_by_cpu(&self) -> Vec<u64> {
        self.column(offset_of!(poll_cpu, busy_nanoseconds)).map(|word| word.load(Relaxed)).collect()
    }

    /// How often a program has run on each CPU.
    pub fn runs_by_cpu(&self) -> Vec<u64> {
        self.column(offset_of!(poll_cpu, runs)).map(|word| word.load(Relaxed)).collect()
    }

    /// The kernel memory of the programs' maps.
    pub fn map_bytes(&self) -> u64 {
        map_bytes(self.instance.object())
    }

    fn column(&self, offset: usize) -> impl Iterator<Item = &AtomicU64> {
        self.cpus.words().chunks(size_of::<poll_cpu>() / 8).map(move |row| &row[offset / 8])
    }
}
