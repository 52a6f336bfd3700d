"""Real daemons, started from the command line, for tests."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from itertools import count

import cloudpickle
import psutil

import feedline as fl
from feedline.protocol.address import Address
from feedline.protocol.client import ask
from feedline.protocol.messages import AskStatus, Status
from feedline.protocol.uplink import Wait

PATIENCE_S = 60
FEEDLINE = [sys.executable, "-m", "feedline"]


def wait_until(condition, what="a condition", seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def is_running(process):
    """A zombie has ended, whether or not anyone reaps it."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes, seconds=10):
    wait_until(lambda: not any(map(is_running, processes)), f"the end of {processes}", seconds)


class Daemon:
    def __init__(self, command, log_path, **popen):
        self.log_path = log_path
        with open(log_path, "w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **popen)
        self.pid = self.process.pid

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, f"it ended without logging {pattern!r}:\n{self.log}"
            return match

        return wait_until(found, f"{pattern!r} in {self.log_path}")

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def stop(self):
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.process.kill()
        self.wait()


class Cluster:
    """A broker on a free port of loopback, and whatever a test adds."""

    def __init__(self, folder):
        self.folder = folder
        self.key_file = folder / "key"
        self.address = "127.0.0.1:0"
        self.broker = None
        self._daemons, self._loaders, self._numbers = [], [], count()

    def run(self, *arguments, prefix=(), env=None):
        """Start `feedline ARGUMENTS`."""
        return self._start(arguments[0], [*prefix, *FEEDLINE, *map(str, arguments)], env)

    def python(self, code, *, prefix=(), env=None):
        """Start a script, which finds this cluster's broker by itself."""
        script = self.folder / f"script_{next(self._numbers)}.py"
        script.write_text(textwrap.dedent(code))
        environment = {"FEEDLINE_BROKER": self.address, **(env or {})}
        return self._start("python", [*prefix, sys.executable, "-u", str(script)], environment)

    def _start(self, name, command, env):
        environment = {**os.environ, "FEEDLINE_KEY_FILE": str(self.key_file), **(env or {})}
        log = self.folder / f"{name}-{next(self._numbers)}.log"
        self._daemons.append(Daemon(command, log, env=environment, cwd=self.folder))
        return self._daemons[-1]

    def start_broker(self, *options):
        """On the same port as before, if there was one."""
        self.broker = self.run("broker", "--bind", self.address, *options)
        self.address = self.broker.wait_for_log(r"listening on (\S+)")[1]
        return self.broker

    def targets(self, **pipelines):
        """Write the pipelines to a file, and give their names for the command line."""
        path = self.folder / f"pipeline_{next(self._numbers)}.py"
        path.with_suffix(".pickle").write_bytes(cloudpickle.dumps(pipelines))
        path.write_text(
            "import pathlib, pickle\n"
            f"globals().update(pickle.loads(pathlib.Path({json.dumps(str(path.with_suffix('.pickle')))}).read_bytes()))\n"
        )
        return [f"{path}:{name}" for name in pipelines]

    def produce(self, *options, workers=1, wait=True, **pipelines):
        """`options` are further words of the command line, which may name pipelines too."""
        targets = self.targets(**pipelines) if pipelines else []
        producer = self.run("produce", *targets, "--broker", self.address, "--workers", workers, *options)
        if wait:
            producer.wait_for_log("joined the broker")
        return producer

    def subscribe(self, stream, **options):
        self._loaders.append(fl.subscribe(stream, broker=self.address, **{"timeout": PATIENCE_S, **options}))
        return self._loaders[-1]

    def status(self):
        return ask(Address.parse(self.address), self.key_file, AskStatus(), Status, Wait("a test", PATIENCE_S)).report

    def close(self):
        for loader in self._loaders:
            loader.close()
        for daemon in self._daemons:
            daemon.kill()
            print(f"--- {daemon.log_path.name}\n{daemon.log[-4000:]}")  # Shown only if the test failed.
