//! HotSpot's generated code: which blob holds an address, and what was inlined there.

use std::{collections::BTreeMap, ops::Range, rc::Rc, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    layout::Layout,
    methods::{Method, Methods, Numbers},
};
use crate::{
    arch::Code,
    model::{Frame, Line, text::is_among},
    unwind::runtimes::{
        Sample, Target,
        proof::Proof,
        target::{Offset, number},
    },
};

const MAX_HEAPS: u32 = 8;
/// Each hop goes back by up to 254 segments.
const MAX_HOPS: usize = 1024;
const FREE_SEGMENT: u64 = 0xff;
const MAX_SITES_BYTES: u64 = 1 << 20;
const MAX_CODE_BYTES: u64 = 128 << 10;
const MAX_INLINED: usize = 32;

/// The blobs that were read.
#[derive(Default)]
pub struct CodeCache {
    heaps: Vec<Heap>,
    /// By their first address.
    blobs: BTreeMap<u64, Blob>,
}

struct Heap {
    code: Range<u64>,
    /// A byte for each segment, which says how far to go back on the way to its block's first.
    map: u64,
    shift: u32,
}

/// A piece of generated code.
pub struct Blob {
    end: u64,
    /// 0 if it has no frame of a fixed size.
    pub frame_bytes: u64,
    /// Before this address, the frame is being built.
    pub frame_complete: u64,
    pub content: Content,
    proof: Proof,
    /// Samples up to this time may be of other code, which had its addresses.
    pub unsure_until: u64,
}

pub enum Content {
    Interpreter,
    /// Code that only passes a call on, and has no frame.
    Adapter,
    /// Code that does a job for the virtual machine, under this name.
    Stub(Arc<Frame>),
    Compiled(Box<Compiled>),
}

/// A compiled method.
pub struct Compiled {
    method: Rc<Method>,
    code: Range<u64>,
    /// A frame that is to be deoptimised returns to one of these, and has its true address this far into it.
    deoptimizers: [u64; 2],
    original_pc: i32,
    /// The offset of each call and safepoint, and that of its innermost scope; in order.
    sites: Box<[(u32, u32)]>,
    /// By offset, the shortest first; once a sample has interrupted the code.
    loops: Option<Box<[Range<u32>]>>,
    scopes: u64,
    metadata: u64,
    /// By scope.
    frames: FxHashMap<u32, Arc<Frame>>,
}

impl CodeCache {
    /// Whether the address may be that of generated code.
    pub fn contains(&mut self, target: &dyn Target, layout: &Layout, address: u64) -> bool {
        if self.heaps.is_empty() {
            self.heaps = read_heaps(target, layout).unwrap_or_default();
        }
        self.heaps.iter().any(|heap| heap.code.contains(&address))
    }

    pub fn blob(
        &mut self,
        sample: &Sample<'_>,
        layout: &Layout,
        methods: &mut Methods,
        address: u64,
    ) -> Option<&mut Blob> {
        let known = self.blobs.range(..=address).next_back().filter(|(_, blob)| address < blob.end);
        let start = match known.filter(|(_, blob)| blob.proof.is_assumed(sample)) {
            Some((&start, _)) => start,
            None => {
                let start = self.find(sample.target, layout, address)?;
                let mut blob =
                    Blob::read(sample, layout, methods, start).filter(|blob| address < blob.end)?;
                let former = self.blobs.range(..blob.end).rev().take_while(|(_, former)| former.end > start);
                for former in former.map(|(&former, _)| former).collect::<Vec<_>>() {
                    let gone_at = self.blobs.remove(&former).and_then(|own| own.proof.broken_at());
                    blob.unsure_until = blob.unsure_until.max(gone_at.unwrap_or(0));
                }
                self.blobs.insert(start, blob);
                start
            }
        };
        self.blobs.get_mut(&start)
    }

    fn find(&self, target: &dyn Target, layout: &Layout, address: u64) -> Option<u64> {
        let heap = self.heaps.iter().find(|heap| heap.code.contains(&address))?;
        let mut segment = (address - heap.code.start) >> heap.shift;
        for _ in 0..MAX_HOPS {
            match target.number(segment.added_to(heap.map), 1).filter(|&hop| hop != FREE_SEGMENT)? {
                0 => return Some(layout.block_header.added_to(heap.code.start + (segment << heap.shift))),
                hop => segment = segment.checked_sub(hop)?,
            }
        }
        None
    }
}

fn read_heaps(target: &dyn Target, layout: &Layout) -> Option<Vec<Heap>> {
    let list = target.word(layout.heaps, 0)?;
    let count = target.u32(list, layout.heap_count)?.min(MAX_HEAPS);
    let read = |heap| {
        let [start, end] = layout.heap_code.map(|field| target.word(heap, field));
        let shift = target.u32(heap, layout.segment_shift).filter(|&shift| shift < 16)?;
        Some(Heap { code: start?..end?, map: target.word(heap, layout.heap_map)?, shift })
    };
    target.words(target.word(list, layout.heap_array)?, count as usize)?.into_iter().map(read).collect()
}

