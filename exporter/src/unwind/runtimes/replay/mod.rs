//! Each version of each runtime, replayed from what was read of a real process. That ran the `chain` scene of
//! `tests/workloads/runtimes/`, whose comments say which lines its frames must have.

mod record;
mod recording;

use std::{cell::RefCell, collections::HashMap, fs, ops::Range, path::PathBuf};

use flate2::read::GzDecoder;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use self::recording::{Recording, Snapshot};
use super::{ALL, Kind, Place, Runtime, Sample, Target};
use crate::{
    binary::unwind::Registers,
    model::{Frames, Language, Line, ManualClock, Module, ModuleKind},
};

/// The workload, and the names of its `serve`, `post`, `tally` and `audit`.
fn workload(language: Language, version: &str) -> (&'static str, [&'static str; 4]) {
    match language {
        Language::Python if ["3.9", "3.10"].contains(&version) => {
            ("books.py", ["serve", "post", "tally", "audit"])
        }
        Language::Python => ("books.py", ["serve", "Books.post", "Books.tally", "Books.audit"]),
        Language::Jvm => (
            "Books.java",
            ["com.shop.Books.serve", "com.shop.Books.post", "com.shop.Books.tally", "com.shop.Books.audit"],
        ),
        Language::Node => ("books.js", ["serve", "post", "tally", "audit"]),
        Language::Ruby => ("books.rb", ["Object#serve", "Books#post", "Books#tally", "Books#audit"]),
        Language::Php => ("books.php", ["serve", "Books::post", "Books::tally", "Books::audit"]),
    }
}

fn path_of(kind: &Kind, version: &str) -> PathBuf {
    let name = format!("src/unwind/runtimes/replay/{}-{version}.json.gz", kind.language.name());
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(name)
}

fn load(kind: &Kind, version: &str) -> Recording {
    let file = fs::File::open(path_of(kind, version))
        .unwrap_or_else(|error| panic!("{} {version}: {error}", kind.title));
    serde_json::from_str(&std::io::read_to_string(GzDecoder::new(file)).unwrap()).unwrap()
}

/// A process of which only the recorded bytes can be read.
struct Replayed<'a> {
    recording: &'a Recording,
    memory: RefCell<HashMap<u64, u8>>,
}

impl Target for Replayed<'_> {
    fn symbol(&self, name: &'static str) -> Option<Range<u64>> {
        self.recording.symbols.get(name).cloned()
    }

    fn function(&self, address: u64) -> Vec<Range<u64>> {
        self.recording.functions.get(&address).cloned().unwrap_or_default()
    }

    fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let memory = self.memory.borrow();
        (address..address.checked_add(length as u64)?).map(|at| memory.get(&at).copied()).collect()
    }

    fn read_each(&self, ranges: &[(u64, usize)]) -> Vec<Option<Vec<u8>>> {
        ranges.iter().map(|&(address, length)| self.read(address, length)).collect()
    }
}

/// The functions of a stopped thread, from the outermost, and the most that one frame has of them.
fn functions_of(
    kind: &Kind,
    runtime: &mut dyn Runtime,
    target: &dyn Target,
    snapshot: &Snapshot,
    now: u64,
) -> (Vec<Line>, usize) {
    let stack = snapshot.stack();
    let copied =
        runtime.recipe().map(|recipe| recipe.follow(&stack, |address, bytes| target.number(address, bytes)));
    let (frames, module) =
        (Frames::default(), Module::without_file("[runtime]", ModuleKind::Runtime(kind.language)));
    let (copied, code_at) = (copied.unwrap_or_default().words, |address| snapshot.code_at(address));
    let outcome = Default::default();
    let sample = Sample {
        target,
        stack: &stack,
        copied: &copied,
        now,
        taken_at: now,
        clock: &ManualClock::default(),
        code_at: &code_at,
        frames: &frames,
        module: &module,
        recent: &Default::default(),
        outcome,
    };
    let (mut found, mut registers) = (Vec::new(), Some(Registers::from_pt_regs(&stack.registers)));
    for depth in 0..100 {
        let place = registers.and_then(|own| {
            Some(Place {
                registers: own,
                is_innermost: depth == 0,
                code: code_at(own.get(crate::arch::IP)?)?,
            })
        });
        let Some(stepped) = place.and_then(|place| runtime.step(&sample, &place)) else { break };
        found.extend(stepped.functions);
        registers = stepped.caller;
    }
    found.extend(runtime.runs(&sample).into_iter().flat_map(|run| run.frames));
    let most = found.iter().map(|frame| frame.lines.len()).max().unwrap_or(0);
    (found.iter().flat_map(|frame| frame.lines.iter().cloned()).rev().collect(), most)
}

