#!/usr/bin/env python3
"""Records before/ and after/ from traffic between two new network namespaces. Run it as root.

The receiver's /proc/net files and link dump are saved twice. The tests expect the numbers of
packets that are sent here, so change both together.
"""

import ctypes
import os
import pathlib
import socket
import struct
import subprocess
import time

CLONE_NEWNET = 0x40000000
RECEIVER = "198.18.0.2"
libc = ctypes.CDLL(None, use_errno=True)


def new_namespace():
    assert libc.unshare(CLONE_NEWNET) == 0, "this takes root"
    pathlib.Path("/proc/sys/net/ipv6/conf/default/disable_ipv6").write_text("1")
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def enter(namespace):
    assert libc.setns(namespace, CLONE_NEWNET) == 0


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def bring_up(own, peer):
    ip(
        f"link set eth0 address 02:00:00:00:00:0{own} up",
        f"address add 198.18.0.{own}/30 dev eth0",
        f"neighbour add 198.18.0.{peer} lladdr 02:00:00:00:00:0{peer} dev eth0",
        f"route add default via 198.18.0.{peer}",
    )


def send(port, packets):
    enter(sender)
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        for _ in range(packets):
            udp.sendto(bytes(64), (RECEIVER, port))


def save(name):
    enter(receiver)
    folder = pathlib.Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    for file in ["dev", "netstat", "route", "snmp", "snmp6", "softnet_stat"]:
        (folder / file).write_bytes(pathlib.Path("/proc/self/net", file).read_bytes())
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as route:
        route.send(struct.pack("IHHII16x", 32, 18, 0x301, 0, 0))  # RTM_GETLINK, as a dump
        parts = [route.recv(32768)]
        while struct.unpack_from("IH", parts[-1])[1] != 3:  # NLMSG_DONE
            parts.append(route.recv(32768))
    (folder / "links").write_bytes(b"".join(parts))


sender, receiver = new_namespace(), new_namespace()
ip(f"link add eth0 type veth peer name eth0 netns /proc/{os.getpid()}/fd/{sender}")
bring_up(2, 1)
unread = socket.socket(type=socket.SOCK_DGRAM)
unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
unread.bind((RECEIVER, 5000))
listener = socket.create_server((RECEIVER, 5000), backlog=0)
enter(sender)
bring_up(1, 2)
time.sleep(1.5)

# 55 packets to a closed port, 20 that fill the socket, and a handshake that fills the accept queue.
send(9, 55)
send(5000, 20)
accepted = socket.create_connection((RECEIVER, 5000))
save("before")

send(9, 300)
send(5000, 120)
for _ in range(7):
    with socket.socket() as tcp:
        tcp.setblocking(False)
        tcp.connect_ex((RECEIVER, 5000))
save("after")
