//! Asks debuginfod for debug files, without holding up the naming of stacks.

use std::{fs::File, sync::mpsc, thread, time::Duration};

use anyhow::Result;
use rustc_hash::FxHashSet;

use super::debuginfod;

const MAX_WAITING: usize = 64;
const MAX_REMEMBERED: usize = 4096;

/// Saves a URL to a file, within a size and a time; false if the server has no such file.
pub type Fetch = fn(&str, &mut File, u64, Duration) -> Result<bool>;

/// Debug files being fetched by a thread of their own, by build ID.
pub(super) struct Downloads {
    wanted: mpsc::SyncSender<String>,
    arrived: mpsc::Receiver<String>,
    asked: FxHashSet<String>,
}

impl Downloads {
    pub fn start(servers: Vec<String>, fetch: Fetch) -> Self {
        let (wanted, requests) = mpsc::sync_channel::<String>(MAX_WAITING);
        let (done, arrived) = mpsc::sync_channel(MAX_WAITING);
        thread::spawn(move || {
            for build_id in requests {
                match debuginfod::download(&build_id, &servers, fetch) {
                    Ok(Some(_)) => drop(done.send(build_id)),
                    Ok(None) => {}
                    Err(error) => tracing::warn!("debuginfod: build {build_id}: {error:#}"),
                }
            }
        });
        Self { wanted, arrived, asked: FxHashSet::default() }
    }

    /// The build IDs whose files have come since the last call.
    pub fn arrived(&self) -> impl Iterator<Item = String> {
        self.arrived.try_iter()
    }

    pub fn ask(&mut self, build_id: &str) {
        if self.asked.len() >= MAX_REMEMBERED {
            self.asked.clear();
        }
        if !build_id.is_empty()
            && !self.asked.contains(build_id)
            && self.wanted.try_send(build_id.into()).is_ok()
        {
            self.asked.insert(build_id.into());
        }
    }
}