fn replay(kind: &Kind, version: usize, recording: &Recording) -> Vec<(Vec<Line>, usize)> {
    let (target, mut runtime) = (Replayed { recording, memory: RefCell::default() }, None);
    let play = |(snapshot, now): (&Snapshot, u64)| {
        for (address, bytes) in recording.at_start.iter().filter(|_| now == 1).chain(&snapshot.memory) {
            target.memory.borrow_mut().extend((*address..).zip(bytes.iter().copied()));
        }
        runtime = runtime.take().or_else(|| (kind.attach)(version, &target, &snapshot.stack()));
        runtime
            .as_mut()
            .map(|runtime| functions_of(kind, &mut **runtime, &target, snapshot, now))
            .unwrap_or_default()
    };
    recording.snapshots.iter().zip(1..).map(play).collect()
}

#[test]
fn every_version_gives_the_known_chain_with_its_file_and_lines() {
    for (kind, (index, version)) in
        ALL.iter().flat_map(|kind| kind.versions.iter().enumerate().map(move |own| (kind, own)))
    {
        let (recording, (file, [serve, post, tally, audit])) =
            (load(kind, version), workload(kind.language, version));
        let stacks = replay(kind, index, &recording);
        let mut in_tally = 0;
        for (stack, _) in &stacks {
            let about = format!("{} {version}: {stack:#?}", kind.title);
            let chain: Vec<_> = stack.iter().skip_while(|line| *line.function != *serve).collect();
            let names: Vec<_> = chain.iter().map(|line| &*line.function).collect();
            // Now and then it asks for the time.
            if names.len() > 1 && names[1].contains("seconds") {
                continue;
            }
            assert!(names == [serve, post, tally] || names == [serve, post, audit], "{about}");
            assert!(chain.iter().all(|line| line.file.as_ref().unwrap().ends_with(file)), "{about}");
            if names[2] == tally {
                for (line, remark) in chain.iter().zip(["calls post", "calls tally", "in tally"]) {
                    assert!(
                        recording.source.lines().nth(line.line as usize - 1).unwrap().ends_with(remark),
                        "{about}"
                    );
                }
                in_tally += 1;
            }
        }
        assert!(in_tally >= 5, "{} {version}", kind.title);
        let inlines = [Language::Jvm, Language::Node].contains(&kind.language);
        assert_eq!(stacks.iter().any(|(_, most)| *most > 1), inlines, "{} {version}", kind.title);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn false_memory_never_makes_a_runtime_panic_or_spin(
        which in any::<Index>(),
        lies in vec((any::<Index>(), any::<Index>(), prop_oneof![Just(0), Just(u64::MAX), Just(1 << 31), any::<u64>(), 0..64_u64]), 1..6),
    ) {
        let all: Vec<_> = ALL.iter().flat_map(|kind| (0..kind.versions.len()).map(move |version| (kind, version))).collect();
        let (kind, version) = *which.get(&all);
        let mut recording = load(kind, kind.versions[version]);
        recording.snapshots.truncate(1);
        let mut pieces: Vec<_> = recording.snapshots[0].memory.values_mut().filter(|bytes| !bytes.is_empty()).collect();
        for (piece, place, lie) in lies {
            let bytes = &mut **piece.get_mut(&mut pieces);
            let start = place.index(bytes.len()) & !7;
            bytes[start..].iter_mut().zip(lie.to_le_bytes()).for_each(|(byte, own)| *byte = own);
        }
        prop_assert!(replay(kind, version, &recording).iter().all(|(stack, _)| stack.len() <= 5000));
    }
}
