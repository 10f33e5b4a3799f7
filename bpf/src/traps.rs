//! The latest processes that ran into a breakpoint which no uprobe owns.

use std::{
    os::fd::AsFd,
    sync::{Mutex, atomic::Ordering::Acquire},
};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use libbpf_rs::Link;

use crate::{Instance, Shared, mapped::Mapped};

skeleton!("traps");

const SLOTS: usize = 64;
const WORDS: usize = size_of::<Trap>() / 8;

/// One SIGTRAP, as it was delivered.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Trap {
    /// By `CLOCK_MONOTONIC`.
    pub time: u64,
    /// That of the breakpoint.
    pub address: u64,
    pub pid: u64,
    pub comm: [u8; 16],
    /// The aligned block of code that holds the breakpoint.
    pub code: [u8; 16],
}

/// Notes traps for as long as it lives.
pub struct TrapLog {
    slots: Mapped,
    _attached: Mutex<(Link, Instance<skel::TrapsSkel<'static>>)>,
}

impl TrapLog {
    /// Loads and attaches the program.
    pub fn start(shared: &Shared) -> Result<Self> {
        let instance = Instance::load(skel::TrapsSkelBuilder::default(), shared, |open| {
            open.maps.rodata_data.as_deref_mut().context("the program has no constants")?.slots =
                SLOTS as u32;
            Ok(open.maps.traps.set_max_entries(SLOTS as u32)?)
        })?;
        Ok(Self {
            slots: Mapped::array(instance.maps.traps.as_fd(), SLOTS * size_of::<Trap>())?,
            _attached: Mutex::new((instance.progs.note_trap.attach()?, instance)),
        })
    }

    /// Those after `time` that have not been overwritten.
    pub fn since(&self, time: u64) -> Vec<Trap> {
        let new = self.slots.words().chunks_exact(WORDS).filter(|slot| slot[0].load(Acquire) > time);
        new.map(|slot| {
            bytemuck::cast::<[u64; WORDS], _>(std::array::from_fn(|word| slot[word].load(Acquire)))
        })
        .collect()
    }
}
