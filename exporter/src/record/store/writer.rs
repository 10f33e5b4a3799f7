//! Keeps one data folder up to date with the history.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io::{self, ErrorKind},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, anyhow};

use super::{
    Archive, Settings,
    format::{self, INCIDENTS, STATE, State, VERSION, WINDOWS, WindowFile},
    upkeep::{Stock, space},
    window_file,
};
use crate::{
    files::Folder,
    model::{Finding, Window},
    record::{Cursor, Detail, History, incidents::stretches_of, interner::Interner, merge::Thinned},
};

/// A write waits for the disk to have stored it, which a busy one can take seconds for.
const WRITE_DEADLINE: Duration = Duration::from_secs(10);
const READ_DEADLINE: Duration = Duration::from_secs(2);
/// For `state.json`, the lock and the folders themselves. The largest folder has a sixty-fourth of its size in names.
const OVERHEAD_BYTES: u64 = 20 << 10;

pub struct Writer {
    pub path: PathBuf,
    history: Arc<History>,
    folder: Folder,
    pub archive: Arc<Archive>,
    pub cursor: Cursor,
    /// Whether the folder is ours, and has been read since it became so.
    is_open: bool,
    /// Whether it has been read at all.
    is_read: bool,
    /// Windows that begin before this may have been written by another process.
    others_until: SystemTime,
    state: Option<State>,
    /// As they are in the folder, each with its disk space.
    incidents: BTreeMap<String, (Arc<Finding>, u64)>,
    /// Files that no new query reads, with their disk space.
    leftovers: Vec<(String, u64)>,
    pub written_bytes: u64,
    /// Windows that are larger than all the room there is.
    pub too_large: u64,
}

impl Writer {
    /// Touches nothing yet. It will write the windows that are in memory too.
    pub fn new(path: PathBuf, history: &Arc<History>) -> Self {
        Self {
            folder: Folder::at(path.clone(), WRITE_DEADLINE),
            archive: Archive::new(Box::new(Folder::at(path.clone(), READ_DEADLINE))),
            cursor: history.cursor_at_oldest(),
            history: history.clone(),
            is_open: false,
            is_read: false,
            others_until: SystemTime::UNIX_EPOCH,
            state: None,
            incidents: BTreeMap::new(),
            leftovers: Vec::new(),
            written_bytes: 0,
            too_large: 0,
            path,
        }
    }

