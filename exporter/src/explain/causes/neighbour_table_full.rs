//! The ARP or IPv6 neighbour table had no room for the next hop.

use super::{Account, Cause, Inquest};
use crate::{
    explain::words::number,
    model::{Evidence, Limit},
};

pub const CAUSE: Cause = Cause { name: "neighbour_table_full", holds, tell };

/// The kernel gives the same reason when it is out of memory. Unanswered entries go within seconds, so the table
/// may have shrunk by the time that it is read.
fn holds(inquest: &Inquest) -> bool {
    matches!(inquest.case.limit(), Some(&Limit::Neighbours { entries, limit, .. }) if entries >= limit / 2)
}

/// The table, and its limit.
pub fn evidence(inquest: &Inquest) -> Option<Evidence> {
    let Some(Limit::Neighbours { entries, limit, setting }) = inquest.case.limit() else { return None };
    let text =
        format!("The neighbour table had {entries} entries just after the loss, and {setting} is {limit}.");
    Some(Evidence::new(text).with("entries", *entries).with("limit", *limit).with("setting", &**setting))
}

fn tell(inquest: &Inquest) -> Account {
    let Some(Limit::Neighbours { limit, setting, .. }) = inquest.case.limit() else {
        return Account::default();
    };
    Account {
        why: format!(
            "The node's neighbour table was full at {} entries, so packets for new next hops were dropped.",
            number(*limit)
        ),
        evidence: evidence(inquest).into_iter().collect(),
        fix: format!(
            "Raise {setting}, and gc_thresh1 and gc_thresh2 with it. All network namespaces share the table."
        ),
    }
}
