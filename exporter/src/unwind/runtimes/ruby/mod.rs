//! Ruby. Its frames are an array on a stack of its own, which a recipe copies.

mod layout;
mod lines;
mod objects;
mod thread;

use std::{collections::hash_map::Entry, mem, ops::Range, sync::Arc};

use pilotlight_bpf::{
    raw_sample::UserStack,
    recipe::{Base, FRAME, IDENTITY, LIMIT, NEXT, Recipe, SCRATCH, Step, Words},
};
use rustc_hash::FxHashMap;

use self::{
    layout::{LAYOUTS, Layout, VERSIONS},
    objects::Objects,
};
use super::{Kind, Place, Run, Runtime, Sample, Stepped, Target, target::Offset};
use crate::{
    arch::{IP, jit::YJIT_FRAME_BYTES},
    binary::Elf,
    model::{Frame, Language, Line, text::is_among},
    unwind::place::{CodeIn, Role},
};

pub static KIND: Kind = Kind {
    language: Language::Ruby,
    title: "Ruby",
    libraries: "libruby* ruby*",
    marker: "ruby_api_version",
    version,
    versions: &VERSIONS,
    attach,
    names_built_ins: true,
    is_dispatch: |name| {
        let dispatch = "vm_exec* rb_vm_exec* vm_call* rb_vm_call* vm_sendish* rb_vm_send* vm_invoke* rb_vm_invoke* vm_yield* rb_yield* \
            invoke_block* invoke_iseq* rb_call* rb_funcall* call_cfunc* ractor_safe_call_cfunc* rb_ec_exec_node* rb_iseq_eval* jit_exec* \
            rb_proc_call* rb_block_call* rb_iterate* rb_obj_call_init*";
        is_among(dispatch, name)
    },
};

/// The words of a frame.
const BYTECODE: u8 = 2;
const BODY: u8 = 3;
const FLAGS: u8 = 4;
/// The method's entry, or what has taken its place; that object's flags; and its next word.
const METHOD: u8 = 5;
const METHOD_FLAGS: u8 = 6;
const METHOD_FIELD: u8 = 7;

/// A frame's kinds, and its flags.
const KIND_MASK: u64 = 0x7fff_0001;
const DUMMY: u64 = 0x7999_0001;
const BUILT_IN: u64 = 0x5555_0001;
const IS_ENTRY: u64 = 0x20;
const IS_NATIVE: u64 = 0x80;
/// The flags of a method's entry, and of the object that holds `$~` and has the entry in its next word.
const TYPE_MASK: u64 = 0xf01f;
const METHOD_ENTRY: u64 = 0x601a;
const SPECIAL_VARIABLES: u64 = 0x201a;

/// In `rb_iseq_constant_body`, and in a method's entry.
const LENGTH: i16 = 4;
const BYTECODES: i16 = 8;
const FILE: i16 = 64;
const LABEL: i16 = 80;
const FIRST_LINE: i16 = 88;
const METHOD_NAME: i16 = 24;
const OWNER: i16 = 32;

struct Ruby {
    layout: &'static Layout,
    recipe: Recipe,
    identity: Vec<Step>,
    symbols: u64,
    interpreter: Vec<Range<u64>>,
    code: Range<u64>,
    /// By identity and method entry.
    functions: FxHashMap<(u64, u64), Function>,
}

struct Function {
    /// Without its class.
    first_line: Line,
    /// `Books#`, if the frame says.
    prefix: Arc<str>,
    /// For a block, the body of the method that it is written in.
    method: Option<u64>,
    bytecodes: Range<u64>,
    /// By position, and whether a block's class is known.
    frames: FxHashMap<(u64, bool), Arc<Frame>>,
}

fn version(elf: &Elf) -> Option<String> {
    let numbers = elf.read_at(elf.export(KIND.marker)?.start, 8).ok()?;
    Some(format!("{}.{}", numbers.first()?, numbers.get(4)?))
}

