//! Stacks, from the rings to the windows.

use std::time::{Duration, SystemTime};

use crate::model::{Labels, ProfileKind};

/// What a BPF program said of one stack, in its `struct stack_cause`.
#[derive(Clone, Copy, Debug)]
pub struct Occurrence {
    pub time: SystemTime,
    pub weight: u64,
    pub duration: Duration,
    pub detail: [u64; 3],
}

/// Adds a source's labels to those of the running task (`comm`, `context`, `service_name`, `pod`...).
/// It may also replace them, as for a drop, which belongs to its victim.
pub type Describe = Box<dyn Fn(&Occurrence, &mut Labels) + Send + Sync>;

/// A registered source of stacks. Once it is dropped, its stacks are no longer kept.
pub struct Source(u32);

impl Source {
    /// The number for `stack_cause.source`.
    pub fn id(&self) -> u32 {
        self.0
    }
}

/// The stack pipeline.
pub struct Stacks;

impl Stacks {
    /// Routes the stacks of a BPF program into the profile of `kind`.
    pub fn register(&self, _kind: ProfileKind, _describe: Describe) -> Source {
        Source(1)
    }
}
