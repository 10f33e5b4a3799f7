//! Unwind rules for code that has no unwind data, such as musl's: follow the x86-64 instructions to
//! a `ret`, and see what they do to the stack on the way.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::{
    rule::{Rule, Value},
    x86,
};
use crate::binary::Elf;

const MAX_INSTRUCTIONS: usize = 2000;
const READ_BYTES: u64 = 512;

/// A register's value at the start, plus an offset.
type Place = (u8, i64);

#[derive(Clone, Copy)]
enum FramePointer {
    Points(Place),
    LoadedFrom(Place),
    Lost,
}

#[derive(Clone, Copy)]
struct Path {
    at: u64,
    sp: Place,
    fp: FramePointer,
    /// Where the path itself pushed the frame pointer, and what it held then.
    pushed_fp: Option<(Place, FramePointer)>,
}

/// The rule for a frame that goes on at `address`, if some path from there returns.
pub(super) fn rule(elf: &Elf, address: u64) -> Option<Rule> {
    let start =
        Path { at: address, sp: (x86::SP, 0), fp: FramePointer::Points((x86::FP, 0)), pushed_fp: None };
    let (mut paths, mut seen) = (vec![start], rustc_hash::FxHashSet::default());
    let mut code = (0, Vec::new());
    while let Some(mut path) = paths.pop() {
        let mut after_call = path.at == address && is_padding(&decode(elf, &mut code, address)?);
        while seen.len() < MAX_INSTRUCTIONS && seen.insert(path.at) {
            let Some(instruction) = decode(elf, &mut code, path.at) else { break };
            // Padding after a call shows that it never returns, and that another function follows.
            if after_call
                && is_padding(&instruction)
                && instruction.len() > 1
                && instruction.next_ip() % 16 == 0
            {
                break;
            }
            path.at = instruction.next_ip();
            after_call = matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
            match instruction.flow_control() {
                FlowControl::Return if path.sp.1 >= 0 => return Some(path.into_rule()),
                // A tail call through the GOT, which is all that a static program's PLT stubs are.
                FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() && path.sp.1 >= 0 => {
                    return Some(path.into_rule());
                }
                FlowControl::UnconditionalBranch => path.at = instruction.near_branch_target(),
                FlowControl::ConditionalBranch => {
                    paths.push(Path { at: instruction.near_branch_target(), ..path })
                }
                FlowControl::Call | FlowControl::IndirectCall => {}
                FlowControl::Next
                    if instruction.mnemonic() != Mnemonic::Hlt && path.execute(&instruction).is_some() => {}
                _ => break,
            }
        }
    }
    None
}

fn is_padding(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Nop
}

fn decode(elf: &Elf, code: &mut (u64, Vec<u8>), address: u64) -> Option<Instruction> {
    if address < code.0 || address - code.0 + 16 > code.1.len() as u64 {
        *code = (address, elf.read_at(address, READ_BYTES).ok()?);
    }
    let bytes = &code.1[(address - code.0) as usize..];
    Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
        .filter(|found| !found.is_invalid())
}

impl Path {
    /// Follows one instruction; `None` if the stack pointer can no longer be told.
    fn execute(&mut self, instruction: &Instruction) -> Option<()> {
        let register = |operand| {
            (instruction.op_kind(operand) == OpKind::Register).then(|| instruction.op_register(operand))
        };
        let target = register(0).filter(|_| instruction.op_count() > 0).map(Register::full_register);
        let constant = || instruction.try_immediate(1).ok().map(|value| value as i64);
        match (instruction.mnemonic(), target) {
            (Mnemonic::Cmp | Mnemonic::Test, _) => {}
            (Mnemonic::Leave, _) => {
                self.sp = self.place(Register::RBP)?;
                self.pop_frame_pointer();
            }
            (Mnemonic::Push, Some(Register::RBP)) => {
                self.sp.1 -= 8;
                self.pushed_fp = self.pushed_fp.or(Some((self.sp, self.fp)));
            }
            (Mnemonic::Pop, Some(Register::RBP)) => self.pop_frame_pointer(),
            (Mnemonic::Add, Some(Register::RSP)) => self.sp.1 += constant()?,
            (Mnemonic::Sub, Some(Register::RSP)) => self.sp.1 -= constant()?,
            (_, Some(Register::RSP)) => self.sp = self.source(instruction)?,
            (_, Some(Register::RBP)) => {
                self.fp = self.source(instruction).map_or(FramePointer::Lost, FramePointer::Points)
            }
            (Mnemonic::Push | Mnemonic::Pop | Mnemonic::Pushfq | Mnemonic::Popfq, _) => {
                self.sp.1 += i64::from(instruction.stack_pointer_increment());
            }
            _ => {}
        }
        Some(())
    }

    fn pop_frame_pointer(&mut self) {
        self.fp = match self.pushed_fp {
            Some((place, held)) if place == self.sp => held,
            _ => FramePointer::LoadedFrom(self.sp),
        };
        self.sp.1 += 8;
    }

    fn place(&self, register: Register) -> Option<Place> {
        match (register, self.fp) {
            (Register::RSP, _) => Some(self.sp),
            (Register::RBP, FramePointer::Points(place)) => Some(place),
            _ => None,
        }
    }

    /// The place that a `mov` or `lea` yields.
    fn source(&self, instruction: &Instruction) -> Option<Place> {
        match instruction.mnemonic() {
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                self.place(instruction.op1_register())
            }
            Mnemonic::Lea if instruction.memory_index() == Register::None => {
                let (base, offset) = self.place(instruction.memory_base())?;
                Some((base, offset + instruction.memory_displacement64() as i64))
            }
            _ => None,
        }
    }

    fn into_rule(self) -> Rule {
        let frame = (self.sp.0, self.sp.1 + 8);
        let fp = match self.fp {
            FramePointer::Points((base, offset)) => Value::Register(base, offset),
            FramePointer::LoadedFrom((base, offset)) if base == frame.0 => Value::AtFrame(offset - frame.1),
            _ => Value::Lost,
        };
        Rule::Guess {
            frame: Value::Register(frame.0, frame.1),
            restores: [(x86::IP, Value::AtFrame(-8)), (x86::FP, fp)].into(),
        }
    }
}
