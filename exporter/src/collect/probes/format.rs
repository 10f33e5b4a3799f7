//! How a value that the kernel has read is written in a label.

use pilotlight_bpf::probe::{Shape, TEXT_BYTES};

use crate::{
    collect::events::Meaning,
    config::probes::Cast,
    model::text::{error_name, printable},
};

/// The errors that user code knows end here; those beyond are the kernel's own.
const LAST_USER_ERROR: i64 = 133;

/// One of the values that a probe is split by.
#[derive(Clone, Debug)]
pub struct Value {
    pub label: String,
    pub format: Format,
}

/// Signed numbers have been extended to 64 bits.
#[derive(Clone, Debug)]
pub enum Format {
    Unsigned,
    Hexadecimal,
    /// A signed number, or this many bytes, by its name if it has one.
    Named(Meaning, usize),
    /// A register of user code, whose type nobody knows.
    Word {
        is_result: bool,
    },
    /// A pointer, as [`Shape::Outcome`] leaves it.
    Outcome,
    Text,
}

impl Format {
    pub const SIGNED: Self = Self::Named(Meaning::Plain, 0);

    /// What a cast asks for: the bits to read, or `None` for the text that is pointed to.
    pub fn of_cast(cast: Cast) -> (Option<u32>, Shape, Self) {
        match cast {
            Cast::Unsigned(bits) => (Some(bits), Shape::Unsigned, Self::Unsigned),
            Cast::Signed(bits) => (Some(bits), Shape::Signed, Self::SIGNED),
            Cast::Hexadecimal(bits) => (Some(bits), Shape::Unsigned, Self::Hexadecimal),
            Cast::Pointer => (Some(64), Shape::Outcome, Self::Outcome),
            Cast::Text => (None, Shape::Unsigned, Self::Text),
        }
    }

    /// The label's value for what the kernel read.
    pub fn show(&self, raw: &[u8; TEXT_BYTES]) -> String {
        let number = i64::from_ne_bytes(*raw.first_chunk().expect("the text is longer than a number"));
        match self {
            Self::Unsigned => (number as u64).to_string(),
            Self::Hexadecimal => format!("{number:#x}"),
            Self::Named(meaning, bytes) => {
                meaning.name(number, &raw[..TEXT_BYTES.min(*bytes)]).unwrap_or_else(|| number.to_string())
            }
            Self::Word { is_result } => {
                // An `int` leaves the register's upper half empty. And -1 is any error at all, not EPERM.
                let number = u32::try_from(number).map_or(number, |half| (half as i32).into());
                let name =
                    error_name(number).filter(|_| *is_result && (-LAST_USER_ERROR..-1).contains(&number));
                name.map_or_else(|| number.to_string(), str::to_owned)
            }
            Self::Outcome if number == 0 => "NULL".into(),
            Self::Outcome if number == 1 => "pointer".into(),
            Self::Outcome => Self::Named(Meaning::Result, 0).show(raw),
            Self::Text => printable(raw),
        }
    }
}
