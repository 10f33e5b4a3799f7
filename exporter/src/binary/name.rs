use std::fmt::{self, Write};

use cpp_demangle::DemangleOptions;

use crate::model::text::printable;

const MAX_NAME_BYTES: usize = 1024;

/// A symbol as people know it: C++ without parameters, Rust without its hash, no symbol version.
pub fn demangle(symbol: &[u8]) -> String {
    let symbol = printable(symbol);
    let symbol = symbol.split_once("@@").or(symbol.split_once("@GLIBC")).map_or(&*symbol, |(name, _)| name);
    let mut name = Bounded(String::new());
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        let _ = write!(name, "{rust:#}");
    } else if symbol.starts_with("_Z")
        && let Ok(cpp) = cpp_demangle::Symbol::new(symbol)
        && cpp.structured_demangle(&mut name, &DemangleOptions::new().no_params().no_return_type()).is_err()
        && name.0.len() < MAX_NAME_BYTES / 2
    {
        name.0.clear();
    }
    if name.0.is_empty() {
        let _ = name.write_str(symbol);
    }
    name.0
}

/// Stops a name that expands without end.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|character| {
            self.0.push(character);
            if self.0.len() < MAX_NAME_BYTES { Ok(()) } else { Err(fmt::Error) }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_read_as_in_the_source() {
        assert_eq!(demangle(b"_ZN4shop4Cart5totalEid"), "shop::Cart::total");
        assert_eq!(demangle(b"_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle(b"memcpy@@GLIBC_2.14"), "memcpy");
        assert_eq!(demangle(b"_Znot mangled"), "_Znot mangled");
    }
}
