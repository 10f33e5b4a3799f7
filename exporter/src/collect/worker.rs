//! Runs a collector on a thread of its own, and lets others see its results without waiting on it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow};

use super::{Collector, Context, Settings, Status, published::Published};
use crate::{
    model::{Clock, Health, Metrics, ProfileKind, WindowPart, vitals},
    record::{Contributor, History},
};

/// How long a reader waits for fresh values before it makes do with the last ones.
const PATIENCE: Duration = Duration::from_secs(2);
/// One of each [`Report`], and the few that a reload and the stop make.
const MAX_WAITING_REQUESTS: usize = 8;
/// An idle collector shows this often that it could work.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Attaching or detaching hundreds of hooks takes the kernel minutes.
const LONGEST_CHANGE: Duration = Duration::from_secs(300);

/// A type of collector.
#[derive(Clone, Copy)]
pub struct Registration {
    /// Starts one, with nothing attached yet.
    pub start: fn(&Arc<Context>) -> Result<Arc<Running>>,
    /// Its [`Collector::check`].
    pub check: fn(&Arc<Context>, &Arc<Settings>) -> Vec<Health>,
    profiles: &'static [ProfileKind],
    counters: &'static [&'static str],
}

impl Registration {
    /// Tells a history what its windows may hold of this collector's.
    pub fn declare_to(&self, history: &History) {
        self.profiles.iter().for_each(|&kind| history.register(kind));
        history.register_counters(self.counters);
    }
}

/// The entry of `C` in a list of collectors.
pub const fn register<C: Collector>() -> Registration {
    Registration { start: start::<C>, check: C::check, profiles: C::PROFILES, counters: C::COUNTERS }
}

enum Request {
    Prepare(Arc<Settings>, SyncSender<Result<()>>),
    Commit(SyncSender<()>),
    Abandon,
    Publish(Report),
    Stop,
}

#[derive(Clone, Copy)]
enum Report {
    Metrics,
    Status,
    WindowPart,
}

#[derive(Default)]
struct Results {
    /// For each [`Report`], whether a request for it is waiting.
    is_asked_for: [AtomicBool; 3],
    stopped: Published<()>,
    metrics: Published<Arc<Metrics>>,
    status: Published<Arc<Status>>,
    /// What no window has taken yet.
    part: Published<WindowPart>,
}

/// A collector at work.
pub struct Running {
    name: &'static str,
    requests: SyncSender<Request>,
    results: Arc<Results>,
    clock: Arc<dyn Clock>,
}

/// A change that a collector has prepared. Dropping it abandons the change.
pub struct Prepared(Arc<Running>);

fn start<C: Collector>(context: &Arc<Context>) -> Result<Arc<Running>> {
    register::<C>().declare_to(&context.recorder.history);
    let own = context.clone();
    let running = Arc::new(Running::spawn(context.host.clock.clone(), move || C::new(own))?);
    context.recorder.add_contributor(running.clone());
    Ok(running)
}

impl Running {
    fn spawn<C: Collector>(clock: Arc<dyn Clock>, new: impl FnOnce() -> C + Send + 'static) -> Result<Self> {
        let (requests, received) = mpsc::sync_channel(MAX_WAITING_REQUESTS);
        let results = Arc::<Results>::default();
        let (shared, own_clock) = (results.clone(), clock.clone());
        let work = move || work(new(), &received, &shared, &*own_clock);
        vitals::spawn(C::NAME, work).context("cannot start a thread")?;
        Ok(Self { name: C::NAME, requests, results, clock })
    }

    /// Has the collector prepare for new settings.
    pub fn prepare(self: &Arc<Self>, settings: &Arc<Settings>) -> Result<Prepared> {
        let prepared = self.call(|reply| Request::Prepare(settings.clone(), reply));
        prepared.ok_or_else(|| anyhow!("the {} collector has failed; restart pilotlight", self.name))??;
        Ok(Prepared(self.clone()))
    }

    /// The metrics of all `collectors`.
    pub fn metrics(collectors: &[Arc<Self>], out: &mut Metrics) {
        let asked: Vec<_> = collectors.iter().map(|running| running.ask_for(Report::Metrics)).collect();
        let deadline = Instant::now() + PATIENCE;
        for (running, asked) in collectors.iter().zip(asked) {
            out.absorb(&running.results.metrics.read(asked, deadline, |metrics| metrics.clone()));
        }
    }

