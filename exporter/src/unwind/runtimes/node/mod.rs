//! Node. V8's frames lie on the native stack, with frame pointers. Each points to a closure, which the collector
//! moves within milliseconds, so a recipe follows those to their functions' numbers.

mod code;
mod functions;
mod heap;
mod layout;
mod positions;

use std::{rc::Rc, sync::Arc};

use pilotlight_bpf::{
    raw_sample::UserStack,
    recipe::{Base, FRAME, IDENTITY, NEXT, Recipe, SCRATCH, Step, Words},
};

use self::{
    code::CodeSpace,
    functions::{Function, Functions, SHARED},
    heap::{Heap, integer, is_object},
    layout::{LAYOUTS, Layout, Types, VERSIONS},
    positions::position_at,
};
use super::{Kind, Place, Runtime, Sample, Stepped, Target, target::Offset};
use crate::{
    binary::Elf,
    model::{Frame, Language, text::is_among},
    unwind::place::{CodeIn, Role},
};

pub static KIND: Kind = Kind {
    language: Language::Node,
    title: "Node",
    libraries: "libnode.so* node",
    marker: "node_module_register",
    version,
    versions: &VERSIONS,
    attach,
    names_built_ins: false,
    is_dispatch,
};

/// From the frame pointer. A frame that is no function's has a small number in place of its context.
const CONTEXT: i16 = -8;
const CLOSURE: i16 = -16;
const BYTECODE_ARRAY: i16 = -32;
const BYTECODE_OFFSET: i16 = -40;
const MAX_FRAME_TYPE: u64 = 128;
/// A helper without a frame of its own pushes no more words than this.
const HELPER_WORDS: u64 = 6;

struct Node {
    layout: &'static Layout,
    recipe: Recipe,
    functions: Functions,
    code: CodeSpace,
}

fn version(elf: &Elf) -> Option<String> {
    let number = |name| elf.exported_number(name).map(|number| number as u16);
    let types = || {
        Some(Types {
            code: number("v8dbg_type_Code__CODE_TYPE")?,
            instruction_stream: number("v8dbg_type_InstructionStream__INSTRUCTION_STREAM_TYPE")?,
            scope_info: number("v8dbg_type_ScopeInfo__SCOPE_INFO_TYPE")?,
            shared_function: number("v8dbg_type_SharedFunctionInfo__SHARED_FUNCTION_INFO_TYPE")?,
            bytecode_array: number("v8dbg_type_BytecodeArray__BYTECODE_ARRAY_TYPE")?,
        })
    };
    let types = types().filter(|_| number("v8dbg_TaggedSize") == Some(8));
    match LAYOUTS.iter().position(|layout| Some(layout.types) == types) {
        Some(index) => Some(VERSIONS[index].into()),
        None => Some(format!(
            "with V8 {}.{}",
            number("_ZN2v88internal7Version6major_E")?,
            number("_ZN2v88internal7Version6minor_E")?
        )),
    }
}

fn is_dispatch(name: &str) -> bool {
    let builtins = "Interpreter* Baseline* JSEntry* JSConstruct* JSBuiltinsConstruct* JSRunMicrotasksEntry CEntry* Call* Construct* \
        Adaptor* ResumeGenerator* FunctionPrototypeCall FunctionPrototypeApply ReflectApply";
    match name.strip_prefix("Builtins_") {
        Some(builtin) => builtin.ends_with("Handler") || is_among(builtins, builtin),
        None => {
            name.starts_with("v8::internal::(anonymous namespace)::Invoke")
                || is_among("v8::internal::Execution::* v8::Function::Call* v8::Object::CallAsFunction", name)
        }
    }
}

fn attach(version: usize, _target: &dyn Target, _stack: &UserStack<'_>) -> Option<Box<dyn Runtime>> {
    let (layout, closure) = (&LAYOUTS[version], SCRATCH + 2);
    let functions = Functions::new(layout);
    let mut each = vec![
        Step::load(NEXT, FRAME, 0),
        Step::load(closure, FRAME, CLOSURE),
        Step::load(SHARED, closure, layout.shared),
    ];
    each.extend(functions.identity);
    let recipe =
        Recipe { base: Base::FramePointer, offset: 0, start: vec![Step::add(NEXT, FRAME, 1, 0)], each };
    Some(Box::new(Node { layout, recipe, functions, code: CodeSpace::default() }))
}

impl Runtime for Node {
    fn recipe(&self) -> Option<&Recipe> {
        Some(&self.recipe)
    }

    /// V8's built-in functions lie there.
    fn steps_through_its_file(&self) -> bool {
        true
    }

