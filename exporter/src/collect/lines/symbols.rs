//! Picks the function that a name stands for.

use anyhow::{Result, bail};

use crate::{
    binary::{code::is_cold_part, demangle},
    model::text::{did_you_mean, printable},
};

const MAX_LISTED: usize = 8;

/// A function symbol.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symbol {
    pub address: u64,
    /// As it stands in the symbol table.
    pub name: String,
    pub size: u64,
}

/// Function symbols, by address.
pub struct Symbols(Vec<Symbol>);

/// The first few names of a list.
pub fn some_of(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// `total` of `shop::Cart::total` or of `main.total`.
pub fn last_segment(name: &str) -> &str {
    name.rsplit("::").next().unwrap_or(name)
}

/// How well a symbol answers to a name, the best being 0.
fn rank(symbol: &str, wanted: &str) -> Option<u8> {
    let word =
        last_segment(wanted).split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
    if symbol == wanted {
        return Some(0);
    } else if !symbol.contains(word) || symbol.contains(".cold") {
        return None;
    }
    let name = demangle(symbol.as_bytes());
    // Compilers add suffixes such as `.isra.0` and `.llvm.123` to a function that they change.
    let is_clone = name.strip_prefix(wanted).is_some_and(|suffix| suffix.starts_with('.'));
    let is_within = name.strip_suffix(wanted).is_some_and(|path| path.ends_with("::"));
    [name == wanted, is_clone, is_within].iter().position(|&holds| holds).map(|rank| rank as u8 + 1)
}

impl Symbols {
    pub fn new(mut symbols: Vec<Symbol>) -> Self {
        symbols.sort();
        symbols.dedup();
        Self(symbols)
    }

    /// The body and then the cold parts of the function that `wanted` names; none if there is no
    /// such function. `NAME@ADDRESS` picks one of several.
    pub fn parts(&self, wanted: &str) -> Result<Vec<Symbol>> {
        let picked = wanted
            .rsplit_once("@0x")
            .and_then(|(name, hex)| Some((name, u64::from_str_radix(hex, 16).ok()?)));
        let name = picked.map_or(wanted, |(name, _)| name);
        let at_address =
            self.0.iter().filter(|symbol| picked.is_none_or(|(_, address)| address == symbol.address));
        let mut ranked: Vec<_> =
            at_address.filter_map(|symbol| Some((rank(&symbol.name, name)?, symbol))).collect();
        let best = ranked.iter().map(|(rank, _)| *rank).min();
        ranked.retain(|(rank, _)| Some(*rank) == best);
        ranked.dedup_by_key(|(_, symbol)| symbol.address);
        let body = match ranked[..] {
            [] => return Ok(Vec::new()),
            [(_, only)] => only,
            _ => {
                let choice = |(_, one): &(u8, &Symbol)| {
                    format!("{}@{:#x}", demangle(one.name.as_bytes()), one.address)
                };
                let choices: Vec<_> = ranked.iter().map(choice).collect();
                bail!("several functions are called {name}; write one of {}", some_of(&choices));
            }
        };
        let cold = self.0.iter().filter(|symbol| symbol.size > 0 && is_cold_part(&symbol.name, &body.name));
        Ok([body].into_iter().chain(cold).cloned().collect())
    }

    /// The name of the function that holds an address.
    pub fn name_at(&self, address: u64) -> Option<String> {
        let before = &self.0[..self.0.partition_point(|symbol| symbol.address <= address)];
        let aliases = before
            .iter()
            .rev()
            .take_while(|symbol| Some(symbol.address) == before.last().map(|last| last.address));
        let holding = aliases.filter(|symbol| address - symbol.address < symbol.size.max(1));
        holding.min_by_key(|symbol| symbol.name.len()).map(|symbol| demangle(symbol.name.as_bytes()))
    }

    /// The error for a name that is no function here. `holders` are addresses where it is inlined.
    pub fn missing(&self, wanted: &str, within: &str, holders: &[u64]) -> anyhow::Error {
        let shown = printable(wanted.as_bytes());
        let names = holders.iter().filter_map(|&address| self.name_at(address));
        let mut names: Vec<_> =
            names.map(|name| name.split(".cold").next().unwrap_or_default().to_owned()).collect();
        names.sort();
        names.dedup();
        if !names.is_empty() {
            return anyhow::anyhow!(
                "{shown} exists only inlined in {within}; time a function that holds it: {}",
                some_of(&names)
            );
        } else if self.0.is_empty() {
            return anyhow::anyhow!("{within} has no symbols; name its debug file with --debuginfo");
        }
        let known = self.0.iter().map(|symbol| demangle(symbol.name.as_bytes()));
        let known =
            known.map(|name| if wanted.contains("::") { name } else { last_segment(&name).to_owned() });
        anyhow::anyhow!("{within} has no function {shown}{}", did_you_mean(wanted, known))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Symbol> {
        self.0.iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(names: &[&str], wanted: &str) -> Result<Vec<String>> {
        let symbol = |(address, name): (u64, &&str)| Symbol { address, name: name.to_string(), size: 1 };
        let parts = Symbols::new((1..).zip(names).map(symbol).collect()).parts(wanted)?;
        Ok(parts.into_iter().map(|part| part.name).collect())
    }

    #[test]
    fn a_renamed_function_is_found_with_its_cold_part() {
        assert_eq!(found(&["f.isra.0.cold", "f.isra.0", "f2"], "f").unwrap(), ["f.isra.0", "f.isra.0.cold"]);
        assert_eq!(found(&["f.part.0", "f"], "f").unwrap(), ["f"]);
        assert_eq!(found(&["_ZN4shop4Cart5totalEid"], "Cart::total").unwrap().len(), 1);
    }

    #[test]
    fn one_of_two_namesakes_is_picked_by_its_address() {
        assert!(found(&["f", "f"], "f").unwrap_err().to_string().ends_with("f@0x1, f@0x2"));
        assert_eq!(found(&["f", "f"], "f@0x2").unwrap(), ["f"]);
    }
}
