//! A network namespace of the test's own, joined to the host's by a veth pair.

use std::ffi::OsStr;
use std::fs::File;
use std::net::Ipv4Addr;
use std::process::Command;
use std::thread;

use nix::sched::{CloneFlags, setns};

use crate::{run, sh, unique_name, wait_until};

/// The namespace and its link; both are deleted on drop.
#[derive(Debug)]
pub struct NetNamespace {
    /// Its name for `ip netns`.
    pub name: String,
    /// The end of the pair in the host's namespace.
    pub outer_interface: String,
    /// That end's address.
    pub outer_address: Ipv4Addr,
    /// The end of the pair inside.
    pub inner_interface: String,
    /// That end's address.
    pub inner_address: Ipv4Addr,
}

impl NetNamespace {
    /// Creates the namespace with both ends up. Neighbours are static and IPv6 is off, so the
    /// only packets on the link are the test's.
    #[track_caller]
    pub fn create() -> Self {
        let name = unique_name("pl");
        let (outer, inner) = (format!("{name}o"), format!("{name}i"));
        sh(&format!("ip netns add {name}"));
        let mut namespace = Self {
            name: name.clone(),
            outer_interface: outer.clone(),
            outer_address: Ipv4Addr::UNSPECIFIED,
            inner_interface: inner.clone(),
            inner_address: Ipv4Addr::UNSPECIFIED,
        };
        let index = sh(&format!(
            "ip link add {outer} address {OUTER_MAC} type veth \
                 peer name {inner} address {INNER_MAC} netns {name}
             cat /sys/class/net/{outer}/ifindex"
        ));
        // The interface index is unique on the machine, so it picks a /30 of the range set aside
        // for benchmarks (198.18.0.0/15) that no concurrent test has.
        let index: u32 = index.trim().parse().expect("an interface index");
        let subnet = u32::from(Ipv4Addr::new(198, 18, 0, 0)) + (index % (1 << 15)) * 4;
        let (outer_ip, inner_ip) = (Ipv4Addr::from(subnet + 1), Ipv4Addr::from(subnet + 2));
        (namespace.outer_address, namespace.inner_address) = (outer_ip, inner_ip);
        sh(&link_setup(&outer, outer_ip, inner_ip, INNER_MAC));
        let inside = link_setup(&inner, inner_ip, outer_ip, OUTER_MAC);
        namespace.sh(&format!("ip link set lo up\n{inside}"));
        namespace.await_link();
        namespace
    }

    /// The end that was up first drops what it is to send, until a kernel worker has seen its carrier.
    #[track_caller]
    pub fn await_link(&self) {
        let show = format!("ip link show {}", self.outer_interface);
        wait_until("the link", || sh(&show).contains("state UP"));
    }

    /// A command that runs inside the namespace.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]).arg(program);
        command
    }

    /// [`sh`] inside the namespace.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        run(self.command("sh").args(["-ec", script])).success().stdout
    }

    /// Runs `job` on a thread inside the namespace. Sockets it returns stay in there.
    pub fn enter<T: Send>(&self, job: impl FnOnce() -> T + Send) -> T {
        let handle = File::open(format!("/run/netns/{}", self.name)).expect("the namespace");
        let inside = || {
            setns(&handle, CloneFlags::CLONE_NEWNET).expect("entering the namespace");
            job()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for NetNamespace {
    fn drop(&mut self) {
        let ip = |arguments: [&str; 3]| Command::new("ip").args(arguments).output();
        let _ = ip(["link", "delete", &self.outer_interface]);
        let _ = ip(["netns", "delete", &self.name]);
    }
}

const OUTER_MAC: &str = "02:70:6c:00:00:01";
const INNER_MAC: &str = "02:70:6c:00:00:02";

fn link_setup(interface: &str, own: Ipv4Addr, peer: Ipv4Addr, peer_mac: &str) -> String {
    format!(
        "switch=/proc/sys/net/ipv6/conf/{interface}/disable_ipv6
         [ ! -e $switch ] || echo 1 >$switch
         ip -batch - <<END
address add {own}/30 dev {interface}
link set {interface} up
neighbour replace {peer} lladdr {peer_mac} dev {interface} nud permanent
END"
    )
}
