//! A NIC's statistics, as `ethtool -S` shows them. They have no netlink interface, and need no privilege.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr, slice,
};

const GET_DRIVER_INFO: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const STATISTICS_SET: u32 = 1;
/// The size of `struct ethtool_drvinfo`, and the places of its `driver` and `n_stats`.
const INFO_BYTES: usize = 196;
const DRIVER_AT: usize = 4;
const COUNT_AT: usize = 180;
/// A name that is this long has no NUL.
const NAME_BYTES: usize = 32;
/// A multiple of any size of page.
const GUARD_BYTES: usize = 64 << 10;

/// An interface in the namespace of `socket`, which may be of any kind.
pub struct Ethtool<'a> {
    pub socket: BorrowedFd<'a>,
    pub interface: &'a str,
}

impl Ethtool<'_> {
    /// The driver's name, which ends at its first NUL, and how many statistics it has.
    pub fn driver(&self) -> io::Result<(Vec<u8>, u32)> {
        let info = self.ask(&[GET_DRIVER_INFO], INFO_BYTES)?;
        Ok((info[DRIVER_AT..][..NAME_BYTES].to_vec(), bytemuck::pod_read_unaligned(&info[COUNT_AT..][..4])))
    }

    /// The entries of its receive rings, and the most that they can be given.
    pub fn receive_ring(&self) -> io::Result<(u32, u32)> {
        let words: [u32; 9] = bytemuck::pod_read_unaligned(&self.ask(&[GET_RINGS], size_of::<[u32; 9]>())?);
        Ok((words[5], words[1]))
    }

    /// The names of its `count` statistics. Each ends at its first NUL.
    pub fn names(&self, count: u32) -> io::Result<Vec<Vec<u8>>> {
        let names = self.list(&[GET_STRINGS, STATISTICS_SET, count], NAME_BYTES)?;
        Ok(names.chunks(NAME_BYTES).map(<[u8]>::to_vec).collect())
    }

    /// Their values. Some drivers ask the firmware for them, and hold the RTNL lock meanwhile.
    pub fn values(&self, count: u32) -> io::Result<Vec<u64>> {
        let values = self.list(&[GET_STATISTICS, count], size_of::<u64>())?;
        Ok(values.chunks(size_of::<u64>()).map(bytemuck::pod_read_unaligned).collect())
    }

    /// `request` ends in the number of items that are expected.
    fn list(&self, request: &[u32], item_bytes: usize) -> io::Result<Vec<u8>> {
        let (head, count) = (size_of_val(request), request.last().map_or(0, |&count| count as usize));
        let mut answer = self.ask(request, head + count * item_bytes)?;
        let items = answer.split_off(head);
        let is_as_asked = answer == bytemuck::cast_slice::<_, u8>(request);
        is_as_asked.then_some(items).ok_or_else(|| io::Error::other("the number of statistics has changed"))
    }

    /// The kernel is not told the size of the answer's buffer, and overruns it if queues have just been
    /// added. So it is followed by memory that cannot be written, where that ends in `EFAULT`.
    fn ask(&self, request: &[u32], bytes: usize) -> io::Result<Vec<u8>> {
        let (room, mut name) = (bytes.next_multiple_of(GUARD_BYTES), [0; libc::IFNAMSIZ]);
        name[..libc::IFNAMSIZ - 1]
            .iter_mut()
            .zip(self.interface.bytes())
            .for_each(|(to, byte)| *to = byte as _);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new, nothing else knows of it, and it is unmapped only after the last use.
        // `room` bytes of it are writable before any is touched, which hold the request and the answer.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), room + GUARD_BYTES, libc::PROT_NONE, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let mut call = libc::ifreq {
                ifr_name: name,
                ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: start.cast() },
            };
            let has_answered = libc::mprotect(start, room, libc::PROT_READ | libc::PROT_WRITE) == 0 && {
                ptr::copy_nonoverlapping(request.as_ptr(), start.cast(), request.len());
                libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut call) >= 0
            };
            let answer = has_answered.then(|| slice::from_raw_parts(start.cast::<u8>(), bytes).to_vec());
            let answer = answer.ok_or_else(io::Error::last_os_error);
            libc::munmap(start, room + GUARD_BYTES);
            answer
        }
    }
}
