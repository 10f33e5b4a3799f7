//! Each process's executable mappings as they were at a sample's time, followed from the kernel's
//! records, so that a process that has ended or run another program is still unwound rightly.

use std::{
    cmp::Reverse,
    collections::VecDeque,
    sync::{Arc, OnceLock},
};

use pilotlight_bpf::process_log::{Change, Region};
use rustc_hash::FxHashMap;

use super::{
    Host,
    copied_code::{is_memory, is_of_file, with_neighbours},
    files::MappedFile,
};
use crate::{files::runs_short, model::SECOND};

/// Other threads may run on for a moment after the main one has ended.
const KEPT_AFTER_EXIT: u64 = SECOND;
/// A process that is forgotten is read from /proc again when it is next sampled.
const KEPT_UNSAMPLED: u64 = 120 * SECOND;
/// A file may have been unreadable only for a moment, as when its file system did not answer.
const RETRY_UNREADABLE: u64 = 60 * SECOND;
const MAX_MAPPINGS: usize = 4096;
/// About what a mapping, without its path, and a process take.
const MAPPING_BYTES: usize = 224;
const USUAL_HEADER_BYTES: usize = 16 << 10;

/// An executable mapping, and its file once a sample has needed it. Forks share it.
#[derive(Debug)]
pub struct Mapping {
    pub region: Region,
    /// For plain memory, the mapping of a file whose code it may be a copy of.
    pub beside: Option<Box<Region>>,
    pub file: OnceLock<MappedFile>,
}

impl Mapping {
    /// Usual headers are shared by many mappings, and left out.
    fn bytes(&self) -> usize {
        let headers = match self.file.get() {
            Some(MappedFile::File { binary, .. }) => binary.layout.bytes().saturating_sub(USUAL_HEADER_BYTES),
            _ => 0,
        };
        MAPPING_BYTES + self.region.path.len() + headers
    }
}

/// A part of a mapping that no later one has replaced.
#[derive(Clone, Debug)]
struct Span {
    start: u64,
    end: u64,
    mapping: Arc<Mapping>,
}

/// One run of one program.
#[derive(Debug)]
pub struct Process {
    /// Never used again, unlike a PID; exec gives a new one.
    pub serial: u64,
    /// 0 if unknown.
    pub parent: u32,
    /// Changes whenever a file is mapped, or is to be tried again.
    pub files_mapped: u32,
    /// Sorted. `None` until /proc is read, for a process that was not followed from its start.
    spans: Option<Arc<Vec<Span>>>,
    forget_at: u64,
    has_exited: bool,
}

impl Process {
    /// The executable mapping at `address`.
    pub fn mapping(&self, address: u64) -> Option<&Arc<Mapping>> {
        let spans = self.spans.as_ref()?;
        let span = spans.get(spans.partition_point(|span| span.end <= address))?;
        (span.start <= address).then_some(&span.mapping)
    }

    /// All executable mappings. One that a later one has cut in two comes twice.
    pub fn mappings(&self) -> impl Iterator<Item = &Arc<Mapping>> {
        self.spans.iter().flat_map(|spans| &**spans).map(|span| &span.mapping)
    }
}

/// The processes that have started or been sampled lately.
pub struct Processes {
    host: Host,
    known: FxHashMap<u32, Process>,
    /// Records that are read and not yet applied, in order of time.
    pending: VecDeque<(u64, Change)>,
    next_serial: u64,
    retry_at: u64,
    /// About what the mappings have grown by since the last sweep.
    grown: usize,
}

impl Processes {
    /// Knows no process yet.
    pub fn new(host: Host) -> Self {
        Self {
            host,
            known: FxHashMap::default(),
            pending: VecDeque::new(),
            next_serial: 0,
            retry_at: 0,
            grown: 0,
        }
    }

    /// Queues records, which may come from several CPUs in any order.
    pub fn expect(&mut self, changes: Vec<(u64, Change)>) {
        if !changes.is_empty() {
            self.pending.extend(changes);
            self.pending.make_contiguous().sort_by_key(|(time, _)| *time);
        }
    }

