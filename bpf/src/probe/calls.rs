//! The table of calls in progress. It exists while any probe needs it, and they all share it.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result};
use libbpf_rs::{MapHandle, MapType, libbpf_sys::bpf_map_create_opts};

use super::skel::types::{call, call_key};

/// The calls that the table holds.
pub(super) const CAPACITY: u32 = 8192;
/// About the kernel memory of the table, with the kernel's 64 bytes for each element.
pub const TABLE_BYTES: u64 = CAPACITY as u64 * (size_of::<call_key>() + size_of::<call>() + 64) as u64;

pub(super) fn table() -> Result<Arc<MapHandle>> {
    static TABLE: Mutex<Weak<MapHandle>> = Mutex::new(Weak::new());
    let mut known = TABLE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(table) = known.upgrade() {
        return Ok(table);
    }
    let options = bpf_map_create_opts { sz: size_of::<bpf_map_create_opts>() as _, ..Default::default() };
    let (key, value) = (size_of::<call_key>() as u32, size_of::<call>() as u32);
    let table = MapHandle::create(MapType::Hash, Some("shared_calls"), key, value, CAPACITY, &options);
    let table = Arc::new(table.context("cannot create the table of calls in progress")?);
    *known = Arc::downgrade(&table);
    Ok(table)
}
