//! Finds a function in a binary, and the instructions at which its calls start and end.
//!
//! Return addresses are never rewritten: that crashes Go, and breaks exceptions.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use pilotlight_bpf::probe::{Departure, UserSite};

use super::variant::{self, Variant};
use crate::{
    binary::{
        Elf,
        code::{Code, Flow, Instruction, is_cold_part},
        demangle,
    },
    model::text::{did_you_mean, printable},
};

const MAX_SITES: usize = 512;
const MAX_FUNCTION_BYTES: u64 = 16 << 20;
/// A call is followed through this many functions that it jumps to.
const MAX_TAIL_CALLEES: usize = 8;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// Where to probe a function.
#[derive(Debug)]
pub struct Plan {
    /// The symbols that the name stands for: overloads, instances and the compiler's copies.
    pub symbols: Vec<String>,
    pub sites: Vec<UserSite>,
    /// Whether some calls end at a jump to code that cannot be followed.
    pub ends_at_jump: bool,
}

#[derive(Clone, Debug)]
struct Symbol {
    name: String,
    address: u64,
    size: u64,
}

/// A file's code, and the file that has its symbols: itself, or its debug file.
struct Binary<'a> {
    elf: &'a Elf,
    names: &'a Elf,
}

/// Plans the uprobes for `function` in `elf`, whose symbols are in `names`.
pub fn plan(elf: &Elf, names: &Elf, function: &str) -> Result<Plan> {
    let binary = Binary { elf, names };
    let symbols = binary.find(function)?;
    let is_go = ["go.buildinfo", "gopclntab", "note.go.buildid"]
        .iter()
        .any(|name| elf.section(&format!(".{name}")).is_some())
        && variant::split(&symbols[0].name).0.contains('.');
    let own = binary.decode(&symbols)?;
    let entries = own.iter().map(|code| Ok(code.entry()..=binary.first_probe(code, is_go)?));
    let entries: Vec<_> = entries.collect::<Result<_>>()?;
    let callees = binary.tail_callees(&own)?;
    let followed: BTreeSet<u64> = callees.iter().map(Code::entry).collect();

    let mut sites: BTreeMap<u64, UserSite> = BTreeMap::new();
    let mut ends_at_jump = false;
    for (index, code) in own.iter().chain(&callees).enumerate() {
        for instruction in code.instructions().iter().filter(|instruction| instruction.probeable) {
            let departure = match (instruction.flow, instruction.flow.target()) {
                (Flow::Return, _) => Departure::Leaves,
                // Go has no tail calls through pointers, and starts a function again once its stack has grown.
                (Flow::IndirectJump, _) if !is_go => Departure::Leaves,
                (_, Some(target)) if is_go && target == code.entry() && code.go_entry() != target => continue,
                (Flow::Branch { condition: None, .. }, _) => continue,
                (_, Some(target)) if entries.iter().any(|entry| entry.contains(&target)) => Departure::Loops,
                (_, Some(target)) if !code.contains(target) && !followed.contains(&target) => {
                    Departure::Leaves
                }
                _ => continue,
            };
            ends_at_jump |= departure == Departure::Leaves && instruction.flow != Flow::Return;
            let (departure, condition, foreign) =
                (Some(departure), condition_of(instruction), index >= own.len());
            sites.insert(
                instruction.address,
                UserSite { departure, condition, foreign, ..UserSite::default() },
            );
        }
    }
    entries.iter().for_each(|entry| sites.entry(*entry.end()).or_default().enters = true);
    ensure!(
        sites.len() <= MAX_SITES,
        "the name stands for {} entries and exits; name one instance",
        sites.len()
    );
    let place = |(address, site): (u64, UserSite)| {
        Ok(UserSite {
            offset: elf.offset_of(address).context("the code is not in the file")?,
            go: is_go,
            ..site
        })
    };
    Ok(Plan {
        symbols: symbols.iter().map(|symbol| printable(symbol.name.as_bytes())).collect(),
        sites: sites.into_iter().map(place).collect::<Result<_>>()?,
        ends_at_jump,
    })
}

fn condition_of(instruction: &Instruction) -> Option<u8> {
    if let Flow::Branch { condition, .. } = instruction.flow { condition } else { None }
}

