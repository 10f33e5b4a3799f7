//! The stacks that go with a case.

use std::{
    cell::OnceCell,
    cmp::Reverse,
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use super::case::Case;
use crate::{
    model::{Evidence, Frame, Labels, Line, ModuleKind, ProfileLink, Sample, ThreadWatch},
    record::History,
};

/// The routes of the profiles that findings draw on.
pub const CPU: &str = "profile";
pub const WAITS: &str = "offcpu";
pub const DROPS: &str = "drops";
/// Of a long case, the stacks of this much of its end are read.
pub const LONGEST: Duration = Duration::from_secs(60);
/// A longer stack is shown without the frames after its first few, and a longer name without its end.
const MAX_FRAMES: usize = 48;
const ROOT_FRAMES: usize = 8;
const MAX_NAME_CHARS: usize = 160;
/// How the files of the code begin that a program waits in, and seldom is to blame.
const LIBRARIES: [&str; 6] = ["libc.", "libc-", "libpthread", "ld-", "libstdc++", "[vdso]"];
/// The same for the functions of Go's, Rust's and Java's standard libraries, which have no file of their own.
const BUILT_IN: [&str; 11] = [
    "runtime.",
    "internal/",
    "syscall.",
    "sync.",
    "os.",
    "std::",
    "core::",
    "<std::",
    "java.",
    "jdk.",
    "sun.",
];
/// The functions below which packets are received.
const RECEIVING: [&str; 4] = ["net_rx_action", "__napi_poll", "process_backlog", "napi_threaded_poll"];

/// Reads the profiles of a case's time when they are asked for.
pub struct Stacks<'a> {
    source: Option<(&'a History, (SystemTime, SystemTime), usize)>,
    receiving: OnceCell<Selection>,
}

/// Some stacks of one profile.
#[derive(Default)]
pub struct Selection {
    pub samples: Vec<Sample>,
    link: Option<ProfileLink>,
}

/// The samples that have the same functions.
pub struct Path<'a> {
    pub sample: &'a Sample,
    pub count: u64,
    pub value: u64,
}

impl<'a> Stacks<'a> {
    pub fn of(case: &Case, history: &'a History, room: usize) -> Self {
        let until = case.watched_until.unwrap_or(case.until);
        let from = case.from.max(until.checked_sub(LONGEST).unwrap_or(case.from));
        Self { source: Some((history, (from, until), room)), receiving: OnceCell::new() }
    }

    /// For judging a case quickly, by its figures alone.
    pub fn none() -> Self {
        Self { source: None, receiving: OnceCell::new() }
    }

    /// The stacks at a route that have these labels, each with one of its values.
    pub fn select(&self, route: &str, wanted: &[(&str, Vec<String>)]) -> Selection {
        let Some((history, range, room)) = self.source else { return Selection::default() };
        let Some(kind) = history.kinds().into_iter().find(|kind| kind.route == route) else {
            return Selection::default();
        };
        let keep = |labels: &Labels| {
            wanted.iter().all(|(name, values)| values.iter().any(|own| own == labels.get(name)))
        };
        let condition = |(name, values): &(&str, Vec<String>)| match &values[..] {
            [only] => format!("{name}={}", serde_json::Value::from(&**only)),
            _ => format!("{name}=~\"{}\"", values.join("|")),
        };
        let selector = format!("{{{}}}", wanted.iter().map(condition).collect::<Vec<_>>().join(", "));
        let samples = history.profile(kind, range, room, |labels| keep(labels)).samples;
        Selection { samples, link: Some(ProfileLink { route: route.to_owned(), selector }) }
    }

    /// Those of some threads.
    pub fn of_threads(&self, route: &str, threads: &[&ThreadWatch]) -> Selection {
        self.select(route, &[("tid", threads.iter().map(|own| own.tid.to_string()).collect())])
    }

    /// The CPU samples that were taken while packets were received.
    pub fn receiving(&self) -> &Selection {
        self.receiving.get_or_init(|| {
            let mut all = self.select(CPU, &[("context", vec!["softirq".into()])]);
            all.samples
                .retain(|sample| has(sample, |name| RECEIVING.iter().any(|start| name.starts_with(start))));
            all
        })
    }

