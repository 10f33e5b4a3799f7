//! Keeps glibc's allocator from holding on to freed memory, which counts against `limits.memory`.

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