    /// Applies the records up to `time`.
    pub fn advance_to(&mut self, time: u64) {
        while self.pending.front().is_some_and(|(at, _)| *at <= time) {
            match self.pending.pop_front() {
                Some((at, Change::Fork { pid, parent })) => {
                    let spans = self.known.get(&parent).and_then(|parent| parent.spans.clone());
                    self.start(pid, parent, spans, at);
                }
                Some((at, Change::Exec { pid })) => {
                    let parent = self.known.get(&pid).map_or(0, |process| process.parent);
                    self.start(pid, parent, Some(Arc::default()), at);
                }
                Some((at, Change::Exit { pid })) => {
                    if let Some(process) = self.known.get_mut(&pid) {
                        (process.forget_at, process.has_exited) = (at + KEPT_AFTER_EXIT, true);
                    }
                }
                Some((_, Change::Map { pid, region })) => {
                    if let Some(Process { spans: Some(spans), files_mapped, .. }) = self.known.get_mut(&pid) {
                        self.grown += MAPPING_BYTES + region.path.len();
                        *files_mapped = files_mapped.wrapping_add((region.inode != 0).into());
                        insert(Arc::make_mut(spans), region, None);
                    }
                }
                Some((_, Change::Lost(_))) => self.invalidate_mappings(),
                Some((_, Change::KernelCode { .. })) | None => {}
            }
        }
    }

    /// Forgets all mappings, because records are missing. They are read from /proc as needed.
    pub fn invalidate_mappings(&mut self) {
        self.known.values_mut().for_each(|process| process.spans = None);
    }

    /// The process of a sample that thread `tid` gave at `time`.
    pub fn sampled(&mut self, pid: u32, tid: u32, time: u64) -> &Process {
        if self.known.get(&pid).is_none_or(|process| process.spans.is_none()) {
            let parent = self.known.get(&pid).map_or(0, |process| process.parent);
            // A fork that has since ended or run another program had its parent's mappings.
            let (own, is_in_doubt) = runs_short(|| self.read(pid, tid));
            let spans = own.or_else(|| {
                let parent = Some(parent).filter(|_| !is_in_doubt)?;
                let inherited = self.known.get(&parent).and_then(|parent| parent.spans.clone());
                inherited.or_else(|| self.adopt(parent, time))
            });
            self.grown +=
                spans.iter().flat_map(|spans| &**spans).map(|span| span.mapping.bytes()).sum::<usize>();
            let process =
                self.known.entry(pid).or_insert_with(|| Process::new(&mut self.next_serial, 0, None, time));
            (process.spans, process.files_mapped) = (spans, process.files_mapped.wrapping_add(1));
        }
        let process =
            self.known.entry(pid).or_insert_with(|| Process::new(&mut self.next_serial, 0, None, time));
        process.forget_at = time + if process.has_exited { KEPT_AFTER_EXIT } else { KEPT_UNSAMPLED };
        process
    }

    /// The serial number of the process that has this PID, unless it is forgotten.
    pub fn serial_of(&self, pid: u32) -> Option<u64> {
        Some(self.known.get(&pid)?.serial)
    }

    /// Whether a sweep cannot wait until it is due.
    pub fn is_crowded(&self, most_bytes: usize) -> bool {
        self.grown > most_bytes / 2
    }

    /// Forgets the processes that have ended or been idle, and more while they take over `most_bytes`.
    pub fn sweep(&mut self, now: u64, most_bytes: usize) {
        self.grown = 0;
        self.known.retain(|_, process| process.forget_at > now);
        if now >= self.retry_at {
            self.retry_at = now + RETRY_UNREADABLE;
            self.known.values_mut().for_each(Process::retry_unreadable);
        }
        if self.known.values().map(Process::bytes).sum::<usize>() > most_bytes {
            let mut by_age: Vec<_> =
                self.known.iter().map(|(&pid, process)| (process.forget_at, pid, process.bytes())).collect();
            by_age.sort_unstable();
            let mut kept = 0;
            for (_, pid, bytes) in by_age.into_iter().rev() {
                kept += bytes;
                if kept > most_bytes {
                    self.known.remove(&pid);
                }
            }
        }
        self.known.shrink_to(2 * self.known.len());
        self.pending.shrink_to(1024);
    }

    fn start(&mut self, pid: u32, parent: u32, spans: Option<Arc<Vec<Span>>>, time: u64) {
        // Tasks outside pilotlight's PID namespace all show as 0.
        if pid != 0 {
            self.known.insert(pid, Process::new(&mut self.next_serial, parent, spans, time));
        }
    }

    /// Reads a process that has not been sampled itself, so that its later forks need no reading.
    fn adopt(&mut self, pid: u32, time: u64) -> Option<Arc<Vec<Span>>> {
        let spans = self.read(pid, pid)?;
        let process =
            self.known.entry(pid).or_insert_with(|| Process::new(&mut self.next_serial, 0, None, time));
        process.spans = Some(spans);
        process.spans.clone()
    }

