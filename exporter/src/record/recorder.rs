//! Puts windows together: stacks as they come, and each collector's part as a window ends.

use std::{collections::BTreeSet, ops::Range, sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::{History, capture::Capture, memory::Memory, schedule::Schedule, tally::Entry};
use crate::model::{
    Clock, Counted, Frames, Labels, Metrics, Observation, Profile, ProfileKind, Stack, WindowPart,
};

/// What has something to add to each window.
pub trait Contributor: Send + Sync {
    /// Says that a window has just ended, or that a capture needs a reading. It does not wait.
    fn announce_end(&self);

    /// What was measured up to `end` and has not been given yet. It waits only briefly: what comes
    /// too late belongs in the next window.
    fn contribute(&self, end: u64) -> WindowPart;
}

/// How windows are made and kept.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub window: Duration,
    pub history: Duration,
    /// The memory of the history and the symbols together.
    pub bytes: usize,
    /// The most distinct sets of labels on stacks.
    pub label_sets: usize,
}

/// The one owner of the windows.
pub struct Recorder {
    pub history: Arc<History>,
    /// The frames that stacks are to be made of.
    pub frames: Arc<Frames>,
    pub(super) clock: Arc<dyn Clock>,
    pub(super) schedule: Mutex<Schedule>,
    /// Tells the timer that the next window is due at another time.
    pub(super) rescheduled: Condvar,
    /// Taken before `schedule` and `captures`, where both are.
    memory: Mutex<Memory>,
    captures: Mutex<Vec<Capture>>,
    /// The kinds that are counted apart from their stacks.
    counted_kinds: Mutex<BTreeSet<ProfileKind>>,
    contributors: Mutex<Vec<Arc<dyn Contributor>>>,
}

impl Recorder {
    /// Opens the first window.
    pub fn new(settings: Settings, clock: Arc<dyn Clock>) -> Arc<Self> {
        let (history, frames) =
            (History::beginning_at(settings.history, clock.wall()), Arc::<Frames>::default());
        Arc::new(Self {
            memory: Mutex::new(Memory::new(
                history.clone(),
                frames.clone(),
                settings.bytes,
                settings.label_sets,
            )),
            schedule: Mutex::new(Schedule::new(settings.window, &*clock)),
            rescheduled: Condvar::new(),
            captures: Mutex::default(),
            counted_kinds: Mutex::default(),
            contributors: Mutex::default(),
            history,
            frames,
            clock,
        })
    }

    /// Applies new settings. Another length of window ends the current one.
    pub fn configure(&self, settings: Settings) {
        self.history.set_span(settings.history);
        let mut memory = self.memory.lock();
        memory.share = settings.bytes;
        memory.stack_labels.set_limit(settings.label_sets);
        if self.schedule.lock().length() != settings.window {
            self.restart(self.clock.now(), Some(settings.window));
        }
    }

    /// Ends the current window now, because what follows is measured differently.
    pub fn end_window(&self) {
        self.restart(self.clock.now(), None);
    }

    /// Asks `contributor` for its part of every window from now on.
    pub fn add_contributor(&self, contributor: Arc<dyn Contributor>) {
        self.contributors.lock().push(contributor);
    }

    /// Says how much of their common share the symbols take.
    pub fn set_symbol_bytes(&self, bytes: usize) {
        self.memory.lock().symbol_bytes = bytes;
    }

    /// The shared copy of a stack's labels, or past the limit those of an overflow set.
    pub fn share_labels(&self, labels: Labels) -> Arc<Labels> {
        self.memory.lock().share_stack_labels(labels)
    }

    /// The shared copy of a stack, for which old windows may be evicted. If that is not enough,
    /// `release_frames` is asked to let go of cached frames; if nothing is, a remark stands in.
    pub fn share_stack(&self, stack: Stack, release_frames: impl FnOnce()) -> Stack {
        self.memory.lock().share_stack(stack, || self.open_bytes(), release_frames)
    }

    /// Records a stack whose frames and labels are shared.
    pub fn add(&self, entry: &Entry) {
        self.schedule.lock().add(entry);
        self.captures.lock().iter_mut().for_each(|capture| capture.offer(entry));
    }

    /// Gives the captures what was counted between two readings. Windows get the same in their parts.
    pub fn offer_counted(&self, kind: ProfileKind, between: &Range<u64>, counted: &[Counted]) {
        self.counted_kinds.lock().insert(kind);
        self.captures.lock().iter_mut().for_each(|capture| capture.offer_counted(kind, between, counted));
    }

