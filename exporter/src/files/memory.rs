//! The memory of other processes. A read waits for the process's lock, and for the file behind a page.
//!
//! It goes through `process_vm_readv`, which unlike the `mem` file never touches a device's registers or a
//! page that the process itself may not read.

use std::{
    io::{self, IoSliceMut},
    path::Path,
};

use nix::{
    errno::Errno,
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};

use super::{
    channel::ask_briefly,
    wire::{PIECE_BYTES, Request},
};

/// The most that one request reads, and in how many ranges.
pub const MEMORY_BYTES: usize = PIECE_BYTES;
pub const MEMORY_RANGES: usize = 512;

/// Each range that can be read whole. The thread stands in for a process whose main thread has ended.
pub fn read_memory(pid: u32, tid: u32, ranges: &[(u64, usize)]) -> io::Result<Vec<Option<Vec<u8>>>> {
    let request = Request::Memory { pid, tid, ranges: ranges.to_vec() };
    let answer = ask_briefly(&request, Path::new(&format!("the memory of process {pid}")))?.bytes;
    let (were_read, mut rest) = answer.split_at_checked(ranges.len()).ok_or(Errno::EIO)?;
    let range = |(&(_, length), &was_read): (&(u64, usize), &u8)| {
        rest.split_off(..length).filter(|_| was_read == 1).map(<[u8]>::to_vec)
    };
    Ok(ranges.iter().zip(were_read).map(range).collect())
}

/// A byte for each range that says whether it was read, and then the ranges.
pub(super) fn answer(pid: u32, tid: u32, ranges: &[(u64, usize)]) -> io::Result<Vec<u8>> {
    let total = ranges.iter().fold(0_usize, |sum, (_, length)| sum.saturating_add(*length));
    if total > MEMORY_BYTES || ranges.len() > MEMORY_RANGES {
        return Err(Errno::E2BIG.into());
    }
    let remote: Vec<_> = ranges.iter().map(|&(base, len)| RemoteIoVec { base: base as usize, len }).collect();
    let (mut answer, mut index, mut filled, mut task) = (vec![0; ranges.len() + total], 0, ranges.len(), pid);
    // The kernel stops at the first range that it cannot read.
    while index < ranges.len() {
        let local = &mut [IoSliceMut::new(&mut answer[filled..])];
        let end = match process_vm_readv(Pid::from_raw(task as i32), local, &remote[index..]) {
            Err(Errno::ESRCH) if task != tid => {
                task = tid;
                continue;
            }
            Err(Errno::EFAULT) => filled,
            read => filled + read?,
        };
        while let Some((_, length)) = ranges.get(index).filter(|_| filled <= end) {
            filled += length;
            answer[index] = (filled <= end).into();
            index += 1;
        }
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_cannot_be_read_costs_only_itself() {
        let (first, second, pid) = (*b"first", *b"second", std::process::id());
        let ranges =
            [(8, 3), (first.as_ptr() as u64, 5), (u64::MAX - 2, 8), (16, 1), (second.as_ptr() as u64, 6)];
        assert_eq!(
            read_memory(pid, pid, &ranges).unwrap(),
            [None, Some(first.into()), None, None, Some(second.into())]
        );
    }
}
