//! The one function that a name stands for, or what to tell the user instead.

use std::collections::BTreeSet;

use anyhow::{Error, Result, anyhow, bail};

use super::{dwarf::DebugInfo, inlined};
use crate::{
    model::text::printable,
    symbols::{Symbol, Symbols, Unresolved, cold_parts, did_you_mean, lookup},
};

const MAX_LISTED: usize = 8;

/// The function's body and then its cold parts; `None` if there is no such function.
pub fn parts(symbols: &impl Symbols, name: &str) -> Result<Option<Vec<Symbol>>> {
    let mut parts = match lookup(symbols, name)?.best() {
        Ok(body) => vec![body],
        Err(Unresolved::Missing) => return Ok(None),
        Err(Unresolved::Ambiguous(choices)) => {
            bail!("several functions are called {name}; write one of {}", first_few(&choices))
        }
        Err(Unresolved::Ifunc) => {
            bail!(
                "{name} only picks an implementation for this CPU; name that one, as a CPU profile shows it"
            )
        }
    };
    parts.extend(cold_parts(symbols, &parts)?);
    Ok(Some(parts))
}

/// The error for a name that is no function of the file or module called `within`.
pub fn missing(symbols: &impl Symbols, name: &str, within: &str, debug: Option<&DebugInfo>) -> Result<Error> {
    let shown = printable(name.as_bytes());
    let (copies, damage) = match debug.map(|debug| inlined::copies(debug, name)).transpose() {
        Ok(copies) => (copies.unwrap_or_default(), String::new()),
        Err(error) => {
            (BTreeSet::new(), format!(" (its DWARF cannot be searched for inlined copies: {error:#})"))
        }
    };
    let holders = symbols.names_at(&copies)?.into_values();
    let holders: BTreeSet<_> =
        holders.map(|name| name.split(".cold").next().unwrap_or_default().to_owned()).collect();
    let mut has_symbols = false;
    symbols.each(&mut |_| has_symbols = true)?;
    Ok(if !holders.is_empty() {
        let holders = first_few(&Vec::from_iter(holders));
        anyhow!("{shown} exists only inlined in {within}; time a function that holds it: {holders}")
    } else if has_symbols {
        anyhow!("{within} has no function {shown}{damage}{}", did_you_mean(symbols, name)?)
    } else {
        anyhow!("{within} has no symbols; name its debug file with --debuginfo")
    })
}

fn first_few(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
