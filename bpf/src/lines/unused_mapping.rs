//! Makes the kernel judge a uprobe when it is attached.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
};

use crate::probe::attach::path_of;

/// A mapping of a file that is never read or run. The kernel examines a probed instruction only
/// once some process maps it, and tells nobody if that happens after the attachment.
pub struct UnusedMapping {
    address: usize,
    bytes: usize,
}

impl UnusedMapping {
    pub fn map(located: &OwnedFd) -> io::Result<Self> {
        let file = File::open(path_of(located))?;
        let bytes = file.metadata()?.len() as usize;
        // SAFETY: a new mapping at an address that the kernel picks touches no memory in use.
        match unsafe {
            libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { address: start as usize, bytes }),
        }
    }
}

impl Drop for UnusedMapping {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and nothing points into it.
        unsafe { libc::munmap(self.address as *mut libc::c_void, self.bytes) };
    }
}
