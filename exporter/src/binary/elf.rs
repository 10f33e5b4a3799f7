use std::{
    ops::{Deref, Range},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use object::{
    LittleEndian as LE, elf,
    pod::{Pod, from_bytes, slice_from_all_bytes},
    read::elf::NoteIterator,
};

use super::{
    room::AMPLE,
    source::{Source, name_in},
    unpack::{unpack_zlib, unpack_zstd},
};
use crate::{
    arch,
    files::{Opened, Root, attempt},
};

const PF_LINUX_HUGETLB: u32 = 0x10_0000;
const MAX_HEADERS: u64 = 4096;
const MAX_NOTE_BYTES: u64 = 64 << 10;
const MAX_SECTION_NAME_BYTES: u64 = 1 << 20;
const MAX_NOTES: usize = 16;

/// An open ELF file for this processor. Clones share it.
#[derive(Clone, Debug)]
pub struct Elf {
    pub source: Source,
    pub layout: Arc<Layout>,
    /// See [`Self::within`].
    pub room: usize,
}

/// What the headers say. It outlives the open file.
#[derive(Debug, Default)]
pub struct Layout {
    /// The address of `_start`; 0 if there is none.
    pub entry: u64,
    /// Whether this is an object file or a kernel module, whose sections have no addresses yet.
    pub relocatable: bool,
    /// The GNU build ID in hexadecimal; empty if there is none.
    pub build_id: String,
    /// The loaded segments.
    pub segments: Vec<Segment>,
    /// The section headers, by index; none if they are stripped or damaged.
    pub sections: Vec<Section>,
    /// The segment that holds `.eh_frame_hdr`.
    pub eh_frame_hdr: Option<Segment>,
}

/// A part of the file that is loaded.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: u64,
    pub offset: u64,
    /// The bytes in the file.
    pub size: u64,
    pub executable: bool,
    /// Whether libhugetlbfs is to copy it to huge pages.
    pub wants_huge_pages: bool,
    pub alignment: u64,
}

/// A section header.
#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub address: u64,
    pub offset: u64,
    /// The bytes in the file; 0 for a section without content, as a debug file's `.text`.
    pub size: u64,
    /// The index of a related section: a symbol table's strings.
    pub link: u32,
    /// What its address is a multiple of, if it holds code; else 0.
    pub code_alignment: u64,
    pub compressed: bool,
}

impl Elf {
    /// A file whose headers have been read before.
    pub fn new(source: Source, layout: Arc<Layout>) -> Self {
        Self { source, layout, room: AMPLE }
    }

    /// Opens the file at one of pilotlight's own paths.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Root::own().open(&std::path::absolute(path)?).map_err(anyhow::Error::from);
        file.and_then(Self::from_file).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Reads the headers of an open file.
    pub fn from_file(file: Opened) -> Result<Self> {
        Self::from_source(Source::file(file))
    }

    /// Reads the headers.
    pub fn from_source(source: Source) -> Result<Self> {
        let (layout, is_partial) = attempt(|| Layout::read(&source));
        ensure!(!is_partial, "its file system does not answer in time");
        Ok(Self::new(source, Arc::new(layout?)))
    }

    /// The bytes loaded at `address`: `length` of them, or fewer at the end of their segment.
    pub fn read_at(&self, address: u64, length: u64) -> Result<Vec<u8>> {
        let segment =
            self.segment_at(address).with_context(|| format!("nothing is loaded at {address:#x}"))?;
        let into = address - segment.address;
        self.source.read_up_to(segment.offset.saturating_add(into), length.min(segment.size - into))
    }

    /// A section's size once it is decompressed.
    pub fn section_size(&self, section: &Section) -> Result<u64> {
        if section.compressed { Ok(self.compression(section)?.ch_size.get(LE)) } else { Ok(section.size) }
    }

    /// A section's content, decompressed.
    pub fn section_data(&self, section: &Section) -> Result<Vec<u8>> {
        let header = section.compressed.then(|| self.compression(section)).transpose()?;
        let size = header.map_or(0, |header| header.ch_size.get(LE));
        self.require_room(section.size.saturating_add(size), "sections")?;
        let bytes = self.source.read(section.offset, section.size)?;
        let Some(header) = header else { return Ok(bytes) };
        let data = bytes.get(size_of::<elf::CompressionHeader64<LE>>()..).unwrap_or_default();
        match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => unpack_zlib(data, size as usize),
            elf::ELFCOMPRESS_ZSTD => {
                unpack_zstd(data, size as usize, self.room - bytes.len() - size as usize)
            }
            _ => bail!("section {} is compressed in an unknown way", section.name),
        }
    }

    fn compression(&self, section: &Section) -> Result<elf::CompressionHeader64<LE>> {
        read_one(&self.source, section.offset)
    }
}

