//! A machine without a kernel: a clock that the test moves, and hooks whose true calls are known.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{
    collect::budget::{Budget, Budgeted, Hook, Tally, Trap, cycle::Cycle, governor::Governor},
    config::{limits::Limits, value::Share},
    host::Host,
    model::{Clock, Labels, Metrics, SECOND, Value},
};

const CPUS: usize = 4;
const MILLISECOND: u64 = SECOND / 1000;
/// What a timed call costs, so that a million calls a second would take a whole CPU.
const CALL_SECONDS: f64 = 1e-6;
const UNTIMED_CALL_SECONDS: f64 = 0.75e-6;

/// The limits, as shares of one CPU and of all four.
pub fn limits(per_core: Option<f64>, machine: Option<f64>) -> Limits {
    Limits { cpu_per_core: Share(per_core), cpu: Share(machine), ..Limits::default() }
}

/// A function, and the truth about its calls.
#[derive(Default)]
pub struct Function {
    pub cpu: usize,
    /// Calls a second.
    pub rate: f64,
    /// If set, the function is called only in the first `.0` milliseconds of every `.1`.
    pub bursts: Option<(u64, u64)>,
    pub can_sample: bool,
    /// Attaching and detaching each take this long, and take effect after a quarter of it.
    pub switch_milliseconds: u64,
    pub refuses_to_attach: bool,
    pub is_attached: bool,
    pub sample_period: u32,
    pub calls: f64,
    /// The calls that the hook has seen, and the CPU seconds that they cost.
    pub seen: f64,
    pub cost: f64,
}

/// Time passes for the functions as it does for the clock.
#[derive(Default)]
struct World {
    now: AtomicU64,
    functions: Mutex<Vec<Arc<Mutex<Function>>>>,
}

impl Clock for World {
    fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    fn wall(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.now())
    }
}

impl World {
    fn pass(&self, nanoseconds: u64) {
        let start = self.now.fetch_add(nanoseconds, Relaxed);
        for function in self.functions.lock().iter() {
            let mut function = function.lock();
            let (on, every) = function.bursts.unwrap_or((1, 1));
            let (on, every) = (on * MILLISECOND, every * MILLISECOND);
            let busy_until = |moment: u64| moment / every * on + (moment % every).min(on);
            let calls = function.rate * (busy_until(start + nanoseconds) - busy_until(start)) as f64 / 1e9;
            function.calls += calls;
            if function.is_attached {
                let timed = calls / f64::from(function.sample_period.max(1));
                function.seen += calls;
                function.cost += timed * CALL_SECONDS + (calls - timed) * UNTIMED_CALL_SECONDS;
            }
        }
    }
}

pub struct SimulatedHook {
    world: Arc<World>,
    function: Arc<Mutex<Function>>,
    tally: Tally,
}

impl SimulatedHook {
    fn switch(&self, on: bool) {
        let quarter = self.function.lock().switch_milliseconds * MILLISECOND / 4;
        self.world.pass(quarter);
        self.function.lock().is_attached = on;
        self.world.pass(3 * quarter);
    }

    fn raw(&self) -> u64 {
        self.function.lock().seen as u64
    }
}

impl Hook for SimulatedHook {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn measured_cost(&self) -> Option<Duration> {
        Some(Duration::from_secs_f64(CALL_SECONDS))
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        let own = self.function.lock().cpu;
        (0..CPUS).map(|cpu| if cpu == own { self.raw() } else { 0 }).collect()
    }

    fn attach(&mut self) -> Result<()> {
        ensure!(!self.function.lock().refuses_to_attach, "the module is gone");
        self.switch(true);
        Ok(())
    }

    fn detach(&mut self) {
        self.switch(false);
    }

    fn sample_one_in(&mut self, period: u32) -> bool {
        let mut function = self.function.lock();
        function.sample_period = period;
        function.can_sample
    }

    fn settle(&mut self, scale: f64) {
        self.tally.settle(self.raw(), scale);
    }
}

/// A function with a hook on it.
pub struct Probed {
    pub function: Arc<Mutex<Function>>,
    pub hook: Budgeted<SimulatedHook>,
}

