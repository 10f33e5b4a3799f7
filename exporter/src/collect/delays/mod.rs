//! How long each container and unit waits, from the kernel's own accounts. Nothing is hooked.

mod threads;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde_json::json;

pub use self::threads::{Gain, Threads};
use super::{Collector, Context, Settings, Status};
use crate::{
    host::{Host, workloads::Stalls},
    model::{Health, Labels, Metrics, SECOND, SeriesTable, Verdict, Workload},
};

const METRICS: [(&str, &str); 3] = [
    (
        "pilotlight_runqueue_wait_seconds_total",
        "The time that threads were ready to run and had no CPU, throttling included.",
    ),
    ("pilotlight_throttled_seconds_total", "The time for which a CPU quota was spent, summed over the CPUs."),
    ("pilotlight_io_wait_seconds_total", "The time that threads waited for storage."),
];
/// A workload's series are removed this long after it.
const FORGET_AFTER: u64 = 300 * SECOND;
/// Readings take at most a hundredth of the time, but none is older than this.
const LONGEST_REST: u64 = 5 * SECOND;
/// What is kept of one thread.
const THREAD_BYTES: usize = 128;

/// The nanoseconds of each of [`METRICS`]; `None` where the kernel does not count.
type Waits = [Option<u64>; 3];

/// What to set for the kernel to account each thread's waits for I/O and memory; `None` if it does.
pub fn delay_accounting_advice(host: &Host) -> Option<&'static str> {
    match host.sysctl("kernel/task_delayacct").as_deref() {
        Some("0") => {
            Some("set the sysctl kernel.task_delayacct=1, which applies to processes that start afterwards")
        }
        Some(_) => None,
        None => {
            Some("this kernel was built without CONFIG_TASK_DELAY_ACCT, so it has no kernel.task_delayacct")
        }
    }
}

/// The collector of the `delays` section.
pub struct Delays {
    context: Arc<Context>,
    /// `None` while it is off.
    threads: Option<Result<Threads, String>>,
    is_filtered: bool,
    cgroups: FxHashMap<u64, Stalls>,
    /// Each workload's totals, and when it was last seen. `None` is the overflow.
    series: SeriesTable<Option<Arc<Workload>>, (Waits, u64)>,
    rest_until: u64,
}

fn add(sum: &mut Waits, more: Waits, how: fn(u64, u64) -> u64) {
    for (sum, more) in sum.iter_mut().zip(more) {
        *sum = more.map(|more| how(sum.unwrap_or(0), more)).or(*sum);
    }
}

impl Delays {
    fn load(context: &Context, settings: &Settings) -> Result<Threads, String> {
        let threads =
            Threads::load(&context.host, &context.bpf, false, settings.plan.thread_table / THREAD_BYTES);
        threads.map_err(|error| format!("only the cgroups' own counters are read: {error:#}"))
    }

    fn gains_of_threads(&mut self) -> BTreeMap<Arc<Workload>, Waits> {
        let (mut by_cgroup, mut gains) = (FxHashMap::<u64, Waits>::default(), BTreeMap::new());
        let visit = |Gain { owner, usage, has_delays }| {
            let waits = [Some(usage.runqueue), None, has_delays.then_some(usage.io_wait)];
            add(by_cgroup.entry(owner.cgroup).or_default(), waits, u64::saturating_add);
        };
        if let Some(Ok(threads)) = &mut self.threads
            && let Err(error) = threads.read(visit)
        {
            tracing::warn!("cannot read the threads' accounts: {error:#}");
        }
        for (cgroup, waits) in by_cgroup {
            add(
                gains.entry(self.context.workloads.of_cgroup(cgroup)).or_default(),
                waits,
                u64::saturating_add,
            );
        }
        gains
    }

