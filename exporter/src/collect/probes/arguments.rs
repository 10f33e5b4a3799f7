//! Turns `file->f_mode` into offsets, with the running kernel's BTF.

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
    probe::{Argument, TEXT_BYTES},
};

use crate::model::text::{did_you_mean, printable};

const POINTER_BYTES: usize = 8;

/// How a value is written in a label.
#[derive(Clone, Debug)]
pub enum Format {
    Unsigned,
    /// A number of this many bits.
    Signed(u32),
    /// The bits, and each value's name.
    Named(u32, Vec<(i64, String)>),
    Text,
}

impl Format {
    /// The label's value for what the kernel read.
    pub fn show(&self, raw: &[u8; TEXT_BYTES]) -> String {
        let number = u64::from_ne_bytes(*raw.first_chunk().expect("the text is longer than a number"));
        let signed = |bits: u32| (number << (64 - bits)) as i64 >> (64 - bits);
        match self {
            Self::Unsigned => number.to_string(),
            Self::Signed(bits) => signed(*bits).to_string(),
            Self::Named(bits, names) => names
                .iter()
                .find(|(value, _)| *value == number as i64 || *value == signed(*bits))
                .map_or_else(|| signed(*bits).to_string(), |(_, name)| name.clone()),
            Self::Text => printable(raw),
        }
    }
}

/// Resolves each path of names against the arguments of `function`.
pub fn resolve(function: &str, module: Option<&str>, paths: &[&[String]]) -> Result<Vec<(Argument, Format)>> {
    let btf = match module {
        Some(module) => kernel::module_btf(module)?
            .with_context(|| format!("the module {module} has no BTF (CONFIG_DEBUG_INFO_BTF_MODULES)"))?,
        None => kernel::btf()?,
    };
    // A module's types come after the kernel's, which may have a function of the same name.
    let named =
        btf.type_by_kind::<Func<'_>>().filter(|func| func.name().is_some_and(|name| name == function));
    let prototype = named.last().and_then(|func| FuncProto::try_from(func.referenced_type()).ok());
    let prototype = prototype.context("the kernel's BTF does not describe this function's arguments")?;
    let resolve =
        |path: &&[String]| follow(&btf, &prototype, path).with_context(|| format!("by {}", path.join("->")));
    paths.iter().map(resolve).collect()
}

fn follow(btf: &Btf<'_>, prototype: &FuncProto<'_>, path: &[String]) -> Result<(Argument, Format)> {
    let (word, mut kind) = parameter(btf, prototype, &path[0])?;
    let (mut offsets, mut bits) = (vec![0], None);
    for name in &path[1..] {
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
        *offsets.last_mut().expect("there is a first") += field.bit / 8;
        (kind, bits) = (plain(btf, field.kind)?, field.width.map(|width| (field.bit % 8, width)));
    }
    if let Ok(pointer) = Ptr::try_from(kind) {
        ensure!(is_char(pointer.referenced_type()), "this is a pointer; name a field of what it points to");
        offsets.push(0);
    } else if !Array::try_from(kind).is_ok_and(|array| is_char(array.contained_type())) {
        let (first, width) = bits.unwrap_or((0, size_of_type(kind) as u32 * 8));
        let format = number_format(kind, width).filter(|_| (1..=64 - first).contains(&width));
        let format = format.context("this is neither a number nor text; name a field that is")?;
        return Ok((Argument { word, offsets, bits: Some((first, width)) }, format));
    }
    Ok((Argument { word, offsets, bits: None }, Format::Text))
}

/// An argument's position among the words that are passed, and its type.
fn parameter<'a>(btf: &'a Btf<'_>, prototype: &FuncProto<'_>, name: &str) -> Result<(u32, BtfType<'a>)> {
    let (mut word, mut names) = (0, Vec::new());
    for parameter in prototype.iter() {
        let (own, kind) = (parameter.name.unwrap_or_default().to_string_lossy(), plain(btf, parameter.ty)?);
        if own == name {
            return Ok((word, kind));
        }
        word += size_of_type(kind).div_ceil(POINTER_BYTES) as u32;
        names.push(own);
    }
    let near = did_you_mean(name, names.iter().map(AsRef::as_ref).chain(["cpu", "comm", "pod"]));
    bail!("no such argument among ({}){near}", names.join(", "))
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

fn number_format(kind: BtfType<'_>, bits: u32) -> Option<Format> {
    if let Ok(values) = Enum::try_from(kind) {
        let named =
            values.iter().filter_map(|one| Some((one.value, one.name?.to_string_lossy().into_owned())));
        return Some(Format::Named(bits, named.collect()));
    }
    match Int::try_from(kind) {
        Ok(Int { encoding: IntEncoding::Signed, .. }) => Some(Format::Signed(bits)),
        Ok(_) => Some(Format::Unsigned),
        Err(_) => (kind.kind() == BtfKind::Enum64).then_some(Format::Unsigned),
    }
}
