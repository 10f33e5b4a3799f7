//! CPython. Its frames are a linked list on the heap, which a recipe copies.

mod layout;
mod lines;
mod thread;

use std::{collections::hash_map, mem, ops::Range, sync::Arc};

use pilotlight_bpf::{
    raw_sample::UserStack,
    recipe::{Base, FRAME, IDENTITY, NEXT, Recipe, SCRATCH, Step, Words},
};
use rustc_hash::FxHashMap;

use self::layout::{Entry, LAYOUTS, Layout, Lines, Mark, VERSIONS};
use super::{
    Kind, Run, Runtime, Sample, Target,
    target::{MAX_NAME_BYTES, number},
};
use crate::{
    binary::Elf,
    model::{Frame, Language, Line, text::is_among},
};

pub static KIND: Kind = Kind {
    language: Language::Python,
    title: "CPython",
    libraries: "libpython* python*",
    marker: INTERPRETER,
    version,
    versions: &VERSIONS,
    attach,
    names_built_ins: false,
    is_dispatch,
};

const INTERPRETER: &str = "_PyEval_EvalFrameDefault";
const MAX_TABLE_BYTES: u64 = 256 << 10;

/// In a `str`.
const TEXT_LENGTH: i16 = 16;
const TEXT_HASH: i16 = 24;
const TEXT_STATE: i16 = 32;

/// The words of a frame.
const CODE: u8 = 2;
const POSITION: u8 = 3;
const ENTRY: u8 = 4;
/// The start leaves the last pointer before the innermost frame here.
const C_FRAME: u8 = 2;

struct Python {
    layout: &'static Layout,
    recipe: Recipe,
    /// The last steps of each frame, which give its identity.
    identity: Vec<Step>,
    interpreter: Vec<Range<u64>>,
    functions: FxHashMap<u64, Function>,
}

/// A code object.
struct Function {
    first_line: Line,
    table: Box<[u8]>,
    /// By position.
    frames: FxHashMap<u64, Arc<Frame>>,
}

fn version(elf: &Elf) -> Option<String> {
    let has = |name| elf.export(name).is_some();
    let minor = match elf.exported_number("Py_Version") {
        Some(packed) => packed >> 16 & 0xff,
        None if has("Py_NewRef") => 10,
        None if has("PyCMethod_New") => 9,
        None if has("PyConfig_Read") => 8,
        None if has("PyContextVar_New") => 7,
        None => 6,
    };
    let build = [("_Py_DecRefShared", "t"), ("_Py_NegativeRefcount", "d")]
        .map(|(name, letter)| if has(name) { letter } else { "" });
    Some(format!("3.{minor}{}", build.concat()))
}

fn is_dispatch(name: &str) -> bool {
    const DISPATCH: &str = "_PyEval_* PyEval_Eval* _TAIL_CALL_* slot_* cfunction_* method_vectorcall* gen_send* gen_iternext* \
        function_code_fastcall* call_function* do_call_core* call_method* call_unbound* vectorcall_* object_vacall* type_call* \
        wrap_* wrapperdescr_* wrapper_call* run_eval_code_obj* run_mod* _PyGen_Send* PyIter_Send* py_trampoline_evaluator*";
    let name = name.trim_start_matches('_');
    let is_call = name.starts_with("Py")
        && ["Vectorcall", "_Call", "_FastCall", "_MakeTpCall"].iter().any(|part| name.contains(part));
    is_call || DISPATCH.split(' ').any(|pattern| is_among(pattern.trim_start_matches('_'), name))
}

fn attach(version: usize, target: &dyn Target, stack: &UserStack<'_>) -> Option<Box<dyn Runtime>> {
    let layout = &LAYOUTS[version];
    let mut path = thread::find_state(target, layout, stack.task.thread_pointer)?;
    path.extend(layout.current_frame);
    // Each load has a word of its own, and the last two are those that matter.
    let words: Vec<_> = (SCRATCH..).take(path.len() - 2).chain([C_FRAME, NEXT]).collect();
    let sources = [FRAME].into_iter().chain(words.iter().copied());
    let start = words
        .iter()
        .zip(sources)
        .zip(path)
        .map(|((&to, from), offset)| Step::load(to, from, offset))
        .collect();

    let identity = identity_steps(layout);
    let position_bytes = if matches!(layout.lines, Lines::Locations { .. }) { 8 } else { 4 };
    let mut each = vec![
        Step::load(NEXT, FRAME, layout.previous),
        Step::load(CODE, FRAME, layout.code),
        // 3.14 keeps a tag in the lowest bits.
        Step::and(CODE, CODE, !3),
        Step::load_bytes(position_bytes, POSITION, FRAME, layout.position),
    ];
    if let Entry::Flagged { flag: byte, .. } | Entry::AfterShim { owner: byte } = layout.entry {
        each.push(Step::load_bytes(1, ENTRY, FRAME, byte));
    }
    each.extend(&identity);
    let recipe = Recipe { base: Base::ThreadPointer, offset: 0, start, each };
    Some(Box::new(Python {
        layout,
        recipe,
        identity,
        interpreter: Vec::new(),
        functions: FxHashMap::default(),
    }))
}