    /// Under a target filter, only of the workloads that have a target, and of their pods.
    fn gains_of_cgroups(
        &mut self,
        with_targets: &BTreeMap<Arc<Workload>, Waits>,
    ) -> BTreeMap<Arc<Workload>, Waits> {
        let is_pod_of =
            |pod: &Workload, of: &Workload| *pod == Workload { container: String::new(), ..of.clone() };
        let wanted = |workload: &Workload| {
            let first = with_targets.range::<Workload, _>(workload..).next();
            !self.is_filtered
                || first.is_some_and(|(first, _)| **first == *workload || is_pod_of(workload, first))
        };
        let (mut gains, before) = (BTreeMap::new(), std::mem::take(&mut self.cgroups));
        for (id, workload, now) in self.context.workloads.stalls(wanted) {
            let then = before.get(&id).copied().unwrap_or_default();
            let pairs = [(now.cpu, then.cpu), (now.throttled, then.throttled), (now.io, then.io)];
            let waits = pairs.map(|(now, then)| Some(now?.saturating_sub(then.unwrap_or(0))));
            add(gains.entry(workload).or_default(), waits, u64::saturating_add);
            self.cgroups.insert(id, now);
        }
        gains
    }
}

impl Collector for Delays {
    const NAME: &str = "delays";
    type Change = Arc<Settings>;

    fn new(context: Arc<Context>) -> Self {
        let (cgroups, series) = (FxHashMap::default(), SeriesTable::new(0));
        Self { context, threads: None, is_filtered: false, cgroups, series, rest_until: 0 }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<Self::Change> {
        Ok(settings.clone())
    }

    fn commit(&mut self, settings: Self::Change) {
        if !settings.config.delays.enabled {
            *self = Self::new(self.context.clone());
        } else if self.threads.is_none() {
            let threads = Self::load(&self.context, &settings);
            self.threads = Some(threads.inspect_err(|error| tracing::warn!("delays: {error}")));
        }
        self.is_filtered = !settings.config.targets.is_empty();
        self.series.set_limit(settings.plan.delayed_workloads);
    }

    /// Threads that ended since the last reading are missing from the sum of the threads, and pressure
    /// counts simultaneous waits once. Neither is ever too high, so the larger is taken.
    fn refresh(&mut self) {
        let now = self.context.host.clock.now();
        if self.threads.is_none() || now < self.rest_until {
            return;
        }
        let mut gains = self.gains_of_threads();
        for (workload, waits) in self.gains_of_cgroups(&gains) {
            add(gains.entry(workload).or_default(), waits, u64::max);
        }
        self.series.retain(|_, (_, seen)| now < *seen + FORGET_AFTER);
        for (workload, waits) in gains {
            let (totals, seen) = self.series.row(Some(workload), |_| None, |_| Default::default());
            add(totals, waits, u64::saturating_add);
            *seen = now;
        }
        self.rest_until = now + (100 * (self.context.host.clock.now() - now)).min(LONGEST_REST);
    }

    fn refresh_for_window(&mut self) {}

    fn metrics(&self, out: &mut Metrics) {
        for (workload, (totals, _)) in self.series.iter() {
            let named = |workload: &Arc<Workload>| workload.labels("").with("service_name", "");
            let labels = workload.as_ref().map_or_else(|| Labels::from([("overflow", "true")]), named);
            for ((name, help), total) in METRICS.into_iter().zip(totals) {
                total.inspect(|&total| out.counter(name, help, labels.clone(), total as f64 / 1e9));
            }
        }
        if let Some(Ok(threads)) = &self.threads {
            out.lost("delays", "table_full", threads.lost());
        }
    }

    fn status(&self, out: &mut Status) {
        let error = self.threads.as_ref().and_then(|threads| threads.as_ref().err());
        out.insert("delays".into(), json!({"enabled": self.threads.is_some(), "error": error}));
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let has_pressure = context.host.proc("pressure/io").exists();
        let finding = || match (Self::load(context, settings), delay_accounting_advice(&context.host)) {
            (Err(error), _) => (Verdict::Limited, error),
            (_, Some(advice)) if !has_pressure => (
                Verdict::Works,
                format!("run-queue wait and throttling; for I/O wait, boot with psi=1 or {advice}"),
            ),
            _ => (Verdict::Works, "run-queue wait, throttling and I/O wait".into()),
        };
        let found = settings.config.delays.enabled.then(finding);
        found.map(|(verdict, detail)| Health::new(verdict, "delays", detail)).into_iter().collect()
    }
}
