//! The kernel's own records of forks, execs, executable mappings, exits and BPF programs, from perf.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::{Acquire, Release},
};

use perf_event_open_sys::bindings as sys;

use crate::{arch::PAGE_BYTES, mapped::Mapped, perf};

const HEAD: usize = std::mem::offset_of!(sys::perf_event_mmap_page, data_head) / 8;
const TAIL: usize = std::mem::offset_of!(sys::perf_event_mmap_page, data_tail) / 8;

/// Something that changes how addresses are read. PIDs are those of pilotlight's namespace.
#[derive(Clone, Debug)]
pub enum Change {
    /// A new process, not a thread.
    Fork {
        pid: u32,
        parent: u32,
    },
    Exec {
        pid: u32,
    },
    /// A process's main thread ended.
    Exit {
        pid: u32,
    },
    Map {
        pid: u32,
        region: Region,
    },
    /// A BPF program or trampoline came or, without a name, went.
    KernelCode {
        address: u64,
        size: u64,
        name: Option<String>,
    },
    /// The buffer was full.
    Lost(u64),
}

/// An executable mapping.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    /// The major and minor number.
    pub device: (u32, u32),
    /// 0 for anonymous memory.
    pub inode: u64,
    /// As the process sees it.
    pub path: Box<[u8]>,
}

/// The records of one CPU.
pub struct ProcessLog {
    event: OwnedFd,
    buffer: Mapped,
    size: usize,
}

impl ProcessLog {
    /// Starts recording. `size` is a power of two; the descriptor gets readable when a quarter is used.
    pub fn open(cpu: u32, size: usize) -> io::Result<Self> {
        let event = perf::open_on_cpu(sys::PERF_COUNT_SW_DUMMY, cpu, |attributes| {
            attributes.sample_type = sys::PERF_SAMPLE_TIME.into();
            attributes.set_sample_id_all(1);
            attributes.set_mmap(1);
            attributes.set_mmap2(1);
            attributes.set_comm(1);
            attributes.set_comm_exec(1);
            attributes.set_task(1);
            attributes.set_ksymbol(1);
            attributes.set_use_clockid(1);
            attributes.clockid = libc::CLOCK_MONOTONIC;
            attributes.set_watermark(1);
            attributes.__bindgen_anon_2.wakeup_watermark = size as u32 / 4;
        })?;
        let buffer = Mapped::new(event.as_fd(), 0, PAGE_BYTES + size, libc::PROT_READ | libc::PROT_WRITE)?;
        Ok(Self { event, buffer, size })
    }

    /// Visits each new record, with its time in nanoseconds of `CLOCK_MONOTONIC`.
    pub fn drain(&mut self, mut visit: impl FnMut(u64, Change)) {
        let words = self.buffer.words();
        let (head, mut tail) = (words[HEAD].load(Acquire), words[TAIL].load(Acquire));
        let mut record = Vec::new();
        while tail < head {
            // Records are whole words long, and may wrap around the end.
            let word =
                |index: u64| words[(PAGE_BYTES + (tail + 8 * index) as usize % self.size) / 8].load(Acquire);
            let length = (word(0) >> 48).max(8);
            record.clear();
            record.extend((0..length / 8).map(word));
            if let Some(change) = parse(&record) {
                visit(record[record.len() - 1], change);
            }
            tail += length;
        }
        words[TAIL].store(tail, Release);
    }
}

impl AsFd for ProcessLog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// The layouts are those of `enum perf_event_type`; the last word is the time.
fn parse(record: &[u64]) -> Option<Change> {
    let halves = |index: usize| record.get(index).map(|&word| (word as u32, (word >> 32) as u32));
    let text =
        |index: usize| bytemuck::cast_slice::<u64, u8>(record.get(index..)?).split(|&byte| byte == 0).next();
    let (kind, flags) = halves(0)?;
    let (pid, second) = halves(1)?;
    Some(match kind {
        sys::PERF_RECORD_FORK if pid != second => Change::Fork { pid, parent: second },
        sys::PERF_RECORD_EXIT if pid == halves(2)?.0 => Change::Exit { pid },
        sys::PERF_RECORD_COMM if flags & sys::PERF_RECORD_MISC_COMM_EXEC != 0 => Change::Exec { pid },
        sys::PERF_RECORD_MMAP2 => {
            let &[start, length, offset, _, inode] = record.get(2..7)? else { return None };
            let region = Region {
                start,
                end: start.checked_add(length)?,
                offset,
                device: halves(5)?,
                inode,
                path: text(9)?.into(),
            };
            Change::Map { pid, region }
        }
        sys::PERF_RECORD_KSYMBOL => {
            let (size, kind_and_flags) = halves(2)?;
            let gone = (kind_and_flags >> 16) & sys::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER != 0;
            let name = String::from_utf8_lossy(text(3)?).into_owned();
            Change::KernelCode { address: record[1], size: size.into(), name: (!gone).then_some(name) }
        }
        sys::PERF_RECORD_LOST => Change::Lost(*record.get(2)?),
        _ => return None,
    })
}
