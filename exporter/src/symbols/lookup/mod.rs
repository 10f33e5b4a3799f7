//! From a function's name to its symbols, for probes and for `lines`, in files and in the kernel.

use std::collections::BTreeSet;

use anyhow::Result;

use super::{
    Symbol, Symbols,
    name::{Fit, Name, last_segments, plain_names, readable},
    variant::{self, Variant},
};
use crate::{
    arch::Code,
    binary::Elf,
    model::text::{near_names, printable},
};

const MAX_SUGGESTIONS: usize = 3;
/// The most code, and the most other symbols, that a function without a size may span.
const MAX_UNSIZED_BYTES: u64 = 64 << 10;
const MAX_LABELS: usize = 64;

/// Why a name gives no function to time.
#[derive(Debug, PartialEq, Eq)]
pub enum Unresolved {
    Missing,
    /// One function is wanted, and these answer equally well. Each is written `NAME@ADDRESS`.
    Ambiguous(Vec<String>),
    /// Its code only picks an implementation for this CPU.
    Ifunc,
}

/// The symbols that answer to a name.
pub struct Matches(Vec<(Fit, Symbol)>);

/// Looks a function up. `NAME@ADDRESS` picks one of several with that name.
pub fn lookup(symbols: &impl Symbols, wanted: &str) -> Result<Matches> {
    let picked =
        wanted.rsplit_once("@0x").and_then(|(name, hex)| Some((name, u64::from_str_radix(hex, 16).ok()?)));
    let name = Name::new(picked.map_or(wanted, |(name, _)| name));
    let is_there = |symbol: &Symbol<&str>| picked.is_none_or(|(_, address)| address == symbol.address);
    let fit = |symbol: &Symbol<&str>| {
        name.fit(symbol.name).filter(|fit| is_there(symbol) && !(*fit == Fit::Glob && symbol.is_ifunc))
    };
    symbols.pick(fit).map(Matches)
}

impl Matches {
    /// The symbols that have the name in full. An abbreviation does not count, since in the next build it
    /// may stand for another function.
    pub fn in_full(&self) -> impl Iterator<Item = &Symbol> + Clone {
        let is_exact = self.0.iter().any(|(fit, _)| *fit == Fit::Exact);
        let is_glob = self.0.iter().all(|(fit, _)| *fit == Fit::Glob);
        let counts = move |fit: Fit| match fit {
            Fit::Exact | Fit::Readable | Fit::Copy | Fit::Instance => true,
            Fit::MangledCopy => !is_exact,
            Fit::Glob => is_glob,
            Fit::Suffixed | Fit::LastSegments => false,
        };
        self.0.iter().filter(move |(fit, _)| counts(*fit)).map(|(_, symbol)| symbol)
    }

    /// Those of one kernel module, or for `None` of the kernel itself.
    pub fn in_module(&self, module: Option<&str>) -> Self {
        Self(self.0.iter().filter(|(_, symbol)| symbol.module.as_deref() == module).cloned().collect())
    }

    /// The functions that together see each call once, by address: overloads, instances and the
    /// compiler's copies. A piece such as `f.part.0` is taken only if nothing whole is left.
    pub fn all(&self) -> Result<Vec<Symbol>, Unresolved> {
        if self.in_full().any(|symbol| symbol.is_ifunc) {
            return Err(Unresolved::Ifunc);
        }
        let best = self.in_full().map(variant_of).min().filter(|best| *best != Variant::Cold);
        let best = best.ok_or(Unresolved::Missing)?;
        let mut symbols: Vec<_> =
            self.in_full().filter(|symbol| variant_of(symbol) == best).cloned().collect();
        symbols.sort_by_key(|symbol| symbol.address);
        // Hidden addresses are all 0, and show nothing about aliases.
        symbols.dedup_by(|alias, first| alias.address == first.address && first.address != 0);
        Ok(symbols)
    }

