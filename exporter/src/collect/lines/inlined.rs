//! Where a function that has no code of its own was inlined.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use gimli::{AttributeValue, SectionId};

use super::dwarf::{DebugInfo, live_ranges};
use crate::symbols::last_segments;

/// More DWARF than this is searched only for a name that its table of strings has.
const QUICK_BYTES: u64 = 32 << 20;

/// An address within each inlined copy of `function`.
pub fn copies(debug: &DebugInfo, function: &str) -> Result<BTreeSet<u64>> {
    let name = last_segments(function, 1);
    let is_large =
        debug.elf().section(SectionId::DebugInfo.name()).is_some_and(|units| units.size > QUICK_BYTES);
    let has_name =
        |strings: Vec<u8>| strings.split(|&byte| byte == 0).any(|own| own.ends_with(name.as_bytes()));
    if is_large && !has_name(debug.section(SectionId::DebugStr)?) {
        return Ok(BTreeSet::new());
    }
    let dwarf = debug.load(debug.section(SectionId::DebugInfo)?)?;
    // Entries go by their offsets. A method's name is on its declaration, which a definition points to.
    let (mut named, mut definitions, mut copies) = (HashSet::new(), Vec::new(), Vec::new());
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        let unit = dwarf.unit(header)?;
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            let own = entry.offset().to_debug_info_offset(&unit.header);
            let reference = |attribute| match entry.attr_value(attribute)? {
                AttributeValue::UnitRef(offset) => offset.to_debug_info_offset(&unit.header),
                AttributeValue::DebugInfoRef(offset) => Some(offset),
                _ => None,
            };
            if entry.tag() == gimli::DW_TAG_subprogram {
                let text =
                    entry.attr_value(gimli::DW_AT_name).and_then(|text| dwarf.attr_string(&unit, text).ok());
                if text.is_some_and(|text| text.split(|&byte| byte == b'<').next() == Some(name.as_bytes())) {
                    named.extend(own);
                }
                definitions.extend(own.zip(reference(gimli::DW_AT_specification)));
            } else if entry.tag() == gimli::DW_TAG_inlined_subroutine {
                let start = live_ranges(dwarf.die_ranges(&unit, entry)?)?.first().map(|range| range.start);
                copies.extend(reference(gimli::DW_AT_abstract_origin).zip(start));
            }
        }
    }
    definitions.retain(|(_, declaration)| named.contains(declaration));
    named.extend(definitions.into_iter().map(|(definition, _)| definition));
    let wanted = copies.into_iter().filter(|(origin, _)| named.contains(origin));
    Ok(wanted.map(|(_, address)| address.wrapping_add(debug.shift())).collect())
}
