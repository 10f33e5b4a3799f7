//! The files of a data folder. docs/storage.md describes them, and every later release must read them.

use std::{
    collections::BTreeMap,
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    model::{
        Finding,
        time::{as_nanos, unix_nanos},
    },
    record::Snapshot,
};

pub const VERSION: u32 = 1;
pub const STATE: &str = "state.json";
pub const WINDOWS: &str = "windows";
pub const INCIDENTS: &str = "incidents";

/// `state.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub format: u32,
    pub node: String,
    pub kernel: String,
    /// For each sink, the end of the last window that it has dealt with.
    pub sinks: BTreeMap<String, Position>,
    pub snapshots: Vec<Snapshot>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position(#[serde(with = "as_nanos")] pub SystemTime);

/// `incidents/ID.json`.
#[derive(Serialize, Deserialize)]
pub struct Incident {
    pub format: u32,
    pub finding: Finding,
}

/// The name of a file in `windows/`: `START-END-WINDOWS.json.gz`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WindowFile {
    pub start: SystemTime,
    pub end: SystemTime,
    /// How many it stands for: 1 until it is thinned.
    pub windows: u32,
}

/// A file that a later release has written.
#[derive(Debug)]
pub struct Newer(u32);

impl fmt::Display for Newer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "it has format {}, and this pilotlight knows only up to {VERSION}; use a newer one",
            self.0
        )
    }
}

impl std::error::Error for Newer {}

/// Reads JSON that has the key `format`, if that is one that is known.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    let Versioned { format } = serde_json::from_slice(json)?;
    ensure!(format <= VERSION, Newer(format));
    Ok(serde_json::from_slice(json)?)
}

/// Whether this is sound JSON, and no file of ours.
pub fn is_anothers(json: &[u8]) -> bool {
    serde_json::from_slice::<serde_json::Value>(json).is_ok_and(|value| !value["format"].is_u64())
}

/// Whether a file in `incidents/` is named as ours are, like `20270102T031210Z-5c5df49d.json`.
pub fn is_name_of_incident(name: &str) -> bool {
    NaiveDateTime::parse_and_remainder(name, Finding::START_OF_ID).is_ok()
}

/// A line of JSON.
pub fn line(value: &impl Serialize) -> Vec<u8> {
    let mut json = serde_json::to_vec(value).expect("the files' types are JSON");
    json.push(b'\n');
    json
}

/// The path and the content of an incident's file.
pub fn incident_file(finding: &Finding) -> (String, Vec<u8>) {
    (incident_path(&finding.id), line(&Incident { format: VERSION, finding: finding.clone() }))
}

pub fn incident_path(id: &str) -> String {
    format!("{INCIDENTS}/{id}.json")
}

impl WindowFile {
    /// From the top of the folder.
    pub fn path(&self) -> String {
        format!("{WINDOWS}/{}-{}-{}.json.gz", unix_nanos(self.start), unix_nanos(self.end), self.windows)
    }

    pub fn overlaps(&self, from: SystemTime, until: SystemTime) -> bool {
        self.start < until && self.end > from
    }
}

impl FromStr for WindowFile {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let numbers =
            name.strip_suffix(".json.gz").ok_or(())?.split('-').map(|part| part.parse().map_err(drop));
        let [start, end, windows]: [u64; 3] =
            numbers.collect::<Result<Vec<_>, _>>()?.try_into().map_err(drop)?;
        let [start, end] = [start, end].map(|nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos));
        let file = Self { start, end, windows: windows.try_into().map_err(drop)? };
        (start < end && file.path().ends_with(&format!("/{name}"))).then_some(file).ok_or(())
    }
}
