//! What the arguments of system calls mean, where the kernel's formats do not say.

use pilotlight_bpf::events::{Field, Storage};

use super::{catalog::Declared, meaning::Meaning};

macro_rules! named {
    ($($name:ident),*) => { vec![$((i64::from(libc::$name), stringify!($name).to_owned())),*] };
}

/// Corrects an argument of the call that `event` is the entry of.
pub fn interpret(event: &str, argument: &mut Declared) {
    let (call, c_type) =
        (event.trim_start_matches("syscalls:sys_enter_"), argument.c_type.trim_start_matches("const "));
    // Each is stored as an unsigned long, and many descriptors are declared as unsigned too.
    let signed_bytes = match (c_type, &*argument.name) {
        ("off_t" | "loff_t" | "long" | "ssize_t", _) => Some(8),
        ("clockid_t" | "key_t" | "mqd_t" | "timer_t", _) => Some(4),
        ("unsigned int" | "unsigned long", name) if name.ends_with("fd") => Some(4),
        _ => None,
    };
    if let Some(size) = signed_bytes {
        argument.field = Some(Field { storage: Storage::Signed, offset: argument.offset, size });
    }
    match (call, &*argument.name) {
        (_, "addr" | "brk" | "start") if c_type == "unsigned long" => argument.c_type = "void *".into(),
        (_, "prot") => argument.meaning = Meaning::Flags(named![PROT_NONE, PROT_READ, PROT_WRITE, PROT_EXEC]),
        ("mmap", "flags") => {
            argument.meaning = Meaning::Flags(named![
                MAP_SHARED,
                MAP_PRIVATE,
                MAP_FIXED,
                MAP_ANONYMOUS,
                MAP_DENYWRITE,
                MAP_NORESERVE,
                MAP_POPULATE,
                MAP_STACK
            ]);
        }
        ("lseek", "whence") => {
            argument.meaning = Meaning::Enum(named![SEEK_SET, SEEK_CUR, SEEK_END, SEEK_DATA, SEEK_HOLE])
        }
        ("socket" | "socketpair", "family") => {
            argument.meaning = Meaning::Enum(named![AF_UNIX, AF_INET, AF_INET6, AF_NETLINK, AF_PACKET]);
        }
        _ => {}
    }
}
