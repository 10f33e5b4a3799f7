//! Memory that is shared with the kernel.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::{self, NonNull},
    slice,
    sync::atomic::AtomicU64,
};

/// A mapping of a BPF array, a ring or a perf buffer. None of them can shrink under it.
pub struct Mapped {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the memory is reached as atomics, or as bytes under the condition of `bytes`.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    /// Maps the first `bytes` of an array created with `BPF_F_MMAPABLE`, for reading and writing.
    pub fn array(map: BorrowedFd<'_>, bytes: usize) -> io::Result<Self> {
        Self::new(map, 0, bytes, libc::PROT_READ | libc::PROT_WRITE)
    }

    pub(crate) fn new(fd: BorrowedFd<'_>, offset: usize, bytes: usize, protection: i32) -> io::Result<Self> {
        // SAFETY: a new mapping at an address that the kernel picks touches no memory in use.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                bytes,
                protection,
                libc::MAP_SHARED,
                fd.as_raw_fd(),
                offset as libc::off_t,
            )
        };
        match NonNull::new(start.cast()) {
            Some(mapped) if start != libc::MAP_FAILED => Ok(Self { start: mapped, bytes }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// The memory as 64-bit words.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; atomics allow the
        // kernel's concurrent writes.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), self.bytes / 8) }
    }

    /// A part of the memory as bytes; `None` if it reaches past the end.
    ///
    /// # Safety
    /// The kernel must not write to that part while the slice lives.
    pub(crate) unsafe fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        // SAFETY: the range lies inside the mapping, and the caller vouches for the rest.
        (offset + length <= self.bytes)
            .then(|| unsafe { slice::from_raw_parts(self.start.as_ptr().add(offset), length) })
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is our own mapping, and every borrow of it has ended.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

/// A global variable of a program that is running.
pub(crate) fn read_global(word: &u64) -> u64 {
    // SAFETY: the reference is valid; the read is volatile because the program writes the word.
    unsafe { ptr::read_volatile(word) }
}
