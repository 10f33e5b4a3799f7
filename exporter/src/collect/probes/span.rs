//! The points of a span that lie in the kernel, and what is read at each.

use anyhow::{Context as _, Result, bail, ensure};
use pilotlight_bpf::{
    events::Storage,
    probe::{self, Argument, Attachment, Base, Reading, Shape, TEXT_BYTES},
};

use super::{
    Down,
    arguments::Parameters,
    format::{Format, Value},
    kernel::{KernelFunctions, Symbol},
    user_values,
};
use crate::{
    collect::{
        events::{Catalog, Declared, Meaning},
        hazards::is_inside_spin_locks,
    },
    config::{
        events::Patterns,
        probes::{Mechanism, Operand, Point, Probe as Entry},
    },
    model::text::did_you_mean,
};

/// One end, as this kernel has it.
enum Found {
    Tracepoint { event: String, id: u64, fields: Vec<Declared> },
    Function(Vec<Symbol>),
    User { is_usdt: bool },
}

/// A span with a point in the kernel.
pub struct KernelSpan([Found; 2]);

impl KernelSpan {
    pub fn find(
        entry: &Entry,
        (from, to): (&Point, &Point),
        functions: &KernelFunctions,
    ) -> Result<Self, Down> {
        let find = |point: &Point| match point {
            _ if entry.is_user_point(point) => Ok(Found::User { is_usdt: matches!(point, Point::Usdt(_)) }),
            Point::Function(name) | Point::Kernel(name) => functions
                .find_named(name, entry.module.as_deref())
                .map(Found::Function)
                .map_err(|down| down.of(name)),
            _ => tracepoint(&point.to_string()).map_err(|error| Down::failed(format!("{error:#}"))),
        };
        Ok(Self([find(from)?, find(to)?]))
    }

    /// The functions that are probed.
    pub fn functions(&self) -> impl Iterator<Item = &Symbol> {
        self.0.iter().flat_map(|found| if let Found::Function(symbols) = found { &symbols[..] } else { &[] })
    }

    /// The names of all that is probed.
    pub fn names(&self) -> Vec<String> {
        let names = |found: &Found| match found {
            Found::Tracepoint { event, .. } => vec![event.clone()],
            Found::Function(symbols) => symbols.iter().map(Symbol::qualified).collect(),
            Found::User { .. } => Vec::new(),
        };
        self.0.iter().flat_map(names).collect()
    }

    /// The attachment for one method, or why there is none.
    pub fn attachment(
        &self,
        method: Mechanism,
        entry: &Entry,
        functions: &KernelFunctions,
    ) -> Result<Attachment, String> {
        let point = |found: &Found| match found {
            Found::User { .. } => Ok(probe::Point::User),
            Found::Tracepoint { id, .. } => Ok(probe::Point::Tracepoint(*id)),
            Found::Function(symbols) => match functions.attachment(method, entry, symbols)? {
                Attachment::Fentry(function) => Ok(probe::Point::Fentry(function)),
                Attachment::Kprobe { sites, .. } => Ok(probe::Point::Kprobe(sites)),
                _ => Err("a function has no tracepoint".to_owned()),
            },
        };
        let (from, to, is_joined_by_key) = (point(&self.0[0])?, point(&self.0[1])?, !entry.key.is_empty());
        Ok(Attachment::Span(probe::Span { from, to, is_joined_by_key }))
    }

    /// The readings of the two points, and the values of `by`. Each value is the first point's if that has it.
    pub fn values(&self, entry: &Entry) -> Result<(Vec<Reading>, Vec<Value>)> {
        let ([from, to], [mut first, mut second], mut values) =
            (&self.0, <[Reading; 2]>::default(), Vec::new());
        for (index, operand) in entry.operands().enumerate() {
            let (slot, (argument, value)) = match from.read(operand) {
                Ok(read) => (&mut first.at_start[index], read),
                Err(cause) => (
                    &mut second.at_end[index],
                    to.read(operand).map_err(|other| other.context(format!("by {operand}: {cause:#}")))?,
                ),
            };
            *slot = argument;
            values.push(value);
        }
        for (index, join) in entry.key.iter().enumerate() {
            first.join[index] = from.read(&join.from).with_context(|| format!("key {}", join.from))?.0;
            second.join[index] = to.read(&join.to).with_context(|| format!("key {}", join.to))?.0;
        }
        Ok((vec![first, second], values))
    }
}

