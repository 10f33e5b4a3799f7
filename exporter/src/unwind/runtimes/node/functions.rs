//! JavaScript's functions: their names, scripts and lines.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use pilotlight_bpf::recipe::{self, IDENTITY, SCRATCH, Step, Words};
use rustc_hash::FxHashMap;

use super::{
    heap::{Heap, Piece, integer},
    layout::Layout,
};
use crate::{
    model::{Frame, Line},
    unwind::runtimes::{Sample, target::Offset},
};

/// The word of a frame that has its `SharedFunctionInfo`.
pub const SHARED: u8 = 2;
const SCRIPT_TYPE: u16 = 167;
/// In `Script`.
const SOURCE: i16 = 7;
const SCRIPT_NAME: i16 = 15;
const LINE_OFFSET: i16 = 23;
const SCRIPT_ID: i16 = 63;
/// A longer script has no lines.
const MAX_SOURCE_BYTES: u64 = 32 << 20;
const MAX_LINES: usize = 1 << 19;
const MAX_INLINED_NAMES: u64 = 75;

/// The functions and scripts that were read. The collector moves both, so they go by their numbers.
pub struct Functions {
    layout: &'static Layout,
    /// From a `SharedFunctionInfo` to its script's number and its own in there.
    pub identity: [Step; 5],
    /// `None` for one that is built in.
    functions: FxHashMap<u64, Option<Rc<Function>>>,
    scripts: FxHashMap<(u64, u64), Rc<Script>>,
}

struct Script {
    name: Option<Arc<str>>,
    first_line: u32,
    /// The position of each line's end; `None` if the source could not be read.
    line_ends: Option<Box<[u32]>>,
}

/// One function as it is written; its closures share it.
pub struct Function {
    pub identity: u64,
    name: Arc<str>,
    script: Rc<Script>,
    start: Option<u32>,
    /// By whatever its caller finds a position from.
    frames: RefCell<FxHashMap<Option<u64>, Arc<Frame>>>,
}

impl Functions {
    pub fn new(layout: &'static Layout) -> Self {
        let identity = [
            Step::load(SCRATCH, SHARED, layout.script),
            Step::load(IDENTITY, SCRATCH, SCRIPT_ID),
            Step::load_bytes(4, IDENTITY, SHARED, layout.literal_id),
            // Each worker thread has a heap of its own, and counts its scripts anew. The source's length tells those apart.
            Step::load(SCRATCH + 1, SCRATCH, SOURCE),
            Step::load_bytes(4, IDENTITY, SCRATCH + 1, 11),
        ];
        Self { layout, identity, functions: FxHashMap::default(), scripts: FxHashMap::default() }
    }

    /// The function of a frame that the recipe has copied. The inner `None` is one that is built in.
    pub fn copied(&mut self, sample: &Sample<'_>, words: &Words) -> Option<Option<Rc<Function>>> {
        match self.functions.get(&words[usize::from(IDENTITY)]) {
            Some(known) => Some(known.clone()),
            None => self
                .at(sample, words[usize::from(SHARED)])
                .filter(|_| sample.is_unchanged(words, &self.identity)),
        }
    }

    /// The same for a `SharedFunctionInfo` as it is now.
    pub fn at(&mut self, sample: &Sample<'_>, shared: u64) -> Option<Option<Rc<Function>>> {
        let (heap, mut words) = (Heap(sample.target), Words::default());
        (heap.type_of(shared)? == self.layout.types.shared_function).then_some(())?;
        (words[0], words[usize::from(SHARED)]) = (shared, shared);
        let identity = recipe::run(&self.identity, words, |at, bytes| sample.target.number(at, bytes))
            [usize::from(IDENTITY)];
        if let Some(known) = self.functions.get(&identity) {
            return Some(known.clone());
        }
        let function = match heap.field(shared, self.layout.script, SCRIPT_TYPE) {
            Some(script) => {
                let (name, start) = self.name_and_start(heap, sample.target.word(shared, self.layout.name)?);
                let name = sample.text(name.as_deref().unwrap_or("(anonymous)").as_bytes());
                Some(Rc::new(Function {
                    identity,
                    name,
                    script: self.script(sample, script)?,
                    start,
                    frames: RefCell::default(),
                }))
            }
            None => None,
        };
        sample.keep(size_of::<Function>());
        Some(self.functions.entry(identity).or_insert(function).clone())
    }

