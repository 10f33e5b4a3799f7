//! Readings go through the real parsers and the real ledger, with a folder for `/proc` and no kernel.

mod identity;
mod lifetimes;
mod sources;
mod traffic;

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use anyhow::anyhow;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{
    classify::Direction,
    counters::COUNTED,
    ledger::Ledger,
    location::{DropLocation, HOST},
    read::{
        Begun, NetworkReader, Purpose,
        namespace::Namespace,
        namespaces::{Namespaces, Owners},
    },
    reading::{BACKLOG, Link, LinkKind, LinkStatistics, Site, SiteCount, TracedCounts},
};
use crate::{
    config::{Config, plan::Plan},
    host::Host,
    model::{Clock, Labels, Metrics, SECOND, Value, WindowPart, Workload},
};

const DROPS: &str = "pilotlight_packet_drops_total";
const OFFERED: &str = "pilotlight_rx_offered_packets_total";
const SQUEEZES: &str = "pilotlight_net_rx_squeezes_total";
/// The process whose namespace is the host's.
const SELF: &str = "self";

type Selector<'a> = &'a [(&'a str, &'a str)];

struct SteppedClock(AtomicU64);

impl Clock for SteppedClock {
    fn now(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn wall(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.now())
    }
}

/// Each process is in a cgroup whose id is its PID.
#[derive(Default)]
struct Cgroups(Mutex<BTreeMap<u64, Arc<Workload>>>);

impl Owners for Cgroups {
    fn of_process(&self, pid: u32) -> Arc<Workload> {
        self.of_socket(pid.into())
    }

    fn of_socket(&self, cgroup: u64) -> Arc<Workload> {
        self.0.lock().get(&cgroup).cloned().unwrap_or_default()
    }
}

/// A machine made of files, and the ledger that watches it.
struct Node {
    root: TempDir,
    clock: Arc<SteppedClock>,
    cgroups: Arc<Cgroups>,
    reader: NetworkReader,
    ledger: Ledger,
    config: Config,
    /// What a dump of the host's links gives; `None` if it fails.
    links: Option<Vec<Link>>,
    traced: Option<TracedCounts>,
}

