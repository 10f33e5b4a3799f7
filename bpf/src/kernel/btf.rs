//! The types of the running kernel and of its modules.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    os::fd::AsRawFd,
    path::Path,
};

use anyhow::{Context, Result};
use libbpf_rs::{
    Btf,
    btf::types::{Composite, MemberAttr, Struct},
};
use nix::sys::memfd::{MFdFlags, memfd_create};

const FOLDER: &str = "/sys/kernel/btf";

/// Parses the running kernel's BTF. It takes several MiB: use it and drop it.
pub fn btf() -> Result<Btf<'static>> {
    Btf::from_path(Path::new(FOLDER).join("vmlinux")).context(
        "cannot read /sys/kernel/btf/vmlinux; pilotlight needs a kernel built with CONFIG_DEBUG_INFO_BTF=y, and sysfs mounted",
    )
}

/// The kernel's BTF followed by a module's; `None` if the module is not loaded or has none.
pub fn module_btf(module: &str) -> Result<Option<Btf<'static>>> {
    let joined = match File::open(Path::new(FOLDER).join(module)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        own => {
            own.map_err(Into::into).and_then(|own| join(File::open(Path::new(FOLDER).join("vmlinux"))?, own))
        }
    };
    joined.map(Some).with_context(|| format!("cannot read the BTF of the module {module}"))
}

/// The start of a BTF file. The offsets count from the end of the header.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Header {
    magic_and_version: u32,
    header_bytes: u32,
    types_offset: u32,
    types_bytes: u32,
    strings_offset: u32,
    strings_bytes: u32,
}

/// libbpf-rs cannot open a BTF that builds on another. But a module numbers its types and strings
/// from where the kernel's end, so joining the two sections of each makes one whole.
fn join(mut kernel: impl Read + Seek, mut module: impl Read + Seek) -> Result<Btf<'static>> {
    let (base, own) = (read_header(&mut kernel)?, read_header(&mut module)?);
    let types_bytes = base.types_bytes + own.types_bytes;
    let header = Header {
        magic_and_version: base.magic_and_version,
        header_bytes: size_of::<Header>() as u32,
        types_offset: 0,
        types_bytes,
        strings_offset: types_bytes,
        strings_bytes: base.strings_bytes + own.strings_bytes,
    };
    let mut joined = File::from(memfd_create("btf", MFdFlags::MFD_CLOEXEC)?);
    joined.write_all(bytemuck::bytes_of(&header))?;
    copy(&mut kernel, base.header_bytes + base.types_offset, base.types_bytes, &mut joined)?;
    copy(&mut module, own.header_bytes + own.types_offset, own.types_bytes, &mut joined)?;
    copy(&mut kernel, base.header_bytes + base.strings_offset, base.strings_bytes, &mut joined)?;
    copy(&mut module, own.header_bytes + own.strings_offset, own.strings_bytes, &mut joined)?;
    Ok(Btf::from_path(format!("/proc/self/fd/{}", joined.as_raw_fd()))?)
}

fn read_header(file: &mut impl Read) -> io::Result<Header> {
    let mut header = Header::default();
    file.read_exact(bytemuck::bytes_of_mut(&mut header)).map(|()| header)
}

fn copy(from: &mut (impl Read + Seek), offset: u32, bytes: u32, to: &mut File) -> io::Result<u64> {
    from.seek(SeekFrom::Start(offset.into()))?;
    io::copy(&mut from.take(bytes.into()), to)
}

/// The offset of a field in a structure, or in one of its anonymous members.
pub(crate) fn member_offset(btf: &Btf<'_>, structure: &str, name: &str) -> Option<i64> {
    fn search(btf: &Btf<'_>, within: Composite<'_>, name: &str) -> Option<i64> {
        within.iter().find_map(|member| {
            let MemberAttr::Normal { offset } = member.attr else { return None };
            let inner = match member.name.filter(|own| !own.is_empty()) {
                Some(own) => (own == name).then_some(0)?,
                None => search(btf, btf.type_by_id(member.ty)?, name)?,
            };
            Some(i64::from(offset / 8) + inner)
        })
    }
    let structure: Struct<'_> = btf.type_by_name(structure)?;
    search(btf, btf.type_by_id(structure.type_id())?, name)
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use libbpf_rs::btf::types::{Enum, Int};

    use super::*;

    /// A file in the format of the kernel's `Documentation/bpf/btf.rst`.
    fn file(types: &[u32], strings: &[u8]) -> Cursor<Vec<u8>> {
        let bytes = size_of_val(types) as u32;
        let header = [0x0001_eb9f, 24, 0, bytes, bytes, strings.len() as u32];
        Cursor::new([bytemuck::cast_slice(&header), bytemuck::cast_slice(types), strings].concat())
    }

    #[test]
    fn a_modules_types_are_found_beside_the_kernels() {
        let kernel = file(&[1, 1 << 24, 4, 32], b"\0int\0");
        // An enum with one member. Its names follow the kernel's five bytes of strings.
        let module = file(&[5, 6 << 24 | 1, 4, 12, 0x3_0001], b"reason\0LAST_ACTION\0");
        let btf = join(kernel, module).unwrap();
        assert!(btf.type_by_name::<Int<'_>>("int").is_some());
        let member = btf.type_by_name::<Enum<'_>>("reason").unwrap().get(0).unwrap();
        assert_eq!((member.name.unwrap().to_str(), member.value), (Some("LAST_ACTION"), 0x3_0001));
    }
}
