//! Stacks of threads that wait, weighted by how long they do.

mod idle;
mod ledger;
mod parts;
mod watch;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, ensure};
use parking_lot::Mutex;
use pilotlight_bpf::accounts::Accounts;
use pilotlight_bpf::offcpu::MAX_WATCHED;
use serde_json::json;

use self::watch::{Layout, Watch};
use super::{Collector, Context, Settings, Status};
use crate::{
    config::value::Span,
    model::{Health, Measure, Metrics, ProfileKind, Verdict, WindowPart},
};

/// The time that threads spent off their CPU, by stack and `state`.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "offcpu",
    type_id: "offcpu:delay:nanoseconds:waits:count",
    counted: "waits",
    measure: Measure::ElapsedTime,
};

/// The values of the label `state`.
pub const STATES: [&str; 5] = ["sleep", "io", "runqueue", "throttled", "stopped"];

/// How long one reading may take. A window waits two seconds for it.
const PATIENCE: Duration = Duration::from_millis(1500);

/// Whose waits are watched. The programs are loaded only while somebody's are.
#[derive(Default)]
pub struct Waiters(Mutex<State>);

#[derive(Default)]
struct State {
    layout: Option<Layout>,
    watches_all: bool,
    /// Each process that is watched by itself, with the number of those who want that.
    processes: BTreeMap<u32, usize>,
    watch: Option<Watch>,
    /// Why the config's wish is not met.
    failure: Option<String>,
    /// What programs that are gone had lost.
    lost: BTreeMap<&'static str, u64>,
}

/// While this lives, one process's waits are watched. Dropping it may take a second or two.
pub struct WatchedProcess {
    context: Arc<Context>,
    pid: u32,
}

impl State {
    /// Loads, tells or unloads the programs, to watch whoever is wanted now.
    fn follow(&mut self, context: &Context) -> Result<()> {
        let wanted = self.layout.filter(|_| self.watches_all || !self.processes.is_empty());
        if let Some(former) = self.watch.take_if(|watch| Some(watch.layout) != wanted) {
            former
                .lost()
                .into_iter()
                .for_each(|(reason, count)| *self.lost.entry(reason).or_default() += count);
        }
        let Some(layout) = wanted else { return Ok(()) };
        let watch = match &mut self.watch {
            Some(watch) => watch,
            none => none.insert(Watch::start(context, layout)?),
        };
        watch.choose(context, self.watches_all, self.processes.keys().copied().collect())
    }

    fn read(&mut self, context: &Context, patience: Duration, is_last: bool) {
        if let Some(Err(error)) = self.watch.as_mut().map(|watch| watch.read(context, patience, is_last)) {
            tracing::warn!("cannot read the waits in progress: {error:#}");
        }
    }
}

impl Waiters {
    /// Whether the config has the profile on.
    pub fn watches_all(&self) -> bool {
        self.0.lock().watches_all
    }

    /// Why nobody's waits are being counted; `None` if somebody's are.
    pub fn why_none(&self) -> Option<String> {
        let (state, off) =
            (self.0.lock(), "off-CPU profiling is off; add pid=PID, or set offcpu: {enabled: true}");
        state.watch.is_none().then(|| state.failure.clone().unwrap_or(off.into()))
    }
}

/// Whether a process passes the target filter, which only the kernel applies.
pub fn is_target(context: &Context, pid: u32) -> Result<bool> {
    let mut threads = Accounts::load(&context.bpf, false)?.threads()?;
    Ok(threads.any(|thread| thread.owner.is_some_and(|owner| owner.pid == pid)))
}

/// Profiles the waits of one process too, if it is a target. Its stacks get the label `pid`.
pub fn watch_process(context: &Arc<Context>, pid: u32) -> Result<WatchedProcess> {
    let process =
        context.host.status_field(pid, "Tgid:").with_context(|| format!("no process has the PID {pid}"))?;
    ensure!(process == pid, "{pid} is a thread of the process {process}; give that PID");
    let mut state = context.waiters.0.lock();
    let has_room = state.processes.len() < MAX_WATCHED as usize || state.processes.contains_key(&pid);
    ensure!(has_room, "{MAX_WATCHED} processes are being watched already");
    *state.processes.entry(pid).or_default() += 1;
    let followed = state.follow(context).map(|()| state.read(context, PATIENCE, false));
    drop(state);
    let watched = WatchedProcess { context: context.clone(), pid };
    followed.map(|()| watched)
}

