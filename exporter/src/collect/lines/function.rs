//! The function that is timed, wherever it lies.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    str::FromStr,
};

use anyhow::{Context, Result};

use super::{
    Search,
    dwarf::{DebugInfo, Positions},
    kernel, program,
};
use crate::{
    arch::{self, Code, Flow, Instruction, Thunk},
    binary::{Elf, demangle},
    files::Located,
    model::lines::UNTIMED,
    symbols::Symbol,
};

const POINTER: &str = "a pointer";

/// What holds a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Kernel,
    Module(String),
    File(PathBuf),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name =
            |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
        match text.strip_prefix("module:") {
            Some(name) if !name.is_empty() && is_name(name) => Ok(Self::Module(name.replace('-', "_"))),
            Some(_) => Err("write a loaded module's name after `module:`, such as module:nfsd".into()),
            None if text == "kernel" => Ok(Self::Kernel),
            None => Ok(Self::File(text.into())),
        }
    }
}

/// A function's body, or a cold part of it.
pub struct Part {
    pub symbol: Symbol,
    pub bytes: Vec<u8>,
}

/// The program or library that holds a function.
pub struct ProgramFile {
    pub located: Located,
    pub elf: Elf,
    pub copies_its_code: bool,
}

/// A function's code and what is known about it. Addresses are the running kernel's, or the file's.
pub struct TimedFunction {
    /// The body comes first.
    parts: Vec<Part>,
    pub code: Code,
    /// The program or library; `None` for the kernel and its modules.
    pub file: Option<ProgramFile>,
    /// By the address of a call or a tail call, the function that it leads to.
    pub callees: BTreeMap<u64, String>,
    pub positions: Option<Positions>,
    /// What the report will lack, and why.
    pub warnings: Vec<String>,
}

impl TimedFunction {
    /// Finds and decodes a function.
    pub fn find(target: &Target, function: &str, search: &Search<'_>) -> Result<Self> {
        match target {
            Target::Kernel => kernel::find(None, function, search),
            Target::Module(name) => kernel::find(Some(name), function, search),
            Target::File(path) => program::find(path, function, search),
        }
    }

    pub(super) fn decode(parts: Vec<Part>) -> Result<Self> {
        let parts = own_parts(parts);
        let pieces: Vec<_> = parts.iter().map(|part| (part.symbol.address, &part.bytes)).collect();
        let code =
            Code::decode(&pieces).with_context(|| format!("cannot decode {}", parts[0].symbol.readable()))?;
        Ok(Self { parts, code, file: None, callees: BTreeMap::new(), positions: None, warnings: Vec::new() })
    }

    /// Fills [`Self::positions`]. Without them the report is by basic block.
    pub(super) fn read_lines(&mut self, debug: &DebugInfo) {
        match Positions::read(debug, &self.code) {
            Ok(positions) => self.positions = positions,
            Err(error) => self.warnings.push(format!("cannot read the line tables: {error:#}")),
        }
    }

    /// The addresses that its direct calls, jumps and branches go to.
    pub(super) fn targets(&self) -> BTreeSet<u64> {
        let target = |instruction: &Instruction| match instruction.flow {
            Flow::Call(target) => target,
            flow => flow.target(),
        };
        self.code.instructions().iter().filter_map(target).collect()
    }

    /// Fills [`Self::callees`]. `name` gets each call, its bytes, and its target if that is direct.
    pub(super) fn name_callees(&mut self, name: impl Fn(&Instruction, &[u8], Option<u64>) -> Option<String>) {
        let callee = |instruction: &Instruction| {
            let (target, is_call) = match instruction.flow {
                Flow::Call(_) if self.is_ftrace_hook(instruction) => return None,
                Flow::Call(target) => (target, true),
                Flow::IndirectJump => (None, false),
                flow => (Some(flow.target().filter(|&target| !self.code.contains(target))?), false),
            };
            let name = name(instruction, self.bytes(instruction), target);
            let name = match (name.as_deref().and_then(arch::thunk), name, target) {
                (Some(Thunk::Return), ..) => return None,
                (Some(Thunk::IndirectCall), ..) | (None, None, None) => POINTER.into(),
                (None, Some(name), _) => name,
                (None, None, Some(target)) => format!("{target:#x}"),
            };
            Some((instruction.address, if is_call { name } else { format!("{name} {UNTIMED}") }))
        };
        self.callees = self.code.instructions().iter().filter_map(callee).collect();
    }

    /// The function's name.
    pub fn name(&self) -> String {
        self.parts[0].symbol.readable()
    }

    /// An address as an offset from the function, or from its cold part.
    pub(super) fn offset_text(&self, address: u64) -> String {
        let part = &self.part_at(address).symbol;
        let suffix = part.name.strip_prefix(&self.parts[0].symbol.name).unwrap_or_default();
        format!("{}+{:#x}", demangle(suffix.as_bytes()), address - part.address)
    }

    /// The first instruction that runs once a call. In Go, what comes before it may run again.
    pub(super) fn entry(&self) -> u64 {
        let go = |elf: &Elf| elf.section(".gopclntab").or(elf.section(".go.buildinfo")).is_some();
        if self.file.as_ref().is_some_and(|file| go(&file.elf)) {
            self.code.go_entry()
        } else {
            self.code.entry()
        }
    }

    /// Whether a probe should go on this instruction. A `nop` may be patched by the kernel.
    pub(super) fn takes_probe(&self, instruction: &Instruction) -> bool {
        let allowed =
            if self.file.is_some() { instruction.probeable } else { instruction.flow != Flow::Stop };
        allowed && !instruction.is_nop && !instruction.is_landing_pad && !self.is_ftrace_hook(instruction)
    }

    fn bytes(&self, instruction: &Instruction) -> &[u8] {
        let part = self.part_at(instruction.address);
        &part.bytes[(instruction.address - part.symbol.address) as usize..][..instruction.length.into()]
    }

    fn is_ftrace_hook(&self, instruction: &Instruction) -> bool {
        self.file.is_none() && arch::is_ftrace_hook(&self.code, instruction)
    }

    fn part_at(&self, address: u64) -> &Part {
        let holds = |part: &&Part| address.wrapping_sub(part.symbol.address) < part.bytes.len() as u64;
        self.parts.iter().find(holds).unwrap_or(&self.parts[0])
    }
}

/// Static functions of one name have cold parts of one name too. Keeps those that the body leads
/// to, unless there is just one, which an exception may be the only way into.
fn own_parts(mut parts: Vec<Part>) -> Vec<Part> {
    let Ok(body) = Code::decode(&[(parts[0].symbol.address, &parts[0].bytes)]) else { return parts };
    let targets: Vec<_> =
        body.instructions().iter().filter_map(|instruction| instruction.flow.target()).collect();
    let names: Vec<_> = parts.iter().map(|part| part.symbol.name.clone()).collect();
    parts.retain(|Part { symbol, .. }| {
        names.iter().filter(|name| **name == symbol.name).count() == 1
            || targets.iter().any(|target| target.wrapping_sub(symbol.address) < symbol.size)
    });
    parts
}
