//! Joins the tracepoint, the kernel's counters and the link statistics, so that each lost packet
//! is counted once.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    classify::{Cause, Direction},
    counters::{BACKLOG, COUNTED, Counted, LISTEN_OVERFLOW, Softnet},
    interfaces::Interfaces,
    links::Kind,
    namespaces::{DropLocation, HOST, Namespace, Namespaces},
    nic,
    series::DropSeries,
    traced::Traced,
};
use crate::{
    collect::Context,
    config,
    model::{Labels, Metrics},
};

/// Readers that come closer together than this share a reading.
const FRESH: Duration = Duration::from_millis(100);
/// The longest time between readings when nobody asks.
const UNASKED: Duration = Duration::from_secs(30);
/// A new site is named within this time, while its namespace is likely to exist.
const NAMING: Duration = Duration::from_secs(3);
/// The one reason besides the backlog that the kernel adds to an interface's `dropped`.
const UNHANDLED: &str = "UNHANDLED_PROTO";
const MOST_FUNCTIONS: usize = 500;

/// All drops so far.
pub struct Ledger {
    settings: config::drops::Drops,
    pub namespaces: Arc<Mutex<Namespaces>>,
    pub interfaces: Interfaces,
    pub softnet: Softnet,
    traced: Option<Traced>,
    /// The reasons that the tracepoint gives; the others come from counters.
    traced_reasons: Vec<String>,
    /// The last value of each counter, by namespace; `None` before the first reading.
    counted: Option<HashMap<(u64, &'static str), u64>>,
    /// Traced since the last reading, by the host's interface: backlog drops and unknown protocols.
    by_kernel: HashMap<String, [f64; 2]>,
    series: DropSeries,
    /// Packets by reason and by the function that dropped them.
    functions: BTreeMap<(String, String), f64>,
    read: Instant,
    sites_read: Instant,
}

impl Ledger {
    /// An empty ledger, with no tracepoint yet.
    pub fn open(context: &Context) -> Result<Self> {
        let (host, netlink) =
            Namespace::host().context("cannot open a netlink socket for link statistics")?;
        Ok(Self {
            settings: config::drops::Drops::default(),
            namespaces: Arc::new(Mutex::new(Namespaces::new(Arc::clone(&context.workloads), host))),
            interfaces: Interfaces::new(netlink),
            softnet: Softnet::default(),
            traced: None,
            traced_reasons: Vec::new(),
            counted: None,
            by_kernel: HashMap::new(),
            series: DropSeries::default(),
            functions: BTreeMap::new(),
            read: Instant::now(),
            sites_read: Instant::now(),
        })
    }

    /// The tracepoint, if it is in use.
    pub fn traced(&self) -> Option<&Traced> {
        self.traced.as_ref()
    }

    /// Switches to another tracepoint program, or to counters alone. The series go on.
    pub fn set_traced(&mut self, traced: Option<Traced>) {
        self.traced_reasons = traced.as_ref().map(|traced| traced.namer.reasons()).unwrap_or_default();
        self.traced_reasons.retain(|reason| reason != LISTEN_OVERFLOW);
        (self.traced, self.counted) = (traced, None);
    }

    /// Applies the config, and takes a reading from which the counters' drops count.
    pub fn configure(&mut self, settings: &config::drops::Drops) {
        self.settings = settings.clone();
        self.series.limit = settings.max_series.0 as usize;
        if let Some(traced) = &self.traced {
            traced.namer.set_classes(&settings.classes);
            traced.renew_stack_quota(settings.stacks_per_second.0);
        }
        self.read_all();
    }

    /// The work of each second.
    pub fn tick(&mut self) {
        let Some(traced) = &self.traced else { return self.read_if_older(UNASKED) };
        traced.renew_stack_quota(self.settings.stacks_per_second.0);
        if self.sites_read.elapsed() > NAMING && traced.has_new_sites() {
            self.read_sites();
        }
        self.read_if_older(UNASKED);
    }

    fn read_if_older(&mut self, age: Duration) {
        if self.read.elapsed() > age {
            self.read_all();
        }
    }

    /// Brings every source up to date.
    pub fn read_all(&mut self) {
        // The links come first: what they show of the kernel's own drops is then traced already.
        let changed = self.interfaces.read_host().unwrap_or_else(|error| {
            tracing::warn!("drops: cannot read the link statistics: {error}");
            false
        });
        let mut namespaces = self.namespaces.lock();
        let (others, host) = (namespaces.list(changed), namespaces.host.clone());
        drop(namespaces);
        let backlog = self.softnet.read();
        self.read_sites();
        self.read_counters(&host, &others, backlog);
        self.read_interfaces(&host, &others, backlog);

        let namespaces = others.iter().chain([&host]).map(|namespace| namespace.location.clone());
        let existing: HashSet<DropLocation> = self.interfaces.all.keys().cloned().chain(namespaces).collect();
        self.read = Instant::now();
        self.series.expire(&existing, self.settings.forget_after.0, self.read);
    }

    fn is_traced(&self, reason: &str) -> bool {
        self.traced_reasons.iter().any(|traced| traced == reason)
    }

    fn add(&mut self, reason: &str, location: &DropLocation, packets: u64) {
        let cause = Cause::new(reason, "", Direction::Rx, &self.settings.classes);
        self.series.add(&cause, Some(location), packets as f64, Instant::now());
    }

