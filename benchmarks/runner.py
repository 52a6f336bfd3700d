"""Runs measurements, each in a fresh process that leaves nothing behind."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

import psutil

from benchmarks.measure import ORDER, OUTCOMES
from benchmarks.plan import Call, Settings, System

PROJECT = Path(__file__).resolve().parent.parent
START_ALLOWANCE_S = 45
LOG_TAIL_CHARS = 4000
PR_SET_CHILD_SUBREAPER = 36
LOOPBACK_ONLY = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@dataclass(frozen=True)
class Outcome:
    """A rate, or the reason why there is none."""

    rate: float | None = None
    skipped: str | None = None
    failed: str | None = None
    versions: dict[str, str | None] = field(default_factory=dict)


def run_round(calls: Iterable[Call], settings: Settings) -> Iterator[tuple[Call, Outcome]]:
    """Measure each distinct call once."""
    processes: dict[System | Call, list[Call]] = {}
    for call in dict.fromkeys(calls):
        processes.setdefault(call.system if call.system.slow_start else call, []).append(call)
    for together in processes.values():
        yield from zip(together, run_process(together, settings))


def run_process(calls: list[Call], settings: Settings) -> list[Outcome]:
    system = calls[0].system
    order = {
        "module": system.module,
        "needs": system.needs,
        "settings": asdict(settings),
        "calls": [(call.function, call.args) for call in calls],
    }
    limit_s = len(calls) * (START_ALLOWANCE_S + 4 * settings.seconds)
    # A short name, since Ray puts Unix sockets deep inside it.
    with tempfile.TemporaryDirectory(prefix="") as name:
        folder = Path(name)
        (folder / ORDER).write_text(json.dumps(order))
        (folder / OUTCOMES).touch()
        ending = supervise(system, folder, limit_s)
        outcomes = [Outcome(**json.loads(line)) for line in (folder / OUTCOMES).read_text().splitlines()]
        outcomes += [Outcome(failed=ending)] * (len(calls) - len(outcomes))
        if any(outcome.failed for outcome in outcomes):
            print((folder / "log").read_text(errors="replace")[-LOG_TAIL_CHARS:], file=sys.stderr)
        return outcomes


def supervise(system: System, folder: Path, limit_s: float) -> str:
    """Run the measuring process, end all that it started, and say how it ended."""
    adopt_orphans()
    strangers = set(psutil.Process().children(recursive=True))
    command = [*(loopback_only() if system.opens_ports else ()), system.python, "-m", "benchmarks.measure", str(folder)]
    path = os.pathsep.join(filter(None, [str(PROJECT), os.environ.get("PYTHONPATH")]))
    # Feedline runs with its defaults, whatever this shell has set.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FEEDLINE_")}
    environment |= {"PYTHONPATH": path, "TMPDIR": str(folder)}
    try:
        with (folder / "log").open("w") as log:
            done = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=limit_s
            )
        return f"the process ended with status {done.returncode}"
    except subprocess.TimeoutExpired:
        return f"no result within {limit_s:.0f} s"
    finally:
        end_descendants(strangers)


def adopt_orphans() -> None:
    """Become the parent of daemons whose own parent has gone, so that they can be found and ended."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants(spared: set[psutil.Process]) -> None:
    # SIGTERM first: multiprocessing's resource tracker outlives it, and unlinks the others' shared memory.
    end = psutil.Process.terminate
    while left := set(psutil.Process().children(recursive=True)) - spared:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                end(process)
        psutil.wait_procs(left, timeout=2)
        end = psutil.Process.kill


@cache
def loopback_only() -> tuple[str, ...]:
    """A command prefix that gives a network namespace with only loopback, where the machine allows one."""
    if shutil.which("unshare") and subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0:
        return LOOPBACK_ONLY
    print("`unshare --net` isn't available, so Ray and tf.data listen on this machine's network.", file=sys.stderr)
    return ()
