"""Hosts for tests: network namespaces on a private bridge, with partitions, loss and delay between them.

    from namespaces import network  # The fixture. It skips where namespaces can't be made.

    def test_two_hosts(network, cluster):
        head, worker = network.add_host(), network.add_host()
        cluster.address = f"{head.ip}:7700"
        with head.entered():
            cluster.start_broker()
        with worker.entered():
            cluster.produce(train=...)

The bridge has a namespace of its own and no route out. Each namespace is nameless, and held by a process that ends
when its input closes. So tests can't collide, and even a killed test leaves nothing behind.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from cluster import wait_until

CLONE_NEWNET = 0x40000000


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


class Namespace:
    def __init__(self):
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holder.stdin.write(b"\n")
        self._holder.stdin.flush()
        assert self._holder.stdout.read(1), "unshare failed"
        self.pid = self._holder.pid
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]  # Put before a command to run it here.
        self._helpers = []
        self.configure("link set lo up")

    def run(self, *command, stdin=None):
        result = subprocess.run([*self.prefix, *map(str, command)], input=stdin, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}: {result.stderr}"
        return result.stdout

    def configure(self, *ip_commands):
        self.run("ip", "-batch", "-", stdin="\n".join(ip_commands))

    def start(self, *command, **popen):
        """Run a helper here until the network is closed."""
        self._helpers.append(subprocess.Popen([*self.prefix, *map(str, command)], stdin=subprocess.PIPE, **popen))
        return self._helpers[-1]

    @contextmanager
    def entered(self):
        """Move this thread here. The sockets, threads and processes that it makes meanwhile stay here."""
        with open("/proc/thread-self/ns/net") as before, open(f"/proc/{self.pid}/ns/net") as here:
            _enter(here)
            try:
                yield self
            finally:
                _enter(before)

    def close(self):
        for process in [*reversed(self._helpers), self._holder]:
            process.kill()
            process.communicate()


def _enter(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), CLONE_NEWNET):  # os.setns needs Python 3.12.
        raise OSError(ctypes.get_errno(), "setns failed")


class Host(Namespace):
    """A namespace with one interface, `eth0`, which has the addresses `ip` and `ip6`."""

    def __init__(self, switch, number):
        super().__init__()
        self.ip, self.ip6, self.port = f"10.77.0.{number}", f"fd77::{number}", f"port{number}"
        switch.configure(
            f"link add {self.port} type veth peer name eth0 netns {self.pid}", f"link set {self.port} master bridge0 up"
        )
        self.configure(f"addr add {self.ip}/24 dev eth0", f"addr add {self.ip6}/64 dev eth0 nodad", "link set eth0 up")

    def drop(self, arriving, leaving=None):
        """Silently drop the packets that match these nftables expressions, until `heal`."""
        require("nft")
        rules = f"chain arriving {{ type filter hook input priority 0; iifname eth0 {arriving} drop; }}\n"
        if leaving is not None:
            rules += f"chain leaving {{ type filter hook output priority 0; oifname eth0 {leaving} drop; }}\n"
        self.run("nft", "-f", "-", stdin=f"table inet faults {{\n{rules}}}\n")

    def cut_off(self, *others):
        """From those hosts, or from all."""
        if others:
            addresses = ", ".join(other.ip for other in others)
            self.drop(f"ip saddr {{ {addresses} }}", f"ip daddr {{ {addresses} }}")
        else:
            self.drop("", "")

    def lose(self, percent):
        self.drop(f"numgen random mod 100 < {percent}")

    def heal(self):
        self.run("nft", "flush", "ruleset")


class Network:
    def __init__(self, folder):
        self.folder = folder
        self.switch = Namespace()
        self.hosts = []
        self.switch.configure("link add bridge0 type bridge mcast_snooping 0", "link set bridge0 up")

    def add_host(self):
        self.hosts.append(Host(self.switch, len(self.hosts) + 1))
        return self.hosts[-1]

    def delay(self, host, ms, jitter_ms=0):
        """Delay the host's packets in both directions, by passing its link through a wire in user space."""
        require("vde_switch", "wirefilter")
        near, far, side = (f"{name}-{host.port}" for name in ("near", "far", "side"))
        self.switch.configure(
            f"link add {side} type bridge mcast_snooping 0",
            f"link set {side} up",
            f"link set {host.port} master {side}",
            f"tuntap add {near} mode tap",
            f"link set {near} master {side} up",
            f"tuntap add {far} mode tap",
            f"link set {far} master bridge0 up",
        )
        sockets = self.folder / side
        self.switch.start("vde_switch", "--hub", "--tap", near, "--sock", sockets, stdout=subprocess.DEVNULL)
        wait_until((sockets / "ctl").exists, "the hub")
        self.switch.start("wirefilter", "-v", f"{sockets}:tap://{far}", "-d", f"{ms}+{jitter_ms}")
        wait_until(lambda: self.switch.run("bridge", "link").count("state forwarding") == self._ports(), "the wire")

    def _ports(self):
        return len(self.switch.run("bridge", "link").splitlines())

    def close(self):
        for namespace in [*self.hosts, self.switch]:
            namespace.close()


@pytest.fixture
def network(tmp_path_factory):
    require("unshare", "nsenter", "ip")
    probe = ["unshare", "--net", "sh", "-c", "ip link add type bridge && ip link add type veth"]
    if os.geteuid() != 0 or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("network namespaces can't be made here")
    network = Network(tmp_path_factory.mktemp("net"))  # Short, since Unix sockets go there.
    try:
        yield network
    finally:
        network.close()
