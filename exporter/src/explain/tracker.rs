//! Keeps the list of incidents up to date as windows close.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, SystemTime},
};

use super::{HINDSIGHT, case::Case, cases::Cases, causes, finding};
use crate::{
    model::{Finding, Window, time::between, vitals},
    record::History,
};

/// An incident that has gone on for this long is judged anew only this often. Its count is always current.
const SETTLED: Duration = Duration::from_secs(60);
/// The most incidents that are put into words at one window. The others wait, the smallest longest.
const MAX_AT_ONCE: usize = 16;
const IDLE: Duration = Duration::from_secs(20);

/// The thread that records incidents.
pub struct Tracker {
    history: Arc<History>,
    is_stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

/// The cases that may still change, and what has been recorded of them.
#[derive(Default)]
pub(super) struct Incidents {
    cases: Cases,
    recorded: BTreeMap<String, Recorded>,
}

struct Recorded {
    /// The end of the window at which it was last put into words.
    at: SystemTime,
    is_counted: bool,
}

impl Tracker {
    /// Follows the windows from now on. `room` is the memory for stacks that are read from the disk.
    pub fn start(history: &Arc<History>, room: usize) -> io::Result<Self> {
        history.incidents(|list| causes::ALL.iter().for_each(|cause| list.count(cause.name, 0)));
        let (own, cursor, is_stopping) = (history.clone(), history.cursor(), Arc::<AtomicBool>::default());
        let stop = is_stopping.clone();
        let thread = vitals::spawn("incidents", move || {
            let mut incidents = Incidents::default();
            loop {
                let is_last = stop.load(Relaxed);
                vitals::expect_within(IDLE);
                while let Some(window) = cursor.peek() {
                    cursor.advance();
                    incidents.follow(&window, &own, room, is_last && cursor.behind() == 0);
                }
                if is_last {
                    return;
                }
                cursor.wait_unless(|| stop.load(Relaxed), IDLE);
            }
        })?;
        Ok(Self { history: history.clone(), is_stopping, thread })
    }

    /// Returns once the windows that are in the history have been followed.
    pub fn finish(self) {
        self.is_stopping.store(true, Relaxed);
        self.history.announce_change();
        let _ = self.thread.join();
    }
}

impl Incidents {
    /// Takes in the next window. With `is_last`, no incident waits for a later one.
    pub fn follow(&mut self, window: &Window, history: &History, room: usize, is_last: bool) {
        window.observations.iter().for_each(|observation| self.cases.add(observation, true));
        self.cases.settle(window.end);
        let (mut cases, _) = self.cases.clone().into_all();
        self.cases.forget_closed();
        cases.sort_by_key(|case| std::cmp::Reverse(case.packets));
        let (mut before, mut described, mut has_grown) = (std::mem::take(&mut self.recorded), 0, false);
        for case in &cases {
            let id = finding::id_of(case);
            let mut recorded = before.remove(&id);
            if described < MAX_AT_ONCE && is_due(case, recorded.as_ref(), window.end, is_last) {
                described += 1;
                recorded = record(case, recorded, window.end, history, room)
                    .or(Some(Recorded { at: window.end, is_counted: false }));
            } else if let Some(old) =
                history.incidents(|list| list.get(&id)).filter(|old| old.packets < case.packets)
            {
                has_grown = true;
                history.incidents(|list| list.put(finding::recounted(case, &old)));
            }
            self.recorded.extend(recorded.map(|recorded| (id, recorded)));
        }
        // A case that has turned out to be the sequel of an earlier one is in that one's incident.
        let is_inside = |own: &Finding, case: &Case| {
            own.id.ends_with(finding::id_of(case).rsplit('-').next().unwrap_or_default())
                && (case.from..case.until).contains(&own.from)
        };
        history.incidents(|list| {
            list.retain(|own| !before.contains_key(&own.id) || !cases.iter().any(|case| is_inside(own, case)))
        });
        if described > 0 || has_grown {
            history.announce_change();
        }
    }
}

fn is_due(case: &Case, recorded: Option<&Recorded>, now: SystemTime, is_last: bool) -> bool {
    let Some(&Recorded { at, .. }) = recorded else { return true };
    let may_have_changed = at <= case.active_until + HINDSIGHT;
    let is_chronic = between(case.from, at) >= SETTLED && between(case.until, now) < HINDSIGHT;
    may_have_changed && (is_last || !is_chronic || between(at, now) >= SETTLED)
}

/// An incident is counted once: when its cause is known, or when no more evidence will come.
fn record(
    case: &Case,
    before: Option<Recorded>,
    now: SystemTime,
    history: &History,
    room: usize,
) -> Option<Recorded> {
    let (cause, finding) = finding::of(case, history, room);
    let (is_known, was_counted) = (cause != Finding::UNKNOWN, before.is_some_and(|own| own.is_counted));
    if !was_counted && finding::is_stray(&finding) {
        return None;
    }
    let is_final = is_known || now > case.active_until + HINDSIGHT || between(case.from, now) >= SETTLED / 2;
    if is_final && !was_counted {
        tracing::info!("incident {} ({cause}): {}", finding.id, finding.summary);
    }
    history.incidents(|list| {
        list.put(finding);
        list.count(cause, (is_final && !was_counted).into());
    });
    Some(Recorded { at: now, is_counted: is_final || was_counted })
}
