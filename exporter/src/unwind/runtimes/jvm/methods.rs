//! Java's methods: their names, files and lines.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::layout::Layout;
use crate::{
    model::Line,
    unwind::runtimes::{
        Sample,
        proof::Proof,
        target::{MAX_NAME_BYTES, Offset},
    },
};

const HAS_LINES: u16 = 1;
/// A line takes a byte, or up to eleven.
const MAX_TABLE_BYTES: usize = 32 << 10;

/// One method.
pub struct Method {
    name: Line,
    /// The address of its first bytecode, and their number.
    bytecodes: (u64, u16),
    /// Each line, and the index of the bytecode that it starts at.
    lines: Box<[(u32, u32)]>,
    proof: Proof,
    /// Samples up to this time may be of another method, which had its address.
    pub unsure_until: u64,
}

/// The methods that were read, by their addresses. An unloaded class gives those up.
#[derive(Default)]
pub struct Methods(FxHashMap<u64, Rc<Method>>);

impl Methods {
    /// The method at an address. One that was read before is taken if `holds` accepts its proof.
    pub fn at(
        &mut self,
        sample: &Sample<'_>,
        layout: &Layout,
        address: u64,
        holds: fn(&Proof, &Sample<'_>) -> bool,
    ) -> Option<Rc<Method>> {
        match self.0.get(&address) {
            Some(known) if holds(&known.proof, sample) => Some(known.clone()),
            former => {
                let unsure_until = former.and_then(|former| former.proof.broken_at()).unwrap_or(0);
                let method = Rc::new(Method { unsure_until, ..Method::read(sample, layout, address)? });
                Some(self.0.entry(address).insert_entry(method).get().clone())
            }
        }
    }
}

impl Method {
    fn read(sample: &Sample<'_>, layout: &Layout, address: u64) -> Option<Self> {
        let target = sample.target;
        let fixed = target.word(address, layout.const_method)?;
        let pool = target.word(fixed, layout.pool)?;
        let class = target.word(pool, layout.holder)?;
        let slot = |index: u16| (8 * u64::from(index)).added_to(layout.pool_bytes.added_to(pool));
        let text = |symbol: u64| {
            let length = u64::from(target.u16(symbol, layout.symbol_length)?).min(MAX_NAME_BYTES);
            let bytes = target.bytes(symbol, layout.symbol_body, length, MAX_NAME_BYTES)?;
            Some((layout.symbol_body.added_to(symbol), bytes))
                .filter(|(_, bytes)| !bytes.is_empty() && !bytes.contains(&0))
        };
        let name_slot = slot(target.u16(fixed, layout.name_index)?);
        let (class_at, class_name) = text(target.word(class, layout.class_name)?)?;
        let (name_at, name) = text(target.word(name_slot, 0)?)?;
        let (file_field, is_pools) = layout.file_index;
        let file = target.u16(if is_pools { pool } else { class }, file_field).filter(|&index| index != 0);
        let file = file.and_then(|index| text(target.word(slot(index), 0)?));

        let pointers = [
            layout.const_method.added_to(address),
            layout.pool.added_to(fixed),
            layout.holder.added_to(pool),
            layout.class_name.added_to(class),
            name_slot,
        ];
        let mut facts: Vec<_> = pointers.map(|pointer| (pointer, 8)).into();
        facts.extend([(class_at, class_name.len()), (name_at, name.len())]);
        let bytecodes = (layout.const_method_bytes.added_to(fixed), target.u16(fixed, layout.code_size)?);
        let has_lines = target.u16(fixed, layout.flags)? & HAS_LINES != 0;
        let table = Numbers::at(sample, layout, u64::from(bytecodes.1).added_to(bytecodes.0));
        let lines: Box<[_]> = if has_lines { table.lines().collect() } else { Box::default() };
        sample.keep(size_of::<Self>() + size_of_val(&*lines));
        let decoded = |bytes: &[u8]| sample.text(simd_cesu8::mutf8::decode_lossy(bytes).as_bytes());
        let function = decoded(&[&*java_name(&class_name), b".", &name].concat());
        let name = Line { function, file: file.map(|(_, file)| decoded(&file)), line: 0 };
        Some(Self { name, bytecodes, lines, proof: Proof::of(sample, &facts)?, unsure_until: 0 })
    }

    /// The index of the bytecode at an address, if it is this method's.
    pub fn index_of(&self, address: u64) -> Option<u32> {
        address
            .checked_sub(self.bytecodes.0)
            .filter(|&index| index < self.bytecodes.1.into())
            .map(|index| index as u32)
    }

    /// The method at one of its bytecodes. The table is in no order.
    pub fn line(&self, index: u32) -> Line {
        let started = self.lines.iter().filter(|(_, start)| *start <= index).max_by_key(|(_, start)| *start);
        Line { line: started.map_or(0, |(line, _)| *line), ..self.name.clone() }
    }
}

/// With dots, and without the address that a hidden class has after its name, which differs in each process.
fn java_name(internal: &[u8]) -> Vec<u8> {
    let end = internal.windows(3).rposition(|start| start == b"+0x").unwrap_or(internal.len());
    internal[..end].iter().map(|&byte| if byte == b'/' { b'.' } else { byte }).collect()
}

/// A stream of HotSpot's compressed numbers.
pub struct Numbers<'a> {
    sample: &'a Sample<'a>,
    address: u64,
    lowest_byte: u8,
    /// What is read and not yet used, the next byte last.
    ahead: Vec<u8>,
}

impl<'a> Numbers<'a> {
    pub fn at(sample: &'a Sample<'a>, layout: &Layout, address: u64) -> Self {
        Self { sample, address, lowest_byte: layout.lowest_byte, ahead: Vec::new() }
    }

    /// Up to five bytes, each of which counts 64 times the one before. One below 192 is the last.
    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0_u32;
        for shift in (0..30).step_by(6) {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.lowest_byte)?) << shift);
            if byte < 192 {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|value| (value >> 1) as i32 ^ -((value & 1) as i32))
    }

    fn byte(&mut self) -> Option<u8> {
        const PIECE: u64 = 32;
        if self.ahead.is_empty() {
            self.ahead = self.sample.target.read(self.address, (PIECE - self.address % PIECE) as usize)?;
            self.ahead.reverse();
            self.address = self.address.wrapping_add(self.ahead.len() as u64);
        }
        self.ahead.pop()
    }

    /// A line table: each byte has five bits for the bytecodes that are passed and three for the lines.
    fn lines(mut self) -> impl Iterator<Item = (u32, u32)> {
        let (mut line, mut index) = (0_u32, 0_u32);
        let entry = move || {
            let (bytecodes, lines) = match self.byte().filter(|&byte| byte != 0)? {
                0xff => (self.signed()?, self.signed()?),
                both => ((both >> 3).into(), (both & 7).into()),
            };
            (line, index) = (line.wrapping_add_signed(lines), index.wrapping_add_signed(bytecodes));
            Some((line, index))
        };
        std::iter::from_fn(entry).take(MAX_TABLE_BYTES)
    }
}
