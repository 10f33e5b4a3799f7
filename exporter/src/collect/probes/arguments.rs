//! Turns `file->f_mode`, `arg1` and `retval` of a kernel function into offsets, with the running kernel's BTF.

use anyhow::{Context, Result, bail, ensure};
use pilotlight_bpf::{
    kernel,
    libbpf_rs::{
        Btf,
        btf::{
            BtfKind, BtfType, HasSize, ReferencesType, TypeId,
            types::{Array, Composite, Enum, Func, FuncProto, Int, IntEncoding, MemberAttr, Ptr},
        },
    },
    probe::{Argument, Base, Reading, Shape},
};

use super::format::{Format, Value};
use crate::{collect::events::Meaning, config::probes::Operand, model::text::did_you_mean, symbols::Symbol};

const POINTER_BYTES: usize = 8;

/// The types of one kernel function.
pub struct Parameters {
    btf: Btf<'static>,
    prototype: TypeId,
}

impl Parameters {
    /// Those of the one function among `symbols`.
    pub fn of(symbols: &[Symbol]) -> Result<Self> {
        let [Symbol { name: function, module, .. }] = symbols else {
            bail!("several functions have this name, so its arguments are not known")
        };
        ensure!(!function.contains('.'), "the compiler may have changed the arguments of {function}");
        let btf = match module {
            Some(module) => kernel::module_btf(module)?
                .with_context(|| format!("the module {module} has no BTF (CONFIG_DEBUG_INFO_BTF_MODULES)"))?,
            None => kernel::btf()?,
        };
        // A module's types come after the kernel's, which may have a function of the same name.
        let named =
            btf.type_by_kind::<Func<'_>>().filter(|func| func.name().is_some_and(|name| name == &**function));
        let prototype = named.last().map(|func| func.referenced_type_id());
        Ok(Self {
            prototype: prototype.context("the kernel's BTF does not describe this function's arguments")?,
            btf,
        })
    }

    /// What a probe on the function reads, for each of its keys.
    pub fn reading<'a>(&self, operands: impl Iterator<Item = &'a Operand>) -> Result<(Reading, Vec<Value>)> {
        let (mut reading, mut values) = (Reading::default(), Vec::new());
        for (index, operand) in operands.enumerate() {
            let (argument, value) = self.read(operand, true).with_context(|| format!("by {operand}"))?;
            let moment = if matches!(argument.base, Base::Result(_)) {
                &mut reading.at_end
            } else {
                &mut reading.at_start
            };
            moment[index] = Some(argument);
            values.push(value);
        }
        Ok((reading, values))
    }

    /// The way to one value.
    pub fn read(&self, operand: &Operand, sees_return: bool) -> Result<(Argument, Value)> {
        let btf = &self.btf;
        let (base, mut kind, prefix) = self.parameter(operand, sees_return)?;
        let (mut offsets, mut bits) = (vec![0], None);
        for name in &operand.path[1..] {
            if let Ok(pointer) = Ptr::try_from(kind) {
                kind = pointer.referenced_type().skip_mods_and_typedefs();
                offsets.push(0);
            }
            let fields = fields_of(btf, kind);
            let Some(field) = fields.iter().find(|field| field.name == *name) else {
                let within = kind.name().map_or("it".into(), |name| name.to_string_lossy());
                bail!(
                    "{within} has no field {name}{}",
                    did_you_mean(name, fields.iter().map(|field| &field.name))
                );
            };
            *offsets.last_mut().expect("there is a first") += field.bit as i32 / 8;
            (kind, bits) = (plain(btf, field.kind)?, field.width.map(|width| (field.bit % 8, width)));
        }
        let (first, width) = bits.unwrap_or((0, size_of_type(kind) as u32 * 8));
        let is_result = matches!(base, Base::Result(_)) && operand.path.len() == 1;
        let (width, shape, format) = match (operand.cast.map(Format::of_cast), Ptr::try_from(kind)) {
            _ if Array::try_from(kind).is_ok_and(|array| is_char(array.contained_type())) => {
                (None, Shape::Unsigned, Format::Text)
            }
            (Some((Some(own), shape, format)), _) => (Some(own.min(width)), shape, format),
            (None, Ok(_)) if is_result => (Some(width), Shape::Outcome, Format::Outcome),
            (None, Ok(pointer)) if !is_char(pointer.referenced_type()) => {
                // A span is joined by the pointer itself.
                ensure!(!sees_return, "this is a pointer; name a field of what it points to");
                (Some(width), Shape::Unsigned, Format::Hexadecimal)
            }
            (Some(_), _) | (None, Ok(_)) => {
                offsets.push(0);
                (None, Shape::Unsigned, Format::Text)
            }
            (None, Err(_)) => {
                let number = number_format(kind, is_result).filter(|_| (1..=64 - first).contains(&width));
                let (shape, format) =
                    number.context("this is neither a number nor text; name a field that is")?;
                (Some(width), shape, format)
            }
        };
        let (argument, label) = (
            Argument { base, offsets, bits: width.map(|width| (first, width)), shape },
            format!("{prefix}{}", operand.name()),
        );
        Ok((argument, Value { label, format }))
    }

    /// Where a value is, its type, and how its label begins. A parameter's own name comes before `argN` and `retval`.
    fn parameter(&self, operand: &Operand, sees_return: bool) -> Result<(Base, BtfType<'_>, &'static str)> {
        let prototype: FuncProto<'_> = self.btf.type_by_id(self.prototype).context("the BTF is damaged")?;
        let (mut words, mut all) = (0, Vec::new());
        for parameter in prototype.iter() {
            let kind = plain(&self.btf, parameter.ty)?;
            all.push((
                parameter.name.unwrap_or_default().to_string_lossy().into_owned(),
                Base::Parameter(words),
                kind,
            ));
            words += size_of_type(kind).div_ceil(POINTER_BYTES) as u32;
        }
        let (wanted, result) = (&operand.path[0], plain(&self.btf, prototype.referenced_type_id())?);
        match (
            all.iter().find(|(name, ..)| name == wanted),
            operand.position().and_then(|position| all.get(position)),
        ) {
            (Some(&(_, base, kind)), _) => Ok((base, kind, "arg_")),
            (None, Some(&(_, base, kind))) => Ok((base, kind, "")),
            _ if operand.is_result() && !sees_return => {
                bail!("a span sees only the entry of a function, and not its result")
            }
            _ if operand.is_result() && result.kind() == BtfKind::Void => {
                bail!("the function returns nothing")
            }
            _ if operand.is_result() => Ok((Base::Result(words), result, "")),
            _ => {
                let names: Vec<_> = all.iter().map(|(name, ..)| name.as_str()).collect();
                let near = did_you_mean(wanted, names.iter().chain(&["cpu", "comm", "pod", "retval"]));
                bail!("no such argument among ({}){near}", names.join(", "))
            }
        }
    }
}