    /// Whether a capture of this kind is in progress.
    pub fn is_capturing(&self, kind: ProfileKind) -> bool {
        self.captures.lock().iter().any(|capture| capture.kind() == kind)
    }

    /// Says that every stack up to `time` has been added.
    pub fn stacks_complete(&self, time: u64) {
        let mut schedule = self.schedule.lock();
        let due = schedule.next_due();
        schedule.stacks_until = time;
        if schedule.next_due() != due {
            self.rescheduled.notify_all();
        }
        drop(schedule);
        let over: Vec<_> = self.captures.lock().extract_if(.., |capture| capture.is_over(time)).collect();
        over.into_iter().for_each(|capture| self.finish_capture(capture, time));
        if self.captures.lock().iter_mut().any(|capture| capture.asks_for_reading(time)) {
            self.ask_for_readings();
        }
    }

    /// The stacks of exactly the next `duration`. Dropping the receiver cancels it.
    pub fn capture(&self, kind: ProfileKind, duration: Duration) -> oneshot::Receiver<Profile> {
        let is_counted = self.counted_kinds.lock().contains(&kind);
        let mut captures = self.captures.lock();
        let now = self.clock.now();
        let (capture, receiver) =
            Capture::new(kind, now..now.saturating_add(duration.as_nanos() as u64), is_counted);
        captures.push(capture);
        drop(captures);
        if is_counted {
            self.ask_for_readings();
        }
        receiver
    }

    /// Asks for the part of a window that has ended by `time`, and closes those whose stacks are in.
    pub fn advance(&self, time: u64) {
        let awaiting = self.schedule.lock().awaiting_part(time);
        if let Some(end) = awaiting {
            let (contributors, mut part) = (self.contributors.lock().clone(), WindowPart::default());
            self.ask_for_readings();
            contributors.iter().for_each(|contributor| part.absorb(contributor.contribute(end)));
            self.schedule.lock().set_part(end, self.clock.now(), part);
        }
        while self.close_oldest().is_some() {}
    }

    /// Ends the last window and all captures at `time`, and lets go of the contributors.
    pub fn finish(&self, time: u64) {
        self.restart(time, None);
        self.schedule.lock().stacks_until = u64::MAX;
        self.advance(time);
        self.contributors.lock().clear();
        let captures = std::mem::take(&mut *self.captures.lock());
        captures.into_iter().for_each(|capture| self.finish_capture(capture, time));
    }

    /// Reports the history's reach, and what the limits have cost.
    pub fn metrics(&self, out: &mut Metrics) {
        self.history.metrics(out);
        self.memory.lock().metrics(out);
    }

    fn ask_for_readings(&self) {
        self.contributors.lock().iter().for_each(|contributor| contributor.announce_end());
    }

    fn finish_capture(&self, capture: Capture, time: u64) {
        let counted = self.memory.lock().samples_of(capture.counted(), self.open_bytes());
        capture.finish(counted, time, &*self.clock);
    }

    fn restart(&self, at: u64, length: Option<Duration>) {
        let mut schedule = self.schedule.lock();
        let length = length.unwrap_or(schedule.length());
        schedule.restart(at, length);
        self.rescheduled.notify_all();
    }

    fn close_oldest(&self) -> Option<()> {
        let mut memory = self.memory.lock();
        let (mut window, counted) = self.schedule.lock().close(&*self.clock)?;
        for kind in counted.iter().map(|one| one.kind).collect::<BTreeSet<_>>() {
            let samples = memory.samples_of(counted.iter().filter(|one| one.kind == kind), self.open_bytes());
            window.profiles.push(Profile { kind, start: window.start, end: window.end, period: 1, samples });
        }
        for increase in &mut window.increases {
            increase.labels = memory.share_series_labels(&increase.labels);
        }
        for Observation { losses, sockets, .. } in &mut window.observations {
            let of_sockets = sockets.iter_mut().map(|socket| &mut socket.labels);
            for labels in losses.iter_mut().map(|loss| &mut loss.labels).chain(of_sockets) {
                *labels = memory.share_series_labels(labels);
            }
        }
        self.history.push(window);
        memory.window_closed(self.open_bytes());
        Some(())
    }

    fn open_bytes(&self) -> usize {
        let windows = self.schedule.lock().bytes();
        windows + self.captures.lock().iter().map(Capture::bytes).sum::<usize>()
    }
}
