//! Finds a function in a binary, and the instructions at which its calls start and end.
//!
//! Return addresses are never rewritten: that crashes Go, and breaks exceptions.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::{Context, Result, bail, ensure};
use pilotlight_bpf::probe::{Departure, Reading, UserSite};

use super::{
    callers::{DECODED_BYTES, Ways},
    points, user_values,
};
use crate::{
    arch::{Code, Flow},
    binary::Elf,
    config::probes::Probe as Entry,
    model::text::printable,
    symbols::{
        Symbol, Symbols, Unresolved, cold_parts, did_you_mean, lookup, measure,
        variant::{self, Variant, is_cold_part},
    },
};

pub(super) const MAX_SITES: usize = 512;
/// A call is followed through this many functions that it jumps to.
const MAX_TAIL_CALLEES: usize = 8;

/// Where to probe a function.
#[derive(Debug, Default)]
pub struct Plan {
    /// The symbols that the name stands for: overloads, instances and the compiler's copies.
    pub symbols: Vec<String>,
    pub sites: Vec<UserSite>,
    /// What the sites read, by their `reading`.
    pub readings: Vec<Reading>,
    /// The addresses of the functions, if some of their calls leave by a jump to code that cannot be followed.
    pub jumping: Vec<u64>,
}

/// A file's code, and the file that has its symbols: itself, or its debug file.
struct Binary<'a> {
    elf: &'a Elf,
    names: &'a Elf,
    /// The bytes of code that have been read.
    read: Cell<u64>,
}

/// Plans the uprobes of a probe in `elf`, whose symbols are in `names`.
pub fn plan(elf: &Elf, names: &Elf, entry: &Entry) -> Result<Plan> {
    if entry.function.is_empty() {
        return points::plan(elf, names, entry);
    }
    let mut plan = whole_calls(elf, names, &entry.function)?;
    let (mut reading, is_go) = (Reading::default(), plan.sites.iter().any(|site| site.go));
    for (index, operand) in entry.operands().enumerate() {
        let moment = if operand.is_result() { &mut reading.at_end } else { &mut reading.at_start };
        moment[index] = Some(user_values::of_function(operand, is_go)?);
    }
    plan.readings.push(reading);
    Ok(plan)
}

/// The sites at which the calls of a function begin, and no others.
pub(super) fn entries(elf: &Elf, names: &Elf, function: &str) -> Result<Plan> {
    let Plan { symbols, sites, .. } = whole_calls(elf, names, function)?;
    let entries = sites.into_iter().filter(|site| site.enters).map(|UserSite { offset, go, .. }| UserSite {
        offset,
        go,
        ..UserSite::default()
    });
    Ok(Plan { symbols, sites: entries.collect(), ..Plan::default() })
}

