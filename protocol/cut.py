"""How rows are cut into steps, and a step is dealt to ranks."""

from __future__ import annotations

from dataclasses import dataclass

from feedline.protocol.errors import UsageError

TAILS = ("even", "drop", "uneven")
_OTHER_TAILS = 'Pass tail="drop" to leave out the last rows, or tail="uneven" to let step counts differ.'


@dataclass(frozen=True)
class Cut:
    batch: int = 1
    ranks: int = 1
    rank: int = 0
    tail: str = "even"

    @property
    def full(self) -> int:
        return self.batch * self.ranks

    def steps(self, left: int) -> tuple[int, list[int]]:
        """How `left` rows end an epoch: a number of full steps, and then the rows in each of the rest."""
        whole, rest = divmod(left, self.full)
        if self.tail == "drop" or not rest:
            return whole, []
        if self.tail == "uneven" or rest >= self.ranks:
            return whole, [rest]
        if whole and self.batch > 1:  # Too few rows for the ranks, so share them with the step before.
            both = self.full + rest
            return whole - 1, [(both + 1) // 2, both // 2]
        return whole, []

    def share(self, step_rows: int) -> range:
        """This rank's rows within a step."""
        each, extra = divmod(step_rows, self.ranks)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def count_steps(self, rows: int) -> int:
        whole, rest = self.steps(rows)
        return whole + sum(1 for step_rows in rest if self.share(step_rows))

    def check(self, left: int | None, *, resumed: bool) -> None:
        """Refuse where ranks can't finish together. `left` is the rows still to read, if that is known."""
        if self.tail != "even" or self.ranks == 1 or left == 0:
            return
        if left is None:
            if self.batch == 1:
                raise UsageError(
                    f"{self.ranks} ranks can't be promised equal steps of one sample or one whole batch each, "
                    f"because the number of them in an epoch isn't known ahead. {_OTHER_TAILS}"
                )
        elif left < self.ranks:
            if not resumed:
                raise UsageError(
                    f"an epoch has {left} rows, too few to give {self.ranks} ranks one each. {_OTHER_TAILS}"
                )
        elif self.batch == 1 and left % self.ranks:
            raise UsageError(
                f"{left} samples or whole batches, taken one a step, can't give {self.ranks} ranks equal steps. "
                + _OTHER_TAILS
            )