impl Blob {
    fn read(sample: &Sample<'_>, layout: &Layout, methods: &mut Methods, start: u64) -> Option<Self> {
        let target = sample.target;
        let (name, code) =
            (target.c_text(target.word(start, layout.blob_name)?)?, layout.code.of(target, start)?);
        let content = match str::from_utf8(&name).ok()? {
            "Interpreter" => Content::Interpreter,
            "nmethod" | "native nmethod" => {
                Content::Compiled(Compiled::read(sample, layout, methods, start, code)?.into())
            }
            name if name.ends_with("adapters") || is_among("vtable* InlineCacheBuffer", name) => {
                Content::Adapter
            }
            _ => Content::Stub(sample.frame(vec![Line::of(sample.text(&name))])),
        };
        let mut facts = vec![(layout.blob_name.added_to(start), 8)];
        facts.extend(matches!(content, Content::Compiled(_)).then(|| (layout.compile_id.added_to(start), 4)));
        let (field, bytes) = layout.frame_complete;
        // It is -1 for a frame that is never complete.
        let complete =
            target.number(field.added_to(start), bytes).filter(|offset| offset >> (8 * bytes - 1) == 0);
        sample.keep(size_of::<Self>());
        Some(Self {
            end: start.checked_add(target.u32(start, layout.blob_size)?.into())?,
            frame_bytes: 8 * u64::try_from(target.u32(start, layout.frame_words)? as i32).unwrap_or(0),
            frame_complete: complete.unwrap_or(0).added_to(code),
            unsure_until: if let Content::Compiled(compiled) = &content {
                compiled.method.unsure_until
            } else {
                0
            },
            content,
            proof: Proof::of(sample, &facts)?,
        })
    }
}

impl Compiled {
    fn read(
        sample: &Sample<'_>,
        layout: &Layout,
        methods: &mut Methods,
        blob: u64,
        code: u64,
    ) -> Option<Self> {
        let target = sample.target;
        let [first, end] = layout.sites.map(|part| part.of(target, blob));
        let table = target.bytes(first?, 0, end?.checked_sub(first?)?, MAX_SITES_BYTES)?;
        let sites = table
            .chunks_exact(layout.site_bytes as usize)
            .map(|site| (number(&site[..4]) as u32, number(&site[4..8]) as u32));
        let sites: Box<[_]> = sites.filter(|&(_, scope)| scope != 0).collect();
        sample.keep(size_of::<Self>() + size_of_val(&*sites));
        let [first, second] = layout.deoptimizers.map(|part| part.of(target, blob));
        Some(Self {
            method: methods.at(sample, layout, target.word(blob, layout.method)?, Proof::holds)?,
            code: code..blob.checked_add(target.u32(blob, layout.blob_code_end)?.into())?,
            loops: None,
            deoptimizers: [first?, second?],
            original_pc: target.u32(blob, layout.original_pc)? as i32,
            sites,
            scopes: layout.scopes.of(target, blob)?,
            metadata: layout.metadata.of(target, blob)?,
            frames: FxHashMap::default(),
        })
    }

    /// The methods that are running at an address, of which the frame at `sp` is complete.
    pub fn frame(
        &mut self,
        sample: &Sample<'_>,
        layout: &Layout,
        methods: &mut Methods,
        mut address: u64,
        sp: u64,
        is_call: bool,
    ) -> Arc<Frame> {
        if is_call && self.deoptimizers.contains(&address) {
            address = sample.slot(sp, self.original_pc).unwrap_or(address);
        }
        // A site is noted at the end of its instructions.
        let offset = address.wrapping_sub(self.code.start) as u32;
        let next = self.sites.partition_point(|&(own, _)| own < offset.saturating_add((!is_call).into()));
        let site = if is_call { next } else { self.site_in_loop(sample, offset, next).unwrap_or(next) };
        self.frame_of(sample, layout, methods, self.sites.get(site).map_or(0, |&(_, scope)| scope))
    }

    /// HotSpot notes nothing of the code between two sites, which is taken for the site that it runs into. In a tight loop
    /// that is one of the loop's own, though it may lie before.
    fn site_in_loop(&mut self, sample: &Sample<'_>, offset: u32, next: usize) -> Option<usize> {
        let loops = self.loops.get_or_insert_with(|| {
            let length = self.code.end.wrapping_sub(self.code.start).min(MAX_CODE_BYTES);
            let loops = Code::tight_loops(
                0,
                &sample.target.read(self.code.start, length as usize).unwrap_or_default(),
            );
            sample.keep(8 * loops.len());
            loops.into_iter().map(|range| range.start as u32..range.end as u32).collect()
        });
        loops.iter().filter(|range| range.contains(&offset)).find_map(|range| {
            let first = self.sites.partition_point(|&(own, _)| own < range.start);
            [next, first]
                .into_iter()
                .find(|&index| self.sites.get(index).is_some_and(|(own, _)| *own < range.end))
        })
    }

    /// The methods of a scope. Scope 0 is the compiled method alone, at its start.
    pub fn frame_of(
        &mut self,
        sample: &Sample<'_>,
        layout: &Layout,
        methods: &mut Methods,
        scope: u32,
    ) -> Arc<Frame> {
        if let Some(frame) = self.frames.get(&scope) {
            return frame.clone();
        }
        let (mut lines, mut next) = (Vec::new(), scope);
        while next != 0 && lines.len() < MAX_INLINED {
            let mut numbers = Numbers::at(sample, layout, u64::from(next).added_to(self.scopes));
            let mut read = || {
                let (caller, method, index) = (numbers.unsigned()?, numbers.unsigned()?, numbers.unsigned()?);
                let method = sample.target.word(self.metadata, 8 * u64::from(method.checked_sub(1)?))?;
                // The code outlasts its classes.
                let method = methods
                    .at(sample, layout, method, Proof::holds)
                    .filter(|own| own.unsure_until <= sample.taken_at)?;
                Some((caller, method.line(index.saturating_sub(1))))
            };
            let Some((caller, line)) = read() else { return self.frame_of(sample, layout, methods, 0) };
            lines.push(line);
            next = caller;
        }
        if lines.is_empty() || next != 0 {
            lines.push(self.method.line(0));
        }
        self.frames.entry(scope).or_insert(sample.frame(lines)).clone()
    }
}
