//! A case, put into words.

use std::{cmp::Reverse, time::Duration};

use super::{
    case::Case,
    causes::{self, Account, Inquest},
    stacks::{DROPS, Stacks},
    words::{counted, list, number},
};
use crate::{
    model::{Evidence, Finding, Victim, time::utc},
    record::History,
};

const FEWEST_PACKETS: u64 = 10;
/// If a loss went on for longer than this after its socket was watched, its cause may have changed.
const UNWATCHED: Duration = Duration::from_secs(5);

/// Whether it is of a few packets, of no known cause. Any node loses those now and then.
pub fn is_stray(finding: &Finding) -> bool {
    finding.cause == Finding::UNKNOWN && finding.packets < FEWEST_PACKETS
}

/// The same for a case however long it grows.
pub fn id_of(case: &Case) -> String {
    let labels = serde_json::to_string(&case.key.labels).unwrap_or_default();
    let victim = crc32fast::hash(format!("{:?}{labels}", case.key.kind).as_bytes());
    format!("{}{victim:08x}", utc(case.from, Finding::START_OF_ID))
}

/// The name of a case's cause, and its finding.
pub fn of(case: &Case, history: &History, room: usize) -> (&'static str, Finding) {
    let stacks = Stacks::of(case, history, room);
    let inquest = Inquest::new(case, &stacks);
    let cause = causes::of(&inquest);
    let Account { mut why, mut evidence, fix } = (cause.tell)(&inquest);
    for sibling in case.siblings() {
        let inquest = Inquest::new(&sibling, &stacks);
        let (own, pid) = (causes::of(&inquest), victim_of(&inquest).pid.unwrap_or(0));
        let (lost, told) = (counted(sibling.packets, "packet"), (own.tell)(&inquest).why);
        let text = format!("Another socket on this port, of pid {pid}, lost at least {lost}. {told}");
        evidence.push(Evidence::new(text).with("cause", own.name).with("pid", pid));
        if ![cause.name, Finding::UNKNOWN].contains(&own.name) && !why.contains(own.name) {
            why += &format!(" At another of its sockets the cause was {}.", own.name);
        }
    }
    if let Some(end) = case.watched_until.filter(|&end| end + UNWATCHED < case.until) {
        why += &format!(" It was last watched at {} UTC.", utc(end, "%T"));
    }
    evidence.push(where_dropped(case, &stacks));
    let victim = victim_of(&inquest);
    (cause.name, with_count(case, cause.name, victim, Account { why, evidence, fix }))
}

/// A finding whose loss has gone on, with its cause and evidence as they were.
pub fn recounted(case: &Case, before: &Finding) -> Finding {
    let Finding { cause, victim, why, evidence, fix, .. } = before.clone();
    with_count(case, &cause, victim, Account { why, evidence, fix })
}

fn with_count(case: &Case, cause: &str, victim: Victim, Account { why, evidence, fix }: Account) -> Finding {
    let headline = format!("{} lost {}", name_of(case), counted(case.packets, "packet"));
    let format = if utc(case.from, "%F") == utc(case.until, "%F") { "%T" } else { "%F %T" };
    let [from, until] = [case.from, case.until].map(|time| utc(time, format));
    Finding {
        id: id_of(case),
        cause: cause.to_owned(),
        summary: format!("{headline} from {from} to {until} UTC. {why}"),
        packets: case.packets,
        from: case.from,
        until: case.until,
        victim,
        reasons: case.reasons.clone(),
        headline,
        why,
        evidence,
        fix,
    }
}

fn victim_of(Inquest { case, reader, .. }: &Inquest) -> Victim {
    let text = |value: &str| (!value.is_empty()).then(|| value.to_owned());
    let [comm, protocol, netns, namespace, pod] =
        ["comm", "protocol", "netns", "namespace", "pod"].map(|name| text(case.label(name)));
    let reading = reader.as_ref().filter(|reader| reader.is_known).map(|reader| reader.threads[0].pid);
    let pid = reading.or(case.holder().map(|socket| socket.pid)).filter(|&pid| pid != 0);
    Victim {
        comm,
        pid,
        protocol,
        port: case.label("port").parse().ok(),
        netns,
        interface: text(case.interface()),
        namespace,
        pod,
    }
}

/// `dnsmasq (udp :53, pod kube-system/dns-7c9)`.
fn name_of(case: &Case) -> String {
    let place = match (case.label("pod"), case.label("netns")) {
        ("", "" | "host") => None,
        ("", netns) => Some(format!("netns {netns}")),
        (pod, _) => Some(format!("pod {}/{pod}", case.label("namespace"))),
    };
    let socket = match (case.label("protocol"), case.label("port")) {
        ("", _) => None,
        (protocol, "") => Some(protocol.to_owned()),
        (protocol, port) => Some(format!("{protocol} :{port}")),
    };
    let name = match (case.label("comm"), &socket, case.interface(), &place) {
        ("", Some(_), ..) => "A socket",
        ("", None, "", None) => "The node",
        ("", None, "", Some(_)) => "The network stack",
        ("", None, interface, _) => interface,
        (comm, ..) => comm,
    };
    match socket.into_iter().chain(place).collect::<Vec<_>>().join(", ") {
        details if details.is_empty() => name.to_owned(),
        details => format!("{name} ({details})"),
    }
}

/// The kernel's own word on the loss.
fn where_dropped(case: &Case, stacks: &Stacks) -> Evidence {
    let mut reasons: Vec<_> = case.reasons.iter().collect();
    reasons.sort_by_key(|&(_, packets)| Reverse(packets));
    let text = match &reasons[..] {
        [(only, _)] => format!("The drop reason is {only}."),
        all => format!(
            "The drop reasons are {}.",
            list(all.iter().map(|(name, packets)| format!("{name} ({})", number(**packets))))
        ),
    };
    let victim = case
        .key
        .labels
        .iter()
        .filter(|(name, _)| *name != "reason")
        .map(|(name, value)| (name, vec![value.to_owned()]));
    let wanted: Vec<_> = victim.chain([("reason", case.reasons.keys().cloned().collect())]).collect();
    let drops = stacks.select(DROPS, &wanted);
    let taken = drops.paths(|sample| sample.stack.frames().iter().any(|frame| frame.is_kernel()));
    // The kernel's stack is the point only while the cause is not known, and a reader can follow the link to it.
    let profile = drops.samples.first().and_then(|any| drops.evidence(String::new(), any).profile);
    match taken.first().filter(|_| case.key.kind == super::case::Kind::Other) {
        Some(path) => drops.evidence(text, path.sample),
        None => Evidence { profile, ..Evidence::new(text) },
    }
}
