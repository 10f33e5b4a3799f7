//! A loaded copy of one BPF object.

use std::{
    collections::HashMap,
    fs,
    io::{BufReader, Read},
    mem::MaybeUninit,
    ops::{Deref, DerefMut},
    os::fd::{AsFd, AsRawFd, RawFd},
    ptr::NonNull,
    slice,
};

use anyhow::Result;
use libbpf_rs::{
    Iter, Link, MapCore, MapFlags, MapHandle, MapType, Object, OpenObject, PrintLevel,
    libbpf_sys::bpf_map_create_opts,
    skel::{OpenSkel, SkelBuilder},
};

use crate::{Shared, arch::PAGE_BYTES};

/// A skeleton together with the storage that it borrows. Dropping it unloads the object.
pub struct Instance<S> {
    // Fields drop in this order, so the skeleton goes before its storage.
    skeleton: S,
    _storage: Storage,
}

struct Storage(NonNull<MaybeUninit<OpenObject>>);

// SAFETY: the storage is reached only through the skeleton, whose own `Send` and `Sync` decide.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Drop for Storage {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and the skeleton that borrowed it is gone.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<S> Instance<S> {
    /// Opens an object, points its `shared_*` maps at those of `shared`, lets `configure` set
    /// constants and sizes, and loads it.
    pub fn load<B, O>(
        builder: B,
        shared: &Shared,
        configure: impl FnOnce(&mut O) -> Result<()>,
    ) -> Result<Self>
    where
        B: SkelBuilder<'static, Output = O>,
        O: OpenSkel<'static, Output = S>,
    {
        Self::load_alone(builder, |open| {
            shared.lend_maps(open.open_object_mut(), |_| true)?;
            configure(open)
        })
    }

    /// Loads an object that shares no maps.
    pub fn load_alone<B, O>(builder: B, configure: impl FnOnce(&mut O) -> Result<()>) -> Result<Self>
    where
        B: SkelBuilder<'static, Output = O>,
        O: OpenSkel<'static, Output = S>,
    {
        let storage = Storage(NonNull::from(Box::leak(Box::new(MaybeUninit::uninit()))));
        // SAFETY: the storage outlives the skeleton, in `Self` and on the error paths below, and
        // the owners in this crate never move a skeleton's parts out of it.
        let mut open = builder.open(unsafe { &mut *storage.0.as_ptr() })?;
        configure(&mut open)?;
        Ok(Self { skeleton: open.load()?, _storage: storage })
    }
}

impl<S> Deref for Instance<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.skeleton
    }
}

impl<S> DerefMut for Instance<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.skeleton
    }
}

/// A map that belongs to no object.
pub(crate) fn create_map(kind: MapType, name: &str, key: u32, value: u32, entries: u32) -> Result<MapHandle> {
    let options = bpf_map_create_opts { sz: size_of::<bpf_map_create_opts>() as _, ..Default::default() };
    Ok(MapHandle::create(kind, Some(name), key, value, entries, &options)?)
}

/// Puts `map` in an array of one map. The kernel returns once no program uses the former one.
pub(crate) fn put_map(slot: &impl MapCore, map: impl AsFd) -> Result<()> {
    Ok(slot.update(&[0; 4], &map.as_fd().as_raw_fd().to_ne_bytes(), MapFlags::ANY)?)
}

/// Runs an iterator program from the start, and reads what it writes.
pub(crate) fn iterate(link: &Link) -> Result<BufReader<Iter>> {
    // As large as the kernel's own buffer, so that each read ends with a whole record.
    Ok(BufReader::with_capacity(8 * PAGE_BYTES, Iter::new(link)?))
}

/// The next record of an iterator's output; `None` at its end.
///
/// # Safety
/// Any bytes must be a valid `T`.
pub(crate) unsafe fn read_record<T>(from: &mut impl Read, bytes: usize) -> Option<T> {
    let mut record = MaybeUninit::<T>::zeroed();
    // SAFETY: the slice lies within the record, which is initialised; the caller vouches for the rest.
    unsafe {
        from.read_exact(slice::from_raw_parts_mut(record.as_mut_ptr().cast(), bytes.min(size_of::<T>())))
            .ok()?;
        Some(record.assume_init())
    }
}

/// The kernel memory of an object's own maps, as the kernel reports it.
pub fn map_bytes(object: &Object) -> u64 {
    let own = object.maps().filter(|map| !map.name().to_string_lossy().starts_with("shared_"));
    own.filter_map(|map| map_id_and_bytes(map.as_fd().as_raw_fd())).map(|(_, bytes)| bytes).sum()
}

/// The kernel memory of all maps that this process has open.
pub fn all_map_bytes() -> u64 {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let is_map =
        |fd: &fs::DirEntry| fs::read_link(fd.path()).is_ok_and(|to| to.as_os_str() == "anon_inode:bpf-map");
    let maps =
        descriptors.filter(is_map).filter_map(|fd| map_id_and_bytes(fd.file_name().to_str()?.parse().ok()?));
    maps.collect::<HashMap<_, _>>().values().sum()
}

fn map_id_and_bytes(fd: RawFd) -> Option<(u64, u64)> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
    let field = |name| info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
    // Before Linux 6.4, a ring's pages are left out of `memlock`.
    let ring = if field("map_type:")? == MapType::RingBuf as u64 { field("max_entries:")? } else { 0 };
    Some((field("map_id:")?, field("memlock:")?.max(ring)))
}

/// Sends libbpf's messages to the debug log: an attachment that is refused is routine here.
pub fn route_libbpf_log() {
    libbpf_rs::set_print(Some((PrintLevel::Warn, |_, message| {
        tracing::debug!("{}", message.trim_end());
    })));
}