    fn step(&mut self, sample: &Sample<'_>, place: &Place) -> Option<Stepped> {
        let (fp, sp) = (place.fp(), place.sp());
        let caller = sample.returned(place, 16.added_to(fp), true);
        let is_built = CLOSURE.added_to(fp) >= sp;
        let context = sample.slot(fp, CONTEXT);
        let is_function =
            is_built && [context, sample.slot(fp, CLOSURE)].into_iter().all(|own| own.is_some_and(is_object));
        let is_typed =
            !is_built || context.is_some_and(|own| own % 2 == 0 && (2..MAX_FRAME_TYPE).contains(&own));
        if !is_function {
            return (is_typed && caller.is_some()).then_some(Stepped {
                functions: None,
                role: Role::Shown,
                caller,
            });
        }
        let (function, address) =
            (self.function(sample, fp), place.ip().wrapping_sub((!place.is_innermost).into()));
        // The function may be gone, and another's code be in the place of its own.
        let identity = copied_at(sample, fp).map(|words| words[usize::from(IDENTITY)]);
        let identity =
            identity.or(function.as_ref().map(|known| known.as_ref().map_or(0, |own| own.identity)));
        let is_own = |code: &code::Optimized| identity.is_none_or(|own| own == code.function.identity);
        if place.code != CodeIn::File
            && let Some(code) = self.code.optimized(sample, self.layout, &mut self.functions, address)
        {
            // Before it has built its frame, and after it has left it, the frame pointer is its caller's.
            let frameless = || {
                sample
                    .returned(place, 8.added_to(sp), false)
                    .or_else(|| sample.returned(place, 16.added_to(sp), true))
            };
            code.has_run |= is_own(code);
            let caller = if is_own(code) {
                Some(caller)
            } else {
                (place.is_innermost && code.has_run).then(frameless)
            };
            if let Some(caller) = caller {
                return Some(Stepped {
                    functions: Some(code.frame(sample, address, !place.is_innermost)),
                    role: Role::Replaced,
                    caller,
                });
            }
        }
        // A helper may have been called by optimised code, whose frame this is.
        let pushed = (0..HELPER_WORDS)
            .map(|index| (8 * index).added_to(sp))
            .take_while(|&at| place.is_innermost && at < fp);
        let returns = pushed
            .filter_map(|at| sample.slot(at, 0))
            .filter(|&own| (sample.code_at)(own) == Some(CodeIn::PrivateMemory));
        for address in returns.map(|own| own - 1) {
            if let Some(code) = self
                .code
                .optimized(sample, self.layout, &mut self.functions, address)
                .filter(|code| is_own(code))
            {
                return Some(Stepped {
                    functions: Some(code.frame(sample, address, true)),
                    role: Role::Shown,
                    caller,
                });
            }
        }
        let (functions, role) = match (function, place.code) {
            (Some(None), _) => (None, Role::Shown),
            (function, code) => {
                let role = match code {
                    CodeIn::File if place.is_innermost => Role::Shown,
                    CodeIn::File => Role::Dispatch,
                    _ => Role::Replaced,
                };
                (
                    Some(
                        function
                            .flatten()
                            .map_or_else(|| sample.unnamed(), |own| self.unoptimized(sample, &own, place)),
                    ),
                    role,
                )
            }
        };
        Some(Stepped { functions, role, caller })
    }
}

/// What the recipe has copied of the frame at `fp`.
fn copied_at<'a>(sample: &Sample<'a>, fp: u64) -> Option<&'a Words> {
    let frames = sample.copied.get(1..)?;
    frames.get(frames.binary_search_by_key(&fp, |words| words[usize::from(FRAME)]).ok()?)
}

impl Node {
    /// The function of the frame at `fp`. The inner `None` is one that is built in.
    fn function(&mut self, sample: &Sample<'_>, fp: u64) -> Option<Option<Rc<Function>>> {
        if let Some(words) = copied_at(sample, fp) {
            return self.functions.copied(sample, words);
        }
        // The C library had the frame pointer in use for something else. The closure may be another by now,
        // so it counts only if it has the frame's bytecode, directly or through Sparkplug's code.
        let (target, types) = (sample.target, self.layout.types);
        let shared =
            Heap(target).field(sample.slot(fp, CLOSURE)?, self.layout.shared, types.shared_function)?;
        let (function, data) = (self.functions.at(sample, shared)?, target.word(shared, 7)?);
        let bytecode = sample.slot(fp, BYTECODE_ARRAY);
        (function.is_none() || bytecode == Some(data) || bytecode == target.word(data, self.layout.code_data))
            .then_some(function)
    }

    /// The frame of a function that is interpreted, or that Sparkplug has compiled and which then keeps no offset.
    fn unoptimized(&self, sample: &Sample<'_>, function: &Function, place: &Place) -> Arc<Frame> {
        let (heap, fp) = (Heap(sample.target), place.fp());
        let slots = sample.slot(fp, BYTECODE_ARRAY).zip(sample.slot(fp, BYTECODE_OFFSET).and_then(integer));
        let slots =
            slots.filter(|&(array, _)| is_object(array) && BYTECODE_OFFSET.added_to(fp) >= place.sp());
        function.frame(sample, slots.map(|(_, offset)| offset.into()), || {
            let (array, offset) =
                slots.filter(|&(array, _)| heap.type_of(array) == Some(self.layout.types.bytecode_array))?;
            let table = heap.bytes(sample.target.word(array, self.layout.bytecode_positions)?)?;
            position_at(&table, u64::from(offset).checked_sub(self.layout.bytecodes)?)?.offset()
        })
    }
}
