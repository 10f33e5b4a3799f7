//! The running kernel's events and their fields, from tracefs.

use std::{cell::OnceCell, fmt};

use anyhow::{Context, Result};
use pilotlight_bpf::{
    events::{
        Field, Origin, Storage, Tracefs,
        trace::{DURATION_OFFSET, RESULT_OFFSET},
    },
    kernel,
    libbpf_rs::{Btf, btf::types::Enum},
};

use super::{
    meaning::Meaning,
    printing::{self, Enumerators},
    syscalls,
};
use crate::{
    arch::{syscall_event, syscall_number},
    config::events::{Pattern, Patterns},
    model::text::did_you_mean,
};

/// An event, a field or a comparison that this kernel does not have.
#[derive(Debug)]
pub struct Mistake(pub String);

impl fmt::Display for Mistake {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Mistake {}

/// One field of an event's record.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    pub name: String,
    /// Its C type, such as `char[16]`.
    pub c_type: String,
    pub offset: u16,
    pub size: u32,
    /// How to read it; `None` for an array of numbers or a structure.
    pub field: Option<Field>,
    pub meaning: Meaning,
}

/// The events of the running kernel.
pub struct Catalog {
    tracefs: Tracefs,
    available: String,
    dynamic: String,
    types: Types,
}

/// The kernel's BTF, once it has been needed.
#[derive(Default)]
struct Types(OnceCell<Option<Btf<'static>>>);

impl Types {
    fn members(&self, of: impl Fn(&Enum<'_>) -> bool, called: impl Fn(&str) -> bool) -> Vec<(i64, String)> {
        let mut found = Vec::new();
        for values in self
            .0
            .get_or_init(|| kernel::btf().ok())
            .iter()
            .flat_map(Btf::type_by_kind::<Enum<'_>>)
            .filter(of)
        {
            let members = values.iter().filter_map(|member| Some((member.value, member.name?.to_str()?)));
            found.extend(
                members.filter(|(_, name)| called(name)).map(|(value, name)| (value, name.to_owned())),
            );
        }
        found
    }
}

impl Enumerators for Types {
    fn values_of(&self, names: &[&str]) -> Vec<(i64, String)> {
        self.members(|_| true, |name| names.contains(&name))
    }

    fn members_of(&self, name: &str) -> Vec<(i64, String)> {
        self.members(|values| values.name().is_some_and(|own| own == name), |_| true)
    }
}

fn halves(event: &str) -> (&str, &str) {
    event.split_once(':').unwrap_or(("", event))
}

impl Catalog {
    /// Reads the list of events.
    pub fn open() -> Result<Self> {
        let tracefs = Tracefs::open()?;
        let dynamic = tracefs.read("dynamic_events").unwrap_or_default();
        Ok(Self { available: tracefs.read("available_events")?, dynamic, tracefs, types: Types::default() })
    }

    /// The selected events as `category:name`, sorted. A pattern that names none is a [`Mistake`].
    pub fn select(&self, patterns: &Patterns) -> Result<Vec<String>> {
        let events = || self.available.lines().map(halves);
        for (index, pattern) in patterns.0.iter().enumerate() {
            if !events().any(|(category, name)| pattern.names(category, name)) {
                let near = self.near(pattern.text.trim_start_matches('!'));
                return Err(
                    Mistake(format!("pattern {}, {}: no such event{near}", index + 1, pattern.text)).into()
                );
            }
        }
        let selected = events().filter(|(category, name)| patterns.select(category, name));
        let mut selected: Vec<_> = selected.map(|(category, name)| format!("{category}:{name}")).collect();
        selected.sort();
        selected.dedup();
        if selected.is_empty() {
            return Err(Mistake(format!("{patterns}: the exclusions leave no event")).into());
        }
        Ok(selected)
    }

    fn near(&self, wanted: &str) -> String {
        let events = self.available.lines();
        let near = match wanted.split_once(':') {
            Some((_, "*" | "")) => did_you_mean(wanted, events.map(|event| format!("{}:*", halves(event).0))),
            Some((_, name)) => match events.clone().find(|event| halves(event).1 == name) {
                Some(elsewhere) => format!("; did you mean {elsewhere}?"),
                None => did_you_mean(wanted, events),
            },
            None => {
                let calls = events.clone().filter_map(|event| event.strip_prefix("syscalls:sys_enter_"));
                let of_call = did_you_mean(wanted, calls).replace("mean ", "mean sys_enter_");
                Some(did_you_mean(wanted, events.flat_map(|event| <[&str; 2]>::from(halves(event)))))
                    .filter(|near| !near.is_empty())
                    .unwrap_or(of_call)
            }
        };
        if near.is_empty() { "; `pilotlight events --list` shows them all".into() } else { near }
    }

    /// How to attach to an event.
    pub fn origin(&self, event: &str) -> Result<Origin> {
        let (category, name) = halves(event);
        let syscall = name.strip_prefix("sys_").and_then(|rest| rest.split_once('_'));
        if let Some((side, call)) = syscall.filter(|_| category == "syscalls")
            && let Some(number) = syscall_number(call)
        {
            return Ok(Origin::Syscall { number, at_exit: side == "exit" });
        }
        let path = format!(":{category}/{name}");
        let made_up = matches!(category, "syscalls" | "synthetic" | "user_events")
            || self.dynamic.split_whitespace().any(|word| word.ends_with(&path));
        Ok(Origin::Tracepoint { id: self.id(event)?, raw_name: (!made_up).then(|| name.to_owned()) })
    }

    /// The number by which perf knows an event.
    pub fn id(&self, event: &str) -> Result<u64> {
        let (category, name) = halves(event);
        self.tracefs
            .read(&format!("events/{category}/{name}/id"))?
            .trim()
            .parse()
            .with_context(|| format!("{event} has no id"))
    }

    /// An event's own fields.
    pub fn fields(&self, event: &str) -> Result<Vec<Declared>> {
        self.decoded_fields(event, |_| false)
    }

    /// The same, with the meaning of those that `wanted` accepts by their names.
    pub fn decoded_fields(&self, event: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<Declared>> {
        let (category, name) = halves(event);
        let format = self.tracefs.read(&format!("events/{category}/{name}/format"))?;
        let mut fields = parse_format(&format);
        // Only ftrace's own records of a system call have copies of its strings.
        fields.retain(|field| category != "syscalls" || !field.c_type.ends_with("[]"));
        for declared in fields.iter_mut().filter(|field| wanted(&field.name)) {
            declared.meaning = printing::meaning(&format, declared, &self.types);
            if declared.meaning != Meaning::Plain
                && declared.field.is_none_or(|field| field.storage == Storage::Chars)
            {
                declared.field =
                    Some(Field { storage: Storage::Bytes, offset: declared.offset, size: declared.size });
            }
        }
        Ok(fields)
    }

    /// For either event of a system call, the fields of the whole call as it is traced: its arguments, `ret` and `duration`.
    pub fn call_fields(&self, event: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<Declared>> {
        let long = |name: &str, offset, meaning| {
            let field = Some(Field { storage: Storage::Signed, offset, size: 8 });
            Declared { name: name.into(), c_type: "long".into(), offset, size: 8, field, meaning }
        };
        let entry = event.replacen(":sys_exit_", ":sys_enter_", 1);
        let mut fields = self.decoded_fields(&entry, wanted)?;
        fields.iter_mut().for_each(|argument| syscalls::interpret(&entry, argument));
        fields.extend([
            long("ret", RESULT_OFFSET, Meaning::Result),
            long("duration", DURATION_OFFSET, Meaning::Plain),
        ]);
        Ok(fields)
    }

    /// The pattern of the system calls that this one names, if it is one's name or names no event; else itself.
    pub fn or_system_call(&self, pattern: Pattern) -> Pattern {
        let names_any = |pattern: &Pattern| {
            self.available.lines().map(halves).any(|(category, name)| pattern.names(category, name))
        };
        let (mark, name) = pattern.text.split_at(pattern.excludes.into());
        let of_call = format!("{mark}syscalls:sys_enter_{}", syscall_event(name)).parse().ok();
        let may_be_call = syscall_number(syscall_event(name)).is_some() || !names_any(&pattern);
        of_call.filter(|of_call| may_be_call && names_any(of_call)).unwrap_or(pattern)
    }
}

pub(super) fn parse_format(format: &str) -> Vec<Declared> {
    // The first 8 bytes hold the common fields, which the kernel overwrites before a program runs.
    format.lines().filter_map(parse_field).filter(|own| !own.name.starts_with("common_")).collect()
}

/// Parses `field:char prev_comm[16]; offset:8; size:16; signed:0;`.
fn parse_field(line: &str) -> Option<Declared> {
    let part = |key: &str| line.split(';').find_map(|part| part.trim().strip_prefix(key));
    let declaration = part("field:")?;
    let (declaration, dimension) = match declaration.rfind('[').filter(|_| declaration.ends_with(']')) {
        Some(bracket) => declaration.split_at(bracket),
        None => (declaration, ""),
    };
    let (base, name) = declaration.rsplit_once(' ')?;
    let (offset, declared_size) = (part("offset:")?.parse().ok()?, part("size:")?.parse().ok()?);
    let is_char = base.split([' ', '[']).any(|word| word == "char") && !base.contains("unsigned");
    let (storage, size) = match base.split(' ').next()? {
        "__data_loc" => (is_char.then_some(Storage::DataLoc), declared_size),
        "__rel_loc" => (is_char.then_some(Storage::RelLoc), declared_size),
        _ if !dimension.is_empty() => (is_char.then_some(Storage::Chars), declared_size),
        _ if is_char && base.matches('*').count() == 1 => (Some(Storage::KernelString), declared_size),
        _ if ![1, 2, 4, 8].contains(&declared_size) => (None, 0),
        // A system call's arguments are all stored as unsigned longs, whatever their type.
        "int" | "pid_t" if !base.contains('*') => (Some(Storage::Signed), declared_size.min(4)),
        _ if part("signed:") == Some("1") => (Some(Storage::Signed), declared_size),
        _ => (Some(Storage::Unsigned), declared_size),
    };
    let c_type =
        format!("{}{dimension}", base.trim_start_matches("__data_loc ").trim_start_matches("__rel_loc "));
    Some(Declared {
        name: name.to_owned(),
        c_type,
        offset,
        size: declared_size,
        meaning: Meaning::Plain,
        field: storage.map(|storage| Field { storage, offset, size }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_store_a_field_is_recognised() {
        let cases = [
            ("char prev_comm[16];\toffset:8;\tsize:16;\tsigned:0;", Some((Storage::Chars, 16))),
            ("long prev_state;\toffset:32;\tsize:8;\tsigned:1;", Some((Storage::Signed, 8))),
            ("__data_loc char[] name;\toffset:8;\tsize:4;\tsigned:0;", Some((Storage::DataLoc, 4))),
            ("const char * s;\toffset:8;\tsize:8;\tsigned:0;", Some((Storage::KernelString, 8))),
            ("int dfd;\toffset:16;\tsize:8;\tsigned:0;", Some((Storage::Signed, 4))),
            ("int * status;\toffset:16;\tsize:8;\tsigned:0;", Some((Storage::Unsigned, 8))),
            ("unsigned long args[6];\toffset:16;\tsize:48;\tsigned:0;", None),
            ("__u8 saddr[sizeof(struct sockaddr_in6)];\toffset:8;\tsize:28;\tsigned:0;", None),
        ];
        for (line, expected) in cases {
            let declared = parse_field(&format!("\tfield:{line}")).unwrap();
            assert_eq!(declared.field.map(|field| (field.storage, field.size)), expected, "{line}");
        }
    }
}
