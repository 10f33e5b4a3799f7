//! The names that compilers give to copies and pieces of a function.

const SUFFIXES: [&str; 7] = [".isra.", ".constprop.", ".part.", ".cold", ".llvm.", ".lto_priv.", ".__uniq."];

/// What a symbol is of the function that it is named for. The lower, the better to probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variant {
    /// The function, or a copy that some callers use in its place.
    Whole,
    /// Its body without the first tests. The whole function, if it is left, calls this.
    Part,
    /// Unlikely branches, which are jumped to and never called.
    Cold,
}

/// The function that a symbol comes from, and what it is of it.
pub fn split(symbol: &str) -> (&str, Variant) {
    let start = symbol.match_indices('.').map(|(start, _)| start).find(|&start| {
        let rest = &symbol[start..];
        SUFFIXES.iter().any(|suffix| rest.starts_with(suffix))
            && rest.strip_prefix(".cold").is_none_or(|after| after.is_empty() || after.starts_with('.'))
    });
    let (function, suffix) = symbol.split_at(start.unwrap_or(symbol.len()));
    match suffix {
        _ if suffix.contains(".cold") => (function, Variant::Cold),
        _ if suffix.contains(".part.") => (function, Variant::Part),
        _ => (function, Variant::Whole),
    }
}

/// Keeps the symbols that together see each call once.
pub fn keep_callable<T>(symbols: &mut Vec<T>, name_of: impl Fn(&T) -> &str) {
    let best =
        symbols.iter().map(|symbol| split(name_of(symbol)).1).min().filter(|best| *best != Variant::Cold);
    symbols.retain(|symbol| Some(split(name_of(symbol)).1) == best);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_probed_but_pieces_only_for_want_of_the_whole() {
        let kept = |mut symbols: Vec<&'static str>| {
            keep_callable(&mut symbols, |name| name);
            symbols
        };
        assert_eq!(kept(vec!["f", "f.isra.0", "f.part.0", "f.cold"]), ["f", "f.isra.0"]);
        assert_eq!(kept(vec!["f.part.0.constprop.0", "f.part.0.cold"]), ["f.part.0.constprop.0"]);
        assert_eq!(split("f.constprop.0.isra.0").0, "f");
        assert_eq!(split("main.coldStart"), ("main.coldStart", Variant::Whole));
    }
}
