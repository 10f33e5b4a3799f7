//! Counts drops for one run of `pilotlight drops`.

use std::{collections::HashSet, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;

use super::{
    accounting::Accounting,
    dropped::Dropped,
    health,
    read::{Purpose, tracer::Detail},
    stacks,
};
use crate::{
    collect::{Context, Settings},
    model::{Health, Labels, SeriesTable, WindowPart},
    record::Contributor,
};

/// What drops can be split by.
pub const KEYS: [&str; 13] = [
    "reason",
    "function",
    "class",
    "direction",
    "stage",
    "netns",
    "interface",
    "namespace",
    "pod",
    "protocol",
    "port",
    "comm",
    "peer",
];
const MAX_ROWS: usize = 16384;

/// What the drops are split by.
pub enum Split {
    /// The labels of the two metrics.
    AsMetrics,
    /// Some of [`KEYS`]. Every drop then has a port and a protocol, and not only a loss at a socket.
    By(Vec<String>),
}

/// The drops with one value of each key.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub packets: u64,
    /// Those of the last reading.
    pub latest: u64,
}

/// The ledger, and what it has counted for the targets.
pub struct Watch {
    accounting: Accounting,
    split: Split,
    /// The network namespaces that targets have been in, by inode; `None` if every drop counts.
    namespaces: Option<HashSet<u64>>,
    rows: SeriesTable<Labels, Row>,
    /// The `node` label of the profile; `None` if no stacks are wanted.
    node: Option<String>,
    profile: Arc<Profile>,
    /// How drops are counted here.
    pub health: Vec<Health>,
}

/// The counts for the run's one window.
#[derive(Default)]
struct Profile(Mutex<WindowPart>);

impl Contributor for Profile {
    fn announce_end(&self) {}

    fn contribute(&self, _end: u64) -> WindowPart {
        std::mem::take(&mut self.0.lock())
    }
}

impl Watch {
    /// Starts counting.
    pub fn start(context: &Arc<Context>, settings: &Settings, split: Split, stacks: bool) -> Result<Self> {
        let has = |key| matches!(&split, Split::By(keys) if keys.iter().any(|own| own == key));
        let detail = Detail { stacks, ports: has("port") || has("protocol"), peers: has("peer") };
        let (mut accounting, profile) = (Accounting::open(context)?, Arc::<Profile>::default());
        let error = accounting.configure(settings, detail).err().map(|error| format!("{error:#}"));
        context.recorder.add_contributor(profile.clone());
        // A command is run to cause drops, which are seldom at its own sockets.
        let targets = &settings.config.targets;
        let mut watch = Self {
            health: health::of_counting(&accounting, &settings.config.drops, error.as_deref()),
            namespaces: (!targets.is_empty() && targets.command.is_none()).then(HashSet::new),
            rows: SeriesTable::new(MAX_ROWS),
            node: stacks.then(|| settings.node.clone()),
            accounting,
            split,
            profile,
        };
        watch.find_targets()?;
        Ok(watch)
    }

    /// Counts what has been dropped since the last call.
    pub fn read(&mut self) -> Result<()> {
        self.find_targets()?;
        self.rows.values_mut().for_each(|row| row.latest = 0);
        for dropped in self
            .accounting
            .read(Purpose::Request)
            .iter()
            .filter(|dropped| is_wanted(dropped, &self.namespaces))
        {
            let row = self.rows.row(
                self.split.labels(dropped),
                |_| Labels::from([("overflow", "true")]),
                |_| Row::default(),
            );
            (row.packets, row.latest) = (row.packets + dropped.packets, row.latest + dropped.packets);
            if let Some(node) = &self.node {
                self.profile.0.lock().counted.add(stacks::counted(dropped, node));
            }
        }
        // Neither the metrics' increases nor evidence are of use here.
        self.accounting.taken.clear();
        self.accounting.close_window(&mut WindowPart::default());
        Ok(())
    }

    /// The counts so far: losses first if they are split by class, and the most packets first.
    pub fn rows(&self) -> Vec<(Labels, Row)> {
        let mut rows: Vec<_> = self.rows.iter().map(|(labels, row)| (labels.clone(), row.clone())).collect();
        rows.sort_by_key(|(labels, row)| (labels.get("class") != "loss", std::cmp::Reverse(row.packets)));
        rows
    }

    /// Whether the budget has had the program detached.
    pub fn was_limited(&self) -> bool {
        self.accounting.tracer.as_ref().is_some_and(|tracer| tracer.was_limited())
    }

    fn find_targets(&mut self) -> Result<()> {
        let kernel = &mut self.accounting.reader.kernel;
        self.namespaces.as_mut().map_or(Ok(()), |namespaces| kernel.find_targets(namespaces))
    }
}

/// A target's drops are the losses at its sockets, and the other drops in a network namespace of its own.
fn is_wanted(dropped: &Dropped, namespaces: &Option<HashSet<u64>>) -> bool {
    let Some(namespaces) = namespaces else { return true };
    match (dropped.socket.as_ref().and_then(|socket| socket.owner.as_ref()), &dropped.victim) {
        (Some(owner), _) => owner.is_target,
        (None, victim) => victim
            .as_ref()
            .is_some_and(|victim| !victim.location.is_on_host() && namespaces.contains(&victim.inode)),
    }
}

impl Split {
    fn labels(&self, dropped: &Dropped) -> Labels {
        let (Self::By(keys), site) = (self, &dropped.site) else { return dropped.labels() };
        let all = (dropped.labels().with("function", &site.function))
            .with("protocol", site.protocol.map_or("", |protocol| protocol.name()))
            .with("port", if site.port == 0 { String::new() } else { site.port.to_string() })
            .with("peer", site.peer.map(|peer| peer.to_string()).unwrap_or_default());
        keys.iter().map(|key| (key, all.get(key))).collect()
    }
}
