//! The stored windows, as queries see them.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, ErrorKind},
    ops::Deref,
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::{
    format::{self, INCIDENTS, Incident, Newer, STATE, State, WINDOWS, WindowFile},
    window_file,
};
use crate::{
    files::Folder,
    model::{Finding, Window, text::printable},
    record::{Detail, Vocabulary, interner::Interner},
};

/// Where the files come from: a data folder, or a bundle.
pub trait Files: Send + Sync {
    /// The names and sizes of the files in one of its folders.
    fn list(&self, folder: &str) -> io::Result<Vec<(String, u64)>>;
    fn read(&self, path: &str) -> io::Result<Vec<u8>>;
}

impl Files for Folder {
    fn list(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        Folder::list(self, folder)
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        Folder::read(self, path)
    }
}

/// The index of the stored windows, and the way to read them.
pub struct Archive {
    files: Box<dyn Files>,
    index: Mutex<Index>,
    /// Each query in progress holds a copy.
    in_use: Arc<()>,
}

#[derive(Default)]
struct Index {
    /// With the size of each.
    windows: BTreeMap<WindowFile, u64>,
    damaged: BTreeSet<WindowFile>,
    /// All files that were found to be damaged, those that are no windows too.
    damaged_count: u64,
    /// Why the last read failed, if it was not for the file's content.
    read_error: Option<String>,
}

