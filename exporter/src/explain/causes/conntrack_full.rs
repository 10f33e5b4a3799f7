//! The conntrack table had no room for a new flow.

use super::{Account, Cause, Inquest};
use crate::{
    explain::{case::Kind, words::number},
    model::{Evidence, Limit},
};

pub const CAUSE: Cause =
    Cause { name: "conntrack_full", holds: |inquest| inquest.case.key.kind == Kind::Conntrack, tell };

fn tell(inquest: &Inquest) -> Account {
    let (mut size, mut evidence) = (String::new(), Vec::new());
    if let Some(&Limit::Conntrack { entries, limit }) = inquest.case.limit() {
        size = format!(" at {} entries", number(limit));
        let text = format!(
            "The table had {entries} entries just after the loss, and net.netfilter.nf_conntrack_max is {limit}."
        );
        evidence.push(Evidence::new(text).with("entries", entries).with("limit", limit));
    }
    Account {
        why: format!("Its conntrack table was full{size}, so the first packet of each new flow was dropped."),
        evidence,
        fix: "Raise net.netfilter.nf_conntrack_max, which kube-proxy sets from conntrack.maxPerCore. conntrack -L shows what fills the table.".into(),
    }
}
