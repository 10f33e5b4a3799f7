//! Where HotSpot keeps things. It says so itself, in the tables that its serviceability agent reads.

use rustc_hash::FxHashMap;

use crate::unwind::runtimes::{Target, target::Offset};

const MAX_ENTRIES: u64 = 4096;
/// The types whose fields and sizes are read.
const TYPES: [&str; 18] = [
    "CodeBlob",
    "nmethod",
    "CompiledMethod",
    "CodeCache",
    "CodeHeap",
    "HeapBlock",
    "VirtualSpace",
    "GrowableArray<int>",
    "PcDesc",
    "Method",
    "ConstMethod",
    "ConstantPool",
    "Klass",
    "InstanceKlass",
    "Symbol",
    "StubRoutines",
    "GrowableArrayBase",
    "GenericGrowableArray",
];

/// A name, and its number.
type Entry = (String, u64);

/// Offsets, sizes and the addresses of static fields.
pub struct Layout {
    pub heaps: u64,
    pub heap_count: u64,
    pub heap_array: u64,
    /// From a `CodeHeap` to the bounds of its code, and to its map of segments.
    pub heap_code: [u64; 2],
    pub heap_map: u64,
    pub segment_shift: u64,
    pub block_header: u64,
    pub call_stub_return: u64,

    pub blob_name: u64,
    pub blob_size: u64,
    pub frame_words: u64,
    /// The field, and its size.
    pub frame_complete: (u64, usize),
    pub code: Part,
    pub blob_code_end: u64,
    pub method: u64,
    pub compile_id: u64,
    pub original_pc: u64,
    pub deoptimizers: [Part; 2],
    pub sites: [Part; 2],
    pub scopes: Part,
    pub metadata: Part,
    pub site_bytes: u64,

    pub const_method: u64,
    pub const_method_bytes: u64,
    pub pool: u64,
    pub pool_bytes: u64,
    pub flags: u64,
    pub code_size: u64,
    pub name_index: u64,
    pub holder: u64,
    pub class_name: u64,
    /// The field, and whether it is the pool's and not the class's.
    pub file_index: (u64, bool),
    pub symbol_length: u64,
    pub symbol_body: u64,
    /// From 20 on, compressed numbers have no zero byte.
    pub lowest_byte: u8,
}

/// A part of a blob: a pointer in it or else its own address, plus a 32-bit offset in it.
#[derive(Clone, Copy)]
pub struct Part {
    pointer: Option<u64>,
    offset: Option<u64>,
}

impl Part {
    pub fn of(self, target: &dyn Target, blob: u64) -> Option<u64> {
        let base = self.pointer.map_or(Some(blob), |field| target.word(blob, field))?;
        Some((self.offset.map_or(Some(0), |field| target.u32(blob, field))? as i32).added_to(base))
    }
}

