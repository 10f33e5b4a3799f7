//! Where calls return to that have left their function by a jump.

use libbpf_rs::{MapCore, MapFlags};

use super::Timer;
use crate::mapped::read_global;

/// The most that are remembered, over all processes.
pub(super) const MAX_PLACES: u32 = 256;

/// A return address in one process.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct ReturnPlace {
    pub address: u64,
    incarnation: u64,
    /// 0 outside pilotlight's PID namespace.
    pub pid: u32,
    process: u32,
}

const _: () = assert!(size_of::<ReturnPlace>() == size_of::<super::skel::types::return_place>());

impl Timer {
    /// The places that await [`Self::settle_return`].
    pub fn new_return_places(&mut self) -> Vec<ReturnPlace> {
        let added = self
            .instance
            .maps
            .bss_data
            .as_deref()
            .map_or(0, |globals| read_global(&globals.return_places_added));
        if std::mem::replace(&mut self.return_places_seen, added) == added {
            return Vec::new();
        }
        let map = &self.instance.maps.return_places;
        let is_new =
            |key: &Vec<u8>| map.lookup(key, MapFlags::ANY).is_ok_and(|since| since == Some(vec![0; 8]));
        map.keys()
            .take(MAX_PLACES as usize)
            .filter(is_new)
            .map(|key| bytemuck::pod_read_unaligned(&key))
            .collect()
    }

    /// Says since when a place has had a uprobe. With `None` it never will, and its calls end at their jump.
    pub fn settle_return(&self, place: &ReturnPlace, since: Option<u64>) {
        let value = since.unwrap_or(u64::MAX).to_ne_bytes();
        let _ = self.instance.maps.return_places.update(bytemuck::bytes_of(place), &value, MapFlags::EXIST);
    }

    /// Forgets all that was settled, because some uprobes are gone.
    pub fn forget_return_places(&self) {
        let map = &self.instance.maps.return_places;
        Vec::from_iter(map.keys().take(MAX_PLACES as usize)).iter().for_each(|key| drop(map.delete(key)));
    }
}
