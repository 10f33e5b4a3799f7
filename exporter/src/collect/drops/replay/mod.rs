//! Readings go through the real parsers and the real ledger, with a folder for `/proc` and no kernel.

mod floods;
mod identity;
mod lifetimes;
mod nics;
mod sources;
mod traffic;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{
    counters::{BACKLOG, COUNTED},
    dropped::Dropped,
    ledger::Ledger,
    location::{DropLocation, HOST, Victim},
    read::{
        NetworkReader, Purpose,
        failures::{Failure, Failures},
        kernel::Queries,
        namespace::Namespace,
        namespaces::{Namespaces, Owners},
    },
    reading::{
        Amount, ConntrackCounts, Link, LinkKind, LinkStatistics, Protocol, QdiscCounts, Site, SiteCount,
        SocketCounts, TracedCounts,
    },
};
use crate::{
    config::{Config, plan::Plan},
    host::Host,
    model::{Clock, Labels, Metrics, SECOND, Value, WindowPart, Workload},
};

const DROPS: &str = "pilotlight_packet_drops_total";
const SOCKET_DROPS: &str = "pilotlight_socket_drops_total";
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

/// What the kernel answers.
#[derive(Default)]
struct Answers {
    /// The host's; `None` if the dump fails.
    links: Option<Vec<Link>>,
    /// These two by inode.
    ids: BTreeMap<u64, i32>,
    qdiscs: BTreeMap<u64, Vec<QdiscCounts>>,
    /// `None` while they may not be listed.
    sockets: Option<Vec<SocketCounts>>,
}

impl Queries for Answers {
    fn links(&mut self, failures: &mut Failures) -> Option<Vec<Link>> {
        failures.check(Failure::HostLinks, self.links.clone().context("the dump failed"))
    }

    fn id_of(&self, namespace: &Namespace) -> Result<i32> {
        Ok(self.ids.get(&namespace.inode).copied().unwrap_or(-1))
    }

    fn qdiscs(&self, namespace: &Namespace) -> Result<Vec<QdiscCounts>> {
        Ok(self.qdiscs.get(&namespace.inode).cloned().unwrap_or_default())
    }

    fn conntrack(&self, _: &Namespace) -> Result<ConntrackCounts> {
        Err(std::io::Error::from(std::io::ErrorKind::PermissionDenied).into())
    }

    fn sockets(&mut self, _: &BTreeSet<u16>) -> Result<Option<Vec<SocketCounts>>> {
        Ok(self.sockets.clone())
    }
}

/// A machine made of files, and the ledger that watches it.
struct Node {
    root: TempDir,
    clock: Arc<SteppedClock>,
    cgroups: Arc<Cgroups>,
    reader: NetworkReader<Answers>,
    ledger: Ledger,
    config: Config,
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
        let answers = Answers { links: Some(vec![nic]), sockets: Some(Vec::new()), ..Answers::default() };
        let mut node = Self {
            root,
            clock,
            cgroups,
            reader: NetworkReader::new(host, answers, Arc::new(namespaces)),
            ledger: Ledger::default(),
            config: Config::default(),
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
        let reasons = COUNTED.iter().chain([&BACKLOG]).map(|counted| counted.reason().to_owned());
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
            peer_id: Some(pid as i32),
            is_up: true,
            ..Link::default()
        };
        self.reader.kernel.links.as_mut().unwrap().push(veth);
        self.reader.kernel.ids.insert(inode, pid as i32);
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
        self.reader.kernel.links.as_mut().unwrap().retain(|link| link.index != pid);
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
        &mut self.reader.kernel.links.as_mut().unwrap()[0].rx
    }

    /// A site as Linux 6.12 has it for a UDP packet.
    fn site(&self, reason: &str, location: Option<&DropLocation>) -> Site {
        let function = match reason {
            "CPU_BACKLOG" => "enqueue_to_backlog",
            "NETFILTER_DROP" => "nf_hook_slow",
            "NO_SOCKET" => "__udp4_lib_rcv",
            "QDISC_DROP" => "__dev_queue_xmit",
            "TCP_LISTEN_OVERFLOW" => "tcp_v4_rcv",
            _ => "udp_queue_rcv_one_skb",
        };
        let victim = location.map(|location| {
            let inode = if location.is_on_host() {
                self.reader.namespaces.node.inode
            } else {
                location.netns.parse().unwrap_or(0)
            };
            Victim { inode, location: location.clone(), ..Victim::default() }
        });
        Site {
            victim,
            function: function.into(),
            protocol: Protocol::of_function(function),
            ..Site::counted(reason, &Victim::default())
        }
    }

    /// Sets the tracepoint's count of a site, at which it has seen every drop.
    fn set_site(&mut self, reason: &str, location: Option<&DropLocation>, packets: u64) {
        self.set_count(self.site(reason, location), Amount { packets, buffers: packets }, packets as f64);
    }

    fn set_count(&mut self, site: Site, seen: Amount, estimate: f64) {
        let sites = &mut self.traced.as_mut().unwrap().sites;
        let id = sites
            .iter()
            .position(|count| format!("{:?}", count.site) == format!("{site:?}"))
            .unwrap_or(sites.len());
        sites.splice(
            id..sites.len().min(id + 1),
            [SiteCount { id: id as u64, site: Arc::new(site), seen, estimate }],
        );
    }

    fn wait(&self, seconds: u64) {
        self.clock.0.fetch_add(seconds * SECOND, Relaxed);
    }

    /// Takes a reading, a second after the last.
    fn read(&mut self) -> Vec<Dropped> {
        self.read_after(1, Purpose::Request)
    }

    fn read_after(&mut self, seconds: u64, purpose: Purpose) -> Vec<Dropped> {
        self.wait(seconds);
        self.reader.read_links();
        self.ledger.record(self.traced.as_ref(), |needs| {
            self.reader.read(needs, &self.config.drops.uplinks, purpose)
        })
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
