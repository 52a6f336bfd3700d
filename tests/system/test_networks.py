"""Hosts that reach each other only in some ways."""

import subprocess

import numpy as np
import pytest
from faults import indexed_rows, oracle, take, train  # noqa: F401
from namespaces import network  # noqa: F401

import feedline as fl

PIPELINE = indexed_rows()


@pytest.fixture
def hosts(cluster, network):  # noqa: F811
    cluster.broker.kill()
    return [network.add_host() for _ in range(3)]


def start_broker(cluster, host, bind, address, *options):
    cluster.broker = cluster.run("broker", "--bind", bind, *options, prefix=host.prefix)
    cluster.broker.wait_for_log("listening")
    cluster.address = address


def produce(cluster, host, *options, pipeline=PIPELINE):
    with host.entered():
        return cluster.produce(*options, train=pipeline)


def assert_served_over_the_network(cluster, host):
    with host.entered(), cluster.subscribe("train") as loader:
        assert take(loader, 100) == oracle(PIPELINE, 100)
        assert loader.stats()["shared_memory_bytes"] == 0


def assert_told_the_way_out(cluster, host):
    with host.entered(), cluster.subscribe("train", timeout=2.5) as loader:  # noqa: SIM117
        with pytest.raises(fl.Timeout, match=r"doesn't answer at .*--advertise.*--relay"):
            take(loader, 1)


@pytest.mark.parametrize("options", [[], ["--relay"]], ids=["direct", "relayed"])
def test_ipv6_alone(cluster, hosts, options):
    head, worker, trainer = hosts
    for host in hosts:
        host.configure(f"addr del {host.ip}/24 dev eth0")
    start_broker(cluster, head, "[::]:7700", f"[{head.ip6}]:7700")
    produce(cluster, worker, *options)
    assert_served_over_the_network(cluster, trainer)


def test_a_producer_that_reaches_the_broker_on_loopback_serves_other_hosts(cluster, hosts):
    head, _, trainer = hosts
    start_broker(cluster, head, "[::]:7700", "localhost:7700")
    produce(cluster, head)
    for cluster.address in (f"{head.ip}:7700", f"[{head.ip6}]:7700"):
        assert_served_over_the_network(cluster, trainer)


def test_advertise_and_data_port_lead_through_a_firewall(cluster, hosts):
    head, worker, trainer = hosts
    start_broker(cluster, head, "0.0.0.0:7700", f"{head.ip}:7700")
    worker.configure("addr add 10.77.0.99/24 dev eth0")
    worker.drop(f"ip saddr {trainer.ip} ip daddr != 10.77.0.99")
    worker.drop(f"ip saddr {trainer.ip} tcp dport != 7801")
    hidden = produce(cluster, worker)
    assert_told_the_way_out(cluster, trainer)
    hidden.stop()
    produce(cluster, worker, "--advertise", "10.77.0.99", "--data-port", 7801)
    assert_served_over_the_network(cluster, trainer)


def test_relay_serves_from_a_host_that_accepts_no_connections(cluster, hosts):
    head, worker, trainer = hosts
    start_broker(cluster, head, "0.0.0.0:7700", f"{head.ip}:7700", "--data-port", 7701)
    worker.drop("tcp flags == syn")
    head.drop("tcp dport != { 7700, 7701 }")
    large = fl.indexed(range(12)).map(lambda row: np.arange(2**15 * row * row // 4, dtype=np.uint32) + row)
    with worker.entered():
        cluster.produce("--relay", train=PIPELINE, large=large)
    assert_served_over_the_network(cluster, trainer)
    with trainer.entered():
        for served, expected in zip(cluster.subscribe("large"), large, strict=True):
            np.testing.assert_array_equal(served, expected)


@pytest.mark.parametrize("options", [[], ["--relay"]], ids=["direct", "relayed"])
def test_peers_follow_a_brokers_name_to_a_new_address(cluster, hosts, tmp_path, train, options):  # noqa: F811
    old, new, other = hosts
    names = tmp_path / "hosts"
    names.write_text(f"{old.ip} head\n")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")  # So that no name server is asked.
    mounts = f'mount --bind {names} /etc/hosts && mount --bind {tmp_path}/nsswitch.conf /etc/nsswitch.conf && exec "$@"'
    prefix = [*other.prefix, "unshare", "--mount", "sh", "-c", mounts, "sh"]
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("/etc/hosts can't be replaced in a mount namespace here")
    start_broker(cluster, old, "0.0.0.0:7700", "head:7700")
    targets = cluster.targets(train=PIPELINE)
    cluster.run("produce", *targets, "--broker", "head", "--workers", 1, *options, prefix=prefix)
    rank = train("train", "job", step_s=0.005, prefix=prefix, env={"FEEDLINE_SHARED_MEMORY": "0"})
    rank.wait_for_step(10)
    old.cut_off()  # It never says goodbye.
    start_broker(cluster, new, "0.0.0.0:7700", "head:7700")
    names.write_text(f"{new.ip} head\n")
    rank.wait_for_step(rank.steps + 100)
    rank.assert_equals_the_oracle(PIPELINE)