    /// Whether these are threads of a Go program.
    pub fn show_go(&self, threads: &[&ThreadWatch]) -> bool {
        self.of_threads(CPU, threads).samples.iter().any(is_of_go)
    }
}

/// Whether a stack has a function of Go's runtime.
pub fn is_of_go(sample: &Sample) -> bool {
    has(sample, |name| name.starts_with("runtime."))
}

/// Whether a stack has such a function.
pub fn has(sample: &Sample, is_wanted: impl Fn(&str) -> bool) -> bool {
    sample.stack.functions_from_root().any(|(_, line)| is_wanted(&line.function))
}

impl Selection {
    /// The count of all samples.
    pub fn count(&self) -> u64 {
        self.samples.iter().map(|sample| sample.count).sum()
    }

    /// The distinct stacks among those that `is_wanted` accepts, the heaviest first.
    pub fn paths(&self, is_wanted: impl Fn(&Sample) -> bool) -> Vec<Path<'_>> {
        let mut paths = BTreeMap::<Vec<&str>, Path>::new();
        for sample in self.samples.iter().filter(|sample| is_wanted(sample)) {
            let names = sample.stack.functions_from_root().map(|(_, line)| &*line.function).collect();
            let path = paths.entry(names).or_insert(Path { sample, count: 0, value: 0 });
            (path.count, path.value) = (path.count + sample.count, path.value + sample.value);
        }
        let mut paths: Vec<_> = paths.into_values().collect();
        paths.sort_by_key(|path| Reverse(path.value));
        paths
    }

    /// The function for which `blame` gives most samples, their count, and the heaviest stack among them.
    pub fn hottest(&self, blame: impl Fn(&Sample) -> Option<String>) -> Option<(String, u64, &Sample)> {
        let mut functions = BTreeMap::<_, (u64, &Sample)>::new();
        for path in self.paths(|_| true) {
            if let Some(name) = blame(path.sample) {
                functions.entry(name).or_insert((0, path.sample)).0 += path.count;
            }
        }
        functions
            .into_iter()
            .map(|(name, (count, sample))| (name, count, sample))
            .max_by_key(|&(_, count, _)| count)
    }

    /// A sentence, with one of these stacks and the way to the others.
    pub fn evidence(&self, text: String, sample: &Sample) -> Evidence {
        let name = |(frame, line): (&Frame, &crate::model::Line)| {
            format!("{}{}", shortened(&line.function), if frame.is_kernel() { "_[k]" } else { "" })
        };
        let mut stack: Vec<_> = sample.stack.functions_from_root().map(name).collect();
        if stack.len() > MAX_FRAMES {
            stack.splice(ROOT_FRAMES..=stack.len() - MAX_FRAMES + ROOT_FRAMES, ["...".to_owned()]);
        }
        Evidence { stack, profile: self.link.clone(), ..Evidence::new(text) }
    }
}

fn shortened(name: &str) -> String {
    name.char_indices()
        .nth(MAX_NAME_CHARS)
        .map_or_else(|| name.to_owned(), |(end, _)| format!("{}...", &name[..end]))
}

/// The innermost function of a stack.
pub fn leaf(sample: &Sample) -> Option<String> {
    sample.stack.functions_from_root().next_back().map(|(_, line)| shortened(&line.function))
}

/// The innermost function of the program itself, if that has a name; else that of the library which it called.
pub fn culprit(sample: &Sample) -> Option<String> {
    let is_code = |frame: &Frame| matches!(frame.module.kind, ModuleKind::Native | ModuleKind::Jit);
    let in_user = || sample.stack.functions_from_root().rev().filter(|(frame, _)| is_code(frame));
    let begins = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let is_own = |(frame, line): &(&Frame, &Line)| {
        !begins(frame.module.name(), &LIBRARIES) && !begins(&line.function, &BUILT_IN)
    };
    let in_source = |(frame, line): &(&Frame, &Line)| frame.language().is_some() && line.file.is_some();
    let own = sample.stack.functions_from_root().rev().filter(in_source).chain(in_user()).find(is_own);
    let named = own.filter(|(frame, _)| frame.named).or_else(|| in_user().find(|(frame, _)| frame.named));
    named.or(own).map(|(_, line)| shortened(&line.function)).or_else(|| leaf(sample))
}