    /// The one function that answers best; of a destructor's variants, the innermost. The name may be an abbreviation.
    pub fn best(&self) -> Result<Symbol, Unresolved> {
        let rank = |(fit, symbol): &(Fit, Symbol)| {
            (*fit, variant_of(symbol), variant::inner_names(&symbol.name).count())
        };
        let best = self.0.iter().map(rank).min().ok_or(Unresolved::Missing)?;
        let mut symbols: Vec<_> =
            self.0.iter().filter(|one| rank(one) == best).map(|(_, symbol)| symbol).collect();
        symbols.sort();
        symbols.dedup_by_key(|symbol| symbol.address);
        match symbols[..] {
            [only] if only.is_ifunc => Err(Unresolved::Ifunc),
            [only] => Ok(only.clone()),
            _ => {
                let choice = |symbol: &&Symbol| format!("{}@{:#x}", symbol.readable(), symbol.address);
                Err(Unresolved::Ambiguous(symbols.iter().map(choice).collect()))
            }
        }
    }
}

fn variant_of(symbol: &Symbol) -> Variant {
    variant::split(&symbol.name).1
}

/// The parts that the compiler moved out of any of these functions, by address.
pub fn cold_parts(symbols: &impl Symbols, functions: &[Symbol]) -> Result<Vec<Symbol>> {
    let is_part = |name: &str| functions.iter().any(|function| variant::is_cold_part(name, &function.name));
    let parts = symbols.select(|symbol| symbol.size > 0 && is_part(symbol.name))?;
    let mut parts = Vec::from_iter(BTreeSet::from_iter(parts));
    parts.dedup_by_key(|part| part.address);
    Ok(parts)
}

/// Gives a size to each of these symbols that has none, as those of assembly functions may not.
pub fn measure(elf: &Elf, all: &impl Symbols, mut symbols: Vec<Symbol>) -> Result<Vec<Symbol>> {
    for symbol in symbols.iter_mut().filter(|symbol| symbol.size == 0) {
        let (start, mut starts) = (symbol.address, BTreeSet::new());
        all.each(&mut |other| {
            starts
                .extend(Some(other.address).filter(|address| address.wrapping_sub(start) < MAX_UNSIZED_BYTES))
        })?;
        let bytes = elf.read_at(start, MAX_UNSIZED_BYTES)?;
        // It ends before the next symbol if it can, and a jump there is then a tail call.
        let ends = starts.iter().map(|next| (next - start) as usize).skip(1).chain([bytes.len()]);
        let mut sizes = ends.take(MAX_LABELS).map(|end| Code::measure(start, &bytes[..end.min(bytes.len())]));
        symbol.size = sizes.find(|&size| size > 0).unwrap_or(0);
    }
    Ok(symbols)
}

/// `; did you mean a or b?` to end an error with, or nothing if no function's name is near `wanted`.
/// Names are compared by as many of their last segments as `wanted` has, and are suggested in full.
pub fn did_you_mean(symbols: &impl Symbols, wanted: &str) -> Result<String> {
    let segments = wanted.matches("::").count() + 1;
    let mut near: Vec<String> = Vec::new();
    symbols.each(&mut |symbol| {
        let name = readable(variant::split(symbol.name).0);
        let name = if name.contains(['<', '(']) { plain_names(&name).swap_remove(0).into() } else { name };
        if !near_names(wanted, [last_segments(&name, segments)]).is_empty() {
            near.push(printable(name.as_bytes()));
            let order = near_names(wanted, near.iter().map(|name| last_segments(name, segments)));
            let rank = |name: &str| order.iter().position(|own| own == last_segments(name, segments));
            near.sort_by_key(|name| (rank(name).unwrap_or(usize::MAX), name.clone()));
            near.dedup();
            near.truncate(MAX_SUGGESTIONS);
        }
    })?;
    Ok(if near.is_empty() { String::new() } else { format!("; did you mean {}?", near.join(" or ")) })
}

#[cfg(test)]
mod tests;
