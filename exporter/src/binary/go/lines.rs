//! Files, lines and inlined functions from `.gopclntab`, which Go keeps for its own tracebacks.

use anyhow::{Context, Result};

use super::{GoFunction, GoTable, MAGIC_1_18};
use crate::{
    binary::{Elf, relocations::pointer_at, source::number},
    model::{Line, text::printable},
};

const MAX_INLINED: usize = 32;
/// In a function's record: its tables of files and lines, how many more tables it has, and its first file.
const FILES: usize = 20;
const LINES: usize = 24;
const TABLE_COUNT: usize = 28;
const UNIT: usize = 32;
/// `PCDATA_InlTreeIndex` and `FUNCDATA_InlTree`.
const INLINED_INDEX: usize = 2;
const INLINED_CALLS: usize = 3;
/// The records of current versions have fewer tables than this.
const RECORD_BYTES: u64 = 128;

impl GoTable {
    /// Where the functions' lists of inlined calls count from. Only `runtime.moduledata` has that, and it
    /// starts with the table's address.
    pub fn find_inlined_calls(&self, elf: &Elf) -> Option<u64> {
        let search = || {
            let data = elf.section(".noptrdata")?;
            let pieces = elf.source.table(data.offset, data.size, 8).ok()?.map_while(Result::ok);
            let words = pieces
                .flat_map(|piece| piece.chunks_exact(8).map(|word| number::<8>(word, 0)).collect::<Vec<_>>());
            (data.address..u64::MAX)
                .step_by(8)
                .zip(words)
                .find(|(_, word)| *word == Some(self.address))
                .map(|(at, _)| at)
        };
        let module = elf.section(".go.module").map(|section| section.address).or_else(search)?;
        pointer_at(elf, module.checked_add(if self.magic == MAGIC_1_18 { 304 } else { 320 })?)
    }

    /// The functions at `address`, the innermost first. The last has no name: it is `function`.
    pub fn lines(
        &self,
        elf: &Elf,
        function: &GoFunction,
        inlined_calls: u64,
        mut address: u64,
    ) -> Result<Vec<Line>> {
        let source = &elf.source;
        let record = source.read_up_to(function.record, RECORD_BYTES)?;
        let field = |at| number::<4>(&record, at).context("a Go function's record is cut short");
        let (table_count, tables) = (field(TABLE_COUNT)? as usize, self.flags_at() + 3);
        let has_inlined = table_count > INLINED_INDEX
            && record.get(tables - 1).is_some_and(|&count| usize::from(count) > INLINED_CALLS);
        let (indexes, calls) = match has_inlined {
            true => (field(tables + 4 * INLINED_INDEX)?, field(tables + 4 * (table_count + INLINED_CALLS))?),
            false => (0, 0),
        };
        // The size of a call, and where it has its function's name and the address of its place in the caller.
        let (call_bytes, name_at, caller_at) =
            if self.magic == MAGIC_1_18 { (20, 12, 16) } else { (16, 4, 8) };
        let text = |offset| anyhow::Ok(printable(&source.read_name(offset)?).into());
        let mut lines = Vec::new();
        loop {
            let value =
                |table| anyhow::Ok(self.value(source, function, table, address)?.map(|(value, _)| value));
            let file = |index: u32| {
                let entry =
                    source.read(self.units.saturating_add(4 * (field(UNIT)? + u64::from(index))), 4)?;
                text(self.files.saturating_add(number::<4>(&entry, 0).unwrap_or(0)))
            };
            let (file, line) =
                (value(field(FILES)?)?.map(file).transpose()?, value(field(LINES)?)?.unwrap_or(0));
            let Some(index) = value(indexes)?.filter(|_| lines.len() < MAX_INLINED) else {
                lines.push(Line { function: "".into(), file, line });
                return Ok(lines);
            };
            let call =
                elf.read_at(inlined_calls.saturating_add(calls + u64::from(index) * call_bytes), call_bytes)?;
            let [name, caller] =
                [name_at, caller_at].map(|at| number::<4>(&call, at).context("an inlined call is cut short"));
            lines.push(Line { function: text(self.names.saturating_add(name?))?, file, line });
            address = function.address.saturating_add(caller?);
        }
    }
}
