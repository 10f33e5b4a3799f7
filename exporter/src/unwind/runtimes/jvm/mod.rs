//! HotSpot. Its frames lie on the native stack, and its code cache says how large they are and what runs in them.

mod code_cache;
mod layout;
mod methods;

use std::sync::Arc;

use pilotlight_bpf::{raw_sample::UserStack, recipe::may_be_pointer};
use rustc_hash::FxHashMap;

use self::{
    code_cache::{CodeCache, Content},
    layout::Layout,
    methods::Methods,
};
use super::{Kind, Place, Runtime, Sample, Stepped, Target, proof::Proof, target::Offset};
use crate::{
    arch::{FP, IP, SP, jit},
    binary::{Elf, unwind::Registers},
    model::{Frame, Language, Line, text::is_among},
    unwind::place::{CodeIn, Role},
};

pub static KIND: Kind = Kind {
    language: Language::Jvm,
    title: "HotSpot",
    libraries: "libjvm.so*",
    marker: "gHotSpotVMStructs",
    version,
    versions: &["11", "17", "21", "25"],
    attach,
    names_built_ins: false,
    is_dispatch: |name| {
        is_among("JavaCalls::* jni_invoke_* jni_Call* Reflection::invoke* invoke JVM_InvokeMethod", name)
    },
};

/// In an interpreted frame, from its frame pointer.
const CALLERS_SP: i32 = -8;
const METHOD: i32 = -24;
const BYTECODE: i32 = -64;
/// No stub keeps more on the stack.
const MAX_STUB_FRAME_BYTES: u64 = 4096;

struct Jvm {
    layout: Layout,
    code: CodeCache,
    methods: Methods,
    /// Where the Java methods that native code calls return to; 0 until it is known.
    call_stub_return: u64,
    /// The frames of interpreted methods.
    frames: FxHashMap<Line, Arc<Frame>>,
}

fn version(elf: &Elf) -> Option<String> {
    let version = elf.version_after(" JRE (")?;
    Some(version.strip_prefix("1.").unwrap_or(&version).split('.').next()?.into())
}

fn attach(version: usize, target: &dyn Target, _stack: &UserStack<'_>) -> Option<Box<dyn Runtime>> {
    let layout = Layout::read(target, KIND.versions[version].parse().ok()?)?;
    let (code, methods, frames) = Default::default();
    Some(Box::new(Jvm { layout, code, methods, call_stub_return: 0, frames }))
}

impl Runtime for Jvm {
    fn step(&mut self, sample: &Sample<'_>, place: &Place) -> Option<Stepped> {
        let (address, sp) = (place.ip(), place.sp());
        if place.code == CodeIn::File || !self.code.contains(sample.target, &self.layout, address) {
            return None;
        }
        if self.call_stub_return == 0 {
            self.call_stub_return = sample.target.word(self.layout.call_stub_return, 0).unwrap_or(0);
        }
        if address == self.call_stub_return {
            return Some(Stepped {
                functions: None,
                role: Role::Dispatch,
                caller: by_frame_pointer(sample, place),
            });
        }
        let within = address - u64::from(!place.is_innermost);
        let Some(blob) = self.code.blob(sample, &self.layout, &mut self.methods, within) else {
            return Some(Stepped { functions: Some(sample.unnamed()), role: Role::Replaced, caller: None });
        };
        let (frame_bytes, is_complete) =
            (blob.frame_bytes, !place.is_innermost || address >= blob.frame_complete);
        let (functions, role) = match &mut blob.content {
            Content::Interpreter => return Some(self.interpreted(sample, place)),
            Content::Adapter if place.is_innermost => {
                let caller = self.entered_from(sample, place);
                return Some(Stepped { functions: None, role: Role::Dispatch, caller });
            }
            Content::Adapter => (None, Role::Dispatch),
            Content::Stub(name) => (Some(name.clone()), Role::Replaced),
            Content::Compiled(_) if sample.taken_at < blob.unsure_until => {
                (Some(sample.unnamed()), Role::Replaced)
            }
            Content::Compiled(compiled) if is_complete => (
                Some(compiled.frame(
                    sample,
                    &self.layout,
                    &mut self.methods,
                    address,
                    sp,
                    !place.is_innermost,
                )),
                Role::Replaced,
            ),
            Content::Compiled(compiled) => {
                (Some(compiled.frame_of(sample, &self.layout, &mut self.methods, 0)), Role::Replaced)
            }
        };
        let unfinished =
            place.is_innermost.then(|| self.unfinished(sample, place, is_complete, frame_bytes)).flatten();
        let caller = unfinished.or_else(|| match frame_bytes {
            0 if place.fp().wrapping_sub(sp) < MAX_STUB_FRAME_BYTES => {
                by_frame_pointer(sample, place).or_else(|| past_entry_barrier(sample, place))
            }
            0 => None,
            // Some intrinsics push a register for a while.
            _ => sample.returned(
                place,
                frame_bytes.added_to(sp.checked_next_multiple_of(jit::STACK_ALIGNMENT)?),
                true,
            ),
        });
        Some(Stepped { functions, role, caller })
    }
}

