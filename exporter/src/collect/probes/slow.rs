//! The source of a probe's slow stacks, and the exemplars that lead to them.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use crate::{
    collect::stacks::{Occurrence, Source, Stacks, Trigger},
    model::{Exemplar, Labels},
};

/// A probe shows this many of its latest slow calls.
pub const MAX_EXEMPLARS: usize = 16;
/// Prometheus refuses an exemplar whose labels have more characters than this.
const MAX_LABEL_CHARACTERS: usize = 128;

/// The slow calls of one probe.
pub struct SlowCalls {
    pub source: Source,
    /// The latest, each with its slot, on their way from the thread that names stacks.
    latest: Arc<Mutex<VecDeque<(u32, Exemplar)>>>,
}

impl SlowCalls {
    /// Routes the stacks of `probe` into the slow profile.
    pub fn register(stacks: &Stacks, probe: &str) -> Self {
        let latest = Arc::new(Mutex::new(VecDeque::new()));
        let (probe, kept) = (probe.to_owned(), Arc::clone(&latest));
        let describe = move |call: &Occurrence, labels: &mut Labels| {
            labels.set("probe", &probe);
            // The bounds of the heat map's rows, which are also those of the classic histogram.
            labels.set("duration_le", call.duration.as_secs_f64().log2().ceil().exp2().to_string());
            let mut kept = kept.lock();
            if kept.len() == MAX_EXEMPLARS {
                kept.pop_front();
            }
            kept.push_back((call.detail[0] as u32, exemplar(&probe, call)));
        };
        Self { source: stacks.register(super::PROFILE, Trigger::Return, Some(Box::new(describe))), latest }
    }

    /// The latest slow calls since this was last asked, the newest last, each with its slot.
    pub fn take_exemplars(&self) -> VecDeque<(u32, Exemplar)> {
        std::mem::take(&mut self.latest.lock())
    }
}

/// Its labels are the parameters with which `/debug/pprof/slow` shows the call's stack. That may
/// lie in the window after the call's, if it was still in the ring as the window closed.
fn exemplar(probe: &str, call: &Occurrence) -> Exemplar {
    let end = call.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO).as_secs();
    let mut labels = Labels::from([("from", end.to_string()), ("until", (end + 2).to_string())]);
    let used: usize = labels.iter().map(|(name, value)| name.len() + value.len()).sum();
    if used + "probe".len() + probe.chars().count() <= MAX_LABEL_CHARACTERS {
        labels.set("probe", probe);
    }
    Exemplar { labels, seconds: call.duration.as_secs_f64(), time: call.time }
}
