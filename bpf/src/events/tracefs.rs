//! The kernel's descriptions of its tracepoints.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    path::Path,
    ptr,
};

use anyhow::{Result, anyhow};

const USUAL_MOUNTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];
const FSOPEN_CLOEXEC: u32 = 1;
const FSCONFIG_CMD_CREATE: u32 = 6;
const FSMOUNT_CLOEXEC: u32 = 1;
const MOUNT_ATTR_RDONLY: u32 = 1;

/// The root of tracefs, for reading.
pub struct Tracefs(OwnedFd);

impl Tracefs {
    /// Opens tracefs where it is mounted. If it is not, makes a read-only mount that is attached to
    /// no directory: nobody else sees it, and it ends with its descriptor.
    pub fn open() -> Result<Self> {
        // The second path is touched only if need be, since that mounts tracefs under debugfs.
        let mounted =
            |root: &str| Path::new(root).join("available_events").exists().then(|| File::open(root));
        let root = match mounted(USUAL_MOUNTS[0]) {
            Some(root) => root.map(OwnedFd::from),
            None => detached_mount().or_else(|error| Ok(mounted(USUAL_MOUNTS[1]).ok_or(error)??.into())),
        };
        root.map(Self).map_err(|error| match error.raw_os_error() {
            Some(libc::ENODEV) => anyhow!("this kernel has no tracefs; events need CONFIG_EVENT_TRACING=y"),
            _ => anyhow!(
                "cannot read tracefs: {error}; run as root with CAP_SYS_ADMIN, or mount it at {}",
                USUAL_MOUNTS[0]
            ),
        })
    }

    /// The text of a file, by its path from the root.
    pub fn read(&self, path: &str) -> Result<String> {
        fs::read_to_string(format!("/proc/self/fd/{}/{path}", self.0.as_raw_fd()))
            .map_err(|error| anyhow!("cannot read {path} in tracefs: {error}"))
    }
}

fn detached_mount() -> io::Result<OwnedFd> {
    let checked =
        |result: libc::c_long| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) };
    let nothing = ptr::null::<u8>();
    // SAFETY: the only pointers passed are a C string and nulls, and each descriptor is new.
    unsafe {
        let setup = checked(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), FSOPEN_CLOEXEC))?;
        let setup = OwnedFd::from_raw_fd(setup);
        checked(libc::syscall(
            libc::SYS_fsconfig,
            setup.as_raw_fd(),
            FSCONFIG_CMD_CREATE,
            nothing,
            nothing,
            0,
        ))?;
        let mount =
            checked(libc::syscall(libc::SYS_fsmount, setup.as_raw_fd(), FSMOUNT_CLOEXEC, MOUNT_ATTR_RDONLY))?;
        Ok(OwnedFd::from_raw_fd(mount))
    }
}
