//! The reader slept on something else than its socket.

use super::{Account, Cause, Inquest, reader_throttled, without_stack};
use crate::{
    explain::{
        reader::{MOSTLY, Reader, share},
        stacks::{LONGEST, Path, Selection, WAITS, culprit, has, is_of_go},
        words::duration,
    },
    model::{Evidence, Sample},
};

pub const CAUSE: Cause = Cause { name: "reader_blocked", holds, tell };

/// Parts of the names of the functions in which a reader waits for its socket when all is well.
const AT_REST: [&str; 7] =
    ["udp_recvmsg", "udpv6_recvmsg", "inet_csk_accept", "epoll_", "ep_poll", "sys_poll", "sys_select"];
/// The most stacks that are shown if the reader is not known.
const MAX_SUSPECTS: usize = 3;

/// A Go program that still reads may do so on threads that have not been seen yet.
fn holds(inquest: &Inquest) -> bool {
    inquest.reader_was(|reader| {
        reader.share(|times| times.sleeping + times.io) >= MOSTLY
            && reader.stood_full()
            && !reader.could_be_one_busy_task()
            && !(reader.kept_reading()
                && reader.others_were_busy()
                && inquest.stacks.show_go(&reader.socket.threads.iter().collect::<Vec<_>>()))
    })
}

/// The time that the stacks of its sleeps should add up to.
fn blocked(reader: &Reader) -> u64 {
    (reader.times.sleeping + reader.times.io).min(reader.queue.pressed).min(LONGEST.as_nanos() as u64)
}

fn is_at_rest(sample: &Sample) -> bool {
    has(sample, |name| AT_REST.iter().any(|part| name.contains(part)))
}

/// The stacks of its sleeps, the likeliest first. Between two bursts a reader also sleeps at its socket, so a wait
/// for input is to blame only if it accounts for most of the time.
fn suspects<'a>(reader: &Reader, waits: &'a Selection) -> Vec<Path<'a>> {
    let blocked = blocked(reader);
    let mut paths = waits.paths(|sample| ["sleep", "io"].contains(&sample.labels.get("state")));
    paths.retain(|path| !is_at_rest(path.sample) || share(path.value, blocked) >= MOSTLY);
    paths.sort_by_key(|path| match (path.value >= blocked / 5, is_at_rest(path.sample)) {
        (true, false) => (0, u64::from(!reader.is_known && !path.sample.labels.get("idle").is_empty())),
        (true, true) => (1, path.value.abs_diff(blocked)),
        (false, _) => (2, 0),
    });
    paths.truncate(if reader.is_known { 1 } else { MAX_SUSPECTS });
    paths
}

fn tell(inquest: &Inquest) -> Account {
    inquest.about_reader(|reader| {
        let (waits, duty) = (inquest.stacks.of_threads(WAITS, &reader.threads), reader.duty());
        let (suspects, is_io) = (suspects(reader, &waits), reader.times.io > reader.times.sleeping);
        let shown = |path: &Path| {
            let (comm, time) = (path.sample.labels.get("comm"), duration(path.value));
            let text = match reader.threads.len() {
                1 => format!("Thread {comm} slept at this stack for {time}."),
                _ => format!("Threads named {comm} slept at this stack for {time} in all."),
            };
            waits.evidence(text, path.sample).with("seconds", (path.value / 1_000_000) as f64 / 1e3)
        };
        let mut evidence: Vec<_> = suspects.iter().map(shown).collect();
        if evidence.is_empty() {
            evidence.push(without_stack(reader, "its sleeps were shorter than offcpu.min or over too soon, or the budget had no room for them"));
        }
        // The little that was profiled of many short sleeps need not be typical of them.
        let is_minor = |path: &Path| share(path.value, blocked(reader)) < 0.1;
        if suspects.first().is_some_and(is_minor) {
            evidence.push(Evidence::new("That is little of its sleep. The rest has no stack, as with sleeps shorter than offcpu.min."));
        }
        evidence.extend(reader.quota().map(reader_throttled::evidence));
        let place = suspects.first().filter(|path| reader.is_known && !is_minor(path)).and_then(|path| culprit(path.sample));
        let is_in_scheduler = suspects.first().is_some_and(|path| is_of_go(path.sample))
            && place.as_ref().is_none_or(|name| name.starts_with("runtime."));
        if is_in_scheduler {
            evidence.push(Evidence::new("A goroutine that waits leaves its thread, so only Go's own block profile shows what it waited for."));
        }
        let place = place.filter(|_| !is_in_scheduler);
        let (place, state) = (place.map(|name| format!(" in {name}")).unwrap_or_default(), if is_io { "waited for I/O" } else { "slept" });
        let awaits_input = reader.is_known && suspects.first().is_some_and(|path| is_at_rest(path.sample));
        let fix = match is_io {
            false if awaits_input => "It waited for other input. Make it poll this socket too, or do that other work in another thread.",
            true => "Take the I/O out of the thread that reads, or make the disk faster.",
            false => "Shorten that wait, or take it out of the thread that reads. If it is a lock, find who holds it.",
        };
        Account { why: format!("It {state}{place} while its queue was full, and did not {duty} in time."), evidence, fix: fix.into() }
    })
}
