//! What the kernel has counted of each cgroup's waits.

use std::{fs, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Workload, hierarchy::Hierarchy};

/// One cgroup's nanoseconds since it was made. `None` where the kernel does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stalls {
    /// For which its own quota was spent, summed over the CPUs.
    pub throttled: Option<u64>,
    /// For which any of its tasks waited for a CPU, and for I/O: pressure stall information.
    pub cpu: Option<u64>,
    pub io: Option<u64>,
}

/// The stalls of the cgroups that `wanted` accepts, out of all that exist. Pressure includes that of
/// the cgroups below, so it is given only for the top of a workload that holds no other.
pub(super) fn read(
    hierarchy: &Hierarchy,
    all: &[(u64, Box<str>, Arc<Workload>)],
    wanted: impl Fn(&Workload) -> bool,
) -> Vec<(u64, Arc<Workload>, Stalls)> {
    let by_path: FxHashMap<&str, &Workload> =
        all.iter().map(|(_, path, workload)| (&**path, &**workload)).collect();
    let is_top =
        |path: &str| ancestors(path).next().is_none_or(|parent| by_path.get(parent) != by_path.get(path));
    let holders: FxHashSet<&str> =
        by_path.keys().filter(|path| is_top(path)).flat_map(|path| ancestors(path)).collect();
    let chosen = all.iter().filter(|(_, _, workload)| **workload != Workload::default() && wanted(workload));
    let stalls = |path: &str| {
        let has_pressure = is_top(path) && !holders.contains(path);
        let pressure = |file| {
            let text =
                has_pressure.then(|| fs::read_to_string(hierarchy.file("unified", path, file)).ok())??;
            number_after(&text, "total=").map(|microseconds| microseconds * 1000)
        };
        let statistics = fs::read_to_string(hierarchy.file("cpu", path, "cpu.stat")).unwrap_or_default();
        let throttled = number_after(&statistics, "throttled_usec ").map(|microseconds| microseconds * 1000);
        Stalls {
            throttled: throttled.or_else(|| number_after(&statistics, "throttled_time ")),
            cpu: pressure("cpu.pressure"),
            io: pressure("io.pressure"),
        }
    };
    chosen.map(|(id, path, workload)| (*id, workload.clone(), stalls(path))).collect()
}

/// The parent first.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(end, _)| &path[..end])
}

fn number_after(text: &str, key: &str) -> Option<u64> {
    text.split_once(key)?.1.lines().next()?.parse().ok()
}
