//! The ledger, and the sources that feed it.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde_json::Value;

use super::{
    ledger::Ledger,
    read::{
        Begun, NetworkReader, Purpose,
        links::RouteSocket,
        namespace::Namespace,
        namespaces::Namespaces,
        tracer::{LoadedTracer, Tracer},
    },
};
use crate::{
    collect::{Context, Settings},
    model::SECOND,
};

/// Readers that come closer together than this share a reading.
const FRESH: u64 = SECOND / 10;
/// The longest time between readings when nobody asks, as with long windows.
const UNASKED: Duration = Duration::from_secs(30);

/// Counts drops, from its opening to its end, whatever is reloaded in between.
pub struct Accounting {
    context: Arc<Context>,
    socket: RouteSocket,
    pub reader: NetworkReader,
    pub tracer: Option<Tracer>,
    pub ledger: Ledger,
    uplink_patterns: Vec<String>,
    /// When the last reading was taken, and what for.
    last_reading: Option<(u64, Purpose)>,
}

impl Accounting {
    /// An empty ledger, with no tracepoint yet.
    pub fn open(context: &Arc<Context>) -> Result<Self> {
        let (node, socket) = Namespace::of_node(&context.host)?;
        let namespaces = Namespaces::new(context.host.clone(), context.workloads.clone(), node);
        Ok(Self {
            context: context.clone(),
            socket,
            reader: NetworkReader::new(context.host.clone(), Arc::new(namespaces)),
            tracer: None,
            ledger: Ledger::default(),
            uplink_patterns: Vec::new(),
            last_reading: None,
        })
    }

    /// Applies the settings. An error says why drops are not traced; the counters then stand in.
    pub fn configure(&mut self, settings: &Settings) -> Result<()> {
        let drops = &settings.config.drops;
        let wanted = drops.reasons.then_some(drops.stacks_per_second.0 > 0);
        let is_kept = self.tracer.as_ref().map(Tracer::has_stacks) == wanted;
        // Loading is slow, so the old program goes on counting meanwhile.
        let loaded = match wanted.filter(|_| !is_kept) {
            Some(with_stacks) => LoadedTracer::load(&self.context, &self.reader.namespaces, with_stacks),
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
            if let Some(loaded) = loaded {
                self.tracer = Some(loaded.attach(&self.context)?);
            }
            Ok(())
        });
        if let Some(tracer) = &self.tracer {
            tracer.configure_stacks(drops.stacks_per_second.0, &drops.classes);
        }
        self.ledger.configure(drops, &settings.plan);
        self.uplink_patterns.clone_from(&drops.uplinks);
        self.read(Purpose::Request);
        started
    }

    /// Does what cannot wait for a reader, and says how often that is.
    pub fn tick(&mut self) -> Duration {
        self.read_if_older(UNASKED.as_nanos() as u64 - SECOND, Purpose::Routine);
        let now = self.context.host.clock.now();
        self.tracer.as_mut().map_or(UNASKED, |tracer| tracer.tick(now, &mut self.reader.failures))
    }

    /// Brings the ledger up to date.
    pub fn refresh(&mut self, purpose: Purpose) {
        self.read_if_older(FRESH, purpose);
    }

    /// Its part of `/status`.
    pub fn status(&self) -> Value {
        let mut status = self.ledger.status();
        status["unreadable_namespaces"] = self.reader.closed_namespaces.into();
        status["failed_reads"] = self.reader.failures.status();
        status
    }

    fn read_if_older(&mut self, age: u64, purpose: Purpose) {
        let now = self.context.host.clock.now();
        if self.last_reading.is_none_or(|(time, taken_for)| now - time > age || taken_for < purpose) {
            self.read(purpose);
        }
    }

    fn read(&mut self, purpose: Purpose) {
        let clock = &self.context.host.clock;
        let (host_links, time) = (self.socket.links(), clock.now());
        let traced = self.tracer.as_mut().map(|tracer| tracer.read(time, &mut self.reader.failures));
        let reading = self.reader.read(Begun { time, host_links, traced }, &self.uplink_patterns, purpose);
        self.ledger.record(&reading);
        self.last_reading = Some((clock.now(), purpose));
    }
}