fn tracepoint(event: &str) -> Result<Found> {
    ensure!(
        !is_inside_spin_locks(event),
        "{event} happens inside spin locks, where a span could deadlock the kernel"
    );
    let catalog = Catalog::open()?;
    catalog.select(&Patterns(event.parse().into_iter().collect()))?;
    Ok(Found::Tracepoint {
        event: event.into(),
        id: catalog.id(event)?,
        fields: catalog.decoded_fields(event, |_| true)?,
    })
}

impl Found {
    /// The way to a value, unless that is up to each file.
    fn read(&self, operand: &Operand) -> Result<(Option<Argument>, Value)> {
        let (argument, value) = match self {
            Self::User { is_usdt } => {
                ensure!(
                    operand.is_word() && !operand.is_result(),
                    "a point in a binary has only arg0, arg1 and so on"
                );
                return Ok((None, user_values::value(operand, *is_usdt)));
            }
            Self::Function(symbols) => Parameters::of(symbols)?.read(operand, false)?,
            Self::Tracepoint { event, fields, .. } => field(event, fields, operand)?,
        };
        Ok((Some(argument), value))
    }
}

fn field(event: &str, fields: &[Declared], operand: &Operand) -> Result<(Argument, Value)> {
    let wanted = operand.name();
    let is_wanted = |field: &&Declared| {
        field.name == wanted.trim_start_matches("field_") || (operand.is_result() && field.name == "ret")
    };
    let Some(declared) = fields.iter().find(is_wanted) else {
        bail!(
            "{event} has no field {operand}{}",
            did_you_mean(&wanted, fields.iter().map(|field| &field.name))
        );
    };
    let field = declared
        .field
        .with_context(|| format!("{operand} is {}, neither a number nor a string", declared.c_type))?;
    let (base, offset) = (
        if event.starts_with("syscalls:") { Base::CallRecord } else { Base::Record },
        i32::from(field.offset),
    );
    let text = |base, offsets: &[i32]| {
        (Argument { base, offsets: offsets.into(), bits: None, shape: Shape::Unsigned }, Format::Text)
    };
    let number = |bits: u32, shape, format| {
        (Argument { base, offsets: vec![offset], bits: Some((0, bits)), shape }, format)
    };
    let (bits, meaning) =
        (8 * field.size.min(TEXT_BYTES as u32), Format::Named(declared.meaning.clone(), field.size as usize));
    let (argument, format) = match (operand.cast.map(Format::of_cast), field.storage) {
        (_, Storage::Chars) => text(base, &[offset]),
        (_, Storage::DataLoc) => text(Base::DataLoc, &[offset]),
        (_, Storage::RelLoc) => bail!("{operand} is stored in a way that a span cannot read"),
        (Some((None, ..)), _) | (None, Storage::KernelString) => text(base, &[offset, 0]),
        (Some((Some(own), shape, format)), _) => number(own.min(bits), shape, format),
        (None, Storage::Signed) => number(bits, Shape::Signed, meaning),
        _ if declared.c_type == "sector_t" => number(bits, Shape::Sector, Format::Unsigned),
        _ if declared.c_type.contains('*') || declared.meaning == Meaning::Code => {
            number(bits, Shape::Unsigned, Format::Hexadecimal)
        }
        _ if declared.meaning == Meaning::Plain => number(bits, Shape::Unsigned, Format::Unsigned),
        _ => number(bits, Shape::Unsigned, meaning),
    };
    Ok((
        argument,
        Value {
            label: if operand.is_result() { wanted } else { format!("field_{}", declared.name) },
            format,
        },
    ))
}
