//! A read lease: the kernel holds back whoever opens the file for writing until it is released.
//!
//! A uprobe belongs to an inode and an offset. If the file were rewritten in place under it, the
//! new program would start with breakpoints in the middle of its instructions.

use std::{fs::File, io, os::fd::AsRawFd};

/// Not in the libc crate for every target.
const F_SETSIG: i32 = 10;

/// Held until it is dropped.
pub struct Lease(File);

impl Lease {
    /// Leases a file that is open for reading. `WouldBlock` if it is open for writing somewhere.
    pub fn take(file: &File) -> io::Result<Self> {
        let lease = Self(file.try_clone()?);
        // The holder is signalled when a writer comes. SIGIO would end it; SIGURG is ignored.
        lease.control(F_SETSIG, libc::SIGURG)?;
        lease.control(libc::F_SETLEASE, libc::F_RDLCK)?;
        lease.control(libc::F_SETOWN, 0)?;
        Ok(lease)
    }

    /// Whether a writer is waiting.
    pub fn is_wanted(&self) -> bool {
        !self.control(libc::F_GETLEASE, 0).is_ok_and(|kind| kind == libc::F_RDLCK)
    }

    fn control(&self, command: i32, argument: i32) -> io::Result<i32> {
        // SAFETY: these commands take a number, and touch no memory of ours.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.control(libc::F_SETLEASE, libc::F_UNLCK);
    }
}