fn whole_calls(elf: &Elf, names: &Elf, function: &str) -> Result<Plan> {
    let binary = Binary { elf, names, read: Cell::new(0) };
    let (symbols, own) = binary.without_wrappers(binary.find(function)?)?;
    let is_go = ["go.buildinfo", "gopclntab", "note.go.buildid"]
        .iter()
        .any(|name| elf.section(&format!(".{name}")).is_some())
        && variant::split(&symbols[0].name).0.contains('.');
    let entries = own.iter().map(|code| Ok(code.entry()..=first_probe(code, is_go)?));
    let entries: Vec<_> = entries.collect::<Result<_>>()?;
    let callees = binary.tail_callees(&own)?;
    let followed: BTreeSet<u64> = callees.iter().map(Code::entry).collect();

    let mut sites: BTreeMap<u64, UserSite> = BTreeMap::new();
    for (index, code) in own.iter().chain(&callees).enumerate() {
        for instruction in code.instructions().iter().filter(|instruction| instruction.probeable) {
            let departure = match (instruction.flow, instruction.flow.target()) {
                (Flow::Return, _) => Departure::Leaves,
                // Go has no tail calls through pointers, and starts a function again once its stack has grown.
                (Flow::IndirectJump, _) if !is_go => Departure::Jumps,
                (_, Some(target)) if is_go && target == code.entry() && code.go_entry() != target => continue,
                (Flow::Branch { condition: None, .. }, _) => continue,
                (_, Some(target)) if entries.iter().any(|entry| entry.contains(&target)) => Departure::Loops,
                (_, Some(target)) if !code.contains(target) && !followed.contains(&target) => {
                    Departure::Jumps
                }
                _ => continue,
            };
            let (departure, condition, foreign) =
                (Some(departure), instruction.flow.condition(), index >= own.len());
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
    let in_file = |(address, site): (u64, UserSite)| {
        Ok(UserSite {
            offset: elf.offset_of_code(address).context("the symbol does not lie in the file's code")?,
            go: is_go,
            ..site
        })
    };
    // A goroutine's calls are known by more than their return address.
    let jumps = !is_go && sites.values().any(|site| site.departure == Some(Departure::Jumps));
    Ok(Plan {
        symbols: symbols.iter().map(|symbol| printable(symbol.name.as_bytes())).collect(),
        sites: sites.into_iter().map(in_file).collect::<Result<_>>()?,
        readings: Vec::new(),
        jumping: own.iter().map(Code::entry).filter(|_| jumps).collect(),
    })
}

impl Binary<'_> {
    fn find(&self, function: &str) -> Result<Vec<Symbol>> {
        let hint = match lookup(self.names, function)?.all() {
            Ok(symbols) => return measure(self.elf, self.names, symbols),
            Err(Unresolved::Ifunc) => {
                bail!("the function only picks an implementation for this CPU (an IFUNC); name that one")
            }
            Err(_) => did_you_mean(self.names, function)?,
        };
        match self.names.section(".symtab") {
            _ if !hint.is_empty() => bail!("no such function{hint}"),
            _ if function.ends_with(')') => bail!("no such function; write its name without the parameters"),
            None => bail!("no such function; the file is stripped, so install its debug symbols"),
            Some(_) => bail!("no such function; it may be inlined"),
        }
    }

    /// The functions with their code, but for a constructor or destructor that calls another of them, as the
    /// deleting variant of a virtual destructor does.
    fn without_wrappers(&self, symbols: Vec<Symbol>) -> Result<(Vec<Symbol>, Vec<Code>)> {
        let mut kept = (Vec::new(), Vec::new());
        for (symbol, code) in symbols.iter().zip(self.decode(&symbols)?) {
            let names = BTreeSet::from_iter(variant::inner_names(&symbol.name));
            let inner = if names.is_empty() {
                Vec::new()
            } else {
                self.names.select(|other| names.contains(other.name))?
            };
            let probed = inner.iter().map(|other| other.address).filter(|&address| {
                address != symbol.address && symbols.iter().any(|own| own.address == address)
            });
            let probed = Vec::from_iter(probed);
            if probed.is_empty() || !Ways::find(self.elf, probed, &names)?.are_used_by(self.elf, &code) {
                kept.0.push(symbol.clone());
                kept.1.push(code);
            }
        }
        Ok(kept)
    }

    /// Decodes each function together with its cold parts.
    fn decode(&self, symbols: &[Symbol]) -> Result<Vec<Code>> {
        let cold = cold_parts(self.names, symbols)?;
        let decode = |symbol: &Symbol| {
            let parts = cold.iter().filter(|part| is_cold_part(&part.name, &symbol.name));
            let read = |part: &Symbol| {
                self.read.set(self.read.get().saturating_add(part.size));
                self.elf
                    .require_room(self.read.get().saturating_mul(DECODED_BYTES), "functions of that name")?;
                Ok((part.address, self.elf.read_at(part.address, part.size)?))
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
            let is_called = |name: &str| variant::split(name).1 != Variant::Cold;
            let mut found =
                self.names.select(|symbol| new.contains(&symbol.address) && is_called(symbol.name))?;
            found.sort_by_key(|symbol| symbol.address);
            found.dedup_by_key(|symbol| symbol.address);
            // A jump to code that cannot be decoded is left to the callers' uprobes.
            callees.extend(
                measure(self.elf, self.names, found)
                    .and_then(|found| self.decode(&found))
                    .unwrap_or_default(),
            );
        }
    }
}

/// The first instruction that runs once a call and can carry a uprobe.
fn first_probe(code: &Code, is_go: bool) -> Result<u64> {
    let mut address = if is_go { code.go_entry() } else { code.entry() };
    // The kernel can emulate what usually follows a landing pad, which is quicker than stepping.
    if let Some(pad) = code.at(address).filter(|first| first.is_landing_pad && code.at(first.end()).is_some())
    {
        address = pad.end();
    }
    loop {
        match code.at(address) {
            Some(instruction) if instruction.probeable => return Ok(address),
            Some(instruction) if instruction.flow == Flow::Next => address = instruction.end(),
            _ => bail!("the function starts with an instruction that cannot carry a uprobe"),
        }
    }
}
