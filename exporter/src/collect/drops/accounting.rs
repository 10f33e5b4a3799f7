//! The ledger, and the sources that feed it.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde_json::Value;

use super::{
    PROFILE,
    dropped::Dropped,
    ledger::Ledger,
    read::{
        NetworkReader, Purpose,
        kernel::Kernel,
        namespace::Namespace,
        namespaces::Namespaces,
        tracer::{Detail, LoadedTracer, Tracer},
    },
    stacks,
};
use crate::{
    collect::{Context, Settings},
    model::{SECOND, WindowPart},
};

/// Requests that come closer together than this share a reading.
const FRESH: u64 = SECOND / 10;
/// The longest time between readings when nobody asks, as with long windows.
const UNASKED: Duration = Duration::from_secs(30);
/// A new site is named within this time.
const NAMING: Duration = Duration::from_secs(2);

/// Counts drops, from its opening to its end, whatever is reloaded in between.
pub struct Accounting {
    context: Arc<Context>,
    pub reader: NetworkReader<Kernel>,
    pub tracer: Option<Tracer>,
    pub ledger: Ledger,
    /// The `node` label of the profile; `None` while there is no profile.
    node: Option<String>,
    /// What the profile has gained since a window last closed.
    profile: WindowPart,
    uplink_patterns: Vec<String>,
    /// When the last reading began and ended, and what it was for.
    last_reading: Option<(u64, u64, Purpose)>,
}

impl Accounting {
    /// An empty ledger, with no tracepoint yet.
    pub fn open(context: &Arc<Context>) -> Result<Self> {
        let (node, socket) = Namespace::of_node(&context.host)?;
        let kernel = Kernel::new(context, &node, socket);
        let namespaces = Namespaces::new(context.host.clone(), context.workloads.clone(), node);
        Ok(Self {
            context: context.clone(),
            reader: NetworkReader::new(context.host.clone(), kernel, Arc::new(namespaces)),
            tracer: None,
            ledger: Ledger::default(),
            node: None,
            profile: WindowPart::default(),
            uplink_patterns: Vec::new(),
            last_reading: None,
        })
    }

    /// Applies the settings. An error says why drops are not traced; the counters then stand in.
    pub fn configure(&mut self, settings: &Settings, detail: Detail) -> Result<()> {
        let drops = &settings.config.drops;
        let wanted = drops.reasons.then_some(detail);
        let is_kept = self.tracer.as_ref().map(|tracer| tracer.detail) == wanted;
        // Loading is slow, so the old program goes on counting meanwhile.
        let loaded = match wanted.filter(|_| !is_kept) {
            Some(detail) => LoadedTracer::load(&self.context, &self.reader.namespaces, detail),
            None => Ok(None),
        };
        // What has been dropped so far belongs to the old program and the old classes.
        if self.last_reading.is_some() {
            self.read(Purpose::Request);
        }
        if !is_kept {
            self.tracer = None;
        }
        let started = loaded.and_then(|loaded| {
            match (loaded, &self.tracer) {
                (Some(loaded), _) => {
                    self.tracer = Some(loaded.attach(&self.context, drops.stacks_per_second.0)?)
                }
                (None, kept) => {
                    kept.iter().for_each(|kept| kept.set_stacks_per_second(drops.stacks_per_second.0))
                }
            }
            Ok(())
        });
        self.ledger.configure(drops, &settings.plan);
        self.uplink_patterns.clone_from(&drops.uplinks);
        self.node = (detail.stacks && !settings.one_shot).then(|| settings.node.clone());
        self.read(Purpose::Request);
        started
    }

    /// Does what cannot wait for a reader, and says how often that is.
    pub fn tick(&mut self) -> Duration {
        let now = self.context.host.clock.now();
        let is_due = self.tracer.as_mut().is_some_and(|tracer| tracer.tick(now, &mut self.reader.failures));
        if is_due
            || self.last_reading.is_none_or(|(_, ended, _)| now - ended + SECOND > UNASKED.as_nanos() as u64)
        {
            self.read(Purpose::Routine);
        }
        if self.tracer.is_some() { NAMING } else { UNASKED }
    }

    /// Brings the ledger up to date for a scrape or `/status`.
    pub fn refresh(&mut self) {
        let now = self.context.host.clock.now();
        if !self
            .last_reading
            .is_some_and(|(_, ended, purpose)| purpose == Purpose::Request && now - ended <= FRESH)
        {
            self.read(Purpose::Request);
        }
    }

    /// Hands over the increases since the last call, and the same packets for the profile.
    pub fn close_window(&mut self, part: &mut WindowPart) {
        self.ledger.close_window(part);
        part.absorb(std::mem::take(&mut self.profile));
    }

    /// Its part of `/status`.
    pub fn status(&self) -> Value {
        let mut status = self.ledger.status();
        status["unreadable_namespaces"] = self.reader.closed_namespaces.into();
        status["failed_reads"] = self.reader.failures.status();
        status
    }

    /// Takes a reading, and returns the drops since the last.
    pub fn read(&mut self, purpose: Purpose) -> Vec<Dropped> {
        let clock = &self.context.host.clock;
        let began = clock.now();
        self.reader.read_links();
        let traced = self.tracer.as_mut().map(|tracer| tracer.read(began, &mut self.reader.failures));
        let drops = self
            .ledger
            .record(traced.as_ref(), |needs| self.reader.read(needs, &self.uplink_patterns, purpose));
        if let Some(node) = &self.node {
            let counted: Vec<_> = drops.iter().map(|dropped| stacks::counted(dropped, node)).collect();
            let since = self.last_reading.map_or(0, |(began, ..)| began);
            self.context.recorder.offer_counted(PROFILE, &(since..began), &counted);
            counted.into_iter().for_each(|counted| self.profile.counted.add(counted));
        }
        self.last_reading = Some((began, clock.now(), purpose));
        drops
    }
}
