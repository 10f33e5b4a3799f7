//! The result of `pilotlight tasks`, as a table or JSON.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use super::{latency::duration, lines::aligned};
use crate::model::Workload;

/// What a process, or all of a workload, used in some time. Times are in nanoseconds.
#[derive(Clone, Debug, Default)]
pub struct Task {
    pub pid: Option<u32>,
    pub comm: String,
    pub workload: Arc<Workload>,
    pub cpu: u64,
    pub runqueue: u64,
    /// `None` without delay accounting.
    pub io_wait: Option<u64>,
    pub memory_wait: Option<u64>,
    pub read_bytes: u64,
    pub write_bytes: u64,
}

impl Task {
    /// For how long it ran or was held up.
    pub fn busy_time(&self) -> u64 {
        self.cpu + self.runqueue + self.io_wait.unwrap_or(0) + self.memory_wait.unwrap_or(0)
    }

    fn names(&self) -> [(&'static str, &str); 5] {
        let Workload { unit, namespace, pod, container } = &*self.workload;
        [
            ("comm", &self.comm),
            ("namespace", namespace),
            ("pod", pod),
            ("container", container),
            ("unit", unit),
        ]
    }
}

/// Totals; or with `over`, shares of that time and bytes a second. Columns that no row fills are left out.
pub fn table(tasks: &[&Task], over: Option<Duration>) -> String {
    let time = |nanoseconds: Option<u64>| {
        let seconds = nanoseconds? as f64 / 1e9;
        Some(over.map_or_else(
            || duration(seconds),
            |over| format!("{:.1}%", 100.0 * seconds / over.as_secs_f64()),
        ))
    };
    let size = |count: u64| {
        Some(over.map_or_else(|| bytes(count as f64), |over| bytes(count as f64 / over.as_secs_f64()) + "/s"))
    };
    let figures = |task: &Task| {
        [
            ("PID", task.pid.map(|pid| pid.to_string())),
            ("CPU", time(Some(task.cpu))),
            ("RUN QUEUE", time(Some(task.runqueue))),
            ("I/O WAIT", time(task.io_wait)),
            ("MEMORY WAIT", time(task.memory_wait)),
            ("READ", size(task.read_bytes)),
            ("WRITTEN", size(task.write_bytes)),
        ]
    };
    let cells = |task: &Task| -> Vec<(String, Option<String>)> {
        let names = task.names().map(|(title, name)| (title, (!name.is_empty()).then(|| name.to_owned())));
        figures(task).into_iter().chain(names).map(|(title, cell)| (title.to_uppercase(), cell)).collect()
    };
    let (blank, rows) = (cells(&Task::default()), Vec::from_iter(tasks.iter().map(|task| cells(task))));
    let is_filled = |column: &usize| rows.iter().chain([&blank]).any(|row| row[*column].1.is_some());
    let shown: Vec<_> = (0..blank.len()).filter(is_filled).collect();
    let titles = shown.iter().map(|&column| blank[column].0.clone()).collect();
    let row = |row: &Vec<(String, Option<String>)>| {
        shown.iter().map(|&column| row[column].1.clone().unwrap_or("-".into())).collect()
    };
    let numeric = shown.partition_point(|&column| column < figures(&Task::default()).len());
    aligned(&Vec::from_iter([titles].into_iter().chain(rows.iter().map(row))), numeric)
}

/// For scripts.
pub fn json(tasks: &[&Task], taken: Duration) -> Value {
    let object = |task: &&Task| {
        let mut object = json!({
            "pid": task.pid,
            "cpu_ns": task.cpu,
            "runqueue_ns": task.runqueue,
            "io_wait_ns": task.io_wait,
            "memory_wait_ns": task.memory_wait,
            "read_bytes": task.read_bytes,
            "write_bytes": task.write_bytes,
        });
        task.names().into_iter().for_each(|(key, name)| object[key] = name.into());
        object
    };
    json!({"seconds": taken.as_secs_f64(), "tasks": tasks.iter().map(object).collect::<Value>()})
}

fn bytes(count: f64) -> String {
    let power = (0..4).find(|&power| count < 1000.0 * 1024f64.powi(power)).unwrap_or(4);
    format!(
        "{:.*} {}",
        usize::from(power > 0),
        count / 1024f64.powi(power),
        ["B", "KiB", "MiB", "GiB", "TiB"][power as usize]
    )
}
