//! Makes a recording. `tests/runtimes/run --record` starts this once for each version.

use std::{
    cell::RefCell,
    env, fs,
    io::{BufRead, BufReader, Write},
    ops::Range,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use nix::{
    sys::{
        ptrace,
        wait::{WaitPidFlag, waitpid},
    },
    unistd::Pid,
};

use super::{
    functions_of, path_of,
    recording::{Memory, Recording, Snapshot},
    workload,
};
use crate::{
    arch::SP,
    binary::unwind::Registers,
    config::{Config, plan::Plan},
    host::{Host, files::Owner, processes::Processes},
    model::Language,
    unwind::{
        memory::{Allowance, Pages, ProcessMemory},
        native::NativeUnwinder,
        runtimes::{
            Target,
            builds::{Build, is_likely_library},
            live::Live,
        },
    },
};

const SNAPSHOTS: usize = 16;
const STACK_BYTES: u64 = 4096;

/// Notes all that is asked of a process.
struct Noting<'a> {
    live: Live<'a>,
    recording: &'a RefCell<Recording>,
    memory: RefCell<Memory>,
}

impl Target for Noting<'_> {
    fn symbol(&self, name: &'static str) -> Option<Range<u64>> {
        let found = self.live.symbol(name)?;
        self.recording.borrow_mut().symbols.insert(name.into(), found.clone());
        Some(found)
    }

    fn function(&self, address: u64) -> Vec<Range<u64>> {
        self.recording.borrow_mut().functions.entry(address).or_insert(self.live.function(address)).clone()
    }

    fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = self.live.read(address, length)?;
        // Of the source of Node's own scripts, only the ends of the lines are needed.
        if length > 512
            && !bytes.contains(&0)
            && bytes.iter().filter(|byte| byte.is_ascii()).count() > length / 10 * 9
        {
            bytes.iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b' ');
        }
        let mut memory = self.memory.borrow_mut();
        let known = memory.entry(address).or_default();
        known.extend(bytes.iter().skip(known.len()));
        Some(bytes)
    }

    fn read_each(&self, ranges: &[(u64, usize)]) -> Vec<Option<Vec<u8>>> {
        ranges.iter().map(|&(address, length)| self.read(address, length)).collect()
    }
}

#[test]
#[ignore = "it checks nothing, and writes the recording of the runtime that PILOTLIGHT_RECORD names"]
fn record() {
    let given = env::var("PILOTLIGHT_RECORD").expect("a language and a program");
    let (language, program) = given.split_once(' ').unwrap();
    let language = Language::ALL.into_iter().find(|own| own.name() == language).unwrap();
    let (folder, (file, _)) = (tempfile::tempdir().unwrap(), workload(language, ""));
    let source = fs::read_to_string(
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/workloads/runtimes").join(file),
    )
    .unwrap();
    // Java runs a source file only from the folder of its package.
    let file = format!("com/shop/{file}");
    fs::create_dir_all(folder.path().join("com/shop")).unwrap();
    fs::write(folder.path().join(&file), &source).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", &format!("exec {program} {file} chain 600")]).current_dir(&folder).env_clear();
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).lines().next();
    child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    thread::sleep(Duration::from_secs(2));
    let recording = RefCell::new(Recording { source, ..Recording::default() });
    let taken = crate::symbols::cache::guarded(|| take_snapshots(child.id(), &recording));
    child.kill().unwrap();
    child.wait().unwrap();
    let mut out = GzEncoder::new(fs::File::create(taken.unwrap()).unwrap(), Compression::best());
    out.write_all(&serde_json::to_vec(&recording).unwrap()).unwrap();
    out.finish().unwrap();
}

/// Gives the path that the recording belongs at.
fn take_snapshots(pid: u32, recording: &RefCell<Recording>) -> std::path::PathBuf {
    let (host, described) = (Host::own(), procfs::process::Process::new(pid as i32).unwrap());
    let tid = described.tasks().unwrap().flatten().max_by_key(|task| task.stat().unwrap().utime).unwrap().tid;
    let (mut processes, mut native) = (
        Processes::new(host.clone()),
        NativeUnwinder::new(host.clone(), &Plan::of(&Config::default()).shares(0)),
    );
    let (process, pages, allowance) =
        (processes.sampled(pid, pid, 0), Pages::default(), Allowance::default());
    let owner = Owner { pid, tid: pid, ..Owner::default() };
    let memory =
        ProcessMemory { host: &host, owner, serial: 1, pages: &pages, allowance: &allowance, now: 0 };
    let mut likely = process.mappings().filter(|mapping| is_likely_library(&mapping.region));
    let build = |(binary, bias): (std::sync::Arc<_>, u64)| Some((Build::of(&binary, &binary.open()?)?, bias));
    let (build, bias) = likely.find_map(|mapping| native.binary(mapping, &memory).and_then(build)).unwrap();
    let target =
        Noting { live: Live { memory: &memory, build: &build, bias }, recording, memory: RefCell::default() };
    let (thread, mut runtime, stat) = (Pid::from_raw(tid), None, described.stat().unwrap());
    ptrace::seize(thread, ptrace::Options::empty()).unwrap();
    for now in 1..=SNAPSHOTS as u64 {
        thread::sleep(Duration::from_micros(fastrand::u64(5000..20_000)));
        ptrace::interrupt(thread).unwrap();
        waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
        pages.clear();
        let (registers, thread_pointer) = registers_of(thread);
        let sp = Registers::from_pt_regs(&registers).get(SP).unwrap();
        let length =
            Some(stat.startstack.wrapping_sub(sp)).filter(|&left| left < STACK_BYTES).unwrap_or(STACK_BYTES);
        let mut snapshot = Snapshot {
            registers,
            thread_pointer,
            code_start: stat.startcode,
            stack: (sp, memory.read(sp, length as usize).unwrap()),
            code: process
                .mappings()
                .map(|own| (own.region.start..own.region.end, own.region.inode != 0))
                .collect(),
            memory: Memory::new(),
        };
        let runtime = runtime.get_or_insert_with(|| {
            let attached = (build.kind.attach)(build.version().unwrap(), &target, &snapshot.stack());
            recording.borrow_mut().at_start = target.memory.take();
            attached.unwrap()
        });
        functions_of(build.kind, &mut **runtime, &target, &snapshot, now);
        snapshot.memory = target.memory.take();
        recording.borrow_mut().snapshots.push(snapshot);
        ptrace::cont(thread, None).unwrap();
    }
    ptrace::interrupt(thread).unwrap();
    waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap();
    ptrace::detach(thread, None).unwrap();
    path_of(build.kind, &build.found.version)
}

/// A stopped thread's `struct pt_regs`, and its thread pointer.
#[cfg(target_arch = "x86_64")]
fn registers_of(thread: Pid) -> (Vec<u64>, u64) {
    let word = |index: usize| ptrace::read_user(thread, (8 * index) as ptrace::AddressType).unwrap() as u64;
    ((0..21).map(word).collect(), word(21))
}
