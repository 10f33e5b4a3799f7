//! The reader kept up between bursts, and a burst did not fit in its buffer.

use super::{Account, Cause, Inquest};
use crate::{
    explain::{
        reader::{Reader, size_of_queue},
        words::{counted, number},
    },
    model::{Evidence, Queue},
};

pub const CAUSE: Cause = Cause { name: "socket_buffer_small", holds, tell };

fn holds(inquest: &Inquest) -> bool {
    inquest
        .reader
        .as_ref()
        .is_some_and(|reader| !reader.socket.buffer.is_listener && reader.kept_up_between_bursts())
}

/// Why bursts are the cause, and their size.
pub fn bursts(reader: &Reader) -> (String, Evidence) {
    let Queue { bursts, dropped, .. } = *reader.queue;
    let each = dropped.div_ceil(bursts.max(1));
    let text = format!(
        "The queue overflowed in {} bursts, by about {} each, and was emptied after each.",
        number(bursts),
        counted(each, "packet")
    );
    let why = format!(
        "It kept up between bursts, but they did not fit in its {}.",
        size_of_queue(&reader.socket.buffer)
    );
    (why, Evidence::new(text).with("bursts", bursts).with("dropped_per_burst", each))
}

fn tell(inquest: &Inquest) -> Account {
    inquest.about_reader(|reader| {
        let ((why, bursts), buffer) = (bursts(reader), reader.socket.buffer);
        let (size, most) = (buffer.capacity, buffer.system_limit.map(|limit| format!(", and net.core.rmem_max is {limit}")).unwrap_or_default());
        // The kernel doubles what a program asks for.
        let is_capped = buffer.system_limit.is_some_and(|limit| size >= 2 * limit);
        let default = if inquest.case.label("protocol") == "tcp" { "net.ipv4.tcp_rmem" } else { "net.core.rmem_default" };
        let (setting, fix) = match (buffer.is_sized_by_program, is_capped) {
            (true, true) => ("SO_RCVBUF", "Raise net.core.rmem_max, which caps the program's SO_RCVBUF, and restart the program.".into()),
            (true, false) => ("SO_RCVBUF", "Raise the program's SO_RCVBUF, and net.core.rmem_max if that would cap it.".into()),
            (false, _) => (default, format!("Set SO_RCVBUF in the program, within net.core.rmem_max; or raise {default} and restart it.")),
        };
        let size = Evidence::new(format!("The buffer of {size} bytes comes from {setting}{most}.")).with("setting", setting);
        Account { why, evidence: vec![size, bursts], fix }
    })
}
