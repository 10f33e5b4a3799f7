//! The programs that send stacks, and what each one's stacks stand for.

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use pilotlight_bpf::raw_sample::Origin;
use rustc_hash::FxHashMap;

use crate::model::{Labels, ProfileKind, Stack, StackPool};

/// What makes a program take a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// A timer with this period. The stack stands for that much CPU time.
    Timer(Duration),
    /// The return of a call. The stack stands for the call's duration.
    Return,
    /// The end of a wait, or a look at one in progress.
    Wait,
    /// Any other hook. The stack stands for a number of occurrences.
    Event,
}

/// What a BPF program said of one stack, in its `struct stack_cause`.
#[derive(Clone, Copy, Debug)]
pub struct Occurrence {
    pub time: SystemTime,
    pub duration: Duration,
    pub detail: [u64; 3],
}

/// Adds a source's labels to those of the running task (`comm`, `context`, `service_name`, `pod`...).
pub type Describe = Box<dyn Fn(&Occurrence, &mut Labels) + Send + Sync>;

/// The pool for a stack, by its `detail`. The source counts its occurrences itself, and labels them.
pub type FindPool = Box<dyn Fn([u64; 3]) -> Arc<StackPool> + Send + Sync>;

/// A stack with its names, and the labels of its task.
pub struct Named<'a> {
    pub origin: &'a Origin,
    pub stack: Stack,
    pub labels: Arc<Labels>,
}

/// Takes the stacks of a source that records them itself.
pub type Receive = Box<dyn Fn(Named<'_>) + Send + Sync>;

/// Where a source's stacks go.
pub(super) enum Route {
    Profile(ProfileKind, Option<Describe>),
    Pool(FindPool),
    Owner(Receive),
}

/// A registered source of stacks. Once it is dropped, only those that it has sent already are kept.
pub struct Source {
    id: u32,
    _wanted: Arc<()>,
}

impl Source {
    /// The number for `stack_cause.source`. It is never 0.
    pub fn id(&self) -> u32 {
        self.id
    }
}

pub(super) struct Registered {
    pub trigger: Trigger,
    pub route: Route,
    wanted: Weak<()>,
    /// When its [`Source`] was found to be dropped.
    dropped: OnceLock<u64>,
}

#[derive(Default)]
pub(super) struct Sources {
    last_id: AtomicU32,
    by_id: Mutex<FxHashMap<u32, Arc<Registered>>>,
}

impl Sources {
    pub fn register(&self, trigger: Trigger, route: Route) -> Source {
        let (id, wanted) = (self.last_id.fetch_add(1, Relaxed) + 1, Arc::new(()));
        let registered =
            Registered { trigger, route, wanted: Arc::downgrade(&wanted), dropped: OnceLock::new() };
        self.by_id.lock().insert(id, Arc::new(registered));
        Source { id, _wanted: wanted }
    }

    pub fn get(&self, id: u32) -> Option<Arc<Registered>> {
        self.by_id.lock().get(&id).cloned()
    }

    /// Forgets the sources that were dropped before `recorded`, up to when all stacks are through.
    pub fn sweep(&self, recorded: u64, now: u64) {
        self.by_id.lock().retain(|_, source| {
            source.wanted.strong_count() > 0 || *source.dropped.get_or_init(|| now) >= recorded
        });
    }
}
