//! Plays a recording through the unwinder, the symbolizer and the recorder, with no kernel and on a clock
//! that the test moves. `scenes.c` says what each sample's stack must be.

mod recording;
mod unwinding;
mod windows;

use std::{
    collections::VecDeque,
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use flate2::read::GzDecoder;
use pilotlight_bpf::{process_log::Change, raw_sample::RawSample};
use tempfile::TempDir;

use self::recording::Recording;
use super::{Parts, Route, Source, State, Trigger, assemble::Assembler, drain::take_in_order};
use crate::{
    collect::{Settings, cpu},
    config::{Config, plan::Plan},
    host::{Host, workloads::Workloads},
    model::{Clock, Labels, ManualClock, Metrics, Sample, Value, Window},
    record::{self, Recorder},
    unwind::Unwinder,
};

/// The recording's time between samples.
const PERIOD: Duration = Duration::from_millis(1);
const MILLISECOND: u64 = 1_000_000;
const ROOMY: record::Settings = record::Settings {
    window: Duration::from_secs(3600),
    history: Duration::from_secs(3600),
    bytes: 32 << 20,
    label_sets: 1000,
};

/// A node on which the recorded processes have ended, and the pipeline that is to see them run.
struct Replay {
    root: TempDir,
    clock: Arc<ManualClock>,
    /// What is yet to be played. A test may change it first.
    samples: Vec<RawSample<'static>>,
    changes: Vec<(u64, Change)>,
    source: Option<Source>,
    state: Arc<State>,
    unwinder: Unwinder,
    assembler: Assembler,
    recorder: Arc<Recorder>,
}

impl Replay {
    fn new(windows: record::Settings) -> Self {
        let file = GzDecoder::new(&include_bytes!("stacks.json.gz")[..]);
        let recording: Recording = serde_json::from_str(&std::io::read_to_string(file).unwrap()).unwrap();
        let (root, clock) = (TempDir::new().unwrap(), Arc::new(ManualClock::default()));
        let mut host = Host::at(root.path());
        host.clock = clock.clone();
        for folder in ["app", "tmp", "proc/1", "sys/fs/cgroup/cgroup.controllers"] {
            fs::create_dir_all(host.path(folder)).unwrap();
        }
        symlink(root.path(), host.proc("1/root")).unwrap();
        fs::write(host.proc("kallsyms"), recording.kallsyms).unwrap();
        recording.files.iter().for_each(|(path, bytes)| fs::write(host.path(&path[1..]), bytes).unwrap());
        let mut changes: Vec<_> =
            recording.changes.into_iter().map(|(time, change)| (time, change.0)).collect();
        for (_, change) in &mut changes {
            if let Change::Map { region, .. } = change
                && region.inode != 0
            {
                region.inode =
                    fs::metadata(host.path(str::from_utf8(&region.path[1..]).unwrap())).unwrap().ino();
            }
        }

        let config = Config::default();
        let state = State::new(&Arc::new(Settings {
            plan: Plan::of(&config),
            config,
            node: "n1".into(),
            one_shot: false,
        }));
        let (recorder, source) = (
            Recorder::new(windows, clock.clone()),
            state.sources.register(Trigger::Timer(PERIOD), Route::Profile(cpu::PROFILE, None)),
        );
        let parts = Parts {
            workloads: Arc::new(Workloads::discover(&host)),
            host: host.clone(),
            recorder: recorder.clone(),
            fetch: |url, _, _, _| panic!("{url} was asked for"),
        };
        let mut samples: Vec<RawSample> = recording.samples.into_iter().map(Into::into).collect();
        samples.sort_by_key(|sample| sample.origin.time);
        samples.iter_mut().for_each(|sample| sample.origin.source = source.id());
        let shares = state.options.lock().shares;
        let (unwinder, assembler) = (
            Unwinder::new(&host, recorder.frames.clone(), shares),
            Assembler::new(state.clone(), parts, true),
        );
        Self { root, clock, samples, changes, source: Some(source), state, unwinder, assembler, recorder }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    /// A moment after the last sample.
    fn end(&self) -> u64 {
        self.samples.last().map_or(0, |last| last.origin.time).max(self.clock.now()) + MILLISECOND
    }

    /// The samples of a scene that are yet to be played.
    fn scene(&mut self, name: &str) -> Vec<&mut RawSample<'static>> {
        let comm = [name.as_bytes(), b"\0"].concat();
        self.samples.iter_mut().filter(|sample| sample.origin.comm.starts_with(&comm)).collect()
    }

    /// Moves the clock to `until`, makes one pass over the queues, and closes the windows that are due.
    fn play_until(&mut self, until: u64) {
        self.clock.advance(Duration::from_nanos(until - self.clock.now()));
        let mut queues = [VecDeque::new(), VecDeque::new()];
        for (index, sample) in self.samples.extract_if(.., |sample| sample.origin.time <= until).enumerate() {
            queues[index / 3 % 2].push_back(sample);
        }
        let changes = self.changes.extract_if(.., |(time, _)| *time <= until).collect();
        let (samples, _) = take_in_order(queues.iter_mut().collect(), until, usize::MAX);
        self.assembler.take(&self.unwinder.take(until, changes, samples));
        self.recorder.advance(until);
    }

    /// Plays the rest in one pass, and gives all windows.
    fn finish(&mut self) -> Vec<Arc<Window>> {
        self.play_until(self.end());
        self.recorder.finish(self.clock.now());
        self.recorder
            .history
            .windows(SystemTime::UNIX_EPOCH, self.clock.wall() + Duration::from_secs(1 << 30))
    }

    fn counter<const N: usize>(&self, name: &str, labels: [(&str, &str); N]) -> u64 {
        let mut metrics = Metrics::default();
        self.state.counts.metrics(&mut metrics);
        self.recorder.metrics(&mut metrics);
        match metrics.family(name).unwrap().series[&Labels::from(labels)] {
            Value::Number(value) => value as u64,
            Value::Histogram(_) => panic!("{name} is a histogram"),
        }
    }
}

fn cpu_samples(windows: &[Arc<Window>]) -> impl Iterator<Item = &Sample> {
    windows.iter().filter_map(|window| window.profile(cpu::PROFILE)).flat_map(|profile| &profile.samples)
}

fn count(windows: &[Arc<Window>]) -> usize {
    cpu_samples(windows).map(|sample| sample.count as usize).sum()
}

/// The functions of a sample from its root: the user's, and the kernel's.
fn folded(sample: &Sample) -> [String; 2] {
    [false, true].map(|is_kernel| {
        let functions =
            sample.stack.functions_from_root().filter(|(frame, _)| frame.is_kernel() == is_kernel);
        functions.map(|(_, line)| &*line.function).collect::<Vec<_>>().join(";")
    })
}
