"""Random faults on real processes. Every rank of every job must still get what the oracle gives."""

import random
import signal
import time
from functools import partial

import pytest
from faults import all_advance, descendants, generated_rows, indexed_rows, send, train, whole_host  # noqa: F401
from namespaces import network  # noqa: F401

PIPELINES = {"indexed": indexed_rows(), "generated": generated_rows()}
OVER_THE_NETWORK = {"FEEDLINE_SHARED_MEMORY": "0"}
FAULTS_IN_A_BURST = 4
STEPS_AFTER_A_BURST = 12  # More than a trainer has fetched ahead.
LONGEST_S = (0.3, 2, 4.5)  # Too short to be noticed, long enough for a worker's timeout, and for a session's.


class Storm:
    """A broker, two producers and three jobs, and the faults that can strike them. Faults overlap."""

    def __init__(self, cluster, train, seed, prefixes=((), (), (), ())):  # noqa: F811
        self.cluster, self.random = cluster, random.Random(seed)
        self._repairs = []  # When, and how.
        self._targets, self._prefixes = cluster.targets(**PIPELINES), prefixes
        self.producers = [self._produce(0), self._produce(1)]
        job = partial(train, prefix=prefixes[2], step_s=0.04)
        self.trainers = [
            (job("indexed", "a", rank=0, world_size=2), "indexed"),
            (job("indexed", "a", rank=1, world_size=2, env=OVER_THE_NETWORK), "indexed"),
            (job("generated", "b", rank=0, world_size=2, env=OVER_THE_NETWORK), "generated"),
            (job("generated", "b", rank=1, world_size=2), "generated"),
            (job("generated", "c", batch_size=11, prefix=prefixes[3]), "generated"),
        ]

    def _produce(self, number):
        # So little memory that what a fault destroys must be made again.
        options = ["--broker", self.cluster.address, "--workers", 2, "--memory", "64KiB", *["--relay"] * number]
        return self.cluster.run("produce", *self._targets, *options, prefix=self._prefixes[number])

    def _for_a_while(self, repair):
        self._repairs.append((time.monotonic() + self.random.uniform(0, self.random.choice(LONGEST_S)), repair))

    def _repair(self, until):
        for due in [due for due in self._repairs if due[0] <= until]:
            self._repairs.remove(due)
            due[1]()

    def _freeze(self, pids):
        send(pids, signal.SIGSTOP)
        self._for_a_while(partial(send, pids, signal.SIGCONT))

    def _end(self, daemon, start_again, number=signal.SIGKILL):
        if daemon.process.returncode is None:
            assert daemon.process.poll() is None, f"it ended by itself:\n{daemon.log}"
            daemon.signal(number)
            daemon.signal(signal.SIGCONT)
            daemon.wait()
            self._for_a_while(start_again)

    def _one_of(self, depth):
        pids = [pid for producer in self.producers for pid in descendants(producer.pid, depth)]
        return self.random.sample(pids, min(1, len(pids)))

    def _end_producer(self, number):
        which = self.random.randrange(2)
        self._end(self.producers[which], lambda: self.producers.__setitem__(which, self._produce(which)), number)

    def _ranks(self, whole_job):
        chosen = self.random.choice(self.trainers)[0]
        return [rank for rank, _ in self.trainers if rank is chosen or (whole_job and rank.job == chosen.job)]

    def _kill_ranks(self, whole_job):
        for rank in self._ranks(whole_job):
            self._end(rank.daemon, rank.start)

    def process_faults(self):
        return {
            "kill a worker": lambda: send(self._one_of(2), signal.SIGKILL),
            "freeze a worker": lambda: self._freeze(self._one_of(2)),
            "kill a zygote": lambda: send(self._one_of(1), signal.SIGKILL),
            "freeze a zygote": lambda: self._freeze(self._one_of(1)),
            "kill a producer": lambda: self._end_producer(signal.SIGKILL),
            "stop a producer": lambda: self._end_producer(signal.SIGTERM),
            "freeze a supervisor": lambda: self._freeze(self._one_of(0)),
            "freeze a host": lambda: self._freeze(whole_host(self.random.choice(self.producers))),
            "kill the broker": lambda: self._end(self.cluster.broker, self.cluster.start_broker),
            "freeze the broker": lambda: self._freeze([self.cluster.broker.pid]),
            "kill a rank": lambda: self._kill_ranks(False),
            "freeze a rank": lambda: self._freeze([rank.daemon.pid for rank in self._ranks(False)]),
            "kill a job": lambda: self._kill_ranks(True),
            "freeze a job": lambda: self._freeze([rank.daemon.pid for rank in self._ranks(True)]),
        }

    def network_faults(self, hosts):
        def strike(fault):
            host, other = self.random.sample(hosts, 2)
            fault(host, other)
            self._for_a_while(host.heal)

        return {
            "cut off a host": partial(strike, lambda host, _: host.cut_off()),
            "part two hosts": partial(strike, lambda host, other: host.cut_off(other)),
            "deafen a host": partial(strike, lambda host, _: host.drop("")),
            "lose packets": partial(strike, lambda host, _: host.lose(20)),
        }

    def rage(self, faults, count):
        """Strike with each kind equally often, in a random order. After each burst, all must move on."""
        trainers = [trainer for trainer, _ in self.trainers]
        names = (list(faults) * count)[:count]
        self.random.shuffle(names)
        all_advance(trainers, 1)
        for number, name in enumerate(names, 1):
            print(time.strftime("%H:%M:%S"), name)
            faults[name]()
            deadline = time.monotonic() + self.random.uniform(0, 0.6)
            burst_ends = number % FAULTS_IN_A_BURST == 0 or number == count
            while time.monotonic() < deadline or (burst_ends and self._repairs):
                self._repair(time.monotonic())
                time.sleep(0.02)
            if burst_ends:
                all_advance(trainers, STEPS_AFTER_A_BURST)
        for daemon in (self.cluster.broker, *self.producers):
            assert daemon.process.poll() is None, daemon.log
        for trainer, stream in self.trainers:
            trainer.wait_for_step(150)  # Past the end of every job's first epoch.
            trainer.daemon.kill()
            trainer.assert_equals_the_oracle(PIPELINES[stream])
        assert not [log.name for log in self.cluster.folder.glob("*.log") if "Traceback" in log.read_text()]


def storms(quick, long, seeds):
    """One short storm, and longer ones for `make soak`."""
    soaks = [pytest.param(seed, long, marks=pytest.mark.soak) for seed in range(1, seeds + 1)]
    return pytest.mark.parametrize(("seed", "count"), [(0, quick), *soaks])


@storms(quick=14, long=50, seeds=4)
def test_kills_and_freezes_of_every_role_leave_every_job_exact(cluster, train, seed, count):  # noqa: F811
    storm = Storm(cluster, train, seed)
    storm.rage(storm.process_faults(), count)


@storms(quick=4, long=24, seeds=2)
def test_partitions_loss_and_delay_leave_every_job_exact(cluster, train, network, seed, count):  # noqa: F811
    head, first, second, trainers = hosts = [network.add_host() for _ in range(4)]
    network.delay(trainers, 10, jitter_ms=5)
    cluster.broker.kill()
    cluster.address = f"{head.ip}:7700"
    with head.entered():
        cluster.start_broker()
    storm = Storm(cluster, train, seed, prefixes=[host.prefix for host in (first, second, trainers, first)])
    storm.rage(storm.network_faults(hosts), count)
