//! The programs that walk every process's descriptors for the owners of sockets.

use std::{
    io::{BufReader, ErrorKind, Read},
    mem::size_of,
};

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use libbpf_rs::{Iter, Link};

use crate::{Instance, Shared};

skeleton!("owners");

/// An IP socket that listens or has dropped packets, and one process that holds it. A fork that has run no
/// program of its own is given as its parent, if that holds the socket too.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SocketRecord {
    pub inode: u64,
    /// The address of its file in the kernel.
    pub file: u64,
    /// The process's, as stacks have it.
    pub cgroup: u64,
    /// When the process began, by the monotonic clock.
    pub process_start: u64,
    pub netns_inode: u32,
    pub netns_cookie: u32,
    /// The id, in the first PID namespace, of the process whose descriptor it is.
    pub process: u32,
    /// The socket's own count, which wraps.
    pub drops: u32,
    pub comm: [u8; 16],
    pub port: u16,
    pub protocol: u16,
    /// This and the next two are 0 or 1.
    pub is_listening: u8,
    /// Whether `bind` was given the port, and did not pick it.
    pub chose_its_port: u8,
    /// Whether the process passes the target filters, its other threads aside.
    pub is_target: u8,
    padding: u8,
}

const _: () = assert!(size_of::<SocketRecord>() == size_of::<skel::types::socket_record>());

/// The loaded programs. They run only while they are read.
pub struct OwnerSearch {
    sockets: Link,
    targets: Link,
    _instance: Instance<skel::OwnersSkel<'static>>,
}

impl OwnerSearch {
    /// Loads the programs.
    pub fn load(shared: &Shared) -> Result<Self> {
        let instance = Instance::load(skel::OwnersSkelBuilder::default(), shared, |_| Ok(()))?;
        Ok(Self {
            sockets: instance.progs.list_sockets.attach()?,
            targets: instance.progs.list_targets.attach()?,
            _instance: instance,
        })
    }

    /// Passes each socket to `take`, once for each descriptor of it. This takes time for every open file.
    pub fn sockets(&self, take: impl FnMut(SocketRecord)) -> Result<()> {
        read_all(&self.sockets, take)
    }

    /// Passes to `take` the inode of each target thread's network namespace, and its [`SocketRecord::process`].
    pub fn targets(&self, mut take: impl FnMut(u32, u32)) -> Result<()> {
        read_all(&self.targets, |[inode, process]: [u32; 2]| take(inode, process))
    }
}

fn read_all<T: Pod>(link: &Link, mut take: impl FnMut(T)) -> Result<()> {
    let (mut records, mut record) = (BufReader::new(Iter::new(link)?), T::zeroed());
    loop {
        match records.read_exact(bytemuck::bytes_of_mut(&mut record)).map_err(|error| (error.kind(), error)) {
            Ok(()) => take(record),
            Err((ErrorKind::UnexpectedEof, _)) => return Ok(()),
            // The kernel pauses after a million objects that gave no record.
            Err((ErrorKind::WouldBlock, _)) => {}
            Err((_, error)) => return Err(error.into()),
        }
    }
}
