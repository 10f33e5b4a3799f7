//! Labels a drop's stack with its reason and its victim, in place of the task that it interrupted.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pilotlight_bpf::drops::{SiteDirectory, SiteKey};

use super::{
    PROFILE,
    classify::{Cause, Classes},
    read::sites::SiteResolver,
};
use crate::{
    collect::{
        Context,
        stacks::{Describe, Occurrence, Source, Trigger},
    },
    model::{Clock, Labels, Workload},
};

/// The source of one program's stacks.
pub struct DropStacks {
    source: Source,
    labeller: Arc<StackLabeller>,
}

/// It runs on the thread that names stacks.
struct StackLabeller {
    resolver: Arc<SiteResolver>,
    clock: Arc<dyn Clock>,
    classes: Mutex<Classes>,
    /// Set once the program is loaded, which is after its stacks have been given a source.
    directory: OnceLock<SiteDirectory>,
}

impl DropStacks {
    pub fn register(context: &Context, resolver: Arc<SiteResolver>) -> Self {
        let clock = context.host.clock.clone();
        let labeller = Arc::new(StackLabeller {
            resolver,
            clock,
            classes: Mutex::default(),
            directory: OnceLock::new(),
        });
        let own = labeller.clone();
        let describe: Describe = Box::new(move |drop, labels| own.describe(drop, labels));
        Self { source: context.stacks.register(PROFILE, Trigger::Event, Some(describe)), labeller }
    }

    /// The number that the program puts on its stacks.
    pub fn id(&self) -> u32 {
        self.source.id()
    }

    pub fn set_directory(&self, directory: SiteDirectory) {
        self.labeller.directory.get_or_init(|| directory);
    }

    pub fn set_classes(&self, classes: &Classes) {
        self.labeller.classes.lock().clone_from(classes);
    }
}

impl StackLabeller {
    fn describe(&self, occurrence: &Occurrence, labels: &mut Labels) {
        let Some(directory) = self.directory.get() else { return };
        let age = self.clock.wall().duration_since(occurrence.time).unwrap_or_default();
        let dropped = self.clock.now().saturating_sub(age.as_nanos() as u64);
        let key = SiteKey::of_stack(occurrence.detail);
        let names = directory.names(&key);
        let site = self.resolver.site(&key, &names, dropped);
        let (_, victim) = self.resolver.victim(&key, &names, dropped).unwrap_or_default();
        let cause = Cause::new(&site.reason, &site.function, site.direction, &self.classes.lock());
        *labels = stack_labels(&cause, &victim, labels);
    }
}

/// The labels of a drop's stack, given those of the work that it `interrupted`.
pub fn stack_labels(cause: &Cause, victim: &Workload, interrupted: &Labels) -> Labels {
    let mut labels = victim.labels(if victim.pod.is_empty() { "kernel" } else { &victim.pod });
    labels.extend([
        ("node", interrupted.get("node")),
        ("context", interrupted.get("context")),
        // The root of a flame graph.
        ("comm", &format!("[{}]", cause.reason)),
        ("reason", &cause.reason),
        ("class", cause.class.name()),
        ("direction", cause.direction.name()),
    ]);
    labels
}
