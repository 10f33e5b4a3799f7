//! The server kept up between bursts, and a burst of connections did not fit in its accept queue.

use super::{Account, Cause, Inquest, socket_buffer_small::bursts};
use crate::model::Evidence;

pub const CAUSE: Cause = Cause { name: "listen_backlog_small", holds, tell };

fn holds(inquest: &Inquest) -> bool {
    inquest
        .reader
        .as_ref()
        .is_some_and(|reader| reader.socket.buffer.is_listener && reader.kept_up_between_bursts())
}

fn tell(inquest: &Inquest) -> Account {
    inquest.about_reader(|reader| {
        let ((why, bursts), buffer) = (bursts(reader), reader.socket.buffer);
        let (backlog, most) = (buffer.capacity, buffer.system_limit.unwrap_or(0));
        let (text, fix) = if backlog >= most {
            (
                format!("The backlog of {backlog} is the most that net.core.somaxconn allows in its network namespace."),
                "Raise net.core.somaxconn there, and the backlog that the program passes to listen; then restart the program.",
            )
        } else {
            (
                format!("The backlog of {backlog} is what the program passed to listen; net.core.somaxconn allows {most}."),
                "Raise the backlog that the program passes to listen, such as nginx's backlog= or Redis's tcp-backlog.",
            )
        };
        Account { why, evidence: vec![Evidence::new(text).with("somaxconn", most), bursts], fix: fix.into() }
    })
}