    /// The mappings in /proc, unless they belong to a program that began after the sample.
    fn read(&self, pid: u32, tid: u32) -> Option<Arc<Vec<Span>>> {
        let replaces = |change: &Change| matches!(change, Change::Exec { pid: own } | Change::Fork { pid: own, .. } if *own == pid);
        if pid == 0 || self.pending.iter().any(|(_, change)| replaces(change)) {
            return None;
        }
        let mut spans = Vec::new();
        let (lines, mut is_whole) = (self.host.maps(tid).or_else(|_| self.host.maps(pid)).ok()?, true);
        let lines = lines.map_while(|line| line.inspect_err(|_| is_whole = false).ok());
        for (region, beside) in with_neighbours(lines.filter_map(|line| parse_mapping(&line))) {
            insert(&mut spans, region, beside);
        }
        (is_whole && !spans.is_empty()).then(|| Arc::new(spans))
    }
}

impl Process {
    fn new(next_serial: &mut u64, parent: u32, spans: Option<Arc<Vec<Span>>>, time: u64) -> Self {
        *next_serial += 1;
        Self {
            serial: *next_serial,
            parent,
            files_mapped: 0,
            spans,
            forget_at: time + KEPT_UNSAMPLED,
            has_exited: false,
        }
    }

    fn retry_unreadable(&mut self) {
        let is_unreadable = |span: &Span| matches!(span.mapping.file.get(), Some(MappedFile::Unreadable(_)));
        for spans in self.spans.iter_mut().filter(|spans| spans.iter().any(is_unreadable)) {
            self.files_mapped = self.files_mapped.wrapping_add(1);
            for span in Arc::make_mut(spans).iter_mut().filter(|span| is_unreadable(span)) {
                span.mapping = Arc::new(Mapping {
                    region: span.mapping.region.clone(),
                    beside: None,
                    file: OnceLock::new(),
                });
            }
        }
    }

    fn bytes(&self) -> usize {
        let share = |spans: &Arc<Vec<Span>>| {
            spans.iter().map(|span| span.mapping.bytes()).sum::<usize>() / Arc::strong_count(spans)
        };
        MAPPING_BYTES + self.spans.as_ref().map_or(0, share)
    }
}

/// The kernel reports no unmapping, so a new mapping replaces whatever it overlaps.
fn insert(spans: &mut Vec<Span>, region: Region, beside: Option<Region>) {
    let (start, end) = (region.start, region.end);
    let overlap =
        spans.partition_point(|span| span.end <= start)..spans.partition_point(|span| span.start < end);
    let overlapped = spans.get(overlap.clone()).unwrap_or_default();
    // A JIT makes the same pages executable again and again.
    let is_known = |span: &Span| span.start <= start && end <= span.end && span.mapping.region.inode == 0;
    if start >= end || (region.inode == 0 && overlapped.first().is_some_and(is_known)) {
        return;
    }
    let before =
        overlapped.first().filter(|span| span.start < start).map(|span| Span { end: start, ..span.clone() });
    let after =
        overlapped.last().filter(|span| span.end > end).map(|span| Span { start: end, ..span.clone() });
    let of_file = |span: &Span| {
        let Mapping { region, beside, .. } = &*span.mapping;
        if is_of_file(region) { Some(region.clone().into()) } else { beside.clone() }
    };
    let beside =
        beside.map(Box::new).or_else(|| overlapped.iter().filter(|_| is_memory(&region)).find_map(of_file));
    let new = Span { start, end, mapping: Arc::new(Mapping { region, beside, file: OnceLock::new() }) };
    spans.splice(overlap, before.into_iter().chain([new]).chain(after));
    if spans.len() > MAX_MAPPINGS {
        thin_out(spans);
    }
}

/// Keeps a process within its bound by joining neighbouring JIT regions, and the gaps between them. If that is
/// not enough, the shortest mappings go.
fn thin_out(spans: &mut Vec<Span>) {
    let is_jit = |span: &Span| is_memory(&span.mapping.region) && span.mapping.beside.is_none();
    spans.dedup_by(|next, kept| {
        let joins = is_jit(next) && is_jit(kept);
        if joins {
            kept.end = next.end;
        }
        joins
    });
    let kept = MAX_MAPPINGS / 8 * 7;
    if spans.len() > kept {
        spans.sort_by_key(|span| Reverse(span.end - span.start));
        spans.truncate(kept);
        spans.sort_by_key(|span| span.start);
    }
}

/// A line of `/proc/PID/maps`, if it is of code.
pub fn parse_executable(line: &[u8]) -> Option<Region> {
    parse_mapping(line).and_then(|(region, is_executable)| is_executable.then_some(region))
}

