//! The life of one probe: attaching it, following its module or binary, and reading it.

use std::{fs::File, sync::Arc};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use pilotlight_bpf::probe::{Argument, Attachment, Options, Slow, Split, Timer, UserSite};
use serde_json::json;

use super::{
    Down, Reading, Survey,
    arguments::{self, Format},
    binaries::{Binaries, Placer},
    hook::Timed,
    kernel::{self, Symbol},
    series::Labeller,
    slow::SlowCalls,
};
use crate::{
    collect::{Context, budget::Budgeted},
    config::probes::{Key, Probe as Settings},
};

const KRETPROBE_WARNING: &str =
    "a kretprobe tracks only max(10, 2 x CPUs) calls at once, and more are counted as lost";

/// One probe. It is read from any thread, and followed from one.
pub struct Probe {
    pub settings: Settings,
    /// The series that it may have beside the first; `None` if there is no memory for it.
    pub series: Option<u32>,
    context: Arc<Context>,
    state: Mutex<State>,
    origin: Mutex<Origin>,
    slow: Option<SlowCalls>,
}

/// What a probe is doing.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// The real symbols that are probed, or why none is.
    pub symbols: Result<Vec<String>, Down>,
    pub mechanism: &'static str,
    /// The rungs above the one in use, and why each was refused.
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

impl Condition {
    fn down(down: Down) -> Self {
        Self { symbols: Err(down), mechanism: "none", refusals: Vec::new(), warnings: Vec::new() }
    }
}

struct State {
    condition: Condition,
    running: Option<Arc<Budgeted<Timed>>>,
    /// What was counted before the module was last unloaded.
    carried: Reading,
}

/// Where the function comes from.
enum Origin {
    /// The modules that are probed, each with its identity.
    Kernel(Vec<(String, Option<u64>)>),
    User(Binaries),
}

impl Probe {
    /// Attaches if it can; if not, it is down.
    pub fn start(context: &Arc<Context>, settings: Settings, series: Option<u32>, survey: &Survey) -> Self {
        let origin = match &settings.binary {
            Some(path) => Origin::User(Binaries::new(path, &settings.function)),
            None => Origin::Kernel(Vec::new()),
        };
        let no_room = Down::failed("no room for its histograms; raise limits.memory, or remove probes");
        let probe = Self {
            slow: settings.slow.map(|_| SlowCalls::register(&context.stacks, settings.name())),
            state: Mutex::new(State {
                condition: Condition::down(no_room),
                running: None,
                carried: Reading::default(),
            }),
            origin: Mutex::new(origin),
            context: Arc::clone(context),
            settings,
            series,
        };
        probe.follow(survey, true);
        probe
    }

    /// Keeps up with the function's module or binary. `retry` tries a kernel function that is
    /// down again. Returns whether the probe went up or down, or its cause changed.
    pub fn follow(&self, survey: &Survey, retry: bool) -> bool {
        let condition = match &mut *self.origin.lock() {
            _ if self.series.is_none() => return false,
            Origin::User(binaries) => {
                binaries.follow(&survey.roots, self);
                let up = |symbols| Condition {
                    symbols: Ok(symbols),
                    mechanism: "uprobe",
                    refusals: Vec::new(),
                    warnings: binaries.warnings(),
                };
                binaries.outcome().map_or_else(Condition::down, up)
            }
            Origin::Kernel(modules) => {
                let is_stale = modules
                    .iter()
                    .any(|(module, identity)| self.context.host.module_identity(module) != *identity);
                if !is_stale && (!retry || self.running().is_some()) {
                    return false;
                }
                self.stop();
                modules.clear();
                self.climb(survey, modules).unwrap_or_else(Condition::down)
            }
        };
        let mut state = self.state.lock();
        let changed = state.condition.symbols != condition.symbols;
        state.condition = condition;
        changed
    }

    /// Detaches, and keeps the counts.
    pub fn stop(&self) {
        let Some(running) = self.running() else { return };
        let carried = self.read();
        let mut state = self.state.lock();
        (state.running, state.carried) = (None, Reading { in_progress: 0, ..carried });
        drop(state);
        drop(running);
    }

    /// Gives up abandoned calls, and keeps the series current.
    pub fn tidy(&self, now: std::time::Instant) {
        if let Some(running) = self.running() {
            running.with(|timed, scale| timed.tidy(scale, now));
        }
    }

    /// The counts so far.
    pub fn read(&self) -> Reading {
        let state = self.state.lock();
        let (running, mut reading) = (state.running.clone(), state.carried.clone());
        drop(state);
        if let Some(running) = running {
            let exemplars = self.slow.as_ref().map(SlowCalls::exemplars).unwrap_or_default();
            running.with(|timed, scale| timed.read(scale, &exemplars, &mut reading));
            reading.estimated |= running.was_limited();
        }
        reading
    }

    /// What it is doing now.
    pub fn condition(&self) -> Condition {
        match self.running().and_then(|running| running.failure()) {
            Some(failure) => Condition::down(Down::failed(failure)),
            None => self.state.lock().condition.clone(),
        }
    }

    /// The kernel memory of its own maps, and whether it uses the table that probes share.
    pub fn memory(&self) -> (u64, bool) {
        let read = |timed: &mut Timed, _| (timed.timer.map_bytes(), timed.timer.uses_table());
        self.running().map_or((0, false), |running| running.with(read))
    }