impl Jvm {
    /// The caller of code that was interrupted before it had built its frame, or after it had taken it down.
    fn unfinished(
        &mut self,
        sample: &Sample<'_>,
        place: &Place,
        is_complete: bool,
        frame_bytes: u64,
    ) -> Option<Registers> {
        let (sp, target) = (place.sp(), sample.target);
        let mut to_java = |words: u64, pops| {
            let caller = sample.returned(place, (8 * words).added_to(sp), pops)?;
            self.code.contains(target, &self.layout, caller.get(IP)?).then_some(caller)
        };
        if jit::may_be_frameless(sp) {
            return to_java(1, false);
        }
        let caller = to_java(2, true)?;
        let is_next = |code: &[u8]| target.read(place.ip(), code.len()).is_some_and(|next| next == code);
        let has_just_pushed =
            (!is_complete || frame_bytes == 0) && [sample.slot(sp, 0), Some(sp)].contains(&Some(place.fp()));
        (has_just_pushed || is_next(&jit::POP_FRAME_POINTER)).then_some(caller)
    }

    fn interpreted(&mut self, sample: &Sample<'_>, place: &Place) -> Stepped {
        let (fp, sp) = (place.fp(), place.sp());
        let register = place.registers.get(jit::HOTSPOT_BYTECODE).filter(|_| place.is_innermost);
        if let Some(callers_sp) = callers_sp(place) {
            let is_building = fp.wrapping_sub(sp) <= u64::from(BYTECODE.unsigned_abs()) && fp < callers_sp;
            let caller = if is_building {
                with_sp(by_frame_pointer(sample, place), Some(callers_sp))
            } else {
                self.entered_from(sample, place)
            };
            return Stepped { functions: None, role: Role::Dispatch, caller };
        }
        let caller =
            with_sp(by_frame_pointer(sample, place), sample.slot(fp, CALLERS_SP).filter(|&own| own > sp));
        let functions =
            caller.map(|_| self.method_frame(sample, fp, register).unwrap_or_else(|| sample.unnamed()));
        Stepped { functions, role: Role::Dispatch, caller }
    }

    /// The caller of a method that has no frame yet. The return address is on top, or is about to be put back there.
    fn entered_from(&mut self, sample: &Sample<'_>, place: &Place) -> Option<Registers> {
        let addresses = [
            sample.slot(place.sp(), 0),
            place.registers.get(jit::HOTSPOT_RETURN_ADDRESS),
            sample.slot(place.sp(), 8),
        ];
        let mut in_java = addresses
            .into_iter()
            .flatten()
            .filter(|&address| self.code.contains(sample.target, &self.layout, address));
        let mut caller = place.registers;
        caller.0[usize::from(IP)] = Some(in_java.next()?);
        with_sp(Some(caller), callers_sp(place).or(Some(8.added_to(place.sp()))))
    }

    /// `running` is where the innermost method has its position, which it stores only when it calls.
    fn method_frame(&mut self, sample: &Sample<'_>, fp: u64, running: Option<u64>) -> Option<Arc<Frame>> {
        let address = sample.slot(fp, METHOD).filter(|&own| may_be_pointer(own))?;
        let method = self.methods.at(sample, &self.layout, address, Proof::is_assumed);
        let method = method.filter(|method| sample.taken_at >= method.unsure_until)?;
        let index =
            [running, sample.slot(fp, BYTECODE)].into_iter().flatten().find_map(|own| method.index_of(own));
        Some(
            self.frames
                .entry(method.line(index.unwrap_or(0)))
                .or_insert_with_key(|line| sample.frame(vec![line.clone()]))
                .clone(),
        )
    }
}

fn by_frame_pointer(sample: &Sample<'_>, place: &Place) -> Option<Registers> {
    sample.returned(place, 16.added_to(place.fp()), true)
}

/// On the way into an interpreted method, the register of its position has the caller's stack pointer.
fn callers_sp(place: &Place) -> Option<u64> {
    let register = place.registers.get(jit::HOTSPOT_BYTECODE).filter(|_| place.is_innermost);
    register.filter(|own| own.wrapping_sub(place.sp()) < MAX_STUB_FRAME_BYTES)
}

fn with_sp(caller: Option<Registers>, sp: Option<u64>) -> Option<Registers> {
    let mut caller = caller?;
    caller.0[usize::from(SP)] = Some(sp.filter(|&own| may_be_pointer(own))?);
    Some(caller)
}

/// The stub with which a compiled method first asks the collector has one word between its frame and its return address.
fn past_entry_barrier(sample: &Sample<'_>, place: &Place) -> Option<Registers> {
    let mut caller = sample.returned(place, 24.added_to(place.fp()), false)?;
    caller.0[usize::from(FP)] = sample.slot(place.fp(), 0);
    Some(caller)
}