fn attach(version: usize, target: &dyn Target, stack: &UserStack<'_>) -> Option<Box<dyn Runtime>> {
    let layout = &LAYOUTS[version];
    let offset = thread::find_context(target, layout, stack.task.thread_pointer)?;
    let [context, size, sequence, environment, label, is_entry] =
        [0, 1, 2, 3, 4, 5].map(|index| SCRATCH + index);
    let start = vec![
        Step::load(context, FRAME, 0),
        Step::load(LIMIT, context, 0),
        Step::load(size, context, 8),
        Step::add(LIMIT, size, 8, 0),
        Step::load(NEXT, context, 16),
    ];
    let identity = vec![
        Step::load(IDENTITY, BODY, BYTECODES),
        Step::load_bytes(4, IDENTITY, BODY, FIRST_LINE),
        Step::load(label, BODY, LABEL),
        // Its first letters, or else where they lie.
        Step::load(IDENTITY, label, if layout.is_3_1 { 16 } else { 24 }),
        Step::and(is_entry, METHOD_FLAGS, 0x4000),
        Step::load(IDENTITY, METHOD, METHOD_NAME).when(is_entry),
    ];
    let mut each = vec![
        Step::add(NEXT, FRAME, 1, layout.frame_bytes),
        Step::load(BYTECODE, FRAME, 0),
        Step::load(sequence, FRAME, 16),
        Step::load(BODY, sequence, 16),
        Step::load(environment, FRAME, 32),
        Step::load(FLAGS, environment, 0),
        Step::load(METHOD, environment, -16),
        Step::load(METHOD_FLAGS, METHOD, 0),
        Step::load(METHOD_FIELD, METHOD, 8),
    ];
    each.extend(&identity);
    let symbols = Objects::find_symbols(target, layout)?;
    let (recipe, code) = (Recipe { base: Base::ThreadPointer, offset, start, each }, target.symbol(".text")?);
    Some(Box::new(Ruby {
        layout,
        recipe,
        identity,
        symbols,
        interpreter: Vec::new(),
        code,
        functions: FxHashMap::default(),
    }))
}

impl Runtime for Ruby {
    fn recipe(&self) -> Option<&Recipe> {
        Some(&self.recipe)
    }

    /// YJIT's code has one native frame for all its methods, and pushes a few registers around a call.
    fn step(&mut self, sample: &Sample<'_>, place: &Place) -> Option<Stepped> {
        (place.code == CodeIn::PrivateMemory).then_some(())?;
        let sizes =
            (YJIT_FRAME_BYTES..YJIT_FRAME_BYTES + 128).step_by(16).chain([0, 8, 16, YJIT_FRAME_BYTES + 8]);
        let mut callers =
            sizes.filter_map(|size| sample.returned(place, (size + 8).added_to(place.sp()), false));
        let caller =
            callers.find(|caller| caller.get(IP).is_some_and(|address| self.code.contains(&address)))?;
        Some(Stepped { functions: None, role: Role::Compiled, caller: Some(caller) })
    }

    fn runs(&mut self, sample: &Sample<'_>) -> Vec<Run> {
        let (mut runs, mut run, mut classes) = (Vec::new(), Run::default(), Vec::new());
        // From the root, so that a block can take the class of its method.
        for words in sample.copied.iter().skip(1).rev() {
            let flags = words[usize::from(FLAGS)];
            if flags & KIND_MASK == DUMMY || (flags & IS_NATIVE != 0 && flags & KIND_MASK != BUILT_IN) {
                continue;
            }
            if flags & IS_ENTRY != 0 {
                runs.push(mem::take(&mut run));
            }
            run.frames.push(self.frame(sample, words, &mut classes).unwrap_or_else(|| sample.unnamed()));
        }
        runs.push(run);
        runs.retain(|run| !run.frames.is_empty());
        runs.iter_mut().for_each(|run| run.frames.reverse());
        runs.reverse();
        runs
    }

    fn interpreter(&self) -> &[Range<u64>] {
        &self.interpreter
    }
}

