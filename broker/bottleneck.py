"""From a job's recent figures to one line: what limits it, and the cure."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from feedline.protocol.gauges import Verdict
from feedline.protocol.text import counted, show_bytes

_WAITS = 0.05  # A job that waits for less of its time is fed.
_BUSY = 0.75  # Workers that are busier than this have nothing to spare.
_AIM = 0.8  # How busy the workers that are suggested would be.
_MOST_GROWTH = 8  # A job that only waits would take any number.


@dataclass
class Supply:
    """A stream's producers, lately."""

    workers: int
    rows_per_s: float = 0.0
    read_per_s: float = 0.0  # By all its jobs.
    busy: float = 0.0  # Workers' worth of time spent on this stream,
    busy_elsewhere: float = 0.0  # and on their other streams.
    steps: dict[str, float] = field(default_factory=dict)  # Shares of their time, largest first.
    queued: float = 0.0  # The share for which they had no core.
    cramped: bool = False  # Whether memory holds back the work ahead.

    def workers_for(self, growth: float) -> int:
        return max(1, math.ceil((self.busy * growth + self.busy_elsewhere) / _AIM))


@dataclass
class Appetite:
    """One rank, lately."""

    rows_per_s: float  # For the whole job.
    waiting: float  # Shares of its time.
    fetching: float
    network_bytes_per_s: float

    @property
    def fed(self) -> bool:
        return self.waiting < _WAITS


def judge(job: Appetite, supply: Supply | None, shards: int | None) -> Verdict:
    """`supply` is None for a stream that writers push. `shards` is how many can be read at once, if that is bounded."""
    if job.fed:
        doing = f"it waits {job.waiting:.0%} of the time" if job.rows_per_s else "it is taking no batches"
        return Verdict("trainer", f"the trainer is the limit: {doing}")
    if job.fetching > job.waiting / 2 and job.network_bytes_per_s and not (supply and _saturated(supply)):
        return Verdict(
            "network",
            f"the network is the limit, at {show_bytes(job.network_bytes_per_s)}/s to this rank; send smaller rows "
            "(uint8, not float), or run producers on the trainer's host",
        )
    if supply is None:
        return Verdict("writers", "writers are the limit; start more, or push in batches")
    # Workers that are building a lead, as when tasks have just begun, will deliver more than they have so far.
    leading = 0 < supply.read_per_s < _BUSY * supply.rows_per_s
    delivered = supply.read_per_s / supply.rows_per_s if leading else 1
    growth = min(delivered / max(1 - job.waiting, 1e-9), _MOST_GROWTH)
    if growth < 1:
        return Verdict("bursts", "rows come unevenly, though workers make enough; that is usual as an epoch begins")
    about = "about" if growth < _MOST_GROWTH else "at least"
    where = next((f", {share:.0%} of their time in {step}" for step, share in supply.steps.items()), "")
    if shards is not None and shards <= supply.workers and supply.busy > _BUSY * shards:
        return Verdict(
            "shards",
            f"open shards are the limit: {shards} at a time, for {counted(supply.workers, 'worker')}; {about} "
            f"{math.ceil(supply.busy * growth / _AIM)} would do, with a worker each: "
            "raise parallel=, or split the data",
        )
    if _saturated(supply):
        more = max(1, supply.workers_for(growth) - supply.workers)
        cure = f"{about} {counted(more, 'more worker')} would do"
        if shards is not None and supply.workers < shards < supply.busy * growth / _AIM:
            more = shards - supply.workers
            cure = f"{counted(more, 'more worker')} would help, and after that more open shards"
        if supply.queued > 0.25:
            cure += f", on other cores: these wait for one {supply.queued:.0%} of the time"
        return Verdict("producers", f"producers are the limit{where}; {cure}", more)
    if supply.cramped:
        return Verdict("memory", "the producers' memory is the limit: workers idle for lack of room; raise --memory")
    idle = 1 - (supply.busy + supply.busy_elsewhere) / supply.workers
    if job.fetching > job.waiting / 2:
        return Verdict("loader", f"the loader's copying is the limit, with workers {idle:.0%} idle; send smaller rows")
    cure = "look for a few slow rows or very short epochs, or raise prefetch="
    return Verdict("bursts", f"rows come unevenly, with workers {idle:.0%} idle; {cure}")


def _saturated(supply: Supply) -> bool:
    return supply.busy + supply.busy_elsewhere > _BUSY * supply.workers
