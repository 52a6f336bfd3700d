"""Made-up streams, and the batches that they must give. This shares no logic with the code under test."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from feedline.protocol.order import Order, Phase
from feedline.protocol.stream import Part, StreamInfo

PARAMS = ("{}", '{"a":1}', '{"a":2}')
END, FAILS, REFUSED = "end of epoch", "RemoteError", "UsageError"


@dataclass(frozen=True)
class Stream:
    name: str
    task_rows: tuple  # A plain stream has one task.
    phases: tuple = ((1, 1, False),)  # Tasks, how many are open at once, and whether they are short.
    plain: bool = True
    known_length: bool = True
    limit: int | None = None
    turn: int = 8
    grain: int = 1
    row_bytes: tuple = (8,)  # Rows take these sizes in turn.
    row_s: float = 0.001
    poison: tuple | None = None  # The epoch, task and row, and whether it "raises", "crashes" or "hangs".
    fickle: tuple | None = None  # The epoch and task of a generator with two variants, where they part, and the
    # second's length.
    skips: dict = field(default_factory=dict)  # Errors that skip_errors lets pass, by the task and row that follow.
    most_skips: int = 0
    edition: int = 0  # Of the pipeline's code.

    @cached_property
    def info(self):
        rows = sum(self.task_rows) if self.limit is None else min(self.limit, sum(self.task_rows))
        order = Order(
            tuple(Phase(*phase) for phase in self.phases),
            self.plain,
            rows if self.known_length else None,
            rows if self.plain else self.limit,
            self.turn,
            self.grain,
        )
        return StreamInfo(self.name, order, parts=(Part("source", "rows", {"code": str(self.edition)}),))

    def edited(self, edition):
        return replace(self, edition=edition) if edition != self.edition else self

    def is_fickle(self, epoch, task):
        return self.fickle is not None and self.fickle[:2] == (epoch, task)

    def lane(self, params, epoch, task, variant=0):
        """Each row is a number whose digits say all about it."""
        length = self.task_rows[task] if self.plain or self.known_length else self.task_rows[task - epoch % 2]
        parts_at, length = self.fickle[2:] if variant and self.is_fickle(epoch, task) else (length, length)
        digits = f"{ord(self.name[0])}{self.edition}{PARAMS.index(params)}{epoch:02}{task:02}"
        first = int(digits) * 10**5
        return [first + (row >= parts_at) * 10**4 + row for row in range(length)]

    def poison_row(self, epoch, task):
        return self.poison[2] if self.poison and self.poison[:2] == (epoch, task) else None

    def bytes_of(self, row):
        return self.row_bytes[row % len(self.row_bytes)]

    def _in_order(self, params, epoch, variant):
        """The epoch's rows, with None where it fails."""
        first = skipped = 0
        for tasks, parallel, _ in self.phases:
            waiting, first = list(range(first, first + tasks)), first + tasks
            circle = []
            while waiting or circle:
                while waiting and len(circle) < parallel:
                    task = waiting.pop(0)
                    circle.append((task, 0, self.lane(params, epoch, task, variant)))
                task, start, rows = circle.pop(0)
                stop = min(start + self.turn, len(rows))
                for row in range(start, stop + (stop == len(rows))):
                    skipped += self.skips.get((task, row), 0)
                    if skipped > self.most_skips or (row == self.poison_row(epoch, task) and row < len(rows)):
                        yield None
                    if row < len(rows):
                        yield rows[row]
                if stop < len(rows):
                    circle.append((task, stop, rows))

    def steps(self, params, epoch, first_row, variant, cut):
        """What one rank gets from `first_row` on: each batch with the job's next row, and then how the epoch ends."""
        rows = list(self._in_order(params, epoch, variant))
        if self.known_length:
            length = sum(self.task_rows) if self.limit is None else min(self.limit, sum(self.task_rows))
            rows = rows[:length]
        else:
            rows = rows[: self.limit]
        ranks, batch, full, at = cut.ranks, cut.batch, cut.ranks * cut.batch, first_row
        unforeseen = None in rows and not self.known_length  # Then no step knows of the tail.
        left = len(rows) - at
        unequal = (left < ranks and not at) or (left >= ranks and batch == 1 and left % ranks)
        if cut.tail == "even" and left and unequal and not unforeseen:
            return [(REFUSED, None)]
        steps = []
        while left := len(rows) - at:
            size = min(left, full)
            if not unforeseen:
                if (cut.tail == "drop" and left < full) or (cut.tail == "even" and left < ranks):
                    break
                if cut.tail == "even" and full < left < full + ranks:
                    size = (left + 1) // 2
            step, at = rows[at : at + size], at + size
            if None in step:
                return [*steps, (FAILS, None)]
            shares = [len(step[rank::ranks]) for rank in range(ranks)]
            if shares[cut.rank]:
                steps.append((step[sum(shares[: cut.rank]) :][: shares[cut.rank]], at))
        return [*steps, (END, None)]


def random_stream(world, name, scale):
    pick, chance, rng = world.pick, world.chance, world.rng
    costs = {
        "row_bytes": pick((8,), (8,), (3000,), (40, 40, 9000), (2**20,)),
        "row_s": pick(0.0001, 0.0001, 0.002, 0.006, 0.03),
    }
    if chance(0.4):
        stream = Stream(name, (pick(0, 1, 2, 3, 5, 7, 9, 12) * scale,), grain=pick(1, 1, 3), **costs)
    else:
        phases = tuple(
            (pick(1, 2, 3), *pick((1, True), (1, False), (2, False), (3, False))) for _ in range(pick(1, 1, 2))
        )
        task_rows = tuple(pick(0, 1, 2, 3, 4, 6) * scale for tasks, _, _ in phases for _ in range(tasks))
        limit = pick(None, None, None, rng.randrange(8 * scale))
        stream = Stream(name, task_rows, phases, False, chance(0.15), limit, pick(1, 2, 2, 8), **costs)
    epoch, task = pick(0, 0, 1), rng.randrange(len(stream.task_rows))
    length = len(stream.lane(PARAMS[0], epoch, task))
    row = rng.randrange(length or 1)
    oddity = pick("poison", "fickle", "skips", None, None, None, None)
    if oddity == "poison" and length:
        return replace(stream, poison=(epoch, task, row, pick("raises", "crashes", "hangs")))
    if oddity == "fickle" and not stream.known_length:
        return replace(stream, fickle=(epoch, task, row, row + pick(0, 1, 3)))
    if oddity == "skips" and not stream.known_length and stream.limit is None:
        skips = {(rng.randrange(len(stream.task_rows)), rng.randrange(4)): pick(1, 2) for _ in range(3)}
        return replace(stream, skips=skips, most_skips=pick(2, 9))
    return stream
