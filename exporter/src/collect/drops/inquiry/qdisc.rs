//! The qdisc that drops an interface's packets, and its limit.

use anyhow::{Context, Result};
use netlink_packet_core::{Emitable, NlasIterator, parse_u32};
use netlink_packet_route::tc::{TcHandle, TcHeader, TcStats};

use crate::{
    collect::drops::read::netlink::Netlink,
    model::{Qdisc, text::printable},
};

/// Attributes and sizes from the kernel's `pkt_sched.h`.
const TBF_PARAMETERS: u16 = 1;
const TBF_RATE64: u16 = 4;
const TICK_SECONDS: f64 = 64e-9;
const FQ_LIMIT: u16 = 1;
const CODEL_LIMIT: u16 = 2;

/// The qdisc with the most drops. A parent counts its children's too, so a child comes first if it has a limit.
pub fn of(route: &Netlink, interface: &str) -> Result<Qdisc> {
    let index = rustix::net::netdevice::name_to_index(route, interface)?;
    let all = route.dump(libc::RTM_GETQDISC, &TcHeader::default(), parse)?;
    let own = all.into_iter().filter(|(header, ..)| header.index as u32 == index);
    let has_limit = |qdisc: &Qdisc| qdisc.limit_bytes.or(qdisc.limit_packets).is_some();
    let most = own.max_by_key(|(header, drops, qdisc)| {
        (*drops > 0 && qdisc.kind != "mq", has_limit(qdisc), *drops, header.parent != TcHandle::ROOT)
    });
    Ok(most.context("the interface has no qdisc")?.2)
}

fn parse(message: &[u8]) -> Result<(TcHeader, u32, Qdisc)> {
    let (header, mut drops, mut qdisc) = (TcHeader::parse(message)?, 0, Qdisc::default());
    for attribute in NlasIterator::new(&message[header.buffer_len()..]) {
        let attribute = attribute?;
        match attribute.kind() {
            libc::TCA_KIND => qdisc.kind = printable(attribute.value()),
            libc::TCA_OPTIONS => read_options(&mut qdisc, attribute.value()),
            libc::TCA_STATS => {
                let statistics = TcStats::parse(attribute.value())?;
                drops = statistics.drops;
                (qdisc.queued_packets, qdisc.queued_bytes) = (statistics.qlen, statistics.backlog);
            }
            _ => {}
        }
    }
    Ok((header, drops, qdisc))
}

/// The kernel sends the kind first. Each kind lays its options out in its own way.
fn read_options(qdisc: &mut Qdisc, options: &[u8]) {
    let word = |bytes: &[u8], index: usize| parse_u32(bytes.get(4 * index..4 * index + 4)?).ok();
    let nested = |kind: u16| {
        let found = NlasIterator::new(options).flatten().find(|attribute| attribute.kind() == kind);
        found.map(|attribute| attribute.value().to_vec()).unwrap_or_default()
    };
    match &*qdisc.kind {
        "pfifo" | "pfifo_head_drop" => qdisc.limit_packets = word(options, 0),
        "bfifo" => qdisc.limit_bytes = word(options, 0),
        "sfq" => qdisc.limit_packets = word(options, 2),
        "fq" => qdisc.limit_packets = word(&nested(FQ_LIMIT), 0),
        "codel" | "fq_codel" => qdisc.limit_packets = word(&nested(CODEL_LIMIT), 0),
        "netem" => {
            qdisc.limit_packets = word(options, 1);
            qdisc.random_loss = f64::from(word(options, 2).unwrap_or(0)) / f64::from(u32::MAX);
        }
        "tbf" => {
            let (parameters, wide) = (nested(TBF_PARAMETERS), nested(TBF_RATE64).try_into().ok());
            qdisc.limit_bytes = word(&parameters, 6);
            qdisc.bytes_per_second = wide.map(u64::from_ne_bytes).or(word(&parameters, 2).map(u64::from));
            let seconds = word(&parameters, 7).map(|ticks| f64::from(ticks) * TICK_SECONDS);
            qdisc.burst_bytes =
                seconds.zip(qdisc.bytes_per_second).map(|(time, rate)| (time * rate as f64).round() as u64);
        }
        _ => {}
    }
}
