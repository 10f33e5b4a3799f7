//! A namespace's conntrack statistics: from `/proc`, or over netlink where the kernel has no such file.

use anyhow::{Context, Result};
use netlink_packet_core::{Emitable, NlasIterator, parse_u32_be};

use super::netlink::Netlink;
use crate::collect::drops::reading::ConntrackCounts;

/// In `/proc/net`. Ubuntu's kernels are built without it.
pub const FILE: &str = "stat/nf_conntrack";

/// Messages of the ctnetlink subsystem, and their attributes, from `nfnetlink_conntrack.h`.
const GET_STATS_CPU: u16 = 1 << 8 | 4;
const GET_STATS: u16 = 1 << 8 | 5;
const GLOBAL_ENTRIES: u16 = 1;
const INVALID: u16 = 4;
const INSERT_FAILED: u16 = 9;
const DROP: u16 = 10;

/// A `struct nfgenmsg` for any family.
struct AnyFamily;

impl Emitable for AnyFamily {
    fn buffer_len(&self) -> usize {
        4
    }

    fn emit(&self, buffer: &mut [u8]) {
        buffer[..self.buffer_len()].fill(0);
    }
}

/// The text of [`FILE`]: a line of names, and a line for each CPU that repeats `entries`.
pub fn parse(text: &str) -> Option<ConntrackCounts> {
    let column = |name: &str| -> Option<Vec<u32>> {
        let place = text.lines().next()?.split_whitespace().position(|own| own == name)?;
        text.lines()
            .skip(1)
            .map(|line| u32::from_str_radix(line.split_whitespace().nth(place)?, 16).ok())
            .collect()
    };
    let sum = |name| Some(column(name)?.into_iter().fold(0, u32::wrapping_add));
    let entries = (*column("entries")?.first()?).into();
    Some(ConntrackCounts {
        entries,
        drop: sum("drop")?,
        insert_failed: sum("insert_failed")?,
        invalid: sum("invalid")?,
    })
}

/// Asks in the netfilter socket's namespace. It takes `CAP_NET_ADMIN`.
pub fn ask(socket: &Netlink) -> Result<ConntrackCounts> {
    let cpus =
        socket.dump(GET_STATS_CPU, &AnyFamily, |message| numbers(message, [DROP, INSERT_FAILED, INVALID]))?;
    let [drop, insert_failed, invalid] =
        std::array::from_fn(|index| cpus.iter().fold(0, |sum: u32, cpu| sum.wrapping_add(cpu[index])));
    let entries = socket.get(GET_STATS, &AnyFamily, |message| numbers(message, [GLOBAL_ENTRIES]))?;
    let [entries] = entries.context("the kernel did not say how many entries there are")?;
    Ok(ConntrackCounts { entries: entries.into(), drop, insert_failed, invalid })
}

fn numbers<const N: usize>(message: &[u8], kinds: [u16; N]) -> Result<[u32; N]> {
    let mut numbers = [0; N];
    for attribute in NlasIterator::new(message.get(AnyFamily.buffer_len()..).unwrap_or_default()) {
        let attribute = attribute?;
        if let Some(index) = kinds.iter().position(|&kind| kind == attribute.kind()) {
            numbers[index] = parse_u32_be(attribute.value())?;
        }
    }
    Ok(numbers)
}

#[cfg(test)]
mod root_tests {
    use std::{fs, net::UdpSocket, process::Command, thread};

    use nix::sched::{CloneFlags, unshare};

    use super::*;
    use crate::host::Host;

    #[test]
    fn netlink_and_the_file_both_give_a_new_namespaces_flows_and_invalid_packets() {
        let inside = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            let setup = "ip link set lo up
                nft 'add table ip t; add chain ip t in { type filter hook input priority 0; }; add rule ip t in ct state new'
                python3 -c 'from socket import *; [socket(type=SOCK_RAW, proto=6).sendto(b\"x\", (\"127.0.0.1\", 0)) for _ in range(3)]'";
            assert!(Command::new("sh").args(["-ec", setup]).status().unwrap().success());
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            (1..=7).for_each(|port| drop(socket.send_to(b"x", ("127.0.0.1", port))));
            let file = fs::read_to_string(Host::own().proc(format!("thread-self/net/{FILE}"))).unwrap();
            (ask(&Netlink::netfilter().unwrap()).unwrap(), parse(&file).unwrap())
        };
        let (asked, read) = thread::spawn(inside).join().unwrap();
        assert!(asked == read && read.entries == 7 && read.invalid >= 3, "{asked:?} {read:?}");
    }
}