    /// Takes the folder, if it is not ours yet, and gives the history what is in it. One that cannot be
    /// written is still read.
    pub fn open(&mut self) -> Result<()> {
        let claimed = self.folder.claim(&[WINDOWS, INCIDENTS]);
        self.is_open &= matches!(claimed, Ok(false));
        match claimed {
            Ok(_) if self.is_open => Ok(()),
            Ok(_) => self.read().inspect(|()| self.is_open = true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(anyhow!(Busy)),
            Err(error) => {
                if !self.is_read && error.kind() != ErrorKind::TimedOut {
                    let _ = self.read();
                }
                Err(error.into())
            }
        }
    }

    /// Writes what has changed, and keeps within the limits. Says whether there is more to do at once.
    pub fn pass(&mut self, settings: &Settings, now: SystemTime) -> Result<bool> {
        self.open()?;
        let oldest = now - settings.retention;
        // First, so that a full disk gains what has grown too old.
        self.make_room(settings, oldest, 0)?;
        self.write_state(settings, oldest)?;
        let window = self.cursor.peek();
        if let Some(window) = &window {
            self.write_window(window, settings, oldest)?;
            self.cursor.advance();
        }
        self.write_incidents(settings, oldest)?;
        if window.is_some() {
            self.thin(settings, now)?;
        }
        Ok(self.cursor.behind() > 0)
    }

    /// The disk space of its files.
    pub fn bytes(&self) -> u64 {
        self.archive.sizes().iter().map(|&(_, bytes, _)| space(bytes)).sum::<u64>() + self.other_bytes()
    }

    fn other_bytes(&self) -> u64 {
        let incidents = self.incidents.values().map(|(_, space)| space);
        incidents.chain(self.leftovers.iter().map(|(_, space)| space)).sum()
    }

    fn read(&mut self) -> Result<()> {
        let contents = self.archive.open(Some(&self.folder))?;
        self.others_until = self.archive.reach().map_or(SystemTime::UNIX_EPOCH, |(_, until)| until);
        self.leftovers = contents.leftovers.iter().map(|path| (path.clone(), 0)).collect();
        let stored = |own: &Finding| {
            (own.id.clone(), (Arc::new(own.clone()), space(format::incident_file(own).1.len() as u64)))
        };
        self.incidents = contents.incidents.iter().map(stored).collect();
        (self.state, self.is_read) = (contents.state.clone(), true);
        self.history.adopt(self.archive.clone(), contents);
        Ok(())
    }

    fn write(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        self.folder.write(path, bytes).with_context(|| format!("cannot write {path}"))?;
        self.written_bytes += bytes.len() as u64;
        Ok(())
    }

    fn remove(&self, path: &str) -> Result<()> {
        self.folder.remove(path).with_context(|| format!("cannot remove {path}"))
    }

    fn write_state(&mut self, settings: &Settings, oldest: SystemTime) -> Result<()> {
        let (node, kernel, sinks) =
            (settings.node.clone(), settings.kernel.clone(), self.history.positions());
        let mut state = State { format: VERSION, node, kernel, sinks, snapshots: self.history.snapshots() };
        state.snapshots.retain(|snapshot| snapshot.until >= oldest);
        if self.state.as_ref() != Some(&state) {
            self.write(STATE, &format::line(&state))?;
            self.state = Some(state);
        }
        Ok(())
    }

    fn write_window(&mut self, window: &Window, settings: &Settings, oldest: SystemTime) -> Result<()> {
        let is_taken = window.start < self.others_until
            && !self.archive.overlapping(window.start, window.end).is_empty();
        if is_taken || window.end < oldest {
            return Ok(());
        }
        let (file, bytes) =
            (WindowFile { start: window.start, end: window.end, windows: 1 }, window_file::encode(window));
        if space(bytes.len() as u64) > self.room(settings) / 2 {
            self.too_large += 1;
            return Err(anyhow!("a window takes {} bytes; raise storage.max_size", bytes.len()))
                .inspect_err(|_| self.cursor.advance());
        }
        self.make_room(settings, oldest, bytes.len() as u64)?;
        self.write(&file.path(), &bytes)?;
        self.archive.replace(&[], Some((file, bytes.len() as u64)));
        Ok(())
    }

    /// They may take a quarter of the folder. Past that, the oldest go.
    fn write_incidents(&mut self, settings: &Settings, oldest: SystemTime) -> Result<()> {
        let (mut left, mut kept) = (settings.max_size / 4, Vec::new());
        let listed = self.history.incidents(|list| list.all());
        for incident in listed.iter().rev().filter(|incident| incident.until >= oldest) {
            let known =
                self.incidents.get(&incident.id).filter(|(own, _)| own == incident).map(|&(_, space)| space);
            let file = known.is_none().then(|| format::incident_file(incident));
            let taken = file.as_ref().map_or(known.unwrap_or(0), |(_, bytes)| space(bytes.len() as u64));
            let Some(rest) = left.checked_sub(taken) else { break };
            if let Some((path, bytes)) = file {
                self.make_room(settings, oldest, taken)?;
                self.write(&path, &bytes)?;
                self.incidents.insert(incident.id.clone(), (incident.clone(), taken));
            }
            left = rest;
            kept.push(&incident.id);
        }
        let is_gone = |id: &String| !kept.contains(&id);
        self.history.incidents(|list| {
            list.retain(|own| !(is_gone(&own.id) && listed.iter().any(|old| old.id == own.id)))
        });
        for id in self.incidents.keys().filter(|id| is_gone(id)).cloned().collect::<Vec<_>>() {
            self.remove(&format::incident_path(&id))?;
            self.incidents.remove(&id);
        }
        Ok(())
    }

    /// What the windows may take.
    fn room(&self, settings: &Settings) -> u64 {
        (settings.max_size - settings.max_size / 64).saturating_sub(OVERHEAD_BYTES + self.other_bytes())
    }

    fn stock(&self, settings: &Settings) -> Stock {
        let mut incidents = self.history.incidents(|list| list.all());
        incidents.sort_by_key(|incident| Reverse(incident.packets));
        let losses = incidents.iter().map(|own| (own.from.max(stretches_of(own)[1].0), own.until));
        let around = incidents.iter().flat_map(|incident| stretches_of(incident));
        let snapshots =
            self.history.snapshots().into_iter().rev().map(|snapshot| (snapshot.from, snapshot.until));
        Stock::new(
            self.archive.sizes(),
            &losses.chain(around).chain(snapshots).collect::<Vec<_>>(),
            self.room(settings),
        )
    }

    fn make_room(&mut self, settings: &Settings, oldest: SystemTime, wanted: u64) -> Result<()> {
        let mut surplus = self.stock(settings).surplus(oldest, wanted);
        if !self.leftovers.is_empty() && (!self.archive.is_in_use() || !surplus.is_empty()) {
            while let Some((path, _)) = self.leftovers.last() {
                self.remove(path)?;
                self.leftovers.pop();
            }
            surplus = self.stock(settings).surplus(oldest, wanted);
        }
        for file in surplus {
            self.remove(&file.path())?;
            self.archive.replace(&[file], None);
        }
        Ok(())
    }

    /// One step for each window that is written, which keeps up with any backlog and never makes a burst of work.
    fn thin(&mut self, settings: &Settings, now: SystemTime) -> Result<()> {
        let files = self.stock(settings).to_thin(now, settings.whole_for);
        let (Some(first), Some(last)) = (files.first(), files.last()) else { return Ok(()) };
        let (mut interner, mut thinned) = (Interner::default(), Thinned::default());
        for &file in &files {
            // The archive has reported it, and a damaged file is in no later run.
            let Some(window) = self.history.load(&self.archive, file, Detail::All, &mut interner) else {
                return Ok(());
            };
            thinned.add(window, &mut interner, settings.memory);
        }
        let file = WindowFile {
            start: first.start,
            end: last.end,
            windows: files.iter().map(|own| own.windows).sum(),
        };
        let bytes = window_file::encode(&thinned.finish(file.start, file.end));
        drop(interner);
        self.make_room(settings, now - settings.retention, bytes.len() as u64)?;
        self.write(&file.path(), &bytes)?;
        let sizes = self.archive.sizes().into_iter().filter(|(own, ..)| files.contains(own));
        self.leftovers.extend(sizes.map(|(own, bytes, _)| (own.path(), space(bytes))));
        self.archive.replace(&files, Some((file, bytes.len() as u64)));
        Ok(())
    }
}

/// The folder is another process's.
#[derive(Debug)]
pub struct Busy;

impl std::fmt::Display for Busy {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("another pilotlight is using it")
    }
}

impl std::error::Error for Busy {}

/// The value of the label `reason` for an error of a pass.
pub fn reason_of(error: &anyhow::Error) -> &'static str {
    match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        _ if error.is::<Busy>() => "in_use",
        _ if error.is::<format::Newer>() => "newer_format",
        Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => "full",
        Some(ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied) => "read_only",
        Some(ErrorKind::TimedOut) => "hung",
        _ => "other",
    }
}
