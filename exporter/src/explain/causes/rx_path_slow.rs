//! The kernel's work on each received packet took too long.

use super::{Account, Cause, Inquest, reader_starved};
use crate::{
    explain::{
        case::Kind,
        reader::share,
        stacks::{has, leaf},
        words::{duration, number, percent},
    },
    model::{Evidence, Sample},
};

pub const CAUSE: Cause = Cause { name: "rx_path_slow", holds, tell };

/// A plain path takes one to three microseconds. From the first figure on, a function that takes half the time is
/// to blame; from the second, the path is slow whatever is in it.
const SLOW_NANOSECONDS: u64 = 5_000;
const VERY_SLOW_NANOSECONDS: u64 = 20_000;
const FEWEST_SAMPLES: u64 = 10;

/// Work that is configured, and so can be made cheaper: how its functions begin, what it is, and how.
const WORK: [(&str, &str, &str); 6] = [
    (
        "nft_do_chain ipt_do_table ip6t_do_table ebt_do_table",
        "netfilter's rules",
        "Replace long lists of rules with sets or maps, or use kube-proxy's nftables mode.",
    ),
    (
        "nf_conntrack_in nf_nat_",
        "conntrack and NAT",
        "Raise net.netfilter.nf_conntrack_buckets, or use notrack for heavy flows.",
    ),
    (
        "tcf_classify bpf_prog_ sk_filter_trim_cap",
        "a tc filter or a BPF program",
        "Make that filter or program cheaper, or remove it.",
    ),
    ("packet_rcv tpacket_rcv", "a packet capture", "End the capture, or give it a narrow filter."),
    (
        "xfrm_input",
        "IPsec",
        "Use a cipher that the CPU accelerates, or spread the traffic over more tunnels.",
    ),
    (
        "native_queued_spin_lock_slowpath queued_spin_lock_slowpath",
        "waiting for a lock",
        "Give each CPU its own queue or socket (SO_REUSEPORT).",
    ),
];

/// The innermost function that is such work, and its row. pilotlight's own hooks are not.
fn work_in(sample: &Sample) -> Option<(&str, usize)> {
    let row = |name: &str| {
        WORK.iter().position(|(starts, ..)| starts.split(' ').any(|start| name.starts_with(start)))
    };
    let mut functions = sample.stack.functions_from_root().rev().map(|(_, line)| &*line.function);
    functions
        .find_map(|name| Some((name, row(name)?)))
        .filter(|_| !has(sample, |name| name.starts_with("bpf_trace_run")))
}

/// The row that has half of the receive path's samples, and its share.
fn most_work(inquest: &Inquest) -> Option<(usize, f64)> {
    let samples = inquest.stacks.receiving();
    let of_row = |row| {
        samples
            .samples
            .iter()
            .filter(|own| work_in(own).is_some_and(|(_, own)| own == row))
            .map(|own| own.count)
            .sum()
    };
    let mut shares = (0..WORK.len()).map(|row| (row, share(of_row(row), samples.count())));
    shares.find(|&(_, share)| share >= 0.5 && samples.count() >= FEWEST_SAMPLES)
}

fn holds(inquest: &Inquest) -> bool {
    let Some(busiest) = inquest.case.receiving.busiest() else { return false };
    let is_in_the_way = match inquest.case.key.kind {
        // It may be busy only for the moments of a burst.
        Kind::Backlog => busiest.busy >= 0.1,
        Kind::NicRing => busiest.busy >= 0.5,
        _ => inquest.reader_was(|reader| reader.displaced.is_some()) && reader_starved::holds(inquest),
    };
    // Stacks that show nothing unusual leave an overloaded CPU to the next cause.
    let is_unexplained = || {
        inquest.stacks.receiving().count() < FEWEST_SAMPLES || (busiest.of_all < 0.8 && busiest.busy >= 0.5)
    };
    is_in_the_way
        && busiest.nanoseconds_per_packet >= SLOW_NANOSECONDS
        && (most_work(inquest).is_some()
            || (busiest.nanoseconds_per_packet >= VERY_SLOW_NANOSECONDS && is_unexplained()))
}

/// Where the receive path spent most of its time.
pub fn hottest(inquest: &Inquest, row: Option<usize>) -> Evidence {
    let samples = inquest.stacks.receiving();
    let blame = |sample: &Sample| match row {
        Some(row) => work_in(sample).filter(|&(_, own)| own == row).map(|(name, _)| name.to_owned()),
        None => leaf(sample),
    };
    let Some((name, count, sample)) = samples.hottest(blame) else {
        return Evidence::new(
            "No CPU sample of the receive path was taken. With a target filter, only those that interrupt a target are.",
        );
    };
    let text = format!(
        "{} of the receive path's {} CPU samples were in {name}, most often at this stack.",
        number(count),
        number(samples.count())
    );
    samples.evidence(text, sample).with("function", name).with("samples", count)
}

fn tell(inquest: &Inquest) -> Account {
    let (receiving, work) = (&inquest.case.receiving, most_work(inquest));
    let each = duration(receiving.busiest().map_or(0, |busiest| busiest.nanoseconds_per_packet));
    let place =
        work.map(|(row, share)| format!(", {} of it in {}", percent(share), WORK[row].1)).unwrap_or_default();
    let otherwise = "Find the slow function in the softirq's CPU profile. Long lists of firewall rules are the usual cause.";
    let evidence = [hottest(inquest, work.map(|(row, _)| row))].into_iter().chain(receiving.evidence());
    Account {
        why: format!("The kernel took {each} to receive each packet{place}, and fell behind."),
        evidence: evidence.chain(inquest.reader.iter().flat_map(|reader| reader.evidence())).collect(),
        fix: work.map_or(otherwise, |(row, _)| WORK[row].2).into(),
    }
}