impl Drop for WatchedProcess {
    fn drop(&mut self) {
        let mut state = self.context.waiters.0.lock();
        state.read(&self.context, PATIENCE, true);
        state.processes.retain(|&pid, wishes| {
            *wishes -= usize::from(pid == self.pid);
            *wishes > 0
        });
        let _ = state.follow(&self.context);
    }
}

/// The collector of the `offcpu` section.
pub struct OffCpu {
    context: Arc<Context>,
    /// When the waits in progress were last read.
    read_at: u64,
}

impl OffCpu {
    /// Counts the waits in progress up to now. Captures wait for that.
    fn read(&mut self) {
        let now = self.context.host.clock.now();
        self.context.waiters.0.lock().read(&self.context, PATIENCE, false);
        self.context.recorder.offer_counted(PROFILE, &(std::mem::replace(&mut self.read_at, now)..now), &[]);
    }

    /// Counts them a last time, taking up to `patience` for their stacks, and unloads the programs.
    pub fn finish(&mut self, patience: Duration) {
        let mut state = self.context.waiters.0.lock();
        state.watch.iter().for_each(|watch| watch.end_at(self.context.host.clock.now()));
        state.read(&self.context, patience, true);
        state.layout = None;
        let _ = state.follow(&self.context);
    }

    /// The time since the waits began to be counted. Reading those in progress takes a while.
    pub fn watched_for(&self) -> Duration {
        let since = self.context.waiters.0.lock().watch.as_ref().map(|watch| watch.chosen_at);
        Duration::from_nanos(since.map_or(0, |since| self.context.host.clock.now() - since))
    }

    /// Why the waits are not watched although the config asks for it.
    pub fn failure(&self) -> Option<String> {
        self.context.waiters.0.lock().failure.clone()
    }

    /// What was lost so far, by reason.
    pub fn lost(&self) -> BTreeMap<&'static str, u64> {
        let state = self.context.waiters.0.lock();
        let mut lost = state.lost.clone();
        state
            .watch
            .iter()
            .flat_map(Watch::lost)
            .for_each(|(reason, count)| *lost.entry(reason).or_default() += count);
        lost
    }
}

impl Collector for OffCpu {
    const NAME: &str = "offcpu";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    type Change = Arc<Settings>;

    fn new(context: Arc<Context>) -> Self {
        Self { read_at: context.host.clock.now(), context }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<Self::Change> {
        Ok(settings.clone())
    }

    fn commit(&mut self, settings: Self::Change) {
        let (context, mut state) = (&self.context, self.context.waiters.0.lock());
        state.read(context, PATIENCE, true);
        (state.layout, state.watches_all) = (Some(Layout::of(&settings)), settings.config.offcpu.enabled);
        state.failure = state.follow(context).err().map(|error| format!("{error:#}"));
        if let Some(failure) = state.failure.as_ref().filter(|_| !settings.one_shot) {
            tracing::warn!("offcpu: {failure}");
        }
        drop(state);
        // The command of `-c` is stopped only because it has yet to begin.
        if settings.config.targets.command.is_none() {
            self.read();
        }
    }

    fn metrics(&self, out: &mut Metrics) {
        self.lost().into_iter().for_each(|(reason, count)| out.lost("offcpu", reason, count));
    }

    fn status(&self, out: &mut Status) {
        let state = self.context.waiters.0.lock();
        let pids: Vec<_> = state.processes.keys().collect();
        out.insert(
            "offcpu".into(),
            json!({"enabled": state.watches_all, "pids": pids, "error": state.failure}),
        );
    }

    fn close_window(&mut self, _: &mut WindowPart) {
        self.read();
    }

    fn stop(&mut self) {
        self.finish(PATIENCE);
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let offcpu = &settings.config.offcpu;
        let verdict = offcpu.enabled.then(|| match Watch::start(context, Layout::of(settings)) {
            Ok(_) => (Verdict::Works, format!("waits of {} or more", Span(offcpu.min.0))),
            Err(error) => (Verdict::Fails, format!("{error:#}")),
        });
        verdict.map(|(verdict, detail)| Health::new(verdict, "off-CPU stacks", detail)).into_iter().collect()
    }
}
