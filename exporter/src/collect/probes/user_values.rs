//! The arguments and results of user code, which has no types to go by.

use anyhow::{Context, Result};
use pilotlight_bpf::{
    arch::{ARGUMENT_REGISTERS, GO_ARGUMENT_REGISTERS, RESULT_REGISTER},
    probe::{Argument, Base, Shape},
};

use super::format::{Format, Value};
use crate::{
    arch::{self, UsdtOperand},
    binary::usdt::UsdtSite,
    config::probes::Operand,
};

/// The label and the format of `retval` or `argN`.
pub fn value(operand: &Operand, is_usdt: bool) -> Value {
    let plain = if is_usdt { Format::SIGNED } else { Format::Word { is_result: operand.is_result() } };
    Value { label: operand.name(), format: operand.cast.map_or(plain, |cast| Format::of_cast(cast).2) }
}

/// The way to an argument at a function's entry, or to its result at an exit.
pub fn of_function(operand: &Operand, is_go: bool) -> Result<Argument> {
    let registers: &[u32] = if is_go { &GO_ARGUMENT_REGISTERS } else { &ARGUMENT_REGISTERS };
    let register = operand.position().map_or(Some(&RESULT_REGISTER), |position| registers.get(position));
    let register = register.with_context(|| {
        format!("{operand}: only the first {} arguments are in registers", registers.len())
    })?;
    Ok(cast(operand, Base::Register(*register), vec![0], (64, Shape::Unsigned)))
}

/// The way to an argument of a USDT site. `symbol` gives a variable's address.
pub fn of_usdt(operand: &Operand, site: &UsdtSite, symbol: impl Fn(&str) -> Option<u64>) -> Result<Argument> {
    let (name, count) = (&site.name, site.arguments.len());
    let text = operand.position().and_then(|position| site.arguments.get(position));
    let text = text
        .with_context(|| format!("{name} has no {operand}: it has {count} arguments, counted from arg0"))?;
    let parse = || {
        let (size, place) = text.split_once('@').unwrap_or(("8", text));
        let size = size.parse::<i8>().ok().filter(|size| [1, 2, 4, 8].contains(&size.unsigned_abs()))?;
        let (base, offsets) =
            match arch::usdt_operand(place, |name| Some(symbol(name)?.wrapping_sub(site.address) as i64))? {
                UsdtOperand::Constant(value) => (Base::Constant(value), vec![0]),
                UsdtOperand::Register { index, byte } => (Base::Register(index), vec![byte]),
                UsdtOperand::Memory { index, offset } => (Base::Register(index), vec![0, offset]),
            };
        let shape = if size < 0 { Shape::Signed } else { Shape::Unsigned };
        Some(cast(operand, base, offsets, (8 * u32::from(size.unsigned_abs()), shape)))
    };
    parse().with_context(|| format!("{operand} of {name} lies where it cannot be read: {text}"))
}

fn cast(
    operand: &Operand,
    base: Base,
    mut offsets: Vec<i32>,
    (own_bits, own_shape): (u32, Shape),
) -> Argument {
    let (bits, shape, _) =
        operand.cast.map_or((Some(own_bits), own_shape, Format::Unsigned), Format::of_cast);
    offsets.extend(bits.is_none().then_some(0));
    Argument { base, offsets, bits: bits.map(|bits| (0, bits.min(own_bits))), shape }
}