    /// A function that has been compiled has both in its `ScopeInfo`, behind fields that vary in number.
    fn name_and_start(&self, heap: Heap<'_>, scope: u64) -> (Option<String>, Option<u32>) {
        let name_in = |string| heap.text(string).filter(|name| !name.is_empty());
        let (word, arrangement) = (|index: u64| heap.0.word(scope, 7 + 8 * index), self.layout.scope);
        let read = || {
            (heap.type_of(scope)? == self.layout.types.scope_info).then_some(())?;
            let flags = if arrangement.is_new { word(0)? } else { word(0)? >> 32 };
            let (variables, has) = (u64::from(integer(word(2)?)?), |mask: u64| u64::from(flags & mask != 0));
            let names = if variables < MAX_INLINED_NAMES { variables } else { 1 };
            let first =
                if arrangement.is_new { 5 } else { 3 } + u64::from(arrangement.module == Some(flags & 15));
            let (own, has_own, has_inferred) =
                (first + names + variables + has(1 << 10), has(3 << 12), has(1 << 14));
            let inferred = own + 2 * has_own;
            let present =
                [(own, has_own), (inferred, has_inferred)].into_iter().filter(|(_, is_there)| *is_there == 1);
            let name = present.filter_map(|(index, _)| word(index)).find_map(name_in);
            Some((name, integer(word(if arrangement.is_new { 3 } else { inferred + has_inferred })?)))
        };
        read().unwrap_or_else(|| (name_in(scope), None))
    }

    fn script(&mut self, sample: &Sample<'_>, script: u64) -> Option<Rc<Script>> {
        let (heap, target) = (Heap(sample.target), sample.target);
        let source = target.word(script, SOURCE)?;
        let key = (target.word(script, SCRIPT_ID)?, target.u32(source, 11)?.into());
        if let Some(known) = self.scripts.get(&key) {
            return Some(known.clone());
        }
        let name = heap.text(target.word(script, SCRIPT_NAME)?).filter(|name| !name.is_empty());
        let line_ends = heap.pieces(source).and_then(|pieces| line_ends(sample, &pieces));
        sample.keep(line_ends.as_deref().map_or(0, size_of_val));
        let first_line = integer(target.word(script, LINE_OFFSET)?)?.wrapping_add(1);
        let script = Script { name: name.map(|name| sample.text(name.as_bytes())), first_line, line_ends };
        Some(self.scripts.entry(key).or_insert(Rc::new(script)).clone())
    }
}

/// V8 has such a table only once something has asked it for a line.
fn line_ends(sample: &Sample<'_>, source: &[Piece]) -> Option<Box<[u32]>> {
    const AT_ONCE: u64 = 32 << 10;
    let (mut ends, mut passed) = (Vec::new(), 0);
    (source.iter().map(|piece| piece.length * piece.width).sum::<u64>() <= MAX_SOURCE_BYTES).then_some(())?;
    for &Piece { address, length, width } in source {
        for start in (0..length).step_by(AT_ONCE as usize) {
            let bytes = sample
                .target
                .read((start * width).added_to(address), (AT_ONCE.min(length - start) * width) as usize)?;
            let is_whole = |&at: &usize| width == 1 || (at % 2 == 0 && bytes[at + 1] == 0);
            ends.extend(
                memchr::memchr_iter(b'\n', &bytes)
                    .filter(is_whole)
                    .map(|at| (passed + start + at as u64 / width) as u32),
            );
            (ends.len() <= MAX_LINES).then_some(())?;
        }
        passed += length;
    }
    Some(ends.into())
}

impl Function {
    /// The function at a position in its script, or else at its start.
    pub fn line(&self, position: Option<u32>) -> Line {
        let Script { name, first_line, line_ends } = &*self.script;
        let before = line_ends
            .as_ref()
            .zip(position.or(self.start))
            .map(|(ends, at)| ends.partition_point(|&end| end < at));
        let line = before.map_or(0, |before| first_line.wrapping_add(before as u32));
        Line { function: self.name.clone(), file: name.clone(), line }
    }

    /// Its frame at the place that `key` stands for. `position` is asked the first time.
    pub fn frame(
        &self,
        sample: &Sample<'_>,
        key: Option<u64>,
        position: impl FnOnce() -> Option<u32>,
    ) -> Arc<Frame> {
        self.frames
            .borrow_mut()
            .entry(key)
            .or_insert_with(|| sample.frame(vec![self.line(position())]))
            .clone()
    }
}
