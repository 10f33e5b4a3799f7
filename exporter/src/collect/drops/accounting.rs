//! The ledger, and the sources that feed it.

use std::{ops::Range, sync::Arc, time::Duration};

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
        pace::{Pace, thread_cpu_time},
        tracer::{Detail, LoadedTracer, Tracer},
    },
    reading::{SocketCounts, SoftnetCounts},
    sentinel::Sentinel,
    stacks,
};
use crate::{
    collect::{Context, Settings},
    config::drops::Class,
    model::{SECOND, WindowPart},
};

/// Requests that come closer together than this share a reading.
const FRESH: u64 = SECOND / 10;
/// The longest time between readings when nobody asks, as with long windows.
const UNASKED: Duration = Duration::from_secs(30);
/// A new loss is noticed within this time.
pub const TICK: Duration = Duration::from_secs(1);

/// One reading, for the gathering of evidence.
pub struct Taken {
    /// The time in which its drops happened.
    pub span: Range<u64>,
    pub drops: Vec<Dropped>,
    /// Empty unless a socket may have lost packets.
    pub sockets: Vec<SocketCounts>,
    pub softnet: Vec<SoftnetCounts>,
}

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
    sentinel: Sentinel,
    /// The last tick at which no loss had begun.
    calm_at: u64,
    /// Of the looks for a loss, which never end, and of the readings during one, which must not wait for those.
    looking: Pace,
    following: Pace<20>,
    /// The readings since this was last emptied, which its owner does after every call.
    pub taken: Vec<Taken>,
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
            sentinel: Sentinel::default(),
            calm_at: 0,
            looking: Pace::default(),
            following: Pace::default(),
            taken: Vec::new(),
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

    /// Takes a reading if a loss has begun, if one `is_wanted`, or if the last is old. Call it every [`TICK`].
    pub fn tick(&mut self, is_wanted: bool) {
        let (host, began) = (self.context.host.clone(), thread_cpu_time());
        let now = host.clock.now();
        let mut has_begun = false;
        // A new site cannot wait: its namespace and its socket may soon be gone, and another have their numbers.
        let may_look = self.looking.allows(now) || self.tracer.as_ref().is_some_and(Tracer::has_new_sites);
        if may_look {
            let sites = self.tracer.as_mut().map(|tracer| tracer.tick(now, &mut self.reader.failures));
            let is_traced = self.tracer.as_ref().is_some_and(Tracer::sees_all);
            has_begun = self.sentinel.look(&host, &self.reader.namespaces, is_traced, now)
                || sites.iter().flatten().any(|site| self.ledger.may_be_loss(site));
            self.looking.charge(now, thread_cpu_time() - began);
        }
        if has_begun || (is_wanted && self.following.allows(now)) {
            let began = thread_cpu_time();
            self.read(Purpose::Request);
            self.following.charge(now, thread_cpu_time() - began);
        }
        if may_look {
            self.calm_at = now;
        }
        if self
            .last_reading
            .is_none_or(|(_, ended, _)| now.saturating_sub(ended) + SECOND > UNASKED.as_nanos() as u64)
        {
            self.read(Purpose::Routine);
        }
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
    pub fn read(&mut self, purpose: Purpose) -> &[Dropped] {
        let clock = &self.context.host.clock;
        let (began, since) = (clock.now(), self.last_reading.map_or(0, |(began, ..)| began));
        self.reader.read_links();
        let traced = self.tracer.as_mut().map(|tracer| tracer.read(began, &mut self.reader.failures));
        let (mut sockets, mut softnet) = Default::default();
        let drops = self.ledger.record(traced.as_ref(), |needs| {
            let reading = self.reader.read(needs, &self.uplink_patterns, purpose);
            (sockets, softnet) = (reading.sockets.clone().unwrap_or_default(), reading.softnet.clone());
            reading
        });
        if let Some(node) = &self.node {
            let counted: Vec<_> = drops.iter().map(|dropped| stacks::counted(dropped, node)).collect();
            self.context.recorder.offer_counted(PROFILE, &(since..began), &counted);
            counted.into_iter().for_each(|counted| self.profile.counted.add(counted));
        }
        self.last_reading = Some((began, clock.now(), purpose));
        let start = match since {
            0 => began,
            _ if self.would_have_noticed(&drops) => since.max(self.calm_at),
            _ => since,
        };
        self.taken.push(Taken { span: start..began, drops, sockets, softnet });
        self.taken.last().map_or(&[], |taken| &taken.drops)
    }

    /// Whether these losses would have led to a reading, had they begun before the last tick.
    fn would_have_noticed(&self, drops: &[Dropped]) -> bool {
        let tracer = self.tracer.as_ref().filter(|tracer| tracer.sees_all());
        let is_noticed = |dropped: &Dropped| match tracer.filter(|_| !dropped.site.function.is_empty()) {
            Some(tracer) => tracer.has_begun_after(&dropped.site, self.calm_at),
            None => dropped.socket.is_some() && self.sentinel.was_calm(dropped.site.inode(), self.calm_at),
        };
        drops.iter().filter(|dropped| dropped.cause.class == Class::Loss).all(is_noticed)
    }
}
