//! Records the fixture of the stack pipeline's replay tests. As root, in `exporter/`:
//!
//!     cargo run --example record-stacks

#[path = "../src/collect/stacks/replay/recording.rs"]
mod recording;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::Path,
    process::{self, Command},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use pilotlight_bpf::{
    Shared,
    arch::PAGE_BYTES,
    kernel::possible_cpus,
    process_log::{Change, ProcessLog},
    raw_sample::{Context, Origin, RawSample, SampleQueue, UserStack},
    sampler::{Sampler, Timer},
    stack_ring::StackRing,
    targets::{Filter, Target, TargetSet},
};
use recording::{ProcessRecord, Recording, Sample, User};

const FOLDER: &str = "src/collect/stacks/replay";
const PERIOD: Duration = Duration::from_millis(1);
/// Small, so that a short recursion passes it.
const STACK_BYTES: u32 = 16 << 10;
/// Where the kernel lies when its address is not random. The real one stays out of the recording.
const KERNEL_BASE: u64 = 0xffff_ffff_8100_0000;

fn main() -> Result<()> {
    let (folder, mut recording) = (tempfile::tempdir()?, Recording::default());
    for (name, define) in [("first", "-DFIRST"), ("second", "-DSECOND")] {
        let flags = "-O2 -g -Wall -Werror -fomit-frame-pointer -static -nostdlib -Wl,-z,noseparate-code";
        let mut gcc = Command::new("gcc");
        gcc.args(flags.split(' ')).args([define, "-fdebug-prefix-map=/proc/self/cwd=.", "scenes.c", "-o"]);
        ensure!(
            gcc.arg(folder.path().join(name))
                .current_dir(FOLDER)
                .env("PWD", "/proc/self/cwd")
                .status()?
                .success()
        );
        recording.files.insert(format!("/app/{name}"), fs::read(folder.path().join(name))?);
    }
    record(folder.path(), &mut recording)?;
    recording.kallsyms = rebase_kernel(&mut recording.samples)?;
    let mut file = GzEncoder::new(File::create(format!("{FOLDER}/stacks.json.gz"))?, Compression::best());
    serde_json::to_writer(&mut file, &recording)?;
    file.finish()?;
    println!("{} samples and {} process records", recording.samples.len(), recording.changes.len());
    Ok(())
}

/// Runs the scenes, with this process and its children as the only targets.
fn record(folder: &Path, recording: &mut Recording) -> Result<()> {
    let (shared, targets) = (Shared::load(None)?, TargetSet::new(&[Filter::Pid])?);
    targets.add(Target::Pid(process::id()))?;
    shared.use_targets(Some(&targets))?;
    shared.set_stack_bytes(STACK_BYTES)?;
    let (_adoption, mut ring) = (shared.adopt_children()?, StackRing::new(32 << 20)?);
    let (sampler, cpus) = (Sampler::load(&shared, &ring, 1)?, 0..possible_cpus() as u32);
    let mut logs = cpus.clone().map(|cpu| ProcessLog::open(cpu, 4 << 20)).collect::<Result<Vec<_>, _>>()?;
    let sampling = cpus.map(|cpu| sampler.attach(Timer::open(cpu, PERIOD)?)).collect::<Result<Vec<_>>>()?;
    ensure!(Command::new(folder.join("first")).arg(folder.join("second")).status()?.success());
    drop(sampling);

    let mut changes = Vec::new();
    logs.iter_mut().for_each(|log| log.drain(|time, change| changes.push((time, change))));
    changes.sort_by_key(|(time, _)| *time);
    // Before its exec, the first process is a copy of this one.
    let ours: Vec<_> = targets.pids().into_iter().filter(|&pid| pid != process::id()).collect();
    changes.retain(|(_, change)| match change {
        Change::Fork { parent: pid, .. }
        | Change::Exec { pid }
        | Change::Exit { pid }
        | Change::Map { pid, .. } => ours.contains(pid),
        Change::KernelCode { .. } | Change::Lost(_) => false,
    });
    let start = changes.first().context("no process was seen")?.0;
    for (time, mut change) in changes {
        if let Change::Map { region, .. } = &mut change
            && let Some(name) = region.path.strip_prefix(folder.as_os_str().as_encoded_bytes())
        {
            region.path = [b"/app", name].concat().into();
        }
        recording.changes.push((time - start, ProcessRecord(change)));
    }
    while let Some(RawSample { origin, kernel, user, .. }) = ring.peek() {
        if ours.contains(&origin.pid) && origin.time > start && origin.context == Context::Task {
            let origin = Origin { time: origin.time - start, cgroup: 0, ..origin };
            recording.samples.push(Sample { origin, kernel: kernel.into_owned(), user: user.map(owned) });
        }
        ring.advance();
    }
    Ok(())
}

/// The stack, without the bytes of the ring that lie around it.
fn owned(stack: UserStack<'_>) -> User {
    let skipped = stack.start as usize % PAGE_BYTES;
    let mut pages = stack.pages.to_vec();
    pages.truncate(skipped + (stack.end - stack.start) as usize);
    pages.iter_mut().take(skipped).for_each(|byte| *byte = 0);
    let chain: Vec<_> = stack.chain.iter().copied().take_while(|link| link[0] != 0).collect();
    User(UserStack {
        registers: stack.registers.to_vec().into(),
        pages: pages.into(),
        chain: chain.into(),
        root: Default::default(),
        runtime: Default::default(),
        ..stack
    })
}

/// Moves the samples' kernel addresses to [`KERNEL_BASE`], and lists their functions.
fn rebase_kernel(samples: &mut [Sample]) -> Result<String> {
    let text = fs::read_to_string("/proc/kallsyms")?;
    let code = text.lines().filter(|line| line.contains(" T ") || line.contains(" t "));
    let symbols = code.filter_map(|line| Some((u64::from_str_radix(&line[..16], 16).ok()?, line.get(17..)?)));
    let symbols: BTreeMap<_, _> = symbols.filter(|(address, _)| *address != 0).collect();
    let shift = symbols.keys().next().context("the kernel hides its addresses")?.wrapping_sub(KERNEL_BASE);
    let mut needed = BTreeMap::new();
    for address in samples.iter_mut().flat_map(|sample| &mut sample.kernel) {
        needed
            .extend(symbols.range(..*address).next_back().into_iter().chain(symbols.get_key_value(address)));
        *address = address.wrapping_sub(shift);
    }
    let line = |(address, symbol): (&u64, &&str)| format!("{:x} {symbol}\n", address.wrapping_sub(shift));
    Ok(needed.into_iter().map(line).collect())
}