impl Probed {
    /// The true calls so far, their estimate, and the true cost.
    fn totals(&self) -> [f64; 3] {
        let estimate = self.hook.with(|hook, scale| hook.tally.read(hook.raw(), scale));
        let function = self.function.lock();
        [function.calls, estimate, function.cost]
    }
}

/// What happened to one hook in a stretch of time.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub calls: f64,
    pub estimate: f64,
    /// In CPUs.
    pub cost: f64,
}

impl Outcome {
    /// By what share of the truth the estimate is off.
    pub fn error(&self) -> f64 {
        (self.estimate / self.calls - 1.0).abs()
    }
}

/// The real budget, with the test in the place of its threads.
pub struct Machine {
    pub budget: Budget,
    /// What the process itself uses, in CPUs.
    pub own_cpu: f64,
    cpu_time: Duration,
    world: Arc<World>,
    governor: Governor,
    cycles: Vec<Cycle>,
    _root: TempDir,
}

impl Machine {
    /// `seed` decides the random lengths of the cycles.
    pub fn new(limits: &Limits, seed: u64) -> Self {
        fastrand::seed(seed);
        let (root, world) = (TempDir::new().unwrap(), Arc::new(World::default()));
        let mut host = Host::at(root.path());
        host.clock = world.clone();
        fs::create_dir_all(host.sys("devices/system/cpu")).unwrap();
        fs::write(host.sys("devices/system/cpu/online"), format!("0-{}\n", CPUS - 1)).unwrap();
        Self {
            budget: Budget::new(limits, host),
            own_cpu: 0.0,
            cpu_time: Duration::ZERO,
            world,
            governor: Governor::new(0, Duration::ZERO),
            cycles: Vec::new(),
            _root: root,
        }
    }

    /// Hooks are named by their number, from 0.
    pub fn probe(&self, function: Function) -> Probed {
        let function = Arc::new(Mutex::new(function));
        let name = self.world.functions.lock().len().to_string();
        self.world.functions.lock().push(function.clone());
        let hook =
            SimulatedHook { world: self.world.clone(), function: function.clone(), tally: Tally::default() };
        Probed { function, hook: self.budget.add("test", &name, hook).unwrap() }
    }

    /// Lets time pass, and asserts on the way that no estimate falls.
    pub fn run<const N: usize>(&mut self, seconds: f64, hooks: [&Probed; N]) -> [Outcome; N] {
        let start = self.world.now();
        let (end, first) = (start + (seconds * 1e9) as u64, hooks.map(Probed::totals));
        let mut last = first;
        while self.world.now() < end {
            self.step(end);
            for (hook, last) in hooks.iter().zip(&mut last) {
                let before = std::mem::replace(last, hook.totals());
                assert!(last[1] >= before[1], "the estimate fell from {} to {}", before[1], last[1]);
            }
        }
        let seconds = (self.world.now() - start) as f64 / 1e9;
        std::array::from_fn(|hook| {
            let [calls, estimate, cost] = [0, 1, 2].map(|part| last[hook][part] - first[hook][part]);
            Outcome { calls, estimate, cost: cost / seconds }
        })
    }

    /// What a scrape shows of a hook.
    pub fn scrape(&self, metric: &str, name: &str) -> Option<f64> {
        let mut metrics = Metrics::default();
        self.budget.metrics(&mut metrics);
        match metrics.family(metric)?.series.get(&Labels::from([("source", "test"), ("name", name)]))? {
            Value::Number(value) => Some(*value),
            Value::Histogram(_) => None,
        }
    }

    /// Goes to the next thing that is due, or to `end`.
    fn step(&mut self, end: u64) {
        let due = self.cycles.iter().map(Cycle::due).fold(self.governor.due().min(end), u64::min);
        let wait = due.saturating_sub(self.world.now());
        self.world.pass(wait);
        self.cpu_time += Duration::from_nanos(wait).mul_f64(self.own_cpu);
        let now = self.world.now();
        if self.governor.due() <= now {
            self.cycles.extend(self.governor.review(&self.budget, now, self.cpu_time));
        }
        self.cycles.retain_mut(|cycle| cycle.due() > now || cycle.advance());
    }
}
