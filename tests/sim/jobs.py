"""Training jobs: for each rank the real Window and Position, with every batch compared to the oracle's."""

from typing import NamedTuple

from feedline.consumer.position import END_OF_EPOCH, NOT_YET, Position
from feedline.consumer.window import Window
from feedline.protocol.cut import Cut
from feedline.protocol.errors import FeedlineError, Mismatch
from feedline.protocol.limits import FETCH_SILENCE_S, SPARE_S
from feedline.protocol.messages import ReaderHello
from feedline.protocol.order import Cursor
from feedline.protocol.unpack import Unpacker

from .network import Reader
from .producers import table_of
from .streams import END, PARAMS

_UNPACKER = Unpacker("stream", batched=True)
_KEEP_MARKS = {"kill_a_worker", "kill_a_rank", "restart_a_job"}  # They go with a stream's last producer.
_KEEP_JOINS = _KEEP_MARKS | {"kill_a_producer", "drop_a_session", "freeze"}


def _remembered(world, harmless_faults):
    """What makes ranks agree is only in the broker's memory, and only for a while."""
    return world.now < SPARE_S and harmless_faults.issuperset(world.faults)


class Saved(NamedTuple):
    cursor: Cursor | None = None
    next_params: str = PARAMS[0]
    variants: tuple = (0, 1)  # Those that fit the epoch's batches so far.


_FRESH = Saved()


class Job:
    """What the ranks' script does, and what they must agree on."""

    def __init__(self, world, name, stream, most_ranks=4):
        pick = world.pick
        self.world, self.name, self.stream, self._most_ranks = world, name, stream, most_ranks
        self.tail = pick("even", "even", "drop", "uneven")
        self.prefetch = pick(None, None, 1, 2, 5)
        self.step_s = pick(0, 0, 0.002, 0.02)
        self.first_epoch, self.last_epoch = pick(0, 0, 0, 0, 1), pick(0, 0, 1, 1, 2)
        self.joins = world.chance(0.12)
        self.together = not self.joins and world.chance(0.4)
        self.new_params = pick(None, None, None, (0, pick(1, 2)))  # In which epoch and after which step,
        self.breaks = pick(None, None, None, None, (pick(0, 1), pick(1, 2)))  # and likewise for a `break`.
        self.ranks = []
        self.started = self.paused = False

    @property
    def done(self):
        return self.started and all(rank.done for rank in self.ranks)

    def start(self, saved=_FRESH, ranks=None, batch=None):
        """With a number of ranks and a batch size that may differ from the last run's."""
        ranks = ranks or min(self._most_ranks, self.world.pick(1, 1, 1, 2, 2, 3, 4))
        batch = batch or self.world.pick(1, 1, 2, 3, 5)
        if self.tail == "even" and ranks > 1 and not self.stream.known_length:
            batch = max(batch, 2)  # A loader refuses single samples here before it reads.
        self.started, self.cursors, self.joined_at, self.variants = True, {}, None, {}
        cuts = [Cut(batch, ranks, rank, self.tail) for rank in range(ranks)]
        self.ranks = [Rank(self, cut, saved) for cut in cuts]

    def stop(self):
        for rank in self.ranks:
            rank.done = True
            rank.leave()