    /// Its entry in `/status`.
    pub fn status(&self) -> serde_json::Value {
        let (condition, reading) = (self.condition(), self.read());
        let running = self.running().filter(|_| condition.symbols.is_ok());
        json!({
            "name": self.settings.name(),
            "function": self.settings.function,
            "module": self.settings.module,
            "binary": self.settings.binary.as_ref().map(|path| path.to_string_lossy()),
            "symbol": condition.symbols.as_ref().ok().map(|symbols| symbols.join(", ")),
            "mechanism": condition.mechanism,
            "up": condition.symbols.is_ok(),
            "error": condition.symbols.as_ref().err().map(|down| &down.cause),
            "refused": condition.refusals,
            "warnings": condition.warnings,
            "coverage": running.as_ref().map_or(0.0, |running| running.coverage()),
            "cost": running.as_ref().map_or(0.0, |running| running.cost()),
            "calls": reading.calls,
            "in_progress": reading.in_progress,
            "lost": reading.lost,
            "max_series": self.series.filter(|series| *series > 0),
        })
    }

    fn running(&self) -> Option<Arc<Budgeted<Timed>>> {
        self.state.lock().running.clone()
    }

    /// Goes down the ladder until a rung holds.
    fn climb(&self, survey: &Survey, modules: &mut Vec<(String, Option<u64>)>) -> Result<Condition, Down> {
        let symbols = survey.kernel.find(&self.settings)?;
        let names = symbols.iter().filter_map(|symbol| symbol.module.clone());
        modules.extend(names.map(|module| (module.clone(), self.context.host.module_identity(&module))));
        let arguments = self.arguments(&symbols).map_err(|error| Down::failed(format!("{error:#}")))?;
        let mut refusals = Vec::new();
        for rung in kernel::attach_methods(&self.settings) {
            let attachment = survey.kernel.attachment(rung, &self.settings, &symbols);
            match attachment
                .and_then(|attachment| self.run(attachment, &arguments).map_err(|error| explain(&error)))
            {
                Ok(running) => {
                    let mechanism = running.with(|timed, _| timed.mechanism());
                    let can_miss = mechanism == "kprobe" && self.settings.softirq().is_none();
                    let warnings = can_miss.then(|| KRETPROBE_WARNING.to_owned()).into_iter().collect();
                    let symbols = Ok(symbols.iter().map(Symbol::qualified).collect());
                    return Ok(Condition { symbols, mechanism, refusals, warnings });
                }
                Err(cause) => refusals.push(format!("{}: {cause}", rung.name())),
            }
        }
        Err(Down::failed(format!("cannot attach ({})", refusals.join("; "))))
    }

    fn arguments(&self, symbols: &[Symbol]) -> Result<Vec<(Argument, Format)>> {
        let paths = self.settings.by.iter().filter_map(|key| match key {
            Key::Argument(path) => Some(path.as_slice()),
            _ => None,
        });
        let paths: Vec<_> = paths.collect();
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let only = &symbols[0];
        ensure!(symbols.len() == 1, "several functions have this name, so its arguments are not known");
        ensure!(!only.name.contains('.'), "the compiler may have changed the arguments of {}", only.name);
        arguments::resolve(&only.name, only.module.as_deref(), &paths)
    }

    fn run(&self, attachment: Attachment, arguments: &[(Argument, Format)]) -> Result<Arc<Budgeted<Timed>>> {
        let Self { settings, context, .. } = self;
        let (arguments, formats) = arguments.iter().cloned().unzip();
        let split = (!settings.by.is_empty()).then(|| Split {
            cpu: settings.by.contains(&Key::Cpu),
            comm: settings.by.contains(&Key::Comm),
            cgroup: settings.by.contains(&Key::Pod),
            arguments,
            max_series: self.series.unwrap_or(1),
        });
        let slow = settings.slow.zip(self.slow.as_ref());
        let slow = slow.map(|(threshold, calls)| Slow { threshold: threshold.0, source: calls.source.id() });
        let options =
            Options { attachment, softirq: settings.softirq(), sample: settings.sample.0, slow, split };
        let labeller =
            Labeller { keys: settings.by.clone(), formats, workloads: Arc::clone(&context.workloads) };
        let timed = Timed::new(Timer::load(&context.bpf, options)?, labeller);
        let running = Arc::new(context.budget.add("probes", settings.name(), timed)?);
        self.state.lock().running = Some(Arc::clone(&running));
        Ok(running)
    }
}

impl Placer for Probe {
    fn add(&self, id: u64, file: File, sites: Vec<UserSite>) -> Result<()> {
        let running = self.running().map_or_else(|| self.run(Attachment::Uprobe, &[]), Ok);
        let added =
            running.and_then(|running| running.with(|timed, _| timed.timer.add_file(id, file, sites)));
        added.map_err(|error| anyhow::anyhow!(explain(&error)))
    }

    fn remove(&self, id: u64) {
        if let Some(running) = self.running() {
            running.with(|timed, _| timed.timer.remove_file(id));
        }
    }
}

/// An error, with what the kernel's error number means here.
fn explain(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    let meaning =
        match text.rsplit_once("(os error ").and_then(|(_, rest)| rest.split(')').next()?.parse().ok()) {
            Some(libc::EPERM) => {
                "not permitted, by the kernel's policy or for want of CAP_BPF, CAP_PERFMON or CAP_SYS_ADMIN"
            }
            Some(libc::EACCES) => {
                return format!(
                    "refused by the verifier or a security module (--log-level debug says more): {text}"
                );
            }
            Some(libc::EMFILE) => "too many open files; raise the limit (ulimit -n)",
            Some(libc::EINVAL | libc::EOPNOTSUPP | libc::EBUSY | 524) => {
                return format!("the kernel will not probe here: {text}");
            }
            _ => return text,
        };
    meaning.to_owned()
}
