//! The machine code of one function: where its instructions start, and where control goes.
//! Specific to x86-64.

use std::{collections::BTreeSet, ops::Range};

use anyhow::{Result, ensure};
use iced_x86::{ConditionCode, Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

/// Go's check for room on the stack lies within this many instructions of a function's start.
const GO_PROLOGUE_INSTRUCTIONS: usize = 7;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction.
    Next,
    /// To a function, at this address if the call is direct, and then to the next instruction.
    Call(Option<u64>),
    /// To `target`, or to the next instruction.
    Branch {
        target: u64,
        /// The low four bits of the `Jcc` opcode; `None` for `loop` and `jrcxz`, which test no flag.
        condition: Option<u8>,
    },
    /// To this address.
    Jump(u64),
    /// Through a table, to somewhere in this function.
    Switch,
    /// To a computed address: a tail call, unless it is a computed `goto`.
    IndirectJump,
    /// To the caller.
    Return,
    /// Nowhere: `ud2`, `hlt`, or `int3` as padding.
    Stop,
}

impl Flow {
    /// The address that a direct jump or branch goes to.
    pub fn target(self) -> Option<u64> {
        match self {
            Self::Branch { target, .. } | Self::Jump(target) => Some(target),
            _ => None,
        }
    }

    /// Whether the next instruction can follow.
    pub fn falls_through(self) -> bool {
        matches!(self, Self::Next | Self::Call(_) | Self::Branch { .. })
    }
}

/// One instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub address: u64,
    pub length: u8,
    pub flow: Flow,
    /// False for what uprobes refuse or cannot step over safely: traps, system calls, `lock` and
    /// most segment prefixes, and vector instructions with a VEX or EVEX prefix.
    pub probeable: bool,
    /// A `nop` of any length.
    pub is_nop: bool,
    /// It reads the stack limit in the running goroutine, if this is Go.
    reads_stack_guard: bool,
}

impl Instruction {
    /// The address just past it.
    pub fn end(&self) -> u64 {
        self.address + u64::from(self.length)
    }
}

/// A decoded function, with the parts that the compiler moved away from it.
#[derive(Clone, Debug)]
pub struct Code {
    parts: Vec<Range<u64>>,
    instructions: Vec<Instruction>,
}

impl Code {
    /// Decodes each part, given as its address and bytes: the body first, then any cold parts.
    /// Fails on bytes that are no instructions, or a jump into the middle of one, since a
    /// breakpoint at a wrong boundary would corrupt the program.
    pub fn decode<B: AsRef<[u8]>>(parts: &[(u64, B)]) -> Result<Self> {
        let mut code = Self { parts: Vec::new(), instructions: Vec::new() };
        for (address, bytes) in parts {
            let bytes = bytes.as_ref();
            ensure!(!bytes.is_empty(), "the function at {address:#x} has no size");
            ensure!(address.checked_add(bytes.len() as u64).is_some(), "{address:#x} is no address of code");
            code.parts.push(*address..address + bytes.len() as u64);
            decode_part(*address, bytes, &mut code.instructions)?;
        }
        ensure!(!code.parts.is_empty(), "the function has no code");
        code.instructions.sort_by_key(|instruction| instruction.address);
        for target in code.branch_targets() {
            // glibc jumps over a `lock` prefix, and such an instruction is never probed.
            let skips_prefix = || code.at(target.wrapping_sub(1)).is_some_and(|locked| !locked.probeable);
            ensure!(
                code.at(target).is_some() || skips_prefix(),
                "a jump to {target:#x} lands inside an instruction"
            );
        }
        Ok(code)
    }

    /// The address at which the function is called.
    pub fn entry(&self) -> u64 {
        self.parts[0].start
    }

    /// All instructions, by address.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// The instruction that starts at `address`.
    pub fn at(&self, address: u64) -> Option<&Instruction> {
        let index = self.instructions.binary_search_by_key(&address, |instruction| instruction.address);
        index.ok().map(|index| &self.instructions[index])
    }

    /// Whether `address` lies in any part.
    pub fn contains(&self, address: u64) -> bool {
        self.parts.iter().any(|part| part.contains(&address))
    }

    /// The addresses within the function that its direct jumps and branches go to.
    pub fn branch_targets(&self) -> BTreeSet<u64> {
        let targets = self.instructions.iter().filter_map(|instruction| instruction.flow.target());
        targets.filter(|&target| self.contains(target)).collect()
    }

    /// The instructions that can leave the function: returns, and jumps that may be tail calls.
    pub fn exits(&self) -> impl Iterator<Item = &Instruction> {
        self.instructions.iter().filter(|instruction| match instruction.flow {
            Flow::Return | Flow::IndirectJump => true,
            flow => flow.target().is_some_and(|target| !self.contains(target)),
        })
    }

    /// For a Go function, the first instruction that runs once a call. What lies before it checks
    /// for room on the stack, and runs again after the stack has moved. The stack pointer there is
    /// still the entry's.
    pub fn go_entry(&self) -> u64 {
        let from_entry =
            self.instructions.iter().skip_while(|instruction| instruction.address < self.entry());
        let mut prologue = from_entry.take(GO_PROLOGUE_INSTRUCTIONS).skip_while(|one| !one.reads_stack_guard);
        match prologue.nth(1) {
            Some(branch @ Instruction { flow: Flow::Branch { .. }, .. }) => branch.end(),
            _ => self.entry(),
        }
    }
}

/// Whether `symbol` names a part that the compiler moved out of `function`: `f.cold`, `f.cold.3`.
pub fn is_cold_part(symbol: &str, function: &str) -> bool {
    let rest = symbol.strip_prefix(function).and_then(|rest| rest.strip_prefix(".cold"));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn decode_part(address: u64, bytes: &[u8], out: &mut Vec<Instruction>) -> Result<()> {
    let mut decoder = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE);
    let mut table = TableJump::default();
    while decoder.can_decode() {
        let first_byte = bytes[decoder.position()];
        let decoded = decoder.decode();
        ensure!(!decoded.is_invalid(), "the bytes at {:#x} are no instruction", decoded.ip());
        let flow = flow_of(&decoded, &table);
        table.follow(&decoded);
        out.push(Instruction {
            address: decoded.ip(),
            length: decoded.len() as u8,
            flow,
            probeable: flow != Flow::Stop && is_probeable(&decoded, first_byte),
            is_nop: decoded.mnemonic() == Mnemonic::Nop,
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

fn condition_of(branch: &iced_x86::Instruction) -> Option<u8> {
    // The decoder lists the conditions in the order of their opcodes.
    branch.is_jcc_short_or_near().then(|| branch.condition_code() as u8 - ConditionCode::o as u8)
}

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
        assert!(is_cold_part("f.cold.1", "f") && !is_cold_part("f.colder", "f"));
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
    fn code_whose_boundaries_are_in_doubt_is_refused() {
        // A jump into the operand of a `mov`, and a `mov` that is cut short.
        assert!(Code::decode(&[(0, [0xeb, 0x01, 0xb8, 0xc3, 0, 0, 0])]).is_err());
        assert!(Code::decode(&[(0, [0xb8, 0xc3])]).is_err());
    }
}