    /// The keys that all `collectors` add to `/status`.
    pub fn status(collectors: &[Arc<Self>], out: &mut Status) {
        let asked: Vec<_> = collectors.iter().map(|running| running.ask_for(Report::Status)).collect();
        let deadline = Instant::now() + PATIENCE;
        for (running, asked) in collectors.iter().zip(asked) {
            out.extend(Status::clone(&running.results.status.read(asked, deadline, |status| status.clone())));
        }
    }

    /// Tells all `collectors` that their stacks will no longer be read, and gives them a moment to act.
    pub fn stop(collectors: &[Arc<Self>]) {
        collectors.iter().for_each(|running| drop(running.requests.try_send(Request::Stop)));
        let deadline = Instant::now() + PATIENCE;
        collectors.iter().for_each(|running| running.results.stopped.read(1, deadline, |()| {}));
    }

    /// Says when it was asked for. A request that is waiting already serves for both.
    fn ask_for(&self, report: Report) -> u64 {
        let now = self.clock.now();
        let is_asked_for = &self.results.is_asked_for[report as usize];
        if !is_asked_for.swap(true, SeqCst) && self.requests.try_send(Request::Publish(report)).is_err() {
            is_asked_for.store(false, SeqCst);
        }
        now
    }

    /// Waits for the reply; `None` if the thread has ended.
    fn call<T>(&self, request: impl FnOnce(SyncSender<T>) -> Request) -> Option<T> {
        let (reply, replied) = mpsc::sync_channel(1);
        vitals::expect_within(Duration::MAX);
        let answer = self.requests.send(request(reply)).ok().and_then(|()| replied.recv().ok());
        vitals::expect_within(Duration::ZERO);
        answer
    }
}

impl Prepared {
    /// Returns once the change is applied.
    pub fn commit(self) {
        self.0.call(Request::Commit);
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        let _ = self.0.requests.send(Request::Abandon);
    }
}

impl Contributor for Running {
    fn announce_end(&self) {
        self.ask_for(Report::WindowPart);
    }

    fn contribute(&self, end: u64) -> WindowPart {
        self.results.part.read(end, Instant::now() + PATIENCE, std::mem::take)
    }
}

fn work<C: Collector>(mut collector: C, requests: &Receiver<Request>, results: &Results, clock: &dyn Clock) {
    let (mut change, mut tick_at) = (None, None);
    let tick = |collector: &mut C| collector.tick().map(|every| next_multiple(clock.now(), every));
    loop {
        if tick_at.is_some_and(|due| due <= clock.now()) {
            tick_at = tick(&mut collector);
        }
        let wait = tick_at.map_or(Duration::MAX, |due| Duration::from_nanos(due.saturating_sub(clock.now())));
        vitals::expect_within(wait.min(LONGEST_WAIT));
        let received = requests.recv_timeout(wait.min(LONGEST_WAIT));
        let is_change = matches!(received, Ok(Request::Prepare(..) | Request::Commit(_) | Request::Abandon));
        vitals::expect_within(if is_change { LONGEST_CHANGE } else { Duration::ZERO });
        let request = match received {
            Ok(request) => request,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        match request {
            Request::Prepare(settings, reply) => {
                let _ = reply.send(collector.prepare(&settings).map(|prepared| change = Some(prepared)));
            }
            Request::Commit(reply) => {
                change.take().into_iter().for_each(|change| collector.commit(change));
                tick_at = tick(&mut collector);
                let _ = reply.send(());
            }
            Request::Abandon => change = None,
            Request::Publish(report) => {
                results.is_asked_for[report as usize].store(false, SeqCst);
                publish(&mut collector, report, results, clock.now());
            }
            Request::Stop => {
                collector.stop();
                results.stopped.publish(clock.now(), |()| {});
            }
        }
    }
}

fn publish(collector: &mut impl Collector, report: Report, results: &Results, now: u64) {
    match report {
        Report::Metrics => {
            let mut metrics = Metrics::default();
            collector.refresh();
            collector.metrics(&mut metrics);
            results.metrics.publish(now, |published| *published = Arc::new(metrics));
        }
        Report::Status => {
            let mut status = Status::new();
            collector.refresh();
            collector.status(&mut status);
            results.status.publish(now, |published| *published = Arc::new(status));
        }
        Report::WindowPart => {
            let mut part = WindowPart::default();
            collector.refresh_for_window();
            collector.close_window(&mut part);
            results.part.publish(now, |published| published.absorb(part));
        }
    }
}

/// Ticks fall on multiples of their interval, so that all collectors wake the machine together.
fn next_multiple(now: u64, interval: Duration) -> u64 {
    (now + 1).next_multiple_of(interval.as_nanos().max(1) as u64)
}

#[cfg(test)]
mod tests;
