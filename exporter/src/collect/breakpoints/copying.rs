//! Recognises programs that may copy their code to huge pages as they start, and our breakpoints with it.

use crate::{arch::HUGE_PAGE_BYTES, binary::Elf, symbols::Symbols};

/// Node keeps the code that does the copying in a section of its own.
const SECTIONS: [&str; 2] = ["lpstub", ".lpstub"];
/// Parts of function names: Node and Intel's iodlr, BOLT and HHVM, ClickHouse, and Google's libraries.
const FUNCTIONS: [&str; 4] = ["ToLargePages", "hugify", "remapExecutable", "hugepage_text"];

/// Whether a file may do so. `names` has its symbols.
pub fn copies_its_code(elf: &Elf, names: &impl Symbols) -> bool {
    let mut has_function = false;
    // Symbols that cannot be read have not led to a function to probe either.
    let _ = names.each(&mut |symbol| has_function |= FUNCTIONS.iter().any(|part| symbol.name.contains(part)));
    let mut code = elf.segments.iter().filter(|segment| segment.executable);
    has_function
        // Older linkers give every program this alignment, but then its code begins with the file.
        || code.any(|own| own.wants_huge_pages || own.alignment.min(own.offset) >= HUGE_PAGE_BYTES)
        || (elf.sections.iter())
            .any(|section| section.code_alignment >= HUGE_PAGE_BYTES || SECTIONS.contains(&&*section.name))
}
