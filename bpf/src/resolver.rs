//! Host name look-up in a statically linked binary. It is here because it needs `unsafe`.

/// Resolves host names from `/etc/hosts` and DNS alone, whatever `/etc/nsswitch.conf` says.
///
/// A static glibc has those two built in. For any other source it would load the host's module,
/// and with it a second libc of another version, which can crash. Call this before any thread starts.
pub fn use_built_in_sources() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};

        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, sources: *const c_char) -> c_int;
        }
        // SAFETY: the declaration is that of <nss.h>, and both arguments are static C strings.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
