//! Counts what each thread allocates, and keeps glibc from holding on to freed memory, which counts
//! against `limits.memory`.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    static BALANCE: Cell<usize> = const { Cell::new(0) };
}

fn count(gained: usize, freed: usize) {
    BALANCE.set(BALANCE.get().wrapping_add(gained).wrapping_sub(freed));
}

// SAFETY: each call goes to the system's allocator as it came, and counting neither allocates nor panics.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: the caller's conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size(), 0);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size, layout.size());
        // SAFETY: as above.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(0, layout.size());
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Measures what a library allocates on the calling thread.
#[derive(Clone, Copy)]
pub struct Gauge(usize);

impl Gauge {
    /// Starts at 0.
    pub fn start() -> Self {
        Self(BALANCE.get())
    }

    /// The bytes that the thread has allocated since, less those that it has freed.
    pub fn bytes(self) -> usize {
        (BALANCE.get().wrapping_sub(self.0) as isize).max(0) as usize
    }
}

/// Call before any thread starts.
pub fn tune() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these only set numbers in the allocator.
    unsafe {
        // Memory that one thread frees is then there for the others.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // Left alone, this rises to the largest block ever freed, such as the kernel's BTF.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// Returns free pages to the kernel.
pub fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