/// Any such line, and whether it is of code: `start-end rwxp offset major:minor inode path`. `procfs` refuses the
/// whole file if one path is not UTF-8.
fn parse_mapping(line: &[u8]) -> Option<(Region, bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    let is_executable = field()?.contains('x');
    let (offset, (major, minor), inode) = (hex(field()?)?, field()?.split_once(':')?, field()?.parse().ok()?);
    let (device, path) =
        ((hex(major)? as u32, hex(minor)? as u32), fields.next().unwrap_or_default().trim_ascii_start());
    Some((
        Region { start: hex(start)?, end: hex(end)?, offset, device, inode, path: path.into() },
        is_executable,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, plan::Plan, value::Size};

    /// PIDs above the kernel's limit, which /proc never has.
    const PARENT: u32 = 5_000_000;
    const CHILD: u32 = 5_000_001;

    fn map(pid: u32, line: &str) -> Change {
        Change::Map { pid, region: parse_executable(line.as_bytes()).unwrap() }
    }

    fn path_at(processes: &mut Processes, pid: u32, time: u64, address: u64) -> Option<String> {
        processes.advance_to(time);
        let mapping = processes.sampled(pid, pid, time).mapping(address)?;
        Some(String::from_utf8_lossy(&mapping.region.path).into_owned())
    }

    #[test]
    fn a_sample_sees_the_program_that_ran_at_its_time() {
        let mut processes = Processes::new(Host::own());
        processes.expect(vec![
            (50, Change::Exec { pid: CHILD }),
            (51, map(CHILD, "1000-2000 r-xp 0 08:01 2   /bin/a b")),
            (60, Change::Exit { pid: CHILD }),
            (70, Change::Fork { pid: CHILD, parent: PARENT }),
            (10, Change::Exec { pid: PARENT }),
            (11, map(PARENT, "1000-2000 r-xp 0 08:01 1 /bin/sh")),
            (30, Change::Fork { pid: CHILD, parent: PARENT }),
        ]);
        let seen = [40, 55, 65, 75].map(|time| path_at(&mut processes, CHILD, time, 0x1800).unwrap());
        assert_eq!(seen, ["/bin/sh", "/bin/a b", "/bin/a b", "/bin/sh"]);
    }

    #[test]
    fn fifteen_hundred_small_programs_are_remembered_within_64_mib() {
        let mut config = Config::default();
        config.limits.memory = Size(64 << 20);
        let (mut processes, pids) = (Processes::new(Host::own()), PARENT..PARENT + 1500);
        for pid in pids.clone() {
            let line = |at| format!("{at}000-{at}800 r-xp 0 08:01 {at} /usr/lib/x86_64-linux-gnu/lib{at}.so");
            processes.expect(vec![(1, Change::Exec { pid })]);
            processes.expect((1..=5).map(|at| (1, map(pid, &line(at)))).collect());
            processes.advance_to(1);
        }
        // The resident code and the default config's BPF maps.
        processes.sweep(2, Plan::of(&config).shares(24 << 20).mappings);
        assert_eq!(pids.filter_map(|pid| path_at(&mut processes, pid, 3, 0x5000)).count(), 1500);
    }

    #[test]
    fn an_unreadable_file_is_tried_again_after_a_while() {
        let mut processes = Processes::new(Host::own());
        processes.expect(vec![
            (1, Change::Exec { pid: PARENT }),
            (2, map(PARENT, "1000-2000 r-xp 0 08:01 1 /gone")),
        ]);
        processes.advance_to(3);
        processes.sweep(3, usize::MAX);
        let mapping = processes.sampled(PARENT, PARENT, 3).mapping(0x1000).unwrap();
        mapping.file.get_or_init(|| {
            super::super::files::Files::new(Host::own()).identify(&mapping.region, Default::default())
        });
        let seen = [SECOND, 61 * SECOND].map(|time| {
            processes.sweep(time, usize::MAX);
            let process = processes.sampled(PARENT, PARENT, time);
            (process.mapping(0x1000).unwrap().file.get().is_some(), process.files_mapped)
        });
        assert_eq!(seen, [(true, 1), (false, 2)]);
    }

    #[test]
    fn a_later_mapping_replaces_only_what_it_overlaps() {
        let mut processes = Processes::new(Host::own());
        processes.expect(vec![
            (1, Change::Exec { pid: PARENT }),
            (2, map(PARENT, "1000-4000 r-xp 0 08:01 1 /old")),
            (3, map(PARENT, "2000-3000 r-xp 0 08:01 2 /new")),
        ]);
        let seen = [0xfff, 0x1fff, 0x2000, 0x3000, 0x4000]
            .map(|address| path_at(&mut processes, PARENT, 9, address));
        assert_eq!(
            seen.each_ref().map(Option::as_deref),
            [None, Some("/old"), Some("/new"), Some("/old"), None]
        );
    }
}
