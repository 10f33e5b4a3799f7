//! The machine code of one function: where its instructions start, and where control goes.

use std::{collections::BTreeSet, ops::Range};

use anyhow::{Result, ensure};

use super::{decode, go_stack_check_end, may_be_entered_at};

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
        /// What `regs_jump_is_taken` in `arch.h` takes; `None` if the flags do not decide the branch.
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
    /// Nowhere: a trap, or padding.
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

    /// The condition of a branch.
    pub fn condition(self) -> Option<u8> {
        if let Self::Branch { condition, .. } = self { condition } else { None }
    }

    /// Whether the next instruction can follow.
    pub fn falls_through(self) -> bool {
        matches!(self, Self::Next | Self::Call(_) | Self::Branch { .. })
    }
}

/// What a guard against speculation stands in for, when the kernel calls one or jumps to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thunk {
    Return,
    IndirectCall,
}

/// Some bytes that look like a call or a jump, and may lie inside another instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// The address just past them.
    pub end: u64,
    pub is_call: bool,
    /// Where it goes; or with `is_through_slot`, the address of the pointer that says so.
    pub target: u64,
    pub is_through_slot: bool,
}

/// Where a USDT site has an argument. An `index` is a register's, among the words of `struct pt_regs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UsdtOperand {
    Constant(i64),
    Register { index: u32, byte: i32 },
    Memory { index: u32, offset: i32 },
}

/// One instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub address: u64,
    pub length: u8,
    pub flow: Flow,
    /// False for what uprobes refuse or cannot step over safely.
    pub probeable: bool,
    /// A `nop` of any length.
    pub is_nop: bool,
    /// It only marks where an indirect call may land.
    pub is_landing_pad: bool,
    /// It is what the kernel puts in place of a probed instruction.
    pub is_breakpoint: bool,
    /// The kernel emulates it after a probe, which costs less than stepping over it.
    pub is_emulated: bool,
    /// It reads the stack limit in the running goroutine, if this is Go.
    pub(super) reads_stack_guard: bool,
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
            decode(*address, bytes, &mut code.instructions)?;
        }
        ensure!(!code.parts.is_empty(), "the function has no code");
        code.instructions.sort_by_key(|instruction| instruction.address);
        for target in code.branch_targets() {
            let before = code.instructions.partition_point(|instruction| instruction.address <= target);
            ensure!(
                code.instructions[..before].last().is_some_and(|holder| may_be_entered_at(holder, target)),
                "a jump to {target:#x} lands inside an instruction"
            );
        }
        Ok(code)
    }

    /// The size of a function whose symbol has none: up to the first instruction that nothing before it leads past.
    /// `bytes` are all that may belong to it. 0 if it does not end within them.
    pub fn measure(address: u64, bytes: &[u8]) -> u64 {
        let (mut instructions, mut furthest) = (Vec::new(), address);
        // What follows the function may be no code at all.
        let _ = decode(address, bytes, &mut instructions);
        let last = instructions.iter().find(|instruction| {
            let within =
                instruction.flow.target().filter(|target| target.wrapping_sub(address) < bytes.len() as u64);
            furthest = furthest.max(within.unwrap_or(0));
            !instruction.flow.falls_through() && furthest < instruction.end()
        });
        last.map_or(0, |last| last.end() - address)
    }

    /// The ranges that a jump back closes and that call nothing, the shortest first. `bytes` may end in something that is no code.
    pub fn tight_loops(address: u64, bytes: &[u8]) -> Vec<Range<u64>> {
        let mut instructions = Vec::new();
        let _ = decode(address, bytes, &mut instructions);
        let closed = |jump: &Instruction| {
            Some(jump.flow.target().filter(|to| (address..=jump.address).contains(to))?..jump.end())
        };
        let mut loops: Vec<_> = instructions.iter().filter_map(closed).collect();
        let calls: Vec<_> = instructions
            .iter()
            .filter(|own| matches!(own.flow, Flow::Call(_)))
            .map(|own| own.address)
            .collect();
        let calls_before = |end| calls.partition_point(|&call| call < end);
        loops.retain(|range| calls_before(range.start) == calls_before(range.end));
        loops.sort_unstable_by_key(|range| range.end - range.start);
        loops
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
    /// that the stack is large enough, and runs again after the stack has moved. The stack pointer there is
    /// still the entry's.
    pub fn go_entry(&self) -> u64 {
        let entry = self.instructions.partition_point(|instruction| instruction.address < self.entry());
        go_stack_check_end(&self.instructions[entry..]).unwrap_or(self.entry())
    }
}
