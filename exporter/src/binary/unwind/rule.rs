use gimli::{Encoding, EndianSlice, EvaluationResult, Expression, Format, LittleEndian, Location};

use crate::arch::{self, FP, FrameLayout, IP, SP, Value};

const MAX_EXPRESSION_STEPS: u32 = 64;

/// A copy of a thread's stack.
pub trait Memory {
    /// The word at `address`, if it was copied.
    fn word(&self, address: u64) -> Option<u64>;

    /// The stack pointer and the address of the goroutine that the thread is working for.
    fn waiting_goroutine(&self) -> Option<(u64, u64)> {
        None
    }
}

/// The registers in one frame; `None` where a value is lost.
#[derive(Clone, Copy, Debug)]
pub struct Registers(pub [Option<u64>; arch::REGISTER_COUNT]);

impl Registers {
    /// The registers in a `struct pt_regs`.
    pub fn from_pt_regs(saved: &[u64]) -> Self {
        Self(arch::IN_PT_REGS.map(|index| saved.get(index).copied()))
    }

    /// One register.
    pub fn get(&self, register: u8) -> Option<u64> {
        *self.0.get(usize::from(register))?
    }
}

/// How to find the caller of the code at one address.
#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// The thread started here.
    Root,
    /// No call returns here: the address was put on a new stack for a fiber to end in, or was guessed wrongly.
    Planted,
    /// Go's runtime has left a goroutine here, which is its caller if it still waits.
    WaitingGoroutine,
    /// From the file's own unwind data.
    Exact { layout: FrameLayout, is_signal: bool },
    /// Read from the code that follows, so the result has to be checked.
    Guess(FrameLayout),
    /// Nothing is known but the frame-pointer convention.
    FramePointer,
    /// The same for generated code that was interrupted, perhaps in its prologue.
    Generated,
}

/// The outcome of applying a rule.
#[derive(Debug)]
pub enum Step {
    Root,
    /// The registers are now the caller's.
    Called,
    /// The registers are now those of code that a signal interrupted.
    Interrupted,
    Failed,
}

impl Rule {
    /// Turns a frame's registers into its caller's. `is_code` vets return addresses that were guessed.
    pub fn step(
        &self,
        registers: &mut Registers,
        memory: &impl Memory,
        is_code: impl Fn(u64) -> bool,
    ) -> Step {
        let plausible = |caller: &Registers| caller.get(IP).is_some_and(&is_code);
        let caller = match self {
            Self::Root => return Step::Root,
            Self::Planted => None,
            Self::WaitingGoroutine => {
                let Some((sp, address)) = memory.waiting_goroutine() else { return Step::Root };
                let mut caller = *registers;
                (caller.0[usize::from(SP)], caller.0[usize::from(IP)]) = (Some(sp), Some(address));
                caller.0[usize::from(FP)] = memory.word(sp.wrapping_sub(8));
                Some(caller)
            }
            // While a goroutine's stack is being moved, its frame pointers lead from the new one into the old.
            Self::Exact { layout, .. } => restore(layout, registers, memory)
                .or_else(|| memory.waiting_goroutine().and_then(|_| follow_frame_pointer(registers, memory))),
            Self::Guess(layout) => restore(layout, registers, memory)
                .filter(plausible)
                .or_else(|| follow_frame_pointer(registers, memory).filter(plausible)),
            Self::FramePointer => follow_frame_pointer(registers, memory).filter(plausible),
            Self::Generated => follow_frame_pointer(registers, memory).filter(plausible).or_else(|| {
                let frames = arch::unfinished_frames(&registers.0);
                frames.filter_map(|layout| restore(&layout, registers, memory)).find(plausible)
            }),
        };
        match caller {
            Some(caller) if (caller.get(SP), caller.get(IP)) != (registers.get(SP), registers.get(IP)) => {
                *registers = caller;
                if matches!(self, Self::Exact { is_signal: true, .. }) {
                    Step::Interrupted
                } else {
                    Step::Called
                }
            }
            _ => Step::Failed,
        }
    }
}

fn follow_frame_pointer(registers: &Registers, memory: &impl Memory) -> Option<Registers> {
    restore(&arch::FRAME_POINTER_FRAME, registers, memory)
}

fn restore(
    layout: &FrameLayout<impl AsRef<[(u8, Value)]>>,
    registers: &Registers,
    memory: &impl Memory,
) -> Option<Registers> {
    let frame = evaluate(&layout.frame, None, registers, memory)?;
    let mut caller = *registers;
    caller.0[usize::from(SP)] = Some(frame);
    for (register, value) in layout.restores.as_ref() {
        caller.0[usize::from(*register)] = evaluate(value, Some(frame), registers, memory);
    }
    caller.0[usize::from(IP)] = Some(arch::caller_address(&caller.0)?);
    Some(caller)
}

fn evaluate(value: &Value, frame: Option<u64>, registers: &Registers, memory: &impl Memory) -> Option<u64> {
    match value {
        Value::Lost => None,
        Value::Register(register, offset) => Some(registers.get(*register)?.wrapping_add_signed(*offset)),
        Value::Loaded(register, at, offset) => Some(
            memory.word(registers.get(*register)?.wrapping_add_signed(*at))?.wrapping_add_signed(*offset),
        ),
        Value::Frame(offset) => Some(frame?.wrapping_add_signed(*offset)),
        Value::AtFrame(offset) => memory.word(frame?.wrapping_add_signed(*offset)),
        Value::Computed(program) => compute(program, frame, registers, memory),
        Value::AtComputed(program) => memory.word(compute(program, frame, registers, memory)?),
    }
}

#[cold]
fn compute(program: &[u8], frame: Option<u64>, registers: &Registers, memory: &impl Memory) -> Option<u64> {
    let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
    let mut evaluation = Expression(EndianSlice::new(program, LittleEndian)).evaluation(encoding);
    evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
    if let Some(frame) = frame {
        evaluation.set_initial_value(frame);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => evaluation
                .resume_with_register(gimli::Value::Generic(registers.get(register.0.try_into().ok()?)?)),
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(gimli::Value::Generic(memory.word(address)?))
            }
            _ => return None,
        };
    }
    match evaluation.as_result().last()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}
