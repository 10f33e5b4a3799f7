//! `pilotlight tasks`.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use pilotlight_bpf::accounts::Usage;

use super::{
    counts::Format,
    log,
    oneshot::{Run, RunArgs, print, while_ticking},
};
use crate::{
    collect::delays::{Gain, Threads, delay_accounting_advice},
    export::tasks::{self, Task},
    host::workloads::Workloads,
    model::{SeriesTable, Workload, text::printable},
};

const READING_INTERVAL: Duration = Duration::from_secs(1);
/// The kernel frees a thread a grace period after it was reaped.
const LAST_EXITS: Duration = Duration::from_millis(500);
/// The live table fits a terminal of 24 lines.
const LIVE_ROWS: usize = 20;
const MAX_THREADS: usize = 1 << 20;
const MAX_ROWS: usize = 100_000;

#[derive(clap::Args)]
pub struct Args {
    /// A row for each process, or for each pod and for each unit or container outside a pod
    #[arg(long, value_enum, default_value = "pid")]
    by: By,
    /// The format of the result
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Pid,
    Pod,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Process(u32),
    Workload(Arc<Workload>),
    Overflow,
}

/// Sums the gains of threads.
struct Table {
    by: By,
    workloads: Arc<Workloads>,
    rows: SeriesTable<Key, Task>,
}

impl Table {
    fn new(by: By, workloads: &Arc<Workloads>) -> Self {
        Self { by, workloads: workloads.clone(), rows: SeriesTable::new(MAX_ROWS) }
    }

    fn add(&mut self, &Gain { owner, usage, has_delays }: &Gain) {
        let mut workload = self.workloads.of_cgroup(owner.cgroup);
        if self.by == By::Pod && !workload.pod.is_empty() {
            Arc::make_mut(&mut workload).container.clear();
        }
        let key = if self.by == By::Pid { Key::Process(owner.pid) } else { Key::Workload(workload.clone()) };
        let has_own_row = self.rows.admits(&key);
        let row =
            self.rows.row(key, |_| Key::Overflow, |_| Task { comm: "(overflow)".into(), ..Task::default() });
        if has_own_row {
            row.workload = workload;
            (row.pid, row.comm) = match self.by {
                By::Pid => (Some(owner.pid), printable(&owner.comm)),
                By::Pod if *row.workload == Workload::default() => (None, "(no pod or unit)".into()),
                By::Pod => (None, String::new()),
            };
        }
        let Usage { cpu, runqueue, io_wait, memory_wait, read_bytes, write_bytes } = usage;
        (row.cpu, row.runqueue) = (row.cpu + cpu, row.runqueue + runqueue);
        (row.read_bytes, row.write_bytes) = (row.read_bytes + read_bytes, row.write_bytes + write_bytes);
        if has_delays {
            *row.io_wait.get_or_insert(0) += io_wait;
            *row.memory_wait.get_or_insert(0) += memory_wait;
        }
    }

    /// The busiest first. Those that did nothing are left out, unless `keep_idle`.
    fn tasks(&self, keep_idle: bool) -> Vec<&Task> {
        let rows = self.rows.iter().map(|(_, task)| task);
        let mut tasks: Vec<_> = rows.filter(|task| keep_idle || task.busy_time() > 0).collect();
        tasks.sort_by_key(|task| std::cmp::Reverse(task.busy_time()));
        tasks
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut run = Run::start(&args.run, |_| {})?;
    let (context, has_targets) = (run.context.clone(), !run.settings.config.targets.is_empty());
    if let Some(advice) = delay_accounting_advice(&context.host) {
        log::notice(format_args!("no I/O or memory wait, since delay accounting is off: {advice}"));
    }
    let mut threads = Threads::load(&context.host, &context.bpf, true, MAX_THREADS)?;
    threads.read(drop)?;

    let (mut table, live) = (Table::new(args.by, &context.workloads), Mutex::new(String::new()));
    let (mut last_reading, mut read) = (Instant::now(), Ok(()));
    let tick = || {
        let mut latest = Table::new(args.by, &context.workloads);
        read = threads.read(|gain| [&mut table, &mut latest].into_iter().for_each(|table| table.add(&gain)));
        let elapsed = std::mem::replace(&mut last_reading, Instant::now()).elapsed();
        // The first reading comes at once, and has no rate.
        if elapsed >= READING_INTERVAL {
            let tasks = latest.tasks(has_targets);
            *live.lock() = tasks::table(&tasks[..tasks.len().min(LIVE_ROWS)], Some(elapsed));
        }
        read.is_ok().then_some(READING_INTERVAL)
    };
    let taken =
        while_ticking(tick, || run.wait_showing("accounting tasks", || format!("\n{}", live.lock())))?;
    read?;
    let (deadline, pause) = (Instant::now() + LAST_EXITS, LAST_EXITS / 50);
    while threads.awaits_exits() && Instant::now() < deadline {
        thread::sleep(pause);
        threads.read_last_accounts(|gain| table.add(&gain));
    }

    if let lost @ 1.. = threads.lost() {
        log::notice(format_args!(
            "{lost} accounts of threads were lost, since they ended faster than they were read"
        ));
    }
    let tasks = table.tasks(has_targets);
    print(match args.output {
        Format::Text => tasks::table(&tasks, None),
        Format::Json => format!("{}\n", tasks::json(&tasks, taken)),
    })
}
