//! PHP. Its frames are a linked list on the heap, which a recipe copies. The offsets are from `Zend/zend_compile.h`.
//!
//! Without OPcache a function lasts only as long as its request. So it is known by the hashes of its names, which
//! are the same in the next request.

use std::{collections::hash_map::Entry, mem, ops::Range, sync::Arc};

use pilotlight_bpf::{
    raw_sample::UserStack,
    recipe::{Base, FRAME, IDENTITY, NEXT, Recipe, SCRATCH, Step, Words},
};
use rustc_hash::FxHashMap;

use super::{Kind, Place, Run, Runtime, Sample, Stepped, Target, target::MAX_NAME_BYTES};
use crate::{
    arch::IP,
    binary::Elf,
    model::{Frame, Language, Line, text::is_among},
    unwind::place::{CodeIn, Role},
};

pub static KIND: Kind = Kind {
    language: Language::Php,
    title: "PHP",
    libraries: "libphp* mod_php* php*",
    marker: "zend_execute_ex",
    version,
    versions: &["8.1", "8.2", "8.3", "8.4"],
    attach,
    names_built_ins: true,
    is_dispatch: |name| {
        is_among(
            "ZEND_* execute_ex* execute_internal zend_execute* zend_call_* zend_generator_resume* zif_* zim_*",
            name,
        )
    },
};

/// In each version's `zend_op_array`. The first and the last line follow it.
const FILE_NAME: [i16; 4] = [144, 152, 144, 168];
/// In `zend_executor_globals`.
const CURRENT_FRAME: i16 = 488;
/// `ZEND_CALL_TOP`: the interpreter returns when this frame does.
const IS_ENTRY: u64 = 1 << 17;
/// No executable is larger.
const MAX_PROGRAM_BYTES: u64 = 256 << 20;

/// The words of a frame. A function that is written in C has no file.
const NAME: u8 = 2;
const CLASS: u8 = 3;
const FILE: u8 = 4;
const LINE_RANGE: u8 = 5;
const LINE: u8 = 6;
const FLAGS: u8 = 7;

const IDENTITY_STEPS: [Step; 4] = [
    Step::add(IDENTITY, LINE_RANGE, 1, 0),
    Step::load(IDENTITY, NAME, 8),
    Step::load(IDENTITY, CLASS, 8),
    Step::load(IDENTITY, FILE, 8),
];

struct Php {
    recipe: Recipe,
    interpreter: Vec<Range<u64>>,
    functions: FxHashMap<u64, Line>,
    /// By function and line.
    frames: FxHashMap<(u64, u32), Arc<Frame>>,
}

fn version(elf: &Elf) -> Option<String> {
    let version = elf.version_after("X-Powered-By: PHP/")?;
    let build = if elf.export("executor_globals").is_some() { "" } else { "-zts" };
    Some(format!("{}{build}", version.rsplit_once('.')?.0))
}

fn attach(version: usize, target: &dyn Target, stack: &UserStack<'_>) -> Option<Box<dyn Runtime>> {
    let [function, opcode, is_script, class] = [0, 1, 2, 3].map(|index| SCRATCH + index);
    let mut each = vec![
        Step::load(NEXT, FRAME, 48),
        Step::load_bytes(4, FLAGS, FRAME, 40),
        Step::load(function, FRAME, 24),
        Step::load(NAME, function, 8),
        Step::load(class, function, 16),
        Step::load(CLASS, class, 8),
        Step::load_bytes(1, is_script, function, 0),
        Step::and(is_script, is_script, 6),
        Step::load(FILE, function, FILE_NAME[version]).when(is_script),
        Step::load(LINE_RANGE, function, FILE_NAME[version] + 8).when(is_script),
        Step::load(opcode, FRAME, 0).when(is_script),
        Step::load_bytes(4, LINE, opcode, 24),
    ];
    each.extend(IDENTITY_STEPS);
    let globals = target.symbol("executor_globals")?.start;
    let in_program = globals.wrapping_sub(stack.task.code_start);
    let (base, offset) =
        if in_program < MAX_PROGRAM_BYTES { (Base::CodeStart, in_program) } else { (Base::Zero, globals) };
    let recipe = Recipe { base, offset, start: vec![Step::load(NEXT, FRAME, CURRENT_FRAME)], each };
    Some(Box::new(Php {
        recipe,
        interpreter: Vec::new(),
        functions: FxHashMap::default(),
        frames: FxHashMap::default(),
    }))
}

