//! Code that a program has copied out of its file, to the same address in huge pages.

use pilotlight_bpf::process_log::Region;

use super::files::MappedFile;

/// So many bytes of a copy are compared with its file.
const COMPARED_BYTES: u64 = 256;

/// Whether a mapping is memory that no program's file lies behind.
pub fn is_memory(region: &Region) -> bool {
    let is_shared = ["/memfd:", "/dev/zero", "/SYSV", "/anon_hugepage"]
        .iter()
        .any(|name| region.path.starts_with(name.as_bytes()));
    is_shared || (region.inode == 0 && &*region.path != b"[vdso]")
}

/// Whether a mapping is of a program's file.
pub fn is_of_file(region: &Region) -> bool {
    region.inode != 0 && !is_memory(region)
}

/// Gives each executable line of a `maps` file, with the mapping of a file that it may have been cut out of.
/// Lines are given with whether they are executable.
pub fn with_neighbours(
    lines: impl Iterator<Item = (Region, bool)>,
) -> impl Iterator<Item = (Region, Option<Region>)> {
    let (mut lines, mut before) = (lines.peekable(), None::<Region>);
    std::iter::from_fn(move || {
        loop {
            let (region, is_executable) = lines.next()?;
            let beside = (is_executable && is_memory(&region)).then(|| {
                let after = lines.peek().map(|(next, _)| next).filter(|next| next.start == region.end);
                let before = before.as_ref().filter(|last| last.end == region.start);
                before.into_iter().chain(after).find(|own| is_of_file(own)).cloned()
            });
            if is_executable {
                before = Some(region.clone());
                return Some((region, beside.flatten()));
            }
            before = Some(region);
        }
    })
}

/// What `copy` holds, if it lies where `file`, which is mapped at `beside`, has code, and still starts like that. A
/// library may have been closed, and a JIT have got its addresses. `read` gives the process's memory while it lives.
pub fn copied_from(
    file: MappedFile,
    beside: &Region,
    copy: &Region,
    read: impl Fn(u64, usize) -> Option<Vec<u8>>,
) -> Option<MappedFile> {
    let MappedFile::File { binary, route, .. } = file else { return None };
    let offset = binary.layout.biases(beside.start..beside.end, beside.offset).find_map(|(_, bias)| {
        let (start, end) = (copy.start.wrapping_sub(bias), copy.end.wrapping_sub(bias));
        let mut code = binary.layout.segments.iter().filter(|own| own.executable);
        let segment = code.find(|own| own.address < end && own.address.saturating_add(own.size) > start)?;
        let first = segment.address.max(start);
        let original = binary.open()?.read_at(first, COMPARED_BYTES).ok()?;
        let is_same = read(first.wrapping_add(bias), original.len()).is_none_or(|own| own == original);
        is_same.then(|| segment.offset.wrapping_add(start).wrapping_sub(segment.address))
    })?;
    Some(MappedFile::File { binary, route, offset })
}