class Rank(Reader):
    def __init__(self, job, cut, saved):
        world = job.world
        self.job, self.cut, self.saved = job, cut, saved
        self._joins = job.joins and saved.cursor is None
        self._together = cut.ranks if job.together and cut.ranks > 1 else 0
        name = f"{job.name}.{cut.rank}"
        hello = ReaderHello(
            world.new_id(), name, job.stream.name, job.name, cut.rank, cut.ranks, self._together, self._joins
        )
        super().__init__(world, name, Window(hello, job.prefetch))
        self._local = world.chance(0.5)
        self._position = self._begun = None
        self._expected = {}  # By each variant of the stream that fits the batches so far: what is still to come.
        self._steps = 0  # In this epoch.
        self._waits, self._news = True, None
        self.done = False
        self.served_at = world.now

    def successor(self):
        if not self.done:
            self.job.ranks[self.cut.rank] = Rank(self.job, self.cut, self.saved)

    # The loader's thread.

    def after_round(self):
        window, remote = self.window, []
        for piece in window.pieces():
            if self._local:
                self._fetch(piece)
            else:
                remote.append(piece)
        if remote:
            self.after(self.world.pick(0.001, 0.001, 0.01), self._fetch_remotely, remote)
        window.tell()
        super().after_round()
        news = window.finished, window.error, window.welcome, window.together
        if news != self._news and self._waits:
            self._waits = False
            self.after(0, self._train)
        self._news = news

    def _fetch_remotely(self, pieces):
        passes = self.world.network.passes
        for piece in pieces:
            holder = self.world.arenas[piece.place.holder].owner
            if holder.awake and passes(holder.name, self.name) and passes(self.name, holder.name):
                self._fetch(piece)
            else:
                self.after(FETCH_SILENCE_S, self.window.missed, piece, "retry")

    def _fetch(self, piece):
        if not piece.wanted:
            return
        table, gather = self.world.arenas[piece.place.holder].read(piece.place), piece.filling.gather
        if table is not None:
            self.window.fetched(piece, piece.copy_from(table))
            return
        self.world.seen["a chunk goes while it is copied"] += 1
        gather.copy(piece.span.at, table_of([-1] * len(piece.rows)), range(len(piece.rows)))
        self.window.missed(piece, "gone")

    # The trainer.

    def _open(self):
        job, welcome = self.job, self.window.welcome
        cursor, next_params, variants = self.saved
        self._stream = job.stream.edited(int(welcome.info.parts[0].details["code"]))
        if self._joins:
            cursor = welcome.cursor
            job.joined_at = job.joined_at or cursor
            assert cursor == job.joined_at or not _remembered(self.world, _KEEP_JOINS), "ranks joined at different rows"
        self._position = Position(self, self.cut, _UNPACKER, _UNPACKER.items, cursor or Cursor(job.first_epoch))
        self._position.next_params = next_params
        self._expect(variants)

    def _expect(self, variants=(0, 1)):
        cursor = self._position.cursor
        self.saved = Saved(cursor, self._position.next_params, variants)
        variants = variants if self._stream.fickle and self._stream.fickle[0] == cursor.epoch else (0,)
        self._expected = {v: self._stream.steps(cursor.params, cursor.epoch, cursor.row, v, self.cut) for v in variants}
        self._steps = 0

    def _got(self, what, row=None):
        self.world.note(self.name, "gets", what)
        self.served_at = self.world.now
        due = {variant: steps.pop(0) for variant, steps in self._expected.items()}

        def fits(variant):
            # Under tail="uneven" a rank's cursor may pass a last step in which it has no rows.
            may_pass = row and self.cut.tail == "uneven" and self._expected[variant][:1] == [(END, None)]
            return due[variant][0] == what and 0 <= (row or 0) - (due[variant][1] or 0) < (
                self.cut.ranks if may_pass else 1
            )

        self._expected = {variant: steps for variant, steps in self._expected.items() if fits(variant)}
        assert self._expected, f"{self.name} with {self.cut} got {what, row}, not {list(due.values())}"

    def _train(self):
        job = self.job
        if self.done:
            return
        if job.paused:
            self.served_at = self.world.now
            self.after(self.world.tick_s, self._train)
            return
        if self._position is None and self.window.welcome:
            self._open()
        try:
            while (moved := self._position is not None and self._step()) and not (job.step_s or self.done):
                pass
        except FeedlineError as error:
            self._raised(error)
            return
        if moved:
            self.after(job.step_s, self._train)
        self._waits = not moved

    def _step(self):
        position, job = self._position, self.job
        epoch = position.epoch
        if self._begun != epoch:
            self._begun = epoch
            self.window.begin(epoch, None)
        batch = position.next()
        if batch is NOT_YET:
            return False
        if batch is END_OF_EPOCH:
            if self._together and self.window.together.epoch < epoch:
                return False
            self._got(END)
            self._agree_on_the_variant()
            self._next_epoch()
            return True
        cursor = position.cursor
        self._got(batch.tolist(), cursor.row)
        if self.cut.tail != "uneven" and not self._stream.fickle and not self.world.seen["impostor"]:
            agreed = job.cursors.setdefault((epoch, cursor.params, cursor.row), cursor)
            assert cursor == agreed, f"ranks have different cursors: {cursor} and {agreed}"
        self._steps += 1
        if job.new_params == (epoch, self._steps):
            position.set_params(PARAMS[1], this_epoch=False)
        self.saved = Saved(cursor, position.next_params, tuple(self._expected))
        if job.breaks == (epoch, self._steps):
            self._next_epoch()
        return True

    def _agree_on_the_variant(self):
        cursor = self.saved.cursor
        if self._stream.fickle and self._stream.fickle[0] == cursor.epoch and _remembered(self.world, _KEEP_MARKS):
            variants = self.job.variants.setdefault(cursor.params, {0, 1})
            variants &= set(self._expected)
            assert variants, "ranks ended an epoch on different runs of a generator"

    def _next_epoch(self):
        if self._position.epoch >= self.job.last_epoch:
            self._end()
        else:
            self._position.next_epoch()
            self._expect()

    def _end(self):
        """No protocol can let a rank leave before the others have heard that it began, and survive a broker's death."""
        self.done, epoch = True, self._position.epoch
        others = [rank for rank in self.job.ranks if self._together and rank.alive and not rank.done]
        if any(rank.window.together.epoch < epoch for rank in others):
            self.after(0.25, self._end)
        else:
            self.leave()

    def _raised(self, error):
        self.world.seen[type(error).__name__] += 1
        if isinstance(error, Mismatch):
            assert self._stream.fickle or self.world.seen["impostor"], f"{self.name} raised {error!r}"
            self.job.stop()
        else:
            self.world.note(self.name, "raises", error)
            self._got(type(error).__name__)
            self._end()
