//! More was sent than an interface's qdisc could queue.

use super::{Account, Cause, Inquest};
use crate::{
    explain::{
        case::Kind,
        words::{bit_rate, counted, rounded},
    },
    model::{Evidence, Limit, Qdisc},
};

pub const CAUSE: Cause = Cause { name: "qdisc_full", holds, tell };

/// Those that drop packets which have waited too long, before they are full.
const BY_DELAY: [&str; 5] = ["codel", "fq_codel", "cake", "pie", "fq_pie"];

fn qdisc<'a>(inquest: &'a Inquest) -> Option<&'a Qdisc> {
    if let Some(Limit::Qdisc(qdisc)) = inquest.case.limit() { Some(qdisc) } else { None }
}

fn holds(inquest: &Inquest) -> bool {
    inquest.case.key.kind == Kind::Qdisc && doubt(inquest).is_none()
}

/// Whether one more packet would have filled half of its bytes.
fn was_nearly_full(qdisc: &Qdisc) -> bool {
    let one_more = qdisc.queued_bytes.saturating_add(qdisc.queued_bytes / qdisc.queued_packets.max(1));
    one_more > 0 && qdisc.limit_bytes.is_none_or(|limit| one_more >= limit / 2)
}

/// Why a qdisc may have dropped packets without being full, and the fix for that.
pub fn doubt(inquest: &Inquest) -> Option<(&'static str, &'static str)> {
    let Some(qdisc) = qdisc(inquest) else {
        let is_open = inquest.case.key.kind == Kind::Qdisc && inquest.case.reason() != "QDISC_OVERLIMIT";
        return is_open.then_some((
            "Its qdisc could not be read in time, so it may have been full, or set to drop packets.",
            "If the interface still exists, look at it with tc -s qdisc.",
        ));
    };
    let has_room = qdisc.limit_packets.is_none_or(|limit| qdisc.queued_packets < limit / 2);
    if ["blackhole", "noop"].contains(&&*qdisc.kind) || (qdisc.random_loss > 0.0 && has_room) {
        Some((
            "Its qdisc is set to drop packets, full or not.",
            "If that is left over from a test, remove it with tc.",
        ))
    } else if qdisc.burst_bytes.is_some() && !was_nearly_full(qdisc) {
        Some((
            "Its qdisc was not seen to be full. It also drops every packet that is larger than its burst or minburst, and counts what a child qdisc drops. Short peaks over its rate would look the same.",
            "Look at it with tc -s qdisc. Its burst and minburst must hold the largest packet; for short peaks, raise its limit.",
        ))
    } else {
        None
    }
}

/// The qdisc, and its limits.
pub fn evidence(inquest: &Inquest) -> Option<Evidence> {
    let (qdisc, interface) = (qdisc(inquest)?, inquest.case.interface());
    let mut text = format!(
        "The {} qdisc of {interface} held {} ({} bytes) just after the loss.",
        qdisc.kind,
        counted(qdisc.queued_packets.into(), "packet"),
        qdisc.queued_bytes
    );
    text.extend(qdisc.limit_packets.map(|limit| format!(" Its limit is {limit} packets.")));
    text.extend(qdisc.limit_bytes.map(|limit| format!(" Its limit is {limit} bytes.")));
    text.extend(qdisc.bytes_per_second.map(|rate| format!(" Its rate is {}.", bit_rate(rate))));
    text.extend(qdisc.burst_bytes.map(|burst| format!(" Its burst is {burst} bytes.")));
    text.extend(
        (qdisc.random_loss > 0.0)
            .then(|| format!(" It is set to drop {}% of all packets.", rounded(qdisc.random_loss * 100.0))),
    );
    let limits = [
        ("limit_packets", qdisc.limit_packets.map(u64::from)),
        ("limit_bytes", qdisc.limit_bytes.map(u64::from)),
        ("bytes_per_second", qdisc.bytes_per_second),
    ];
    let evidence = Evidence::new(text).with("qdisc", &*qdisc.kind).with("interface", interface);
    Some(
        limits
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .fold(evidence, |own, (name, value)| own.with(name, value)),
    )
}

fn tell(inquest: &Inquest) -> Account {
    let (kind, rate) = qdisc(inquest).map_or(("", None), |qdisc| (&*qdisc.kind, qdisc.bytes_per_second));
    let (name, interface) = (format!("{kind} qdisc").trim().to_owned(), inquest.case.interface());
    let (why, fix) = match rate {
        Some(rate) => (
            format!("More was sent than the {} that its {name} allows, so the queue was full.", bit_rate(rate)),
            "Raise the rate limit, such as the pod's kubernetes.io/ingress-bandwidth or egress-bandwidth, or send less.".to_owned(),
        ),
        None => (
            format!("Packets came faster than they could be sent, so its {name} {}.", if BY_DELAY.contains(&kind) { "was full or held them too long" } else { "was full" }),
            format!("Send less, or raise the rate. For short bursts, raise the queue's limit; tc -s qdisc show dev {interface} has it."),
        ),
    };
    Account { why, evidence: evidence(inquest).into_iter().collect(), fix }
}
