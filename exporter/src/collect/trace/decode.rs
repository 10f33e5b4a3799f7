//! Turns the bytes of a record into fields.

use std::sync::Arc;

use pilotlight_bpf::events::{
    Field, Storage,
    trace::{self, DURATION_OFFSET, RESULT_OFFSET, TEXT_BYTES},
};

use super::calls::Side;
use crate::{
    collect::events::{Declared, Meaning},
    host::Host,
    model::{Returned, Shown, Traced, text::printable},
    symbols::CodeNames,
};

/// What one hook sends.
#[derive(Clone)]
pub struct Layout {
    pub event: Arc<str>,
    pub syscall: Option<&'static str>,
    pub side: Side,
    /// Each with the way to its value, if that lies outside the record.
    pub fields: Arc<[(Declared, Option<Field>)]>,
}

pub struct Decoder {
    layouts: Vec<Layout>,
    code: CodeNames,
}

impl Decoder {
    pub fn new(host: &Host, layouts: Vec<Layout>) -> Self {
        Self { layouts, code: CodeNames::new(host) }
    }

    /// The thread, the side and the content of a record.
    pub fn decode(&mut self, raw: &trace::Traced<'_>) -> (u64, Side, Traced) {
        let Layout { event, syscall, side, fields } = &self.layouts[raw.hook];
        let mut texts = raw.texts.into_iter();
        let mut value = |(field, outside): &(Declared, Option<Field>)| {
            let bytes = raw.record.get(field.offset.into()..)?.get(..field.size as usize)?;
            let fetched = outside.and_then(|_| texts.next()).filter(|text| !text.is_empty());
            Some((
                field.name.clone(),
                fetched
                    .and_then(|text| fetched_value(field, text))
                    .or_else(|| own_value(field, bytes, &mut self.code))?,
            ))
        };
        let word = |offset: u16| number(&raw.record[offset.into()..][..8], true);
        let returned = (*side == Side::Exit)
            .then(|| Returned { result: word(RESULT_OFFSET), nanoseconds: word(DURATION_OFFSET) as u64 });
        let (pid, tid, comm) = if raw.in_interrupt {
            (0, 0, "[interrupt]".into())
        } else {
            (raw.pid, raw.tid, printable(&raw.comm))
        };
        let fields = fields.iter().filter_map(&mut value).collect();
        let (event, syscall, time, cpu) = (event.clone(), *syscall, raw.time, raw.cpu);
        (raw.task, *side, Traced { time, event, pid, tid, comm, cpu, fields, syscall, returned })
    }
}

fn fetched_value(field: &Declared, bytes: &[u8]) -> Option<Shown> {
    match field.meaning {
        Meaning::SocketAddress => field.meaning.name(0, bytes).map(Shown::Name),
        _ => Some(Shown::Text(printable(bytes) + if bytes.len() == TEXT_BYTES { "…" } else { "" })),
    }
}

/// `None` for what lies elsewhere and was not fetched.
fn own_value(declared: &Declared, bytes: &[u8], code: &mut CodeNames) -> Option<Shown> {
    let Some(field) = declared.field else {
        return (!declared.c_type.ends_with("[]")).then(|| array(declared, bytes));
    };
    let is_pointer = declared.c_type.contains('*');
    let width = match declared.c_type.trim_start_matches("const ") {
        // A system call's arguments are stored as longs, whose upper bits may hold anything.
        "unsigned int" | "unsigned" | "u32" | "__u32" | "uid_t" | "gid_t" => 4,
        "umode_t" => 2,
        _ => field.size as usize,
    };
    let value = number(&bytes[..width.min(bytes.len()).min(8)], field.storage == Storage::Signed);
    let name = if declared.meaning == Meaning::Code {
        code.name(value as u64)
    } else {
        declared.meaning.name(value, bytes).filter(|_| !is_pointer)
    };
    Some(match (field.storage, name, &declared.meaning) {
        (Storage::Chars, ..) => Shown::Text(printable(bytes)),
        (Storage::DataLoc | Storage::RelLoc, ..) => Shown::Text(String::new()),
        (_, Some(name), Meaning::Flags(_) | Meaning::Device | Meaning::Signal | Meaning::Result) => {
            Shown::Spelled(value, name)
        }
        (_, Some(name), _) => Shown::Name(name),
        (Storage::Bytes, ..) => array(declared, bytes),
        _ if is_pointer || declared.meaning == Meaning::Code => Shown::Pointer(value as u64),
        (Storage::Signed, ..) => Shown::Number(value.into()),
        _ if declared.c_type == "umode_t" => Shown::Spelled(value, format!("0{value:o}")),
        _ => Shown::Number((value as u64).into()),
    })
}

fn array(declared: &Declared, bytes: &[u8]) -> Shown {
    let length = declared
        .c_type
        .rsplit_once('[')
        .and_then(|(_, rest)| rest.trim_end_matches(']').parse::<usize>().ok());
    let width = length
        .and_then(|length| bytes.len().checked_div(length))
        .filter(|width| [1, 2, 4, 8].contains(width));
    Shown::List(bytes.chunks(width.unwrap_or(1)).map(|element| number(element, false) as u64).collect())
}

fn number(bytes: &[u8], is_signed: bool) -> i64 {
    let mut word = [if is_signed && bytes.last().is_some_and(|top| top >> 7 == 1) { 0xff } else { 0 }; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    i64::from_le_bytes(word)
}
