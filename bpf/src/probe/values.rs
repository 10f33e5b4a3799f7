//! What a probe reads where it is entered.

use anyhow::{Context, Result, ensure};
use libbpf_rs::{MapCore, MapFlags};

use super::{
    Timer,
    skel::types::{self, argument_trait},
};
use crate::arch::{ARGUMENT_REGISTERS, RESULT_REGISTER};

/// The most values that a probe is split by, and the most that a span is joined by.
pub const MAX_ARGUMENTS: usize = 3;
/// The most pointers on the way to one.
pub const MAX_POINTERS: usize = 6;
/// The room for a value that is text, its final NUL included.
pub const TEXT_BYTES: usize = 24;
/// The most ways in which the sites of one probe hold their values.
pub(super) const MAX_READINGS: usize = 64;

/// Where the way to a value begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// The machine word at this position among a kernel function's arguments.
    Parameter(u32),
    /// The result of a kernel function whose arguments take this many words.
    Result(u32),
    /// A register of user code, by its index in `struct pt_regs`. Pointers lead into the process.
    Register(u32),
    /// A tracepoint's record.
    Record,
    /// A system call's record. Pointers lead into the process.
    CallRecord,
    /// A tracepoint's record, where a word places some text.
    DataLoc,
    Constant(i64),
}

/// What is made of a number once it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shape {
    #[default]
    Unsigned,
    /// It is extended to 64 bits.
    Signed,
    /// A pointer: 1, unless it is null or an error.
    Outcome,
    /// A `sector_t`, where all ones mean the same as 0.
    Sector,
}

/// The way to a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Argument {
    pub base: Base,
    /// An offset from there, then one to add after following each pointer.
    pub offsets: Vec<i32>,
    /// The first bit and the width of a number at the end of the way; `None` for text.
    pub bits: Option<(u32, u32)>,
    pub shape: Shape,
}

/// What is read at one site. A value's place in its list is its place in the series' key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub at_start: [Option<Argument>; MAX_ARGUMENTS],
    pub at_end: [Option<Argument>; MAX_ARGUMENTS],
    pub join: [Option<Argument>; MAX_ARGUMENTS],
}

impl Argument {
    fn path(&self, in_registers: bool) -> Result<types::argument> {
        let mut path = types::argument { pointers: self.offsets.len() as u32 - 1, ..Default::default() };
        ensure!(self.offsets.len() <= path.offsets.len(), "the way to a value is too long");
        path.offsets[..self.offsets.len()].copy_from_slice(&self.offsets);
        let (word, of_base) = match self.base {
            Base::Parameter(word) if in_registers => {
                let limit =
                    || format!("a kprobe reads only the first {} arguments", ARGUMENT_REGISTERS.len());
                (*ARGUMENT_REGISTERS.get(word as usize).with_context(limit)?, 0)
            }
            Base::Result(_) if in_registers => (RESULT_REGISTER, 0),
            Base::Parameter(word) | Base::Result(word) => (word, 0),
            Base::Register(word) => (word, argument_trait::ARGUMENT_IN_USER.0),
            Base::Record => (0, 0),
            Base::CallRecord => (0, argument_trait::ARGUMENT_IN_USER.0),
            Base::DataLoc => (0, argument_trait::ARGUMENT_DATA_LOC.0),
            Base::Constant(value) => {
                path.offsets[..2].copy_from_slice(&[value as i32, (value >> 32) as i32]);
                (0, argument_trait::ARGUMENT_CONSTANT.0)
            }
        };
        let of_shape = match self.shape {
            Shape::Unsigned => 0,
            Shape::Signed => argument_trait::ARGUMENT_SIGNED.0,
            Shape::Outcome => argument_trait::ARGUMENT_OUTCOME.0,
            Shape::Sector => argument_trait::ARGUMENT_SECTOR.0,
        };
        path.offsets[0] += word as i32 * 8;
        path.traits = argument_trait::ARGUMENT_IS_READ.0 | of_base | of_shape;
        if let Some((first, width)) = self.bits {
            (path.bytes, path.left_shift, path.right_shift) = (
                (first + width).div_ceil(8),
                64u32.saturating_sub(first + width),
                64u32.saturating_sub(width),
            );
        }
        Ok(path)
    }
}

impl Timer {
    /// The index of a reading, for a site's cookie.
    pub(super) fn index_of(&mut self, reading: &Reading) -> Result<u32> {
        match self.readings.iter().position(|known| known == reading) {
            Some(index) => Ok(index as u32),
            None => self.add_reading(reading),
        }
    }

    pub(super) fn add_reading(&mut self, reading: &Reading) -> Result<u32> {
        let (index, map) = (self.readings.len() as u32, &self.instance.maps.readings);
        ensure!(index < map.max_entries(), "its sites hold their values in more than {MAX_READINGS} ways");
        let in_registers = self.options().attachment.uses_kprobes();
        let mut bytes = Vec::new();
        for argument in [&reading.at_start, &reading.at_end, &reading.join].into_iter().flatten() {
            let path = argument
                .as_ref()
                .map(|argument| argument.path(in_registers))
                .transpose()?
                .unwrap_or_default();
            let types::argument { offsets, pointers, bytes: size, left_shift, right_shift, traits } = path;
            bytes.extend_from_slice(bytemuck::bytes_of(&offsets));
            bytes.extend_from_slice(bytemuck::bytes_of(&[pointers, size, left_shift, right_shift, traits]));
        }
        map.update(&index.to_ne_bytes(), &bytes, MapFlags::ANY)?;
        self.readings.push(reading.clone());
        Ok(index)
    }
}