struct Field {
    name: String,
    bit: u32,
    /// Of a bit field.
    width: Option<u32>,
    kind: TypeId,
}

/// The fields of a structure or union, with those of its anonymous members.
fn fields_of(btf: &Btf<'_>, kind: BtfType<'_>) -> Vec<Field> {
    let Ok(composite) = Composite::try_from(kind) else { return Vec::new() };
    let mut fields = Vec::new();
    for member in composite.iter() {
        let (bit, width) = match member.attr {
            MemberAttr::Normal { offset } => (offset, None),
            MemberAttr::BitField { size, offset } => (offset, Some(u32::from(size)).filter(|size| *size > 0)),
        };
        match (member.name.filter(|name| !name.is_empty()), plain(btf, member.ty)) {
            (Some(name), _) => {
                fields.push(Field { name: name.to_string_lossy().into(), bit, width, kind: member.ty })
            }
            (None, Ok(inner)) => {
                fields.extend(
                    fields_of(btf, inner).into_iter().map(|field| Field { bit: bit + field.bit, ..field }),
                );
            }
            (None, Err(_)) => {}
        }
    }
    fields
}

fn plain<'a>(btf: &'a Btf<'_>, id: TypeId) -> Result<BtfType<'a>> {
    Ok(btf.type_by_id::<BtfType<'_>>(id).context("the BTF is damaged")?.skip_mods_and_typedefs())
}

fn is_char(kind: BtfType<'_>) -> bool {
    let kind = kind.skip_mods_and_typedefs();
    kind.kind() == BtfKind::Int && kind.name().is_some_and(|name| name == "char" || name == "unsigned char")
}

fn size_of_type(kind: BtfType<'_>) -> usize {
    let sizes = [
        Int::try_from(kind).map(|int| int.size()),
        Enum::try_from(kind).map(|values| values.size()),
        Composite::try_from(kind).map(|composite| composite.size()),
    ];
    sizes.into_iter().flatten().next().unwrap_or(POINTER_BYTES)
}

fn number_format(kind: BtfType<'_>, is_result: bool) -> Option<(Shape, Format)> {
    if let Ok(values) = Enum::try_from(kind) {
        let named =
            values.iter().filter_map(|one| Some((one.value, one.name?.to_string_lossy().into_owned())));
        let shape = if values.iter().any(|one| one.value < 0) { Shape::Signed } else { Shape::Unsigned };
        return Some((shape, Format::Named(Meaning::Enum(named.collect()), 0)));
    }
    match Int::try_from(kind) {
        Ok(Int { encoding: IntEncoding::Signed, .. }) if is_result => {
            Some((Shape::Signed, Format::Named(Meaning::Result, 0)))
        }
        Ok(Int { encoding: IntEncoding::Signed, .. }) => Some((Shape::Signed, Format::SIGNED)),
        // Such as the address that `mmap` returns.
        Ok(int) if is_result && int.size() == POINTER_BYTES => {
            Some((Shape::Unsigned, Format::Named(Meaning::Result, 0)))
        }
        Ok(_) => Some((Shape::Unsigned, Format::Unsigned)),
        Err(_) => (kind.kind() == BtfKind::Enum64).then_some((Shape::Unsigned, Format::Unsigned)),
    }
}
