//! Which hooks a trace needs, and what each is to send.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use pilotlight_bpf::events::{
    Field, Glob, Operation, Origin, Rule, Storage,
    trace::{DURATION_OFFSET, Hook, MAX_TEXTS, Place, RECORD_BYTES, RESULT_OFFSET},
};

use super::{calls::Side, decode::Layout};
use crate::{
    arch::syscall_name,
    collect::events::{Catalog, Declared, Meaning, Mistake, Selection},
    config::events::Event,
    host::Host,
};

/// The largest `struct sockaddr` that is shown: that of a Unix socket.
const SOCKET_ADDRESS_BYTES: u32 = 110;
/// The arguments of type `char *` that point to data, and not to a name.
const BUFFERS: [&str; 6] = ["buf", "ubuf", "list", "optval", "shmaddr", "u_msg_ptr"];

/// What to trace, and the events that turn tracing on and off.
pub struct Wish {
    pub print: Event,
    pub start: Option<Event>,
    pub stop: Option<Event>,
}

/// What a [`Wish`] comes to on this kernel.
pub struct Plan {
    pub hooks: Vec<(Place, Hook)>,
    /// One for each hook.
    pub layouts: Vec<Layout>,
    pub globs: Vec<Glob>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Print,
    Start,
    Stop,
}

impl Plan {
    pub fn of(wish: &Wish, catalog: &Catalog, host: &Host) -> Result<Self> {
        let (mut chosen, mut globs, mut notes) =
            (BTreeMap::<Place, (String, Hook)>::new(), Vec::new(), Vec::new());
        let roles = [
            (Role::Print, "", Some(&wish.print)),
            (Role::Start, "--start-on: ", wish.start.as_ref()),
            (Role::Stop, "--stop-on: ", wish.stop.as_ref()),
        ];
        for (role, flag, entry) in roles {
            let Some(entry) = entry else { continue };
            let mut selection =
                Selection::to_trace(entry, catalog, host).map_err(|error| match error.downcast() {
                    Ok(Mistake(text)) => Mistake(format!("{flag}{text}")).into(),
                    Err(other) => other,
                })?;
            notes.extend(selection.notes());
            for (name, (origin, mut rule)) in selection.names.into_iter().zip(selection.events) {
                let with_globs = rule.tests.iter_mut().filter(|test| test.operation == Operation::Glob);
                with_globs.for_each(|test| test.value += globs.len() as u64);
                add(&mut chosen, role, name, &origin, rule);
            }
            globs.append(&mut selection.globs);
        }
        let (mut hooks, mut layouts) = (Vec::new(), Vec::<Layout>::new());
        for (place, (event, hook)) in chosen {
            let layout = match (place, layouts.last()) {
                (Place::Syscall { at_exit: true, .. }, Some(entry)) => {
                    Layout { side: Side::Exit, ..entry.clone() }
                }
                _ => layout(catalog, place, &event)?,
            };
            let texts = layout.fields.iter().filter_map(|(_, outside)| *outside).collect();
            let end =
                layout.fields.iter().map(|(field, _)| usize::from(field.offset) + field.size as usize).max();
            let record_bytes = if layout.syscall.is_some() {
                DURATION_OFFSET + 8
            } else {
                end.unwrap_or(0).min(RECORD_BYTES) as u16
            };
            hooks.push((place, Hook { record_bytes, texts, ..hook }));
            layouts.push(layout);
        }
        Ok(Self { hooks, layouts, globs, notes })
    }
}

/// A call is printed by its entry, unless the filter needs its result. It keeps the name that it was first chosen by.
fn add(chosen: &mut BTreeMap<Place, (String, Hook)>, role: Role, name: String, origin: &Origin, rule: Rule) {
    let place = match *origin {
        Origin::Tracepoint { id, .. } => Place::Tracepoint { id },
        Origin::Syscall { number, at_exit } => {
            for at_exit in [false, true] {
                chosen
                    .entry(Place::Syscall { number, at_exit })
                    .or_insert_with(|| (name.clone(), Hook::default()));
            }
            let needs_result = rule.tests.iter().any(|test| test.field.offset >= RESULT_OFFSET);
            Place::Syscall { number, at_exit: needs_result || (at_exit && role != Role::Print) }
        }
    };
    let (_, hook) = chosen.entry(place).or_insert((name, Hook::default()));
    *match role {
        Role::Print => &mut hook.print,
        Role::Start => &mut hook.start,
        Role::Stop => &mut hook.stop,
    } = Some(rule);
}

fn layout(catalog: &Catalog, place: Place, event: &str) -> Result<Layout> {
    let syscall = if let Place::Syscall { number, .. } = place { syscall_name(number) } else { None };
    let mut fields = if syscall.is_some() {
        catalog.call_fields(event, |_| true)?
    } else {
        catalog.decoded_fields(event, |_| true)?
    };
    fields
        .retain(|field| field.name != "__syscall_nr" && (syscall.is_none() || field.offset < RESULT_OFFSET));
    let mut texts = 0;
    let with_source = |mut field: Declared| {
        let outside = outside(&mut field, event.starts_with("syscalls:")).filter(|_| texts < MAX_TEXTS);
        texts += usize::from(outside.is_some());
        (field, outside)
    };
    let side = if syscall.is_none_or(|name| name == "exit" || name == "exit_group") {
        Side::Whole
    } else {
        Side::Entry
    };
    Ok(Layout {
        event: event.into(),
        syscall,
        side,
        fields: Arc::from_iter(fields.into_iter().map(with_source)),
    })
}

/// How to fetch a value that lies outside the record.
fn outside(declared: &mut Declared, of_syscall: bool) -> Option<Field> {
    let field = declared.field?;
    match field.storage {
        Storage::KernelString if of_syscall => {
            (!BUFFERS.contains(&&*declared.name)).then_some(Field { storage: Storage::UserString, ..field })
        }
        Storage::KernelString | Storage::DataLoc | Storage::RelLoc => Some(field),
        _ if of_syscall && declared.c_type == "struct sockaddr *" => {
            declared.meaning = Meaning::SocketAddress;
            Some(Field { storage: Storage::UserBytes, size: SOCKET_ADDRESS_BYTES, ..field })
        }
        _ => None,
    }
}