impl Runtime for Php {
    fn recipe(&self) -> Option<&Recipe> {
        Some(&self.recipe)
    }

    /// The JIT's code is jumped to, and runs in the interpreter's frame. It lies in shared memory, unlike that of
    /// regular expressions, which has frames of its own.
    fn step(&mut self, _sample: &Sample<'_>, place: &Place) -> Option<Stepped> {
        let body = self.interpreter.first().filter(|_| place.code == CodeIn::SharedMemory)?;
        let mut caller = place.registers;
        caller.0[usize::from(IP)] = Some(body.start.midpoint(body.end));
        Some(Stepped { functions: None, role: Role::Compiled, caller: Some(caller) })
    }

    fn runs(&mut self, sample: &Sample<'_>) -> Vec<Run> {
        if self.interpreter.is_empty() && !sample.copied.is_empty() {
            self.interpreter = sample.target.exported_function("execute_ex");
        }
        let (mut runs, mut run) = (Vec::new(), Run::default());
        for words in sample.copied.iter().skip(1) {
            let is_script = words[usize::from(FILE)] != 0;
            // Generators and fibers leave frames that have no function.
            if is_script || words[usize::from(NAME)] != 0 {
                run.frames.push(self.frame(sample, words).unwrap_or_else(|| sample.unnamed()));
            }
            if is_script && words[usize::from(FLAGS)] & IS_ENTRY != 0 {
                runs.push(mem::take(&mut run));
            }
        }
        runs.extend(Some(run).filter(|run| !run.frames.is_empty()));
        runs
    }

    fn interpreter(&self) -> &[Range<u64>] {
        &self.interpreter
    }
}

impl Php {
    fn frame(&mut self, sample: &Sample<'_>, words: &Words) -> Option<Arc<Frame>> {
        let [identity, range, line] = [IDENTITY, LINE_RANGE, LINE].map(|word| words[usize::from(word)]);
        // A frame's position is stored only when something may ask for it. Before that, it is a former frame's.
        let (first, last) = (range as u32, (range >> 32) as u32);
        let line = Some(line as u32).filter(|line| (first..=last).contains(line)).unwrap_or(first);
        if let Some(frame) = self.frames.get(&(identity, line)) {
            return Some(frame.clone());
        }
        let function = match self.functions.entry(identity) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(read_function(sample, words)?),
        };
        let frame = sample.frame(vec![Line { line, ..function.clone() }]);
        Some(self.frames.entry((identity, line)).or_insert(frame).clone())
    }
}

fn read_function(sample: &Sample<'_>, words: &Words) -> Option<Line> {
    let text = |word: u8| match words[usize::from(word)] {
        0 => Some(None),
        text => {
            let length = sample.target.word(text, 16).filter(|length| length >> 20 == 0)?.min(MAX_NAME_BYTES);
            Some(Some(sample.text(&sample.target.bytes(text, 24, length, MAX_NAME_BYTES)?)))
        }
    };
    sample.is_unchanged(words, &IDENTITY_STEPS).then_some(())?;
    let function = match (text(CLASS)?, text(NAME)?) {
        (_, None) => "{main}".into(),
        // From 8.4 on, a closure's name says where it was declared.
        (Some(class), Some(name)) if !name.starts_with("{closure:") => format!("{class}::{name}").into(),
        (_, Some(name)) => name,
    };
    Some(Line { function, file: text(FILE)?, line: 0 })
}