fn identity_steps(layout: &Layout) -> Vec<Step> {
    let [name, file, length] = [0, 1, 2].map(|index| SCRATCH + index);
    let mut steps = vec![Step::add(IDENTITY, CODE, 1, 0)];
    match layout.mark {
        Mark::Version(version) => steps.push(Step::load_bytes(4, IDENTITY, CODE, version)),
        Mark::Source { short_name } => steps.extend([
            Step::load_bytes(4, IDENTITY, CODE, layout.first_line),
            Step::load(name, CODE, short_name),
            Step::load(IDENTITY, name, TEXT_HASH),
            // A path has no hash. It is known by the address and the bytes of the word that has the last letter before `.py`.
            Step::load(file, CODE, layout.file),
            Step::load(length, file, TEXT_LENGTH),
            Step::add(file, length, 1, layout.text[0] - 4),
            Step::and(file, file, !7),
            Step::add(IDENTITY, file, 1, 0),
            Step::load(IDENTITY, file, 0),
        ]),
    }
    steps
}

impl Runtime for Python {
    fn recipe(&self) -> Option<&Recipe> {
        Some(&self.recipe)
    }

    fn runs(&mut self, sample: &Sample<'_>) -> Vec<Run> {
        if self.interpreter.is_empty() && !sample.copied.is_empty() {
            self.interpreter = sample.target.exported_function(INTERPRETER);
        }
        let Some((start, frames)) = sample.copied.split_first() else { return Vec::new() };
        let (mut runs, mut run, mut c_frame) = (Vec::new(), Vec::new(), Some(start[usize::from(C_FRAME)]));
        for words in frames {
            let entry = words[usize::from(ENTRY)];
            let is_shim = matches!(self.layout.entry, Entry::AfterShim { .. }) && entry >= 3;
            let address = words[usize::from(FRAME)];
            run.extend((!is_shim).then(|| self.frame(sample, words)).flatten());
            let anchor = match self.layout.entry {
                Entry::Every => None,
                Entry::Flagged { previous, .. } if entry != 0 => {
                    let before = c_frame.and_then(|own| sample.slot(own, previous));
                    mem::replace(&mut c_frame, before)
                }
                Entry::AfterShim { .. } if is_shim => Some(address),
                _ => continue,
            };
            runs.push(Run { frames: mem::take(&mut run), anchor });
        }
        runs.extend((!run.is_empty()).then_some(Run { frames: run, anchor: None }));
        runs
    }

    fn interpreter(&self) -> &[Range<u64>] {
        &self.interpreter
    }
}

impl Python {
    /// `None` for a frame of the interpreter's own.
    fn frame(&mut self, sample: &Sample<'_>, words: &Words) -> Option<Arc<Frame>> {
        let [identity, code, position] = [IDENTITY, CODE, POSITION].map(|word| words[usize::from(word)]);
        let function = match self.functions.entry(identity) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let read = sample
                    .is_unchanged(words, &self.identity)
                    .then(|| Function::read(sample, self.layout, code));
                let Some(function) = read.flatten() else { return Some(sample.unnamed()) };
                place.insert(function)
            }
        };
        // From 3.13 on, such a frame stands between a call of a class and its `__init__`.
        function.first_line.file.as_deref().filter(|&file| file != "__init__")?;
        let frame = function.frames.entry(position).or_insert_with(|| {
            let distance = match self.layout.lines {
                Lines::Increments | Lines::Ranges if (position as i32) < 0 => None,
                Lines::Increments => lines::by_increments(&function.table, position),
                Lines::Ranges => lines::by_ranges(&function.table, 2 * position),
                Lines::Locations { bytecodes } => {
                    lines::by_locations(&function.table, position.wrapping_sub(code).wrapping_sub(bytecodes))
                }
            };
            let line =
                u32::try_from(i64::from(function.first_line.line) + distance.unwrap_or(0)).unwrap_or(0);
            sample.frame(vec![Line { line, ..function.first_line.clone() }])
        });
        Some(frame.clone())
    }
}

impl Function {
    fn read(sample: &Sample<'_>, layout: &Layout, code: u64) -> Option<Self> {
        const BYTES_LENGTH: i16 = 16;
        const BYTES_DATA: i16 = 32;
        let target = sample.target;
        let text =
            |field| Some(sample.text(read_text(target, layout, target.word(code, field)?)?.as_bytes()));
        let first_line = Line {
            function: text(layout.name)?,
            file: Some(text(layout.file)?),
            line: target.u32(code, layout.first_line)?,
        };
        let table = target.word(code, layout.line_table)?;
        let table = target
            .bytes(table, BYTES_DATA, target.word(table, BYTES_LENGTH)?, MAX_TABLE_BYTES)
            .unwrap_or_default();
        sample.keep(size_of::<Self>() + table.len());
        Some(Self { first_line, table: table.into(), frames: FxHashMap::default() })
    }
}

/// A `str`, or as much of it as a name may have.
fn read_text(target: &dyn Target, layout: &Layout, text: u64) -> Option<String> {
    let (length, state) = (target.word(text, TEXT_LENGTH)?, target.u32(text, TEXT_STATE)?);
    let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 0x20 != 0, state & 0x40 != 0);
    if !is_compact || ![1, 2, 4].contains(&width) || length >> 20 != 0 {
        return None;
    }
    let bytes = length.min(MAX_NAME_BYTES) * u64::from(width);
    let bytes = target.bytes(text, layout.text[usize::from(!is_ascii)], bytes, u64::MAX)?;
    let character = |unit| char::from_u32(number(unit) as u32).unwrap_or(char::REPLACEMENT_CHARACTER);
    Some(bytes.chunks_exact(width as usize).map(character).collect())
}
