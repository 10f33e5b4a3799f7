//! Unwind rules for code that has no unwind data, such as musl's: follow the instructions to
//! a `ret`, and see what they do to the stack on the way.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::registers::{FP, IP, SP};
use crate::arch::{FrameLayout, Value};

const MAX_INSTRUCTIONS: usize = 2000;
const READ_BYTES: u64 = 512;

/// A register's value at the start, plus an offset.
type Address = (u8, i64);
/// Stands for a register that holds the stack pointer which the path has loaded from memory.
const LOADED: u8 = u8::MAX;

#[derive(Clone, Copy)]
enum FramePointer {
    Points(Address),
    LoadedFrom(Address),
    Lost,
}

#[derive(Clone, Copy)]
struct Path {
    at: u64,
    sp: Address,
    fp: FramePointer,
    /// Where the path itself pushed the frame pointer, and what it held then.
    pushed_fp: Option<(Address, FramePointer)>,
    /// Where it has loaded the stack pointer from, as code does that has aligned its stack.
    loaded_from: Option<Address>,
}

/// The frame of the code that goes on at `address`, if some path from there returns. `read` gives up to
/// so many bytes of code at an address.
pub fn frame_from_code(address: u64, read: impl Fn(u64, u64) -> Option<Vec<u8>>) -> Option<FrameLayout> {
    let start = Path {
        at: address,
        sp: (SP, 0),
        fp: FramePointer::Points((FP, 0)),
        pushed_fp: None,
        loaded_from: None,
    };
    let (mut paths, mut seen) = (vec![start], rustc_hash::FxHashSet::default());
    let mut code = (0, Vec::new());
    while let Some(mut path) = paths.pop() {
        let mut after_call = path.at == address && is_padding(&decode(&read, &mut code, address)?);
        while seen.len() < MAX_INSTRUCTIONS && seen.insert(path.at) {
            let Some(instruction) = decode(&read, &mut code, path.at) else { break };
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
                FlowControl::Return if path.sp.1 >= 0 => return Some(path.into_frame()),
                // A tail call through the GOT, which is all that a static program's PLT stubs are.
                FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() && path.sp.1 >= 0 => {
                    return Some(path.into_frame());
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

fn decode(
    read: impl Fn(u64, u64) -> Option<Vec<u8>>,
    code: &mut (u64, Vec<u8>),
    address: u64,
) -> Option<Instruction> {
    if address < code.0 || (address - code.0).saturating_add(16) > code.1.len() as u64 {
        *code = (address, read(address, READ_BYTES)?);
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
                self.sp = self.address_in(Register::RBP)?;
                self.pop_frame_pointer();
            }
            (Mnemonic::Push, Some(Register::RBP)) => {
                self.sp.1 -= 8;
                self.pushed_fp = self.pushed_fp.or(Some((self.sp, self.fp)));
            }
            (Mnemonic::Pop, Some(Register::RBP)) => self.pop_frame_pointer(),
            (Mnemonic::Add, Some(Register::RSP)) => self.sp.1 += constant()?,
            (Mnemonic::Sub, Some(Register::RSP)) => self.sp.1 -= constant()?,
            (Mnemonic::Pop, Some(Register::RSP)) => self.load_stack_pointer(self.sp)?,
            (Mnemonic::Mov, Some(Register::RSP)) if instruction.op1_kind() == OpKind::Memory => {
                self.load_stack_pointer(self.memory_operand(instruction)?)?;
            }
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

    fn load_stack_pointer(&mut self, from: Address) -> Option<()> {
        self.sp = (LOADED, 0);
        self.loaded_from.replace(from).is_none().then_some(())
    }

    fn pop_frame_pointer(&mut self) {
        self.fp = match self.pushed_fp {
            Some((address, held)) if address == self.sp => held,
            _ => FramePointer::LoadedFrom(self.sp),
        };
        self.sp.1 += 8;
    }

    fn address_in(&self, register: Register) -> Option<Address> {
        match (register, self.fp) {
            (Register::RSP, _) => Some(self.sp),
            (Register::RBP, FramePointer::Points(address)) => Some(address),
            _ => None,
        }
    }

    /// The address that a `mov` or `lea` yields.
    fn source(&self, instruction: &Instruction) -> Option<Address> {
        match instruction.mnemonic() {
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register => {
                self.address_in(instruction.op1_register())
            }
            Mnemonic::Lea => self.memory_operand(instruction),
            _ => None,
        }
    }

    fn memory_operand(&self, instruction: &Instruction) -> Option<Address> {
        let (base, offset) = self
            .address_in(instruction.memory_base())
            .filter(|_| instruction.memory_index() == Register::None)?;
        Some((base, offset + instruction.memory_displacement64() as i64))
    }

    fn into_frame(self) -> FrameLayout {
        let frame = (self.sp.0, self.sp.1 + 8);
        let fp = match self.fp {
            FramePointer::Points((base, offset)) => Value::Register(base, offset),
            FramePointer::LoadedFrom((base, offset)) if base == frame.0 => Value::AtFrame(offset - frame.1),
            _ => Value::Lost,
        };
        FrameLayout {
            frame: match self.loaded_from.filter(|_| frame.0 == LOADED) {
                Some((base, offset)) => Value::Loaded(base, offset, frame.1),
                None => Value::Register(frame.0, frame.1),
            },
            restores: [(IP, Value::AtFrame(-8)), (FP, fp)].into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame_of(code: &[u8]) -> Option<FrameLayout> {
        frame_from_code(0, |address, _| Some(code.get(address as usize..)?.to_vec()))
    }

    #[test]
    fn an_epilogue_shows_where_the_return_address_and_the_frame_pointer_lie() {
        // add rsp, 24; pop rbx; pop rbp; ret
        let found = frame_of(&[0x48, 0x83, 0xc4, 0x18, 0x5b, 0x5d, 0xc3]).unwrap();
        assert_eq!(found.frame, Value::Register(SP, 48));
        assert_eq!(*found.restores, [(IP, Value::AtFrame(-8)), (FP, Value::AtFrame(-16))]);
    }

    #[test]
    fn code_that_has_aligned_its_stack_has_the_former_stack_pointer_in_memory() {
        // mov rsp, rbp; pop rsp; pop rbp; ret
        let found = frame_of(&[0x48, 0x89, 0xec, 0x5c, 0x5d, 0xc3]).unwrap();
        assert_eq!(found.frame, Value::Loaded(FP, 0, 16));
        assert_eq!(*found.restores, [(IP, Value::AtFrame(-8)), (FP, Value::AtFrame(-16))]);
    }

    #[test]
    fn a_plt_stub_of_a_static_program_has_no_frame_of_its_own() {
        // jmp [rip + 0x100]
        assert_eq!(frame_of(&[0xff, 0x25, 0, 1, 0, 0]).unwrap().frame, Value::Register(SP, 8));
    }

    #[test]
    fn code_that_never_returns_gives_no_frame() {
        // call 0; hlt
        assert_eq!(frame_of(&[0xe8, 0xfb, 0xff, 0xff, 0xff, 0xf4]), None);
    }
}
