//! The numbers of system calls, which tracefs does not tell.

use syscalls::Sysno;

/// An event is named for the kernel's function, which for these is not the call's name.
const EVENT_NAMES: [(&str, Sysno); 6] = [
    ("newstat", Sysno::stat),
    ("newfstat", Sysno::fstat),
    ("newlstat", Sysno::lstat),
    ("newuname", Sysno::uname),
    ("sendfile64", Sysno::sendfile),
    ("umount", Sysno::umount2),
];

/// The number of the call whose events are `sys_enter_NAME` and `sys_exit_NAME`; `None` for one that is
/// newer than this build.
pub fn syscall_number(name: &str) -> Option<u16> {
    let renamed = EVENT_NAMES.iter().find(|(event, _)| *event == name).map(|(_, call)| *call);
    renamed.or_else(|| name.parse().ok()).map(|call| call.id() as u16)
}

/// The name by which programs know a call.
pub fn syscall_name(number: u16) -> Option<&'static str> {
    Sysno::new(number.into()).map(|call| call.name())
}

/// The `NAME` of a call's events.
pub fn syscall_event(call: &str) -> &str {
    EVENT_NAMES.iter().find(|(_, own)| own.name() == call).map_or(call, |(event, _)| event)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_events_have_libcs_numbers() {
        let known = [
            ("read", libc::SYS_read),
            ("newstat", libc::SYS_stat),
            ("newfstat", libc::SYS_fstat),
            ("newlstat", libc::SYS_lstat),
            ("newfstatat", libc::SYS_newfstatat),
            ("newuname", libc::SYS_uname),
            ("sendfile64", libc::SYS_sendfile),
            ("umount", libc::SYS_umount2),
            ("openat", libc::SYS_openat),
            ("rseq", libc::SYS_rseq),
            ("clone3", libc::SYS_clone3),
            ("mseal", libc::SYS_mseal),
        ];
        for (name, number) in known {
            assert_eq!(super::syscall_number(name).map(i64::from), Some(number), "{name}");
        }
    }
}
