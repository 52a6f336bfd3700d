"""What a job's ranks must agree on: where they join, and that all have begun an epoch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from feedline.broker.directory import Stream
from feedline.broker.peers import Reader
from feedline.protocol.gauges import Pulse
from feedline.protocol.limits import SPARE_S
from feedline.protocol.messages import Begun, Together
from feedline.protocol.order import Cursor


@dataclass(eq=False)
class Job:
    members: dict[Reader, Together] = field(default_factory=dict)  # With what each was last told.
    begun: dict[int, Begun] = field(default_factory=dict)  # By rank. Kept when a rank leaves.
    owners: dict[int, int] = field(default_factory=dict)  # The reader that last took each rank.
    joins_at: Cursor | None = None
    joined: dict[int, int] = field(default_factory=dict)  # The reader that was told so, for each rank.
    warning: str = ""
    left_at: float = 0.0


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[tuple[str, str, int], Job] = {}

    def __len__(self) -> int:
        return len(self._jobs)

    def _of(self, reader: Reader) -> Job | None:
        hello = reader.hello
        return self._jobs.setdefault((hello.stream, hello.job, hello.ranks), Job()) if hello.job else None

    def add(self, reader: Reader) -> None:
        if job := self._of(reader):
            job.members[reader] = Together(-1)
            if job.owners.get(reader.hello.rank) != reader.hello.reader:
                job.owners[reader.hello.rank] = reader.hello.reader
                job.begun.pop(reader.hello.rank, None)

    def remove(self, reader: Reader, now: float) -> None:
        if job := self._of(reader):
            job.members.pop(reader, None)
            job.left_at = now

    def joining_point(self, reader: Reader, stream: Stream, pulses: Mapping[Reader, Sequence[Pulse]]) -> Cursor:
        """Where the leading job is. All ranks of the joining job get the first answer."""
        cursors = [_place(other, other.cursor, pulses.get(other), stream) for other in stream.readers if other.cursor]
        leader = max(
            cursors, key=lambda cursor: (cursor.params == Cursor().params, cursor.epoch, cursor.row), default=None
        )
        point = leader if leader and leader.params == Cursor().params else Cursor(leader.epoch if leader else 0)
        job, hello = self._of(reader), reader.hello
        if job is None:
            return point
        if job.joined.get(hello.rank, hello.reader) != hello.reader:  # The job has restarted, or shares this rank.
            told = set(job.joined.values())
            if len(job.joined) == hello.ranks and not any(m.cursor or m.hello.reader in told for m in job.members):
                job.joins_at = point
            job.joined = {}
        job.joins_at = job.joins_at or point
        job.joined[hello.rank] = hello.reader
        return job.joins_at

    def begin(self, reader: Reader, begun: Begun) -> None:
        job, rank, reader.begun_epoch = self._of(reader), reader.hello.rank, begun.epoch
        if job is None:
            return
        job.begun[rank] = begun
        other = next((r for r, its in job.begun.items() if its.epoch == begun.epoch and r != rank), None)
        if other is not None and begun.step is not None and job.begun[other].step not in (None, begun.step):
            job.warning = (
                f"rank {rank} began epoch {begun.epoch} after {begun.step} steps, but rank {other} after "
                f"{job.begun[other].step}, so they have been in different epochs. A break or set_epoch must happen on "
                "every rank."
            )
        if len(job.begun) >= reader.hello.together and min(b.epoch for b in job.begun.values()) == begun.epoch:
            self._tell(job)

    def _tell(self, job: Job) -> None:
        slowest = min((begun.epoch for begun in job.begun.values()), default=-1)
        for reader, told in job.members.items():
            hello = reader.hello
            epoch = slowest if len(job.begun) >= hello.together else -1
            mine = job.begun.get(hello.rank)
            behind: list[int] = []
            if hello.together and mine and mine.epoch > epoch:
                first = hello.rank - hello.rank % hello.together
                ranks = range(first, first + hello.together)
                behind = list(islice((r for r in ranks if r not in job.begun or job.begun[r].epoch < mine.epoch), 8))
            news = Together(epoch, behind, job.warning)
            if news != told:
                job.members[reader] = news
                reader.peer.send(news)

    def tick(self, now: float) -> None:
        for key, job in list(self._jobs.items()):
            if job.members:
                self._tell(job)
            elif now - job.left_at > SPARE_S:
                del self._jobs[key]


def _place(reader: Reader, fetched: Cursor, pulses: Sequence[Pulse] | None, stream: Stream) -> Cursor:
    """A loader fetches small data whole epochs ahead of its trainer, and a job that joins mustn't skip those."""
    epoch = reader.begun_epoch
    if epoch is None or epoch >= fetched.epoch:
        return fetched
    row = pulses[-1].row if pulses and pulses[-1].epoch == epoch and stream.info.order.plain else 0
    return Cursor(epoch, fetched.params, row)
