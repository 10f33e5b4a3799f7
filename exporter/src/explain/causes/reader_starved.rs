//! The reader was ready to run, and others had its CPU.

use super::{Account, Cause, Inquest};
use crate::{
    explain::{
        reader::{MOSTLY, Reader},
        stacks::{CPU, culprit},
        words::{duration, percent},
    },
    model::{Evidence, Rival},
};

pub const CAUSE: Cause = Cause { name: "reader_starved", holds, tell };

/// If it ran about as long as it waited, the waiting is the cause only if that time would have been enough.
/// One that spends its quota in most periods would have run no longer on a free CPU.
pub fn holds(inquest: &Inquest) -> bool {
    inquest.reader_was(|reader| {
        let (waiting, ready) =
            (reader.share(|times| times.runqueue), reader.share(|times| times.runqueue + times.running));
        let would_have_kept_up = reader.demand().is_some_and(|demand| demand <= 0.95);
        (waiting >= MOSTLY || (waiting >= 0.25 && ready >= 0.8 && would_have_kept_up))
            && reader.quota().is_none_or(|quota| quota.throttled_periods * 2 < quota.periods)
    })
}

/// `stress (pid 4242, pod batch/job-1)`.
fn name_of(Rival { labels, pid, .. }: &Rival) -> String {
    let workload = match ["pod", "container", "unit"].map(|name| labels.get(name)) {
        ["", "", ""] => String::new(),
        ["", "", unit] => format!(", unit {unit}"),
        ["", container, _] => format!(", container {container}"),
        [pod, ..] => format!(", pod {}/{pod}", labels.get("namespace")),
    };
    format!("{} (pid {pid}{workload})", labels.get("comm"))
}

/// The programs that had a tenth as much of the reader's CPUs as it waited.
pub fn rivals(inquest: &Inquest, reader: &Reader) -> Vec<Evidence> {
    let waited = reader.times.runqueue.min(reader.queue.pressed);
    let evidence = |(rank, rival): (usize, &Rival)| {
        let (text, comm) = (
            format!("{} ran on the same CPUs for {}.", name_of(rival), duration(rival.running)),
            rival.labels.get("comm"),
        );
        let wanted: Vec<_> =
            rival.labels.iter().map(|(name, value)| (name, vec![value.to_owned()])).collect();
        let samples = if rank == 0 { inquest.stacks.select(CPU, &wanted) } else { Default::default() };
        let hottest = samples.hottest(culprit).map(|(.., sample)| samples.evidence(text.clone(), sample));
        hottest
            .unwrap_or(Evidence::new(text))
            .with("comm", comm)
            .with("pid", rival.pid)
            .with("seconds", (rival.running / 1_000_000) as f64 / 1e3)
    };
    reader
        .socket
        .rivals
        .iter()
        .filter(|rival| rival.running >= waited / 10)
        .take(3)
        .enumerate()
        .map(evidence)
        .collect()
}

fn tell(inquest: &Inquest) -> Account {
    inquest.about_reader(|reader| {
        let (mut evidence, waited) = (rivals(inquest, reader), percent(reader.share(|times| times.runqueue)));
        let most = reader.socket.rivals.first().filter(|rival| rival.running >= reader.times.runqueue.min(reader.queue.pressed) / 3);
        let (rival, fix) = match (reader.displaced, most) {
            (Some(_), _) => {
                evidence.splice(..0, inquest.case.receiving.evidence());
                (", which was busy receiving packets".to_owned(), "Move it, or the NIC's interrupts, to another CPU.")
            }
            (None, Some(rival)) => (
                format!(", mostly behind {}", name_of(rival)),
                "Give it a larger CPU request or weight, or limit or move what competes with it.",
            ),
            (None, None) => (
                String::new(),
                "Give it a larger CPU request or weight. No one program had its CPU, so look for many short-lived ones, and for steal time.",
            ),
        };
        Account { why: format!("It spent {waited} of the time waiting for a CPU{rival}."), evidence, fix: fix.into() }
    })
}