impl Layout {
    pub fn read(target: &dyn Target, release: u32) -> Option<Self> {
        let known = tables(target)?;
        let find = |name: &str| known.get(name).copied();
        let pointer = |name| Some(Part { pointer: Some(find(name)?), offset: None });
        let offset = |name| Some(Part { pointer: None, offset: Some(find(name)?) });
        // 23 moved the debug information out of the blob.
        let within = |data, name| Some(Part { pointer: find(data), offset: Some(find(name)?) });
        let debug = |name| within("nmethod::_immutable_data", name);
        let space = |name, field| find(name)?.checked_add(find(field)?);
        let scopes =
            pointer("CompiledMethod::_scopes_data_begin").or(debug("nmethod::_scopes_data_offset"))?;
        Some(Self {
            heaps: find("CodeCache::_heaps")?,
            heap_count: find("GrowableArrayBase::_len").or(find("GenericGrowableArray::_len"))?,
            heap_array: find("GrowableArray<int>::_data")?,
            heap_code: [
                space("CodeHeap::_memory", "VirtualSpace::_low_boundary")?,
                space("CodeHeap::_memory", "VirtualSpace::_high_boundary")?,
            ],
            heap_map: space("CodeHeap::_segmap", "VirtualSpace::_low_boundary")?,
            segment_shift: find("CodeHeap::_log2_segment_size")?,
            block_header: find("HeapBlock")?,
            call_stub_return: find("StubRoutines::_call_stub_return_address")?,
            blob_name: find("CodeBlob::_name")?,
            blob_size: find("CodeBlob::_size")?,
            frame_words: find("CodeBlob::_frame_size")?,
            frame_complete: (find("CodeBlob::_frame_complete_offset")?, if release >= 23 { 2 } else { 4 }),
            code: pointer("CodeBlob::_code_begin").or(offset("CodeBlob::_code_offset"))?,
            blob_code_end: find("nmethod::_stub_offset")?,
            method: find("CompiledMethod::_method").or(find("nmethod::_method"))?,
            compile_id: find("nmethod::_compile_id")?,
            original_pc: find("nmethod::_orig_pc_offset")?,
            deoptimizers: [
                pointer("CompiledMethod::_deopt_handler_begin")
                    .or(offset("nmethod::_deopt_handler_offset"))?,
                pointer("CompiledMethod::_deopt_mh_handler_begin")
                    .or(offset("nmethod::_deopt_mh_handler_offset"))?,
            ],
            sites: [
                debug("nmethod::_scopes_pcs_offset")?,
                offset("nmethod::_dependencies_offset").unwrap_or(scopes),
            ],
            scopes,
            metadata: offset("nmethod::_metadata_offset")
                .or(within("CodeBlob::_mutable_data", "CodeBlob::_relocation_size"))?,
            site_bytes: find("PcDesc").filter(|bytes| (8..=64).contains(bytes))?,
            const_method: find("Method::_constMethod")?,
            const_method_bytes: find("ConstMethod")?,
            pool: find("ConstMethod::_constants")?,
            pool_bytes: find("ConstantPool")?,
            flags: find("ConstMethod::_flags").or(find("ConstMethod::_flags._flags"))?,
            code_size: find("ConstMethod::_code_size")?,
            name_index: find("ConstMethod::_name_index")?,
            holder: find("ConstantPool::_pool_holder")?,
            class_name: find("Klass::_name")?,
            file_index: match find("ConstantPool::_source_file_name_index") {
                Some(field) => (field, true),
                None => (find("InstanceKlass::_source_file_name_index")?, false),
            },
            symbol_length: find("Symbol::_length")?,
            symbol_body: find("Symbol::_body")?,
            lowest_byte: (release >= 20).into(),
        })
    }
}

/// The offset or address of each `Type::field`, and the size of each `Type`.
fn tables(target: &dyn Target) -> Option<FxHashMap<String, u64>> {
    let exported = |name| target.word(target.symbol(name)?.start, 0);
    let (mut known, mut names) = (FxHashMap::default(), FxHashMap::default());
    let mut each = |table, stride, type_name, describe: &dyn Fn(&str, u64) -> Option<Entry>| {
        let (table, stride, type_name) = (exported(table)?, exported(stride)?, exported(type_name)?);
        for entry in (0..MAX_ENTRIES).map(|index| index.wrapping_mul(stride).added_to(table)) {
            let Some(name) = target.word(entry, type_name).filter(|&name| name != 0) else { break };
            let wanted =
                || target.c_text(name).and_then(|name| TYPES.into_iter().find(|own| own.as_bytes() == name));
            known.extend(names.entry(name).or_insert_with(wanted).and_then(|name| describe(name, entry)));
        }
        Some(())
    };
    let [field, is_static, offset, address, size] = [
        "gHotSpotVMStructEntryFieldNameOffset",
        "gHotSpotVMStructEntryIsStaticOffset",
        "gHotSpotVMStructEntryOffsetOffset",
        "gHotSpotVMStructEntryAddressOffset",
        "gHotSpotVMTypeEntrySizeOffset",
    ]
    .map(exported);
    each(
        "gHotSpotVMStructs",
        "gHotSpotVMStructEntryArrayStride",
        "gHotSpotVMStructEntryTypeNameOffset",
        &|name, entry| {
            let field = String::from_utf8(target.c_text(target.word(entry, field?)?)?).ok()?;
            let value = if target.u32(entry, is_static?)? == 0 { offset } else { address };
            Some((format!("{name}::{field}"), target.word(entry, value?)?))
        },
    )?;
    each(
        "gHotSpotVMTypes",
        "gHotSpotVMTypeEntryArrayStride",
        "gHotSpotVMTypeEntryTypeNameOffset",
        &|name, entry| Some((name.into(), target.word(entry, size?)?)),
    )?;
    Some(known)
}
