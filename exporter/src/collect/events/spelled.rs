//! Comparisons with a name, a symbol or an address, as comparisons of numbers.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Range,
};

use pilotlight_bpf::events::{Field, Operation, Storage};

use super::{
    compile::Condition,
    meaning::{Meaning, PORT_OFFSET, SOCKET_FAMILIES},
};
use crate::{config::events::filter::Operator, model::glob::Glob, model::text::did_you_mean};

/// The addresses of the kernel functions that answer to a name.
pub type FindCode<'a> = &'a dyn Fn(&str) -> Result<Vec<Range<u64>>, String>;

/// What holds if `field` is `text`, or with `&` has that flag. The error says what could be written.
pub fn condition(
    field: Field,
    meaning: &Meaning,
    operator: Operator,
    text: &str,
    code: FindCode<'_>,
) -> Result<Condition, String> {
    let equal = |number: i64| Condition::Test(field, Operation::Equal, narrowed(number, field));
    let any =
        |all: Vec<Condition>| all.into_iter().reduce(|left, right| Condition::Or(left.into(), right.into()));
    match meaning {
        Meaning::Plain => Err("is a number, and cannot be compared with a string".into()),
        Meaning::Flags(_) if operator == Operator::AnyBit => {
            Ok(Condition::Test(field, Operation::AnyBit, named(meaning, text, false)?[0] as u64))
        }
        _ if operator == Operator::AnyBit => Err("has no flags; compare it with == or a number".into()),
        Meaning::Address => address(field.offset, field.size, text),
        Meaning::SocketAddress => socket_address(field.offset, text),
        Meaning::Device => {
            Meaning::device(text).map(equal).ok_or("is a device; write it as in \"254:0\"".into())
        }
        Meaning::Code => {
            let within = |range: Range<u64>| {
                let (after, before) = ((Operation::Greater, range.start - 1), (Operation::Less, range.end));
                Condition::And(
                    Condition::Test(field, after.0, after.1).into(),
                    Condition::Test(field, before.0, before.1).into(),
                )
            };
            any(code(text)?.into_iter().map(within).collect()).ok_or("is in no such kernel function".into())
        }
        _ => any(named(meaning, text, operator == Operator::Glob)?.into_iter().map(equal).collect())
            .ok_or_else(String::new),
    }
}

/// The numbers of that name; at least one. A name may have the prefix that it has in the kernel's source.
fn named(meaning: &Meaning, text: &str, is_glob: bool) -> Result<Vec<i64>, String> {
    let (names, glob) = (meaning.names(), Glob::parse(text));
    let those = |fits: &dyn Fn(&str) -> bool| {
        Vec::from_iter(names.iter().filter(|(_, name)| fits(name)).map(|(value, _)| *value))
    };
    let found =
        those(&|name| if is_glob { glob.matches(name) } else { name == text.trim_start_matches('-') });
    let by_ending = names.iter().filter(|(_, name)| {
        text.strip_suffix(name).is_some_and(|start| start.len() > 4 && start.ends_with('_'))
    });
    match (found.is_empty(), by_ending.max_by_key(|(_, name)| name.len())) {
        (false, _) => Ok(found),
        (_, Some((value, name))) if text[..text.len() - name.len()].matches('_').count() > 1 => {
            Ok(vec![*value])
        }
        _ => {
            let near = did_you_mean(text, names.iter().map(|(_, name)| name));
            let example =
                names.first().map(|(_, name)| format!("; its names are like {name}")).unwrap_or_default();
            Err(format!("has no value {text}{}", if near.is_empty() { example } else { near }))
        }
    }
}

/// As the program reads it from a field of that size.
fn narrowed(number: i64, field: Field) -> u64 {
    let unused = 64 - 8 * field.size.min(8);
    if field.storage == Storage::Signed { number as u64 } else { (number as u64) << unused >> unused }
}

fn address(offset: u16, size: u32, text: &str) -> Result<Condition, String> {
    match (text.parse(), size) {
        (Ok(IpAddr::V4(address)), 4) => Ok(bytes_equal(offset, &address.octets())),
        (Ok(IpAddr::V4(address)), _) => Ok(bytes_equal(offset, &address.to_ipv6_mapped().octets())),
        (Ok(IpAddr::V6(address)), 16) => Ok(bytes_equal(offset, &address.octets())),
        _ => Err(format!(
            "is an address; write it as in {}",
            if size == 4 { "10.0.0.1" } else { "\"2001:db8::1\"" }
        )),
    }
}

fn socket_address(offset: u16, text: &str) -> Result<Condition, String> {
    let with_port = text.parse::<SocketAddr>().map(|both| (both.ip(), Some(both.port())));
    let (ip, port) = with_port
        .or_else(|_| text.parse().map(|ip| (ip, None)))
        .map_err(|_| "is an address; write it as in 10.0.0.1 or 10.0.0.1:53")?;
    let (family, at) = SOCKET_FAMILIES[usize::from(ip.is_ipv6())];
    let rest = [address(offset + at, if ip.is_ipv6() { 16 } else { 4 }, &ip.to_string())?].into_iter();
    let rest = rest.chain(port.map(|port| bytes_equal(offset + PORT_OFFSET, &port.to_be_bytes())));
    Ok(rest.fold(bytes_equal(offset, &family.to_ne_bytes()), |left, right| {
        Condition::And(left.into(), right.into())
    }))
}

fn bytes_equal(offset: u16, bytes: &[u8]) -> Condition {
    let (first, rest) = bytes.split_at(bytes.len().min(8));
    let mut word = [0; 8];
    word[..first.len()].copy_from_slice(first);
    let field = Field { storage: Storage::Unsigned, offset, size: first.len() as u32 };
    let test = Condition::Test(field, Operation::Equal, u64::from_ne_bytes(word));
    if rest.is_empty() { test } else { Condition::And(test.into(), bytes_equal(offset + 8, rest).into()) }
}