/// An archive whose files are not removed for having been thinned while this lives.
pub struct Lease(Arc<Archive>, #[expect(dead_code)] Arc<()>);

impl Deref for Lease {
    type Target = Archive;

    fn deref(&self) -> &Archive {
        &self.0
    }
}

/// All that a folder holds besides its windows.
#[derive(Default)]
pub struct Contents {
    /// `None` if the folder is new, or that file damaged.
    pub state: Option<State>,
    pub incidents: Vec<Finding>,
    /// The paths of files that are of no use: damaged incidents, and windows that a thinned file holds too.
    pub leftovers: Vec<String>,
}

impl Archive {
    /// An empty one.
    pub fn new(files: Box<dyn Files>) -> Arc<Self> {
        Arc::new(Self { files, index: Mutex::default(), in_use: Arc::default() })
    }

    /// Lists the windows anew, and reads the rest through `files`. No window is read.
    pub fn open(&self, files: Option<&dyn Files>) -> Result<Contents> {
        let (files, mut contents) = (files.unwrap_or(&*self.files), Contents::default());
        let listed = files.list(WINDOWS)?.into_iter();
        let mut windows: BTreeMap<WindowFile, u64> =
            listed.filter_map(|(name, size)| Some((name.parse().ok()?, size))).collect();
        contents.state = match files.read(STATE) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => self.parse_state(&read.context(STATE)?, !windows.is_empty())?,
        };
        for (name, _) in files.list(INCIDENTS)?.into_iter().filter(|(name, _)| name.ends_with(".json")) {
            let path = format!("{INCIDENTS}/{name}");
            let json = match files.read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                read => read.with_context(|| path.clone())?,
            };
            let named = |Incident { finding, .. }| {
                let is_plain = finding.id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
                ensure!(is_plain && format::incident_path(&finding.id) == path, "it holds another incident");
                Ok(finding)
            };
            match format::parse(&json).and_then(named) {
                Ok(incident) => contents.incidents.push(incident),
                Err(_) if !format::is_name_of_incident(&name) => {}
                Err(error) => {
                    self.note_damage(&path, &error);
                    contents.leftovers.push(path);
                }
            }
        }
        contents.leftovers.extend(take_out_sources(&mut windows).iter().map(WindowFile::path));
        self.index.lock().windows = windows;
        Ok(contents)
    }

    /// `None` if the file is ours and damaged, so that it may be written over. Only windows show that it is ours.
    fn parse_state(&self, json: &[u8], has_windows: bool) -> Result<Option<State>> {
        match format::parse(json) {
            Err(error) if error.is::<Newer>() => Err(error),
            Err(_) if format::is_anothers(json) => {
                bail!("its {STATE} is not pilotlight's; use a folder of its own")
            }
            Err(_) if !has_windows => {
                bail!(
                    "its {STATE} is not pilotlight's, or is damaged; use a folder of its own, or remove that file"
                )
            }
            parsed => Ok(parsed.inspect_err(|error| self.note_damage(STATE, error)).ok()),
        }
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        Lease(self.clone(), self.in_use.clone())
    }

    /// Whether a query is in progress.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.in_use) > 1
    }

    /// The files that can be read and overlap a time range, the oldest first.
    pub fn overlapping(&self, from: SystemTime, until: SystemTime) -> Vec<WindowFile> {
        let index = self.index.lock();
        index
            .windows
            .keys()
            .filter(|file| file.overlaps(from, until) && !index.damaged.contains(file))
            .copied()
            .collect()
    }

    /// The files that lie wholly within one.
    pub fn within(&self, from: SystemTime, until: SystemTime) -> Vec<WindowFile> {
        let (index, first) = (self.index.lock(), WindowFile { start: from, end: from, windows: 0 });
        index.windows.range(first..).map(|(&file, _)| file).take_while(|file| file.end <= until).collect()
    }

    /// The start of the oldest window, and the end of the newest.
    pub fn reach(&self) -> Option<(SystemTime, SystemTime)> {
        let windows = &self.index.lock().windows;
        Some((windows.first_key_value()?.0.start, windows.last_key_value()?.0.end))
    }

    /// Every file, with its size and whether it is damaged.
    pub fn sizes(&self) -> Vec<(WindowFile, u64, bool)> {
        let index = self.index.lock();
        index.windows.iter().map(|(&file, &size)| (file, size, index.damaged.contains(&file))).collect()
    }

    /// Lists `new` in place of `old`.
    pub fn replace(&self, old: &[WindowFile], new: Option<(WindowFile, u64)>) {
        let index = &mut *self.index.lock();
        for file in old {
            index.windows.remove(file);
            index.damaged.remove(file);
        }
        index.windows.extend(new);
    }

    /// A window; `None` if it cannot be read.
    pub fn load(
        &self,
        file: WindowFile,
        known: &Vocabulary,
        detail: Detail,
        interner: &mut Interner,
    ) -> Option<Window> {
        let read = self.files.read(&file.path());
        let is_gone = read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let error = read.as_ref().err().filter(|_| !is_gone);
        self.index.lock().read_error = error.map(|error| format!("stored windows cannot be read: {error}"));
        self.replace(is_gone.then_some(file).as_slice(), None);
        let bytes = read.ok()?;
        let decoded = window_file::decode(&bytes, known, detail, interner).and_then(|window| {
            ensure!((window.start, window.end) == (file.start, file.end), "it holds another window");
            Ok(window)
        });
        if let Err(error) = &decoded
            && self.index.lock().damaged.insert(file)
        {
            self.note_damage(&file.path(), error);
        }
        decoded.ok()
    }

    /// What is missing from answers about a time range. `needs_files` if they take anything from the disk.
    pub fn trouble(&self, from: SystemTime, until: SystemTime, needs_files: bool) -> Option<String> {
        let index = self.index.lock();
        let damaged = index.damaged.iter().filter(|file| file.overlaps(from, until)).count();
        let damage =
            (damaged > 0).then(|| format!("{damaged} of the stored windows are damaged, and left out"));
        index.read_error.clone().filter(|_| needs_files).or(damage)
    }

    /// How many files were found to be damaged.
    pub fn damaged(&self) -> u64 {
        self.index.lock().damaged_count
    }

    fn note_damage(&self, path: &str, error: &anyhow::Error) {
        self.index.lock().damaged_count += 1;
        tracing::warn!(
            "storage: {}",
            printable(format!("{path} is damaged, and is left out: {error:#}").as_bytes())
        );
    }
}

/// The files that a thinned one was made of. They are still there if its writer ended before it had removed them.
fn take_out_sources(windows: &mut BTreeMap<WindowFile, u64>) -> Vec<WindowFile> {
    let mut files: Vec<_> = windows.keys().copied().collect();
    files.sort_by_key(|file| (file.start, std::cmp::Reverse(file.windows)));
    let mut thinned_until = SystemTime::UNIX_EPOCH;
    files.retain(|file| {
        let is_source = file.end <= thinned_until;
        if !is_source && file.windows > 1 {
            thinned_until = file.end;
        }
        is_source
    });
    windows.retain(|file, _| !files.contains(file));
    files
}