impl Deref for Elf {
    type Target = Layout;

    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl Layout {
    /// The first section of that name that has content.
    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| section.name == name && section.size > 0)
    }

    /// The offset in the file of what is loaded at `address`.
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        self.segment_at(address).and_then(|segment| segment.offset.checked_add(address - segment.address))
    }

    /// The same, if what is loaded there can run.
    pub fn offset_of_code(&self, address: u64) -> Option<u64> {
        self.offset_of(address).filter(|&offset| self.address_of(offset) == Some(address))
    }

    /// The address of the code at `offset` in the file.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let mut code = self.segments.iter().filter(|segment| segment.executable);
        let segment = code.find(|segment| offset.wrapping_sub(segment.offset) < segment.size)?;
        segment.address.checked_add(offset - segment.offset)
    }

    /// The segments that lie in a mapping of the file from `offset` on, each with what the process adds to its addresses.
    /// The page at a border between two may be either's.
    pub fn biases(&self, mapped: Range<u64>, offset: u64) -> impl Iterator<Item = (&Segment, u64)> {
        let (start, end) =
            (mapped.start.wrapping_sub(offset), offset.saturating_add(mapped.end - mapped.start));
        let inside = self
            .segments
            .iter()
            .filter(move |own| own.offset < end && own.offset.saturating_add(own.size) > offset);
        inside.map(move |own| (own, start.wrapping_add(own.offset).wrapping_sub(own.address)))
    }

    /// About the memory that this takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&*self.segments)
            + self
                .sections
                .iter()
                .map(|section| size_of::<Section>() + 16 + section.name.len())
                .sum::<usize>()
    }

    fn segment_at(&self, address: u64) -> Option<&Segment> {
        self.segments
            .iter()
            .find(|segment| address >= segment.address && address - segment.address < segment.size)
    }

    fn read(source: &Source) -> Result<Self> {
        let header: elf::FileHeader64<LE> = read_one(source, 0).context("not an ELF file")?;
        let ident = &header.e_ident;
        ensure!(ident.magic == elf::ELFMAG, "not an ELF file");
        ensure!(
            ident.class == elf::ELFCLASS64 && ident.data == elf::ELFDATA2LSB,
            "not a 64-bit little-endian ELF file"
        );
        ensure!(header.e_machine.get(LE) == arch::ELF_MACHINE, "the file is for another processor");
        let mut layout = Self {
            entry: header.e_entry.get(LE),
            relocatable: header.e_type.get(LE) == elf::ET_REL,
            sections: read_sections(source, &header).unwrap_or_default(),
            ..Self::default()
        };
        let mut notes = Vec::new();
        let count = header.e_phnum.get(LE).into();
        for program in read_many::<elf::ProgramHeader64<LE>>(source, header.e_phoff.get(LE), count)? {
            let segment = Segment {
                address: program.p_vaddr.get(LE),
                offset: program.p_offset.get(LE),
                size: program.p_filesz.get(LE),
                executable: program.p_flags.get(LE).contains(elf::PF_X),
                wants_huge_pages: program.p_flags.get(LE).0 & PF_LINUX_HUGETLB != 0,
                alignment: program.p_align.get(LE),
            };
            match program.p_type.get(LE) {
                elf::PT_LOAD => layout.segments.push(segment),
                elf::PT_GNU_EH_FRAME => layout.eh_frame_hdr = Some(segment),
                elf::PT_NOTE => notes.push((segment.offset, segment.size)),
                _ => {}
            }
        }
        let section = layout.section(".note.gnu.build-id").map(|note| (note.offset, note.size));
        let read = |(offset, size): (u64, u64)| source.read(offset, size.min(MAX_NOTE_BYTES)).ok();
        let mut notes = section.into_iter().chain(notes).take(MAX_NOTES).filter_map(read);
        layout.build_id = notes.find_map(|notes| build_id_in(&notes)).unwrap_or_default();
        Ok(layout)
    }
}

fn read_sections(source: &Source, header: &elf::FileHeader64<LE>) -> Result<Vec<Section>> {
    let headers: Vec<elf::SectionHeader64<LE>> =
        read_many(source, header.e_shoff.get(LE), header.e_shnum.get(LE).into())?;
    let names = headers.get(usize::from(header.e_shstrndx.get(LE).0)).context("no section names")?;
    let names = source.read(names.sh_offset.get(LE), names.sh_size.get(LE).min(MAX_SECTION_NAME_BYTES))?;
    let section = |header: &elf::SectionHeader64<LE>| {
        let name = name_in(&names, header.sh_name.get(LE) as usize);
        let is_code = header.sh_flags.get(LE).contains(elf::SHF_EXECINSTR);
        Section {
            name: String::from_utf8_lossy(&name[..name.len().min(128)]).into_owned(),
            address: header.sh_addr.get(LE),
            offset: header.sh_offset.get(LE),
            size: if header.sh_type.get(LE) == elf::SHT_NOBITS { 0 } else { header.sh_size.get(LE) },
            link: header.sh_link.get(LE),
            code_alignment: if is_code { header.sh_addralign.get(LE) } else { 0 },
            compressed: header.sh_flags.get(LE).contains(elf::SHF_COMPRESSED),
        }
    };
    Ok(headers.iter().map(section).collect())
}

/// The GNU build ID among ELF notes, in hexadecimal.
pub fn build_id_in(notes: &[u8]) -> Option<String> {
    let mut notes = NoteIterator::<elf::FileHeader64<LE>>::new(LE, 4, notes).ok()?;
    while let Some(note) = notes.next().ok()? {
        if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
            return Some(note.desc().iter().take(64).map(|byte| format!("{byte:02x}")).collect());
        }
    }
    None
}

fn read_one<T: Pod>(source: &Source, offset: u64) -> Result<T> {
    let bytes = source.read(offset, size_of::<T>() as u64)?;
    from_bytes(&bytes).map(|(value, _)| *value).map_err(|()| anyhow!("a header is damaged"))
}

fn read_many<T: Pod>(source: &Source, offset: u64, count: u64) -> Result<Vec<T>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let bytes = source.read(offset, count.min(MAX_HEADERS) * size_of::<T>() as u64)?;
    slice_from_all_bytes(&bytes).map(<[T]>::to_vec).map_err(|()| anyhow!("a header is damaged"))
}
