//! The names of drop reasons, from the running kernel's BTF. Their numbers differ between kernels.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString},
    ptr::{self, NonNull},
    slice,
};

use anyhow::Result;
use libbpf_rs::{
    btf::{
        ReferencesType,
        types::{Enum, FuncProto, Ptr, Typedef},
    },
    libbpf_sys as sys,
};

use crate::kernel;

/// The subsystems that number reasons of their own, with the module that holds each if it is one.
const SUBSYSTEMS: [(&str, &str); 3] =
    [("qdisc_drop_reason", ""), ("ovs_drop_reason", "openvswitch"), ("mac80211_drop_reason", "mac80211")];

/// What this kernel's `kfree_skb` tracepoint tells.
pub struct Tracepoint {
    /// Names without the common prefix, by number.
    pub reasons: BTreeMap<u32, String>,
    /// Whether it names the receiving socket, as it does from Linux 6.11.
    pub names_socket: bool,
}

impl Tracepoint {
    /// Asks the kernel; `None` if it has no drop reasons.
    pub fn discover() -> Result<Option<Self>> {
        let btf = kernel::btf()?;
        let arguments = btf.type_by_name("btf_trace_kfree_skb").and_then(|name: Typedef<'_>| {
            let pointer = Ptr::try_from(name.referenced_type()).ok()?;
            // The first parameter is the tracepoint's own.
            Some(FuncProto::try_from(pointer.referenced_type()).ok()?.len() - 1)
        });
        let kinds = ["skb_drop_reason"].into_iter().chain(SUBSYSTEMS.map(|(kind, _)| kind));
        let mut reasons = BTreeMap::new();
        for kind in kinds.filter_map(|kind| btf.type_by_name::<Enum<'_>>(kind)) {
            for member in kind.iter() {
                let name = member.name.unwrap_or_default().to_string_lossy();
                add_reason(&mut reasons, member.value as u32, &name);
            }
        }
        let arguments = arguments.filter(|&count| count >= 3 && !reasons.is_empty());
        Ok(arguments.map(|count| Self { reasons, names_socket: count >= 4 }))
    }
}

/// Names that start with `_` mark where a subsystem's numbers begin; the first name of a number wins.
fn add_reason(reasons: &mut BTreeMap<u32, String>, number: u32, name: &str) {
    if !name.starts_with('_') {
        reasons.entry(number).or_insert_with(|| name.trim_start_matches("SKB_DROP_REASON_").to_owned());
    }
}

/// The reasons of the subsystems that are loaded as modules now.
pub fn module_reasons() -> BTreeMap<u32, String> {
    let mut reasons = BTreeMap::new();
    let Some(kernel) = RawBtf::parse("vmlinux", None) else { return reasons };
    for (kind, module) in SUBSYSTEMS.into_iter().filter(|(_, module)| !module.is_empty()) {
        if let Some(btf) = RawBtf::parse(module, Some(&kernel)) {
            btf.for_each_member(kind, |number, name| add_reason(&mut reasons, number, name));
        }
    }
    reasons
}

/// libbpf-rs cannot open a module's BTF, which builds on the kernel's.
struct RawBtf<'base> {
    pointer: NonNull<sys::btf>,
    _base: Option<&'base RawBtf<'base>>,
}

impl<'base> RawBtf<'base> {
    fn parse(name: &str, base: Option<&'base Self>) -> Option<Self> {
        let path = CString::new(format!("/sys/kernel/btf/{name}")).ok()?;
        let base_pointer = base.map_or(ptr::null_mut(), |base| base.pointer.as_ptr());
        // SAFETY: the path is a C string, and the base is null or outlives the result.
        let pointer = NonNull::new(unsafe { sys::btf__parse_split(path.as_ptr(), base_pointer) })?;
        Some(Self { pointer, _base: base })
    }

    fn for_each_member(&self, kind: &str, mut visit: impl FnMut(u32, &str)) {
        let (btf, Ok(kind)) = (self.pointer.as_ptr(), CString::new(kind)) else { return };
        // SAFETY: libbpf has checked the data. An enum's record is followed by as many members as
        // the low 16 bits of `info` say, and each member's name lies in the string table.
        unsafe {
            let Ok(id) = u32::try_from(sys::btf__find_by_name_kind(btf, kind.as_ptr(), sys::BTF_KIND_ENUM))
            else {
                return;
            };
            let record = sys::btf__type_by_id(btf, id);
            let members = slice::from_raw_parts(
                record.add(1).cast::<sys::btf_enum>(),
                ((*record).info & 0xffff) as usize,
            );
            for member in members {
                visit(
                    member.val as u32,
                    &CStr::from_ptr(sys::btf__name_by_offset(btf, member.name_off)).to_string_lossy(),
                );
            }
        }
    }
}

impl Drop for RawBtf<'_> {
    fn drop(&mut self) {
        // SAFETY: the pointer is ours, and whatever builds on it has been dropped.
        unsafe { sys::btf__free(self.pointer.as_ptr()) };
    }
}
