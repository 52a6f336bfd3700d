"""Daemons stay the same size while jobs and producers come and go."""

from contextlib import closing

import psutil
import pytest
from cluster import wait_until
from faults import generated_rows, indexed_rows, take

import feedline as fl
from feedline.producer.host import Host
from feedline.protocol.address import Address
from feedline.protocol.keys import random_id
from feedline.protocol.limits import MIB
from feedline.protocol.link import Loop
from feedline.protocol.messages import ProducerHello
from feedline.protocol.uplink import Uplink


def a_producer_comes_and_goes(cluster, info, says_goodbye):
    """A real connection and session. Only the workers are left out, which would take a second to start."""
    host = Host(ProducerHello(random_id(), "passing", 1, MIB, [info]), lambda *_: None, lambda _: ("", 0))
    host.worker_ready(0)
    with closing(Loop()) as loop:
        uplink = Uplink(loop, Address.parse(cluster.address), cluster.key_file, host)
        loop.after_round += [host.plan, uplink.flush, lambda: loop.stop() if host.serving else None]
        loop.run()
        if says_goodbye:
            uplink.close()


@pytest.mark.parametrize("visits", [200, pytest.param(3000, marks=pytest.mark.soak)])
def test_memory_and_descriptors_stay_level(cluster, monkeypatch, visits):
    producer = cluster.produce("--memory", "256KiB", indexed=indexed_rows(), generated=generated_rows())
    daemons = [psutil.Process(cluster.broker.pid), psutil.Process(producer.pid)]
    info = indexed_rows().info("passing")

    def sizes_after(numbers):
        for number in numbers:
            monkeypatch.setenv("FEEDLINE_SHARED_MEMORY", str(number % 2))
            stream = "indexed" if number % 25 else "generated"
            with fl.subscribe(stream, broker=cluster.address, job=f"job-{number}", prefetch=1, timeout=60) as loader:
                take(loader, 1)
            a_producer_comes_and_goes(cluster, info, says_goodbye=number % 3)
        wait_until(lambda: (len((report := cluster.status())["producers"]), report["readers"]) == (1, []))
        return [(daemon.memory_info().rss, daemon.num_fds()) for daemon in daemons]

    warm, later = sizes_after(range(visits // 3)), sizes_after(range(visits // 3, visits))
    print([(f"{before[0] / MIB:.1f} MiB", f"{after[0] / MIB:.1f} MiB") for before, after in zip(warm, later)])
    for (memory_before, descriptors_before), (memory, descriptors) in zip(warm, later):
        assert memory - memory_before < 3 * MIB
        assert descriptors <= descriptors_before + 2  # The last to leave may still be closing.
