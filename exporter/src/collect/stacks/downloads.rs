//! Asks debuginfod for debug files, without holding up the naming of stacks.

use std::{sync::mpsc, thread};

use rustc_hash::FxHashSet;

use crate::{binary::debug, net};

const MAX_WAITING: usize = 64;
const MAX_REMEMBERED: usize = 4096;

/// Debug files being fetched by a thread of their own, by build ID.
pub(super) struct Downloads {
    wanted: mpsc::SyncSender<String>,
    arrived: mpsc::Receiver<String>,
    asked: FxHashSet<String>,
}

impl Downloads {
    pub fn start(servers: Vec<String>) -> Self {
        let (wanted, requests) = mpsc::sync_channel::<String>(MAX_WAITING);
        let (done, arrived) = mpsc::sync_channel(MAX_WAITING);
        thread::spawn(move || {
            for build_id in requests {
                match debug::download(&build_id, &servers, net::download) {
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
