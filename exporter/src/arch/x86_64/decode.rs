//! Instructions: where each starts, where control goes after it, and how it takes a probe.

use anyhow::{Result, ensure};
use iced_x86::{ConditionCode, Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

use crate::arch::{Code, Flow, Instruction, Thunk};

/// Every instruction's address is a multiple of this.
pub const INSTRUCTION_ALIGNMENT: u8 = 1;
/// What a uprobe puts in the place of an instruction's start.
pub const BREAKPOINT: &[u8] = &[0xcc];
pub const MAX_INSTRUCTION_BYTES: usize = 15;
/// The longest call.
pub const CALL_BYTES: u64 = 8;
/// Go's stack check lies within this many instructions of a function's start.
const GO_PROLOGUE_INSTRUCTIONS: usize = 7;

/// Whether a jump may go to `target`, which lies in `holder`. glibc jumps over a `lock` prefix, and such
/// an instruction is never probed.
pub fn may_be_entered_at(holder: &Instruction, target: u64) -> bool {
    target == holder.address || (target == holder.address + 1 && !holder.probeable)
}

/// Whether neither a call nor a signal can have left a return address, given the code from [`CALL_BYTES`] before it.
pub fn is_planted_return(code: &[u8]) -> bool {
    let Some((before, after)) = code.split_at_checked(CALL_BYTES as usize) else { return false };
    let is_call = |bytes: &[u8]| {
        let decoded = Decoder::new(64, bytes, DecoderOptions::NONE).decode();
        decoded.mnemonic() == Mnemonic::Call && decoded.len() == bytes.len()
    };
    let ends_signal = Decoder::new(64, after, DecoderOptions::NONE)
        .iter()
        .take(3)
        .any(|own| own.mnemonic() == Mnemonic::Syscall);
    !ends_signal && !(0..before.len()).any(|start| is_call(&before[start..]))
}

/// The address just past the stack check with which a Go function starts, if it has one.
pub fn go_stack_check_end(from_entry: &[Instruction]) -> Option<u64> {
    let prologue = from_entry.iter().take(GO_PROLOGUE_INSTRUCTIONS);
    let branch = prologue.skip_while(|instruction| !instruction.reads_stack_guard).nth(1)?;
    matches!(branch.flow, Flow::Branch { .. }).then(|| branch.end())
}

/// Whether this instruction of a kernel function is the call that ftrace patches. It comes first, or
/// after an `endbr64` or the `nop` of four bytes that the kernel has replaced that with.
pub fn is_ftrace_hook(code: &Code, instruction: &Instruction) -> bool {
    let offset = instruction.address.wrapping_sub(code.entry());
    let is_first = offset == 0 || (offset == 4 && code.at(code.entry()).is_some_and(|pad| pad.length == 4));
    is_first && matches!(instruction.flow, Flow::Call(_))
}

/// What the kernel function of this name stands in for, if it is a guard against speculation.
pub fn thunk(function: &str) -> Option<Thunk> {
    if function.ends_with("return_thunk") {
        Some(Thunk::Return)
    } else {
        function.starts_with("__x86_indirect").then_some(Thunk::IndirectCall)
    }
}

/// Appends the instructions in `bytes`, which lie at `address`.
pub fn decode(address: u64, bytes: &[u8], out: &mut Vec<Instruction>) -> Result<()> {
    let mut decoder = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE);
    let mut table = TableJump::default();
    while decoder.can_decode() {
        let start = decoder.position();
        let decoded = decoder.decode();
        ensure!(!decoded.is_invalid(), "the bytes at {:#x} are no instruction", decoded.ip());
        let flow = flow_of(&decoded, &table);
        table.follow(&decoded);
        let encoding = &bytes[start..decoder.position()];
        let is_push = matches!(encoding, [0x50..=0x57] | [0x41, 0x50..=0x57]);
        out.push(Instruction {
            address: decoded.ip(),
            length: decoded.len() as u8,
            flow,
            probeable: flow != Flow::Stop && is_probeable(&decoded, encoding[0]),
            is_nop: decoded.mnemonic() == Mnemonic::Nop,
            is_landing_pad: decoded.mnemonic() == Mnemonic::Endbr64,
            is_breakpoint: decoded.mnemonic() == Mnemonic::Int3,
            is_emulated: is_push || flow.target().is_some() || matches!(flow, Flow::Call(Some(_))),
            reads_stack_guard: decoded.mnemonic() == Mnemonic::Cmp
                && decoded.memory_base() == Register::R14
                && matches!(decoded.memory_displacement64(), 16 | 24),
        });
    }
    Ok(())
}

/// Recognises the position-independent switch: `movsxd a, [table + i*4]; add a, table; jmp a`.
#[derive(Default)]
struct TableJump {
    loaded_offset: bool,
    target: Option<Register>,
}

impl TableJump {
    fn follow(&mut self, decoded: &iced_x86::Instruction) {
        match decoded.mnemonic() {
            _ if decoded.flow_control() != FlowControl::Next => *self = Self::default(),
            Mnemonic::Movsxd | Mnemonic::Cdqe => self.loaded_offset = true,
            Mnemonic::Add if self.loaded_offset && decoded.op1_kind() == OpKind::Register => {
                self.target = Some(decoded.op0_register());
            }
            _ => {}
        }
    }