impl Ruby {
    /// `classes` has the prefix of each method that is further out, by its body.
    fn frame(
        &mut self,
        sample: &Sample<'_>,
        words: &Words,
        classes: &mut Vec<(u64, Arc<str>)>,
    ) -> Option<Arc<Frame>> {
        let [identity, position, body, flags] =
            [IDENTITY, BYTECODE, BODY, FLAGS].map(|word| words[usize::from(word)]);
        let entry = match words[usize::from(METHOD_FLAGS)] & TYPE_MASK {
            METHOD_ENTRY => words[usize::from(METHOD)],
            SPECIAL_VARIABLES => words[usize::from(METHOD_FIELD)],
            _ => 0,
        };
        let function = match self.functions.entry((identity, entry)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                sample.is_unchanged(words, &self.identity).then_some(())?;
                let objects = Objects { target: sample.target, layout: self.layout, symbols: self.symbols };
                let function =
                    Function::read(sample, &objects, (flags & IS_NATIVE == 0).then_some(body), entry)?;
                // A bytecode is the address of its code in the interpreter.
                if self.interpreter.is_empty() && !function.bytecodes.is_empty() {
                    self.interpreter =
                        sample.target.function(sample.target.word(function.bytecodes.start, 0)?);
                }
                place.insert(function)
            }
        };
        let prefix = match function.method {
            Some(method) => classes.iter().rfind(|(own, _)| *own == method).map(|(_, prefix)| prefix.clone()),
            None => {
                classes.push((body, function.prefix.clone()));
                Some(function.prefix.clone())
            }
        };
        // It is that of the next bytecode. Compiled code stores it only when it calls.
        let word = Some(position.wrapping_sub(8))
            .filter(|own| function.bytecodes.contains(own))
            .map(|own| (own - function.bytecodes.start) / 8);
        let frame =
            function.frames.entry((word.unwrap_or(u64::MAX), prefix.is_some())).or_insert_with(|| {
                let Line { function: label, file, line } = function.first_line.clone();
                let line = word.map_or(Some(line), |word| {
                    lines::line_at(sample.target, self.layout.line_table.added_to(body), word)
                });
                let (block, name) = label.split_at(
                    label.rfind(" in ").filter(|_| function.method.is_some()).map_or(0, |at| at + 4),
                );
                let function = format!("{block}{}{name}", prefix.unwrap_or_default()).into();
                sample.frame(vec![Line { function, file, line: line.unwrap_or(0) }])
            });
        Some(frame.clone())
    }
}

impl Function {
    /// A method that is written in C has no body.
    fn read(sample: &Sample<'_>, objects: &Objects<'_>, body: Option<u64>, entry: u64) -> Option<Self> {
        let target = sample.target;
        let is_method = entry != 0 && target.word(entry, 0)? & TYPE_MASK == METHOD_ENTRY;
        let prefix =
            sample.text(&if is_method { objects.prefix(target.word(entry, OWNER)?) } else { Vec::new() });
        sample.keep(size_of::<Self>());
        let Some(body) = body else {
            let name = sample.text(&objects.symbol(target.word(entry, METHOD_NAME).filter(|_| is_method)?)?);
            return Some(Self {
                first_line: Line::of(name),
                prefix,
                method: None,
                bytecodes: 0..0,
                frames: FxHashMap::default(),
            });
        };
        let first_line = Line {
            function: sample.text(&objects.text(target.word(body, LABEL)?)?),
            file: Some(sample.text(&objects.path(target.word(body, FILE)?)?)),
            line: target.u32(body, FIRST_LINE)? >> u32::from(objects.layout.is_3_1),
        };
        let method = Some(target.word(target.word(body, objects.layout.method)?, 16)?)
            .filter(|&method| method != body);
        let start = target.word(body, BYTECODES)?;
        let bytecodes = start..start.checked_add(8 * u64::from(target.u32(body, LENGTH)?))?;
        Some(Self { first_line, prefix, method, bytecodes, frames: FxHashMap::default() })
    }
}