impl Node {
    /// One with a NIC called `eth0`, whose drops come from counters.
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let (clock, cgroups) = (Arc::new(SteppedClock((1000 * SECOND).into())), Arc::<Cgroups>::default());
        let mut host = Host::at(root.path());
        host.clock = clock.clone();
        write(&host.proc("self/ns/net"), "");
        let namespaces = Namespaces::new(host.clone(), cgroups.clone(), Namespace::own(&host).unwrap());
        let nic =
            Link { name: "eth0".into(), index: 2, kind: LinkKind::Physical, is_up: true, ..Link::default() };
        let mut node = Self {
            root,
            clock,
            cgroups,
            reader: NetworkReader::new(host, Arc::new(namespaces)),
            ledger: Ledger::default(),
            config: Config::default(),
            links: Some(vec![nic]),
            traced: None,
        };
        node.configure(|_| {});
        node.set_counters(SELF, [0; 3]);
        node.set_softnet(&[(0, 0, 0)]);
        node
    }

    /// One whose drops are traced.
    fn traced() -> Self {
        let mut node = Self::new();
        node.load_program();
        node
    }

    fn configure(&mut self, change: impl FnOnce(&mut Config)) {
        change(&mut self.config);
        self.ledger.configure(&self.config.drops, &Plan::of(&self.config));
    }

    fn load_program(&mut self) {
        let reasons = COUNTED.map(|counted| counted.reason).into_iter().chain([BACKLOG]).map(str::to_owned);
        let (loaded, reasons) = (self.clock.now(), Arc::new(reasons.collect()));
        self.traced = Some(TracedCounts { loaded, reasons, coverage: 1.0, ..TracedCounts::default() });
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(path)
    }

    /// Starts a process in the namespace `inode_name`, and returns its inode. Hard links share an inode
    /// as the handles of a namespace do.
    fn start_process(&self, pid: u32, inode_name: &str, workload: Workload) -> u64 {
        let (inode, handle) = (self.path(inode_name), self.path(format!("proc/{pid}/ns/net")));
        write(&inode, "");
        fs::create_dir_all(handle.parent().unwrap()).unwrap();
        fs::hard_link(&inode, handle).unwrap();
        self.cgroups.0.lock().insert(pid.into(), Arc::new(workload));
        self.set_counters(pid, [0; 3]);
        self.set_received(pid, 0);
        fs::metadata(inode).unwrap().ino()
    }

    /// Starts a pod with a veth, and returns the location of its `eth0`.
    fn start_pod(&mut self, pid: u32, inode_name: &str, pod: &str) -> DropLocation {
        let inode = self.start_process(pid, inode_name, Workload::in_pod("shop", pod, "app"));
        let veth = Link {
            name: format!("veth{pid}"),
            index: pid,
            leads_elsewhere: true,
            is_up: true,
            ..Link::default()
        };
        self.links.as_mut().unwrap().push(veth);
        DropLocation {
            netns: inode.to_string(),
            interface: "eth0".into(),
            namespace: "shop".into(),
            pod: pod.into(),
        }
    }

    /// Ends a process, and its veth if it has one.
    fn end(&mut self, pid: u32) {
        fs::remove_dir_all(self.path(format!("proc/{pid}"))).unwrap();
        self.links.as_mut().unwrap().retain(|link| link.index != pid);
    }

    fn set_counters(&self, process: impl ToString, [closed_port, full_socket, full_queue]: [u64; 3]) {
        let net = self.path("proc").join(process.to_string()).join("net");
        write(&net.join("snmp"), &format!("Udp: NoPorts RcvbufErrors\nUdp: {closed_port} {full_socket}\n"));
        write(&net.join("netstat"), &format!("TcpExt: ListenOverflows\nTcpExt: {full_queue}\n"));
    }

    fn set_received(&self, pid: u32, packets: u64) {
        let line = format!("  eth0: 0 {packets} 0 0 0 0 0 0 0 0 0 0 0 0 0 0");
        write(&self.path(format!("proc/{pid}/net/dev")), &format!("Inter-|\n face |\n{line}\n"));
    }

    /// For each CPU that is online: its number, its backlog drops and its squeezes.
    fn set_softnet(&self, cpus: &[(u32, u32, u32)]) {
        let line =
            |(cpu, dropped, squeezed): &_| format!("0 {dropped:x} {squeezed:x} 0 0 0 0 0 0 0 0 0 {cpu:x}\n");
        write(&self.path("proc/net/softnet_stat"), &cpus.iter().map(line).collect::<String>());
    }

    fn nic(&mut self) -> &mut LinkStatistics {
        &mut self.links.as_mut().unwrap()[0].rx
    }

    /// Sets the tracepoint's count of a site.
    fn set_site(&mut self, reason: &str, location: Option<&DropLocation>, packets: f64) {
        let (sites, location) = (&mut self.traced.as_mut().unwrap().sites, location.cloned());
        match sites.iter_mut().find(|count| count.site.reason == reason && count.site.location == location) {
            Some(count) => count.packets = packets,
            None => {
                let site =
                    Site { reason: reason.into(), function: "f".into(), direction: Direction::Rx, location };
                sites.push(SiteCount { id: sites.len() as u64, site: Arc::new(site), packets });
            }
        }
    }

    fn wait(&self, seconds: u64) {
        self.clock.0.fetch_add(seconds * SECOND, Relaxed);
    }

    /// Takes a reading, a second after the last.
    fn read(&mut self) {
        self.read_after(1, Purpose::Request);
    }

    fn read_after(&mut self, seconds: u64, purpose: Purpose) {
        self.wait(seconds);
        let host_links = self.links.clone().ok_or_else(|| anyhow!("the dump failed"));
        let begun = Begun { time: self.clock.now(), host_links, traced: self.traced.clone() };
        self.ledger.record(&self.reader.read(begun, &self.config.drops.uplinks, purpose));
    }

    fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::default();
        self.ledger.metrics(&mut metrics);
        metrics
    }

    fn series(&self, name: &str, selector: Selector) -> Vec<(Labels, f64)> {
        let all = self.metrics().family(name).map(|family| family.series.clone()).unwrap_or_default();
        let matching = all.into_iter().filter(|(labels, _)| matches(labels, selector));
        let number =
            |value| if let Value::Number(number) = value { number } else { panic!("{name} is no counter") };
        matching.map(|(labels, value)| (labels, number(value))).collect()
    }

    fn sum(&self, name: &str, selector: Selector) -> f64 {
        self.series(name, selector).iter().map(|(_, value)| value).sum()
    }

    /// The reasons with any drops, as `REASON packets`, in order.
    fn drops(&self) -> Vec<String> {
        let mut by_reason = BTreeMap::<String, f64>::new();
        for (labels, packets) in self.series(DROPS, &[]).into_iter().filter(|(_, packets)| *packets > 0.0) {
            *by_reason.entry(labels.get("reason").to_owned()).or_default() += packets;
        }
        by_reason.into_iter().map(|(reason, packets)| format!("{reason} {packets}")).collect()
    }

    /// Closes a window ten seconds on, and returns its increases.
    fn window(&mut self) -> Increases {
        self.read_after(10, Purpose::Routine);
        let mut part = WindowPart::default();
        self.ledger.close_window(&mut part);
        let increases = part.into_sums().1.into_iter();
        Increases(increases.map(|one| ((one.metric, Labels::clone(&one.labels)), one.amount)).collect())
    }
}

struct Increases(BTreeMap<(&'static str, Labels), f64>);

impl Increases {
    fn sum(&self, name: &str, selector: Selector) -> f64 {
        let matching =
            self.0.iter().filter(|((metric, labels), _)| *metric == name && matches(labels, selector));
        matching.map(|(_, amount)| amount).sum()
    }
}

fn matches(labels: &Labels, selector: Selector) -> bool {
    selector.iter().all(|(name, value)| labels.get(name) == *value)
}

fn on_host(interface: &str) -> DropLocation {
    DropLocation::in_netns(HOST).at(interface)
}

fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}