impl Binary<'_> {
    /// The symbols that `accept` takes by name and address; of aliases, one.
    fn symbols(&self, mut accept: impl FnMut(&str, u64, bool) -> bool) -> Result<Vec<Symbol>> {
        let mut found = BTreeMap::new();
        self.names.functions(&mut |function| {
            if let Ok(name) = str::from_utf8(function.name)
                && accept(name, function.address, function.indirect)
            {
                let symbol = Symbol { name: name.to_owned(), address: function.address, size: function.size };
                found.entry(function.address).or_insert(symbol);
            }
        })?;
        Ok(found.into_values().collect())
    }

    fn find(&self, function: &str) -> Result<Vec<Symbol>> {
        let (word, mut is_indirect) = (last_word(function), false);
        let mut symbols = self.symbols(|name, _, indirect| {
            let matches = name == function || (name.contains(word) && is_named(name, function));
            is_indirect |= matches && indirect;
            matches && !indirect
        })?;
        variant::keep_callable(&mut symbols, |symbol| &symbol.name);
        ensure!(
            !is_indirect,
            "the function only picks an implementation for this CPU (an IFUNC); name that one"
        );
        if symbols.is_empty() {
            bail!("no such function{}", self.hint(function)?);
        }
        Ok(symbols)
    }

    fn hint(&self, function: &str) -> Result<String> {
        const BATCH: usize = 4096;
        let mut names = Vec::new();
        self.names.functions(&mut |symbol| {
            names.push(demangle(variant::split(&String::from_utf8_lossy(symbol.name)).0.as_bytes()));
            if names.len() == BATCH {
                names = crate::model::text::near_names(function, &names);
            }
        })?;
        Ok(match did_you_mean(function, names) {
            hint if !hint.is_empty() => hint,
            _ if self.names.section(".symtab").is_none() => {
                "; the file is stripped, so install its debug symbols".into()
            }
            _ => "; it may be inlined".into(),
        })
    }

    /// Decodes each function together with its cold parts.
    fn decode(&self, symbols: &[Symbol]) -> Result<Vec<Code>> {
        let is_cold = |name: &str| symbols.iter().any(|symbol| is_cold_part(name, &symbol.name));
        let cold = self.symbols(|name, _, _| is_cold(name))?;
        let decode = |symbol: &Symbol| {
            let parts = cold.iter().filter(|part| part.size > 0 && is_cold_part(&part.name, &symbol.name));
            let read = |part: &Symbol| {
                Ok((part.address, self.elf.read_at(part.address, part.size.min(MAX_FUNCTION_BYTES))?))
            };
            let parts: Vec<_> = [symbol].into_iter().chain(parts).map(read).collect::<Result<_>>()?;
            Code::decode(&parts)
                .with_context(|| format!("cannot find the exits of {}", printable(symbol.name.as_bytes())))
        };
        symbols.iter().map(decode).collect()
    }

    /// The functions that `own` jump to, and so on. Their returns end the call that jumped.
    fn tail_callees(&self, own: &[Code]) -> Result<Vec<Code>> {
        let mut callees: Vec<Code> = Vec::new();
        let mut tried = BTreeSet::new();
        loop {
            let known = || own.iter().chain(&callees);
            let targets = known().flat_map(Code::exits).filter_map(|exit| exit.flow.target());
            let new: BTreeSet<u64> = targets
                .filter(|&target| !known().any(|code| code.contains(target)) && tried.insert(target))
                .collect();
            if new.is_empty() || callees.len() + new.len() > MAX_TAIL_CALLEES {
                return Ok(callees);
            }
            let found = self.symbols(|name, address, _| {
                new.contains(&address) && variant::split(name).1 != Variant::Cold
            })?;
            callees.extend(self.decode(&found).unwrap_or_default());
        }
    }

    /// The first instruction that runs once a call and can carry a uprobe.
    fn first_probe(&self, code: &Code, is_go: bool) -> Result<u64> {
        let mut address = if is_go { code.go_entry() } else { code.entry() };
        // The kernel can emulate the usual `push` that follows, which is quicker than stepping.
        if self.elf.read_at(address, 4)? == ENDBR64 && code.at(address + 4).is_some() {
            address += 4;
        }
        loop {
            match code.at(address) {
                Some(instruction) if instruction.probeable => return Ok(address),
                Some(instruction) if instruction.flow == Flow::Next => address = instruction.end(),
                _ => bail!("the function starts with an instruction that cannot carry a uprobe"),
            }
        }
    }
}

/// Whether a symbol is of the function with this readable name.
fn is_named(symbol: &str, function: &str) -> bool {
    let readable = demangle(variant::split(symbol).0.as_bytes());
    readable == function || without_type_arguments(&readable) == function
}

/// `Vec<int>::push` as `Vec::push`, and Go's `main.Sum[go.shape.int]` as `main.Sum`.
fn without_type_arguments(name: &str) -> String {
    let mut depth = 0u32;
    let outside = name.chars().filter(|character| {
        let was_outside = depth == 0;
        match character {
            '<' | '[' => depth += 1,
            '>' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        was_outside && depth == 0
    });
    outside.collect::<String>().replace("::::", "::").trim_end_matches("::").to_owned()
}

/// A part of a readable name that its mangled form has too, so that few symbols need demangling.
fn last_word(function: &str) -> &str {
    let before_arguments = function.split(['<', '[']).next().unwrap_or_default();
    let mut words = before_arguments.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let is_spelled_out = !function.contains("operator") && !function.contains("std::");
    words.next().filter(|_| is_spelled_out).unwrap_or_default()
}
