//! A uprobe on a function of our own, to learn what its trap costs on this machine.

use std::{fs, hint::black_box, os::fd::OwnedFd};

use anyhow::{Context, Result};

use super::attach::open_event;
use crate::arch::lone_return;

/// A uprobe that only this process meets. Dropping it removes it.
pub struct TrialUprobe {
    _event: OwnedFd,
}

impl TrialUprobe {
    /// Places the uprobe.
    pub fn place() -> Result<Self> {
        let address = lone_return as extern "C" fn() as usize as u64;
        let maps = fs::read_to_string("/proc/self/maps")?;
        let offset = maps.lines().find_map(|line| file_offset(line, address)).context("not mapped")?;
        Ok(Self { _event: open_event("uprobe", 0, Some("/proc/self/exe"), offset, Some(0))? })
    }

    /// Runs into it once.
    pub fn hit(&self) {
        black_box(lone_return as extern "C" fn())();
    }
}

fn file_offset(mapping: &str, address: u64) -> Option<u64> {
    let mut fields = mapping.split([' ', '-']).map(|field| u64::from_str_radix(field, 16).ok());
    let (start, end) = (fields.next()??, fields.next()??);
    let offset = u64::from_str_radix(mapping.split(' ').nth(2)?, 16).ok()?;
    (start..end).contains(&address).then(|| address - start + offset)
}
