//! All sockets of a protocol together had reached `udp_mem` or `tcp_mem`.

use super::{Account, Cause, Inquest};
use crate::{
    explain::words::{bytes, counted},
    model::{Evidence, Limit},
};

pub const CAUSE: Cause = Cause { name: "socket_memory", holds, tell };

/// The kernel gives the same reason when a cgroup's memory is spent, and when TCP cannot prune a socket's queue.
fn holds(inquest: &Inquest) -> bool {
    matches!(inquest.case.limit(), Some(Limit::SocketMemory { pages, limit, slack, .. }) if pages + slack >= limit / 5 * 4)
}

/// The memory in use, and its limit.
pub fn evidence(inquest: &Inquest) -> Option<Evidence> {
    let Some(Limit::SocketMemory { pages, limit, setting, .. }) = inquest.case.limit() else { return None };
    let text =
        format!("The protocol's sockets held {}, and {setting} allows {limit}.", counted(*pages, "page"));
    Some(Evidence::new(text).with("pages", *pages).with("limit", *limit).with("setting", &**setting))
}

fn tell(inquest: &Inquest) -> Account {
    let Some(Limit::SocketMemory { limit, page_bytes, setting, .. }) = inquest.case.limit() else {
        return Account::default();
    };
    Account {
        why: format!(
            "The node's sockets had used up the {} that {setting} allows them together.",
            bytes(limit.saturating_mul(*page_bytes))
        ),
        evidence: evidence(inquest).into_iter().collect(),
        fix: format!(
            "Find the sockets that hold the memory with ss -m, since their readers are behind; or raise {setting}."
        ),
    }
}