    fn ends_with(&self, jump: &iced_x86::Instruction) -> bool {
        match jump.op0_kind() {
            // The DS prefix is `notrack`, which compilers put on switches alone.
            _ if jump.segment_prefix() == Register::DS => true,
            OpKind::Register => self.target == Some(jump.op0_register()),
            _ => jump.memory_base() == Register::None && jump.memory_index_scale() == 8,
        }
    }
}

fn flow_of(decoded: &iced_x86::Instruction, table: &TableJump) -> Flow {
    let target = decoded.near_branch_target();
    match decoded.flow_control() {
        _ if matches!(decoded.mnemonic(), Mnemonic::Int3 | Mnemonic::Hlt) => Flow::Stop,
        FlowControl::Exception => Flow::Stop,
        FlowControl::Return => Flow::Return,
        FlowControl::UnconditionalBranch => Flow::Jump(target),
        FlowControl::ConditionalBranch => Flow::Branch { target, condition: condition_of(decoded) },
        FlowControl::IndirectBranch if table.ends_with(decoded) => Flow::Switch,
        FlowControl::IndirectBranch => Flow::IndirectJump,
        FlowControl::Call if decoded.is_call_near() => Flow::Call(Some(target)),
        FlowControl::IndirectCall => Flow::Call(None),
        _ => Flow::Next,
    }
}

/// The low four bits of a `Jcc`'s opcode. `loop` and `jrcxz` test no flag.
fn condition_of(branch: &iced_x86::Instruction) -> Option<u8> {
    // The decoder lists the conditions in the order of their opcodes.
    branch.is_jcc_short_or_near().then(|| branch.condition_code() as u8 - ConditionCode::o as u8)
}

/// Uprobes refuse or mishandle system calls, `lock` and most segment prefixes, and VEX and EVEX.
fn is_probeable(decoded: &iced_x86::Instruction, first_byte: u8) -> bool {
    let vector_prefix = matches!(first_byte, 0xc4 | 0xc5 | 0x62);
    !vector_prefix
        && !decoded.has_lock_prefix()
        && matches!(decoded.segment_prefix(), Register::None | Register::FS | Register::GS)
        && !matches!(decoded.mnemonic(), Mnemonic::Syscall | Mnemonic::Int | Mnemonic::Xbegin)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exits(code: &Code) -> Vec<u64> {
        code.exits().map(|exit| exit.address).collect()
    }

    #[test]
    fn a_return_opcode_inside_another_instruction_is_no_exit() {
        // mov eax, 0xc3c3c3c3; ret
        let code = Code::decode(&[(0x1000, [0xb8, 0xc3, 0xc3, 0xc3, 0xc3, 0xc3])]).unwrap();
        assert_eq!(exits(&code), [0x1005]);
    }

    #[test]
    fn a_jump_to_a_cold_part_is_no_exit_but_a_tail_call_is() {
        // jne 0x1010; jmp 0x1044, and in the cold part: ret
        let body: &[u8] = &[0x75, 0x0e, 0xeb, 0x40];
        let code = Code::decode(&[(0x1000, body), (0x1010, &[0xc3])]).unwrap();
        assert_eq!(code.instructions()[0].flow, Flow::Branch { target: 0x1010, condition: Some(5) });
        assert_eq!(exits(&code), [0x1002, 0x1010]);
    }

    #[test]
    fn a_switch_is_told_from_a_call_through_a_pointer() {
        // movsxd rax, [rdx + rdi*4]; add rax, rdx; jmp rax; jmp rax
        let bytes = [0x48, 0x63, 0x04, 0xba, 0x48, 0x01, 0xd0, 0xff, 0xe0, 0xff, 0xe0];
        assert_eq!(exits(&Code::decode(&[(0, bytes)]).unwrap()), [9]);
    }

    #[test]
    fn a_go_function_is_entered_after_its_stack_check() {
        // cmp rsp, [r14 + 16]; jbe 7; ret; jmp 0
        let code = Code::decode(&[(0, [0x49, 0x3b, 0x66, 0x10, 0x76, 0x01, 0xc3, 0xeb, 0xf7])]).unwrap();
        assert_eq!(code.go_entry(), 6);
    }

    #[test]
    fn a_jump_over_a_lock_prefix_is_accepted() {
        // je 3; lock inc dword [rdi]; ret
        let code = Code::decode(&[(0, [0x74, 0x01, 0xf0, 0xff, 0x07, 0xc3])]).unwrap();
        assert!(!code.instructions()[1].probeable);
    }

    #[test]
    fn code_whose_boundaries_are_in_doubt_is_refused() {
        // A jump into the operand of a `mov`, and a `mov` that is cut short.
        assert!(Code::decode(&[(0, [0xeb, 0x01, 0xb8, 0xc3, 0, 0, 0])]).is_err());
        assert!(Code::decode(&[(0, [0xb8, 0xc3])]).is_err());
    }
}