    fn read_sites(&mut self) {
        self.sites_read = Instant::now();
        for (site, packets) in self.traced.as_mut().map(Traced::take_new).unwrap_or_default() {
            let reason = site.cause.reason.as_str();
            if reason != LISTEN_OVERFLOW {
                self.series.add(&site.cause, site.location.as_ref(), packets, self.sites_read);
            }
            if let Some(kind) = [BACKLOG, UNHANDLED].iter().position(|&own| own == reason)
                && let Some(location) = site.location.filter(|location| location.netns == HOST)
            {
                self.by_kernel.entry(location.interface).or_default()[kind] += packets;
            }
            let key = (site.cause.reason, site.function);
            if self.functions.len() < MOST_FUNCTIONS || self.functions.contains_key(&key) {
                *self.functions.entry(key).or_default() += packets;
            }
        }
    }

    fn read_counters(&mut self, host: &Namespace, others: &[Namespace], backlog: u64) {
        if !self.is_traced(BACKLOG) {
            self.add(BACKLOG, &host.location, backlog);
        }
        let wanted: Vec<&Counted> =
            COUNTED.iter().filter(|counted| !self.is_traced(counted.reason)).collect();
        let mut files: Vec<&str> = wanted.iter().flat_map(|counted| counted.files).copied().collect();
        files.sort_unstable();
        files.dedup();
        let (before, mut now) = (self.counted.take(), HashMap::new());
        for namespace in others.iter().chain([host]) {
            let text = namespace.read(&files).map(|texts| texts.concat());
            for counted in &wanted {
                let key = (namespace.inode, counted.reason);
                let last = before.as_ref().map(|before| before.get(&key).copied().unwrap_or(0));
                let Some(total) = text.as_ref().map(|text| counted.total(text)).or(last) else { continue };
                now.insert(key, total);
                // A lower count is that of a new namespace with an old one's inode.
                let new = last.map_or(0, |last| total.checked_sub(last).unwrap_or(total));
                if new > 0 {
                    self.add(counted.reason, &namespace.location, new);
                }
            }
        }
        self.counted = Some(now);
    }

    fn read_interfaces(&mut self, host: &Namespace, others: &[Namespace], backlog: u64) {
        let by_kernel = std::mem::take(&mut self.by_kernel);
        let traces_backlog = self.is_traced(BACKLOG);
        let is_exact = traces_backlog && self.traced.as_ref().is_some_and(|traced| traced.coverage() == 1.0);
        self.interfaces.advance(host, others, &self.settings.uplinks, |name| {
            let [own_backlog, unhandled] = by_kernel.get(name).copied().unwrap_or_default();
            // Without exact counts, any of the machine's backlog drops may have been this interface's.
            (if is_exact { own_backlog as u64 } else { backlog }) + unhandled as u64
        });
        let mut entries = Vec::new();
        for (location, interface) in &self.interfaces.all {
            // An uplink's likeliest losses have a series from the start, for every scraper.
            let stands_ready = interface.is_uplink && interface.link.kind == Kind::Physical;
            let lost = nic::REASONS.into_iter().zip(interface.lost);
            entries.extend(
                lost.filter(|&(_, lost)| lost > 0 || stands_ready).map(|lost| (location.clone(), lost)),
            );
            if interface.is_uplink && traces_backlog {
                entries.extend([BACKLOG, "SOCKET_RCVBUFF"].map(|reason| (location.clone(), (reason, 0))));
            }
        }
        entries.into_iter().for_each(|(location, (reason, packets))| self.add(reason, &location, packets));
    }

    /// Adds the drops, the offered packets and the squeezes.
    pub fn metrics(&mut self, out: &mut Metrics) {
        self.read_if_older(FRESH);
        for (labels, packets) in self.series.show(self.settings.zero_for.0, Instant::now()) {
            out.counter(
                "pilotlight_packet_drops_total",
                "Dropped packets, each at one stage.",
                labels,
                packets,
            );
        }
        self.interfaces.metrics(&self.series.lossy_links(), out);
        for (cpu, &squeezes) in &self.softnet.squeezes {
            let help = "Times that the NET_RX softirq ran out of budget with work left.";
            let labels = Labels::from([("cpu", cpu.to_string())]);
            out.counter("pilotlight_net_rx_squeezes_total", help, labels, squeezes as f64);
        }
        if let Some(traced) = &self.traced {
            traced.losses(out);
        }
    }

    /// The names of the uplinks.
    pub fn uplinks(&self) -> Vec<&str> {
        let uplinks = self.interfaces.all.iter().filter(|(_, interface)| interface.is_uplink);
        uplinks.map(|(location, _)| location.interface.as_str()).collect()
    }

    /// The ledger's part of `/status`.
    pub fn status(&mut self) -> Value {
        self.read_if_older(FRESH);
        let mut functions: Vec<_> = self.functions.iter().collect();
        functions.sort_by(|left, right| right.1.total_cmp(left.1));
        let functions = functions.into_iter().map(|((reason, function), packets)| {
            json!({"reason": reason, "function": function, "packets": packets.round() as u64})
        });
        json!({
            "source": if self.traced.is_some() { "tracepoint" } else { "counters" },
            "coverage": self.traced.as_ref().map_or(1.0, Traced::coverage),
            "uplinks": self.uplinks(),
            "interfaces": self.interfaces.all.len(),
            "unreadable_namespaces": self.interfaces.unreadable,
            "series": self.series.len(),
            "functions": functions.collect::<Vec<_>>(),
        })
    }
}
