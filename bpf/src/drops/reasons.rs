//! The names of drop reasons, from the running kernel's BTF. Their numbers differ between kernels.

use std::collections::BTreeMap;

use anyhow::Result;
use libbpf_rs::{
    Btf,
    btf::{
        ReferencesType,
        types::{Enum, FuncProto, Ptr, Typedef},
    },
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
        kinds.for_each(|kind| add_reasons(&mut reasons, &btf, kind));
        let arguments = arguments.filter(|&count| count >= 3 && !reasons.is_empty());
        Ok(arguments.map(|count| Self { reasons, names_socket: count >= 4 }))
    }
}

/// The reasons of the subsystems that are loaded as modules now.
pub fn module_reasons() -> BTreeMap<u32, String> {
    let mut reasons = BTreeMap::new();
    for (kind, module) in SUBSYSTEMS.into_iter().filter(|(_, module)| !module.is_empty()) {
        match kernel::module_btf(module) {
            Ok(Some(btf)) => add_reasons(&mut reasons, &btf, kind),
            Ok(None) => {}
            Err(error) => tracing::warn!("the drop reasons of {module} have no names: {error:#}"),
        }
    }
    reasons
}

/// Names that start with `_` mark where a subsystem's numbers begin; the first name of a number wins.
fn add_reasons(reasons: &mut BTreeMap<u32, String>, btf: &Btf<'_>, kind: &str) {
    let Some(kind) = btf.type_by_name::<Enum<'_>>(kind) else { return };
    for member in kind.iter() {
        let name = member.name.unwrap_or_default().to_string_lossy();
        if !name.starts_with('_') {
            let name = name.trim_start_matches("SKB_DROP_REASON_");
            reasons.entry(member.value as u32).or_insert_with(|| name.to_owned());
        }
    }
}
