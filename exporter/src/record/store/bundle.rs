//! A data folder away from its exporter: read by another process, or packed into an incident's bundle.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufReader, ErrorKind, Read},
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use flate2::bufread::GzDecoder;

use super::{
    archive::{Archive, Files},
    format::{self, STATE, State, VERSION, WindowFile},
    window_file,
};
use crate::{
    files::Folder,
    model::{Finding, Window},
    record::{Detail, History, incidents::stretches_of, thin::thin},
};

/// The folder of a bundle that is a data folder. It lies in the one folder that a bundle has at its top.
const DATA: &str = "data";
const MAX_BUNDLE_BYTES: u64 = 1 << 30;

/// A data folder or a bundle, which is only read.
pub struct Recording {
    pub history: Arc<History>,
    pub node: String,
    pub kernel: String,
    archive: Arc<Archive>,
}

impl Recording {
    /// Opens a data folder, a bundle or an unpacked bundle. `history` is empty, and knows the kinds of profile.
    pub fn open(path: &Path, history: Arc<History>) -> Result<Self> {
        let (files, name) = (files_at(path), path.display());
        let archive = Archive::new(files.with_context(|| name.to_string())?);
        let contents = archive.open(None).with_context(|| name.to_string())?;
        ensure!(
            contents.state.is_some() || archive.reach().is_some(),
            "{name} is neither a data folder nor a bundle of pilotlight's: it has no {STATE}"
        );
        let State { node, kernel, .. } = contents.state.clone().unwrap_or_default();
        history.adopt(archive.clone(), contents);
        Ok(Self { history, node, kernel, archive })
    }

    /// Takes in what an exporter has written since.
    pub fn refresh(&self) -> Result<()> {
        let contents = self.archive.open(None)?;
        self.history.incidents(|list| list.retain(|_| false));
        self.history.adopt(self.archive.clone(), contents);
        Ok(())
    }
}

fn files_at(path: &Path) -> Result<Box<dyn Files>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(Box::new(unpack(File::open(path)?).context("it is not a whole bundle")?));
    }
    let inner =
        Some(path.join(DATA)).filter(|inner| inner.join(STATE).exists() && !path.join(STATE).exists());
    Ok(Box::new(Folder::at(std::path::absolute(inner.as_deref().unwrap_or(path))?, Duration::MAX)))
}

/// The files of a bundle's data folder. Nothing is written, so no path in it can do harm.
fn unpack(file: File) -> Result<BTreeMap<String, Vec<u8>>> {
    let (mut bundle, mut files) =
        (tar::Archive::new(GzDecoder::new(BufReader::new(file)).take(MAX_BUNDLE_BYTES)), BTreeMap::new());
    for entry in bundle.entries()? {
        let (mut entry, mut bytes) = (entry?, Vec::new());
        if let Some((_, path)) = entry.path()?.into_owned().to_string_lossy().split_once(&format!("/{DATA}/"))
        {
            entry.read_to_end(&mut bytes)?;
            files.insert(path.to_owned(), bytes);
        }
    }
    // The checksum comes last.
    io::copy(&mut bundle.into_inner(), &mut io::sink())?;
    Ok(files)
}

impl Files for BTreeMap<String, Vec<u8>> {
    fn list(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        let inside = |(path, bytes): (&String, &Vec<u8>)| {
            Some((path.strip_prefix(folder)?.strip_prefix('/')?.to_owned(), bytes.len() as u64))
        };
        Ok(self.iter().filter_map(inside).collect())
    }

    fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        self.get(path).cloned().ok_or(ErrorKind::NotFound.into())
    }
}

/// Passes to `add` the path and content of each file of a data folder that holds one incident, its windows, and the
/// other incidents of its time. The windows' stacks are thinned if they would take more than `room` bytes.
pub fn files_of(
    history: &History,
    incident: &Finding,
    [node, kernel]: [&str; 2],
    room: usize,
    mut add: impl FnMut(&str, &[u8]),
) {
    let mut add = |path: &str, bytes: &[u8]| add(&format!("{DATA}/{path}"), bytes);
    add(
        STATE,
        &format::line(&State {
            format: VERSION,
            node: node.into(),
            kernel: kernel.into(),
            ..State::default()
        }),
    );
    for other in history
        .incidents(|list| list.all())
        .iter()
        .filter(|own| own.from < incident.until && own.until > incident.from)
    {
        let (path, bytes) = format::incident_file(other);
        add(&path, &bytes);
    }
    let stretches = stretches_of(incident);
    let count: usize = stretches.iter().map(|&(from, until)| history.spans(from, until).len()).sum();
    let mut packed_until = SystemTime::UNIX_EPOCH;
    for (from, until) in stretches {
        for window in history.scan(from.max(packed_until), until, Detail::All) {
            if window.start >= packed_until {
                packed_until = window.end;
                add(
                    &WindowFile { start: window.start, end: window.end, windows: 1 }.path(),
                    &encode_within(&window, room / count.max(1)),
                );
            }
        }
    }
}

fn encode_within(window: &Window, room: usize) -> Vec<u8> {
    let (mut bytes, mut window) = (window_file::encode(window), window.clone());
    let mut most = window.profiles.iter().map(|profile| profile.samples.len()).max().unwrap_or(0);
    while bytes.len() > room && most > 64 {
        most /= 2;
        window.profiles.iter_mut().for_each(|own| own.samples = thin(std::mem::take(&mut own.samples), most));
        bytes = window_file::encode(&window);
    }
    bytes
}
